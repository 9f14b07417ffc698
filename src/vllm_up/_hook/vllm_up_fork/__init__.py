"""Runs vLLM's server so that its modules are imported once, and its processes are forked.

This is the main program of vLLM's own Python, and imports nothing of the launcher. After the
imports it leaves untouched copies of itself, called parents, and goes on as the API server:

    launcher -> API server -> parent -> spare ~> engine core -> parent ~> workers
           `--> parent ~> the API server of a retry or a restart

`~>` forks twice, so that the new process is a child of the one that asked. vLLM still spawns, with
the same pickles and descriptors: only the start of a new Python is replaced. A parent declines
wherever a new Python could differ from its copy, and ends when the launcher hangs up on it.
"""

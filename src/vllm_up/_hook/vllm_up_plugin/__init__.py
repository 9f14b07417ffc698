"""The launcher's plugin. It runs inside vLLM's processes, and imports nothing of the launcher.

It reports what happens with the engine's own figures, and applies the answer. Where it gets none,
or does not find in vLLM what it expects, vLLM goes on as it would without it.
"""

"""Stands in for the start of a new Python, in whichever process has a parent to ask."""

import contextlib
import multiprocessing.popen_fork
import multiprocessing.util
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import numa, spare
from .imports import Imports
from .parent import Job, adopt_orphans, ask, be_parent, fork, inheritance, set_name, tell

INSPECTION = "vllm.model_executor.models.registry"


class Forks:
    def __init__(self, launcher: socket.socket, imports: Imports) -> None:
        # The variables from before those imports that the asking process has not made.
        self.env_before = dict(os.environ)
        self._launcher, self._imports = launcher, imports
        self._channel: socket.socket | None = None
        self._owner, self._lock = 0, threading.Lock()
        self._spawn, self._run = multiprocessing.util.spawnv_passfds, subprocess.run
        multiprocessing.util.spawnv_passfds = self.spawn
        subprocess.run = self.run
        _tell_of_exits(launcher)

    def leave_parent(self, held: Sequence[int], *, has_spare: bool, is_brief: bool) -> Job | None:
        """Leaves a parent behind. Returns a job only in a process that this parent has forked.

        One that `is_brief` ends as soon as it has been asked for a process that stays.
        """
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if pid := fork():
            theirs.close()
            self._channel, self._owner = ours, os.getpid()
            threading.Thread(target=_reap, args=(pid,), daemon=True).start()
            return None
        ours.close()
        # With this process's pipes, the parent would hide its death.
        for fd in held:
            os.close(fd)
        is_spare = has_spare and spare.become_spare(self._imports)

        def objection(job: Job) -> str | None:
            why = self._objection(job, theirs)
            if why and is_spare:
                tell(theirs, ask_again=True)
                spare.give_way()
            return why

        def is_last(job: Job) -> bool:
            return is_brief and "code" in job

        with theirs:
            return be_parent(theirs, self._launcher, objection, is_last=is_last)

    def _objection(self, job: Job, channel: socket.socket) -> str | None:
        free = {0, 1, 2, channel.fileno(), *job["fds"].values()}
        if any(os.path.lexists(f"/proc/self/fd/{fd}") for fd in job["fds"].keys() - free):
            return "a descriptor is taken"
        return self._imports.objection_to(self.env_before, job["env"])

    def spawn(self, path: Any, args: Any, passfds: Any) -> int:
        words, program = [os.fsdecode(word) for word in args], os.fsdecode(path)
        if words[-1] != "--multiprocessing-fork":
            return self._spawn(path, args, passfds)
        binding = {} if program == sys.executable else numa.read_binding(program)
        if binding is None:
            tell(self._launcher, declined="vLLM starts its processes through a wrapper")
            return self._spawn(path, args, passfds)
        fds = {int(fd): int(fd) for fd in (0, 1, 2, *passfds)}
        return self._start({"code": words[-2], **binding}, fds) or self._spawn(path, args, passfds)

    def run(self, *args: Any, **how: Any) -> Any:
        """Stands in for `subprocess.run`, and forks the Python in which vLLM inspects a model."""
        is_inspection = args == ([sys.executable, "-m", INSPECTION],)
        if is_inspection and how.keys() == {"input", "capture_output"}:
            with tempfile.TemporaryFile() as question, Path(os.devnull).open("wb") as null:
                os.pwrite(question.fileno(), how["input"], 0)
                pid = self._start({}, {0: question.fileno(), 1: null.fileno(), 2: null.fileno()})
            # One that fails is repeated below, and then shows its error as ever.
            if pid and os.waitpid(pid, 0)[1] == 0:
                return subprocess.CompletedProcess(args[0], 0, b"", b"")
        return self._run(*args, **how)

    def _start(self, job: Job, fds: Mapping[int, int]) -> int:
        if self._channel is None or self._owner != os.getpid():
            return 0
        job = {**inheritance(), **job}
        with self._lock:
            adopt_orphans(is_on=True)
            while "ask_again" in (answer := ask(self._channel, job, fds)):
                pass
            adopt_orphans(is_on=False)
        tell(self._launcher, **answer)
        return int(answer.get("pid", 0))


def _tell_of_exits(launcher: socket.socket) -> None:
    """A fork has little memory to give up, so it may end before the launcher sees how."""
    popen: Any = multiprocessing.popen_fork.Popen
    poll = popen.poll

    def poll_and_tell(child: Any, *args: Any, **kwargs: Any) -> Any:
        before, code = child.returncode, poll(child, *args, **kwargs)
        if before is None and code is not None:
            tell(launcher, ended=child.pid, exit_code=code if code >= 0 else 128 - code)
        return code

    popen.poll = poll_and_tell


def _reap(pid: int) -> None:
    set_name(b"vllm-up-reaper")
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)

"""The launcher's side of forking: `_hook/vllm_up_fork.py`, in vLLM's Python, is the other."""

import contextlib
import json
import os
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_up._engine.features import FORKS
from vllm_up._engine.locate import python_words
from vllm_up._helper import HOOK_FOLDER
from vllm_up._process.supervisor import Supervisor
from vllm_up._process.tree import read_proc
from vllm_up._situation import Plan, Situation

# `-c` puts the working folder on the path, where a script has its own folder. That is mended before
# any import. The hook's folder leaves the path again, since vLLM's children would inherit it.
_BOOT = """\
import sys
head = sys.argv.pop(1)
if sys.path[0] == "":
    sys.path[0] = head
sys.path.insert(0, sys.argv.pop(1))
import vllm_up_fork
del sys.path[0]
vllm_up_fork.main()
"""
_ANSWER_TIMEOUT_S = 10.0
_MAX_NOTE_BYTES = 4096

_FUTEX_CALLS = {"x86_64": b"202", "aarch64": b"98", "ppc64le": b"221", "s390x": b"238"}
_WAIT, _WAIT_BITSET, _PRIVATE, _REALTIME = 0, 9, 128, 256
# ZeroMQ's threads only carry messages, and ours waits for a parent. They release no lock.
_BYSTANDERS = (b"Name:\tZMQbg", b"Name:\tvllm-up-reaper")
_SWITCHES = re.compile(rb"ctxt_switches:\s*(\d+)")


def why_not_forkable(situation: Situation) -> str | None:
    engine = situation.engine
    if not engine.version or not engine.has(FORKS) or engine.python_version.startswith("3.9."):
        return "this vLLM or its Python is too old, or unknown"
    if python_words(situation.request.program, engine) is None:
        return f"{situation.request.program[0]} is not vLLM's own script, or has options for Python"
    return None


def _path_head(words: Sequence[str]) -> str:
    """What Python puts first on `sys.path` when it is given these words."""
    with contextlib.suppress(OSError):
        return str(Path.cwd() if words[0] == "-m" else Path(words[0]).resolve().parent)
    return ""


class Parent:
    """Starts each attempt: as a fork of the last one's imports, where those still hold."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._channel: socket.socket | None = None
        self._shm_bytes: int | None = None
        # How long the imports took, if forks can be made of them, and what became of each request.
        self.imports_s: float | None = None
        self.forked: list[int] = []
        self.declined: list[str] = []

    @property
    def forks(self) -> int:
        return len(self.forked)

    def has_deadlocked(self) -> bool:
        self.listen()
        return any(map(is_deadlocked, self.forked))

    def start(
        self, situation: Situation, plan: Plan, env: Mapping[str, str], stdout: int, stderr: int
    ) -> int:
        command = situation.command(plan)
        words = python_words(command, situation.engine) or ()
        self.listen()
        self.forked, self.declined = [], []
        if plan.shm_bytes == self._shm_bytes and (pid := self._fork(words, env, stdout, stderr)):
            self.forked.append(pid)
            self._supervisor.tell_keeper(pid)
            return pid
        self.close()
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._shm_bytes, self.imports_s = plan.shm_bytes, None
        with theirs:
            theirs.set_inheritable(True)
            how = (HOOK_FOLDER, str(theirs.fileno()), "cpu" if situation.on_cpu else "gpu")
            boot = (situation.engine.python or "", "-c", _BOOT, _path_head(words), *how, *words)
            return self._supervisor.spawn(
                boot, env, stdout, stderr, shm_bytes=plan.shm_bytes, dies_first=situation.unified
            )

    def listen(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            while self._channel:
                self._channel.setblocking(False)
                note = json.loads(self._channel.recv(_MAX_NOTE_BYTES))
                self.imports_s = note.get("imports_s", self.imports_s)
                if "pid" in note:
                    self.forked.append(note["pid"])
                if "declined" in note:
                    self.declined.append(note["declined"])

    def close(self) -> None:
        """Hangs up, at which every parent ends."""
        self.listen()
        if self._channel:
            self._channel.close()
        self._channel = None

    def _fork(self, words: Sequence[str], env: Mapping[str, str], stdout: int, stderr: int) -> int:
        if not (self._channel and self.imports_s and self._supervisor.adopts_orphans):
            return 0
        from vllm_up._hook.vllm_up_fork import ask

        self._channel.settimeout(_ANSWER_TIMEOUT_S)
        job = {"words": words, "env": dict(env)}
        return int(ask(self._channel, job, {1: stdout, 2: stderr}).get("pid", 0))


def is_deadlocked(pid: int) -> bool:
    """Whether each thread waits, with no deadline, for what only another of them could release.

    One that sleeps, or waits for a file's lock, a socket or another process, may yet go on.
    """
    waits = _read_waits(pid)
    if not waits or not all(_is_for_ever(call) for call, _runs in waits.values()):
        return False
    # The threads are read one by one. If none has run since, they all waited at once.
    return waits == _read_waits(pid)


def _read_waits(pid: int) -> dict[str, tuple[bytes, list[bytes]]]:
    """Each thread's system call, and how often it has left a CPU."""
    try:
        tasks = os.listdir(f"/proc/{pid}/task")  # noqa: PTH208
    except OSError:
        return {}
    return {
        task: (read_proc(pid, f"task/{task}/syscall"), _SWITCHES.findall(status))
        for task in tasks
        if not (status := read_proc(pid, f"task/{task}/status")).startswith(_BYSTANDERS)
    }


def _is_for_ever(call: bytes) -> bool:
    # "202 0x55d0c8 0x189 0x0 0x0 ...": the call, and its address, operation, value and deadline.
    words = call.split()
    if len(words) < 5 or words[0] != _FUTEX_CALLS.get(os.uname().machine):
        return False
    operation, deadline = int(words[2], 16) & ~_REALTIME, int(words[4], 16)
    return operation in (_WAIT | _PRIVATE, _WAIT_BITSET | _PRIVATE) and not deadline

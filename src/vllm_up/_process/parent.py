"""The launcher's side of forking: `_hook/vllm_up_fork/`, in vLLM's Python, is the other."""

import contextlib
import json
import os
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_up._engine.features import FORKS
from vllm_up._engine.locate import python_words
from vllm_up._helper import hook_command
from vllm_up._process.supervisor import Supervisor
from vllm_up._process.tree import read_proc
from vllm_up._situation import Plan, Situation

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
        # On the first an attempt tells of its forks. On the second a parent is asked for another.
        self._notes: socket.socket | None = None
        self._starts: socket.socket | None = None
        # The number under which vLLM's Python holds its end of the first.
        self._notes_fd = 0
        self._shm_bytes: int | None = None
        # How long the imports took, if forks can be made of them, and what became of each request.
        self.imports_s: float | None = None
        self.forked: list[int] = []
        self.declined: list[str] = []
        self.exit_codes: dict[int, int] = {}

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
        self.finish_start()
        self.forked, self.declined, self.exit_codes = [], [], {}
        self._notes, notes = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with notes:
            fds = {1: stdout, 2: stderr, self._notes_fd: notes.fileno()}
            if plan.shm_bytes == self._shm_bytes and (pid := self._fork(words, env, fds)):
                self.forked.append(pid)
                self._supervisor.tell_keeper(pid)
                return pid
            self._close_starts()
            self._starts, starts = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._shm_bytes, self._notes_fd, self.imports_s = plan.shm_bytes, notes.fileno(), None
            with starts:
                notes.set_inheritable(True)
                starts.set_inheritable(True)
                python, head = situation.engine.python or "", _path_head(words)
                boot = hook_command(python, "vllm_up_fork.main", head=head)
                boot += [str(notes.fileno()), str(starts.fileno()), _device(situation), *words]
                return self._supervisor.spawn(
                    boot,
                    env,
                    stdout,
                    stderr,
                    shm_bytes=plan.shm_bytes,
                    dies_first=situation.unified,
                )

    def listen(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            while self._notes:
                note = json.loads(self._notes.recv(_MAX_NOTE_BYTES, socket.MSG_DONTWAIT))
                self.imports_s = note.get("imports_s", self.imports_s)
                if "pid" in note:
                    self.forked.append(note["pid"])
                if "ended" in note:
                    self.exit_codes[note["ended"]] = note["exit_code"]
                if "declined" in note:
                    self.declined.append(note["declined"])

    def finish_start(self) -> None:
        """Hangs up on the parents inside the attempt, at which they end."""
        self.listen()
        if self._notes:
            self._notes.close()
        self._notes = None

    def close(self) -> None:
        """Hangs up on the parent for further starts too."""
        # First, or that parent would begin to prepare for them.
        self._close_starts()
        self.finish_start()

    def _close_starts(self) -> None:
        if self._starts:
            self._starts.close()
        self._starts = None

    def _fork(self, words: Sequence[str], env: Mapping[str, str], fds: Mapping[int, int]) -> int:
        if not (self._starts and self.imports_s and self._supervisor.adopts_orphans):
            return 0
        from vllm_up._hook.vllm_up_fork.parent import ask

        self._starts.settimeout(_ANSWER_TIMEOUT_S)
        answer = ask(self._starts, {"words": words, "env": dict(env)}, fds)
        self.declined += filter(None, [answer.get("declined")])
        return int(answer.get("pid", 0))


def _device(situation: Situation) -> str:
    if situation.on_cpu:
        return "cpu"
    return "unified" if situation.unified else "gpu"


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

"""Proves that a process is deadlocked, as a fork is that was left with a held lock."""

import os
import re

from vllm_up._process.tree import read_proc

_FUTEX_CALLS = {"x86_64": b"202", "aarch64": b"98", "ppc64le": b"221", "s390x": b"238"}
_WAIT, _WAIT_BITSET, _PRIVATE, _REALTIME = 0, 9, 128, 256
# ZeroMQ's threads only carry messages, and ours waits for a parent. They release no lock.
_BYSTANDERS = (b"Name:\tZMQbg", b"Name:\tvllm-up-reaper")
_SWITCHES = re.compile(rb"ctxt_switches:\s*(\d+)")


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

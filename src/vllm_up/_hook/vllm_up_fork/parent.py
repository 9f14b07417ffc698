"""A parent: a copy of the imports that waits for jobs, and forks a process for each."""

import contextlib
import ctypes
import fcntl
import json
import os
import resource
import select
import signal
import socket
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from . import numa

# What to run, its environment, and the descriptors that came with it by the number each is to have.
Job = dict[str, Any]

PARENT_NAME = b"vllm-up-parent"

_MAX_MESSAGE_BYTES, _MAX_FDS = 1 << 20, 250
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36


def fork() -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()


def own_name() -> bytes:
    return Path("/proc/self/comm").read_bytes().strip()


def set_name(name: bytes) -> None:
    """Names the calling thread, as `ps` shows it."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name, *[ctypes.c_ulong(0)] * 3)


def adopt_orphans(*, is_on: bool) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (is_on, 0, 0, 0)))


def has_hung_up(channel: socket.socket, timeout_s: float | None) -> bool:
    poll = select.poll()
    poll.register(channel, select.POLLHUP)
    return bool(poll.poll(timeout_s and timeout_s * 1000))


def tell(channel: socket.socket, **message: object) -> bool:
    """Says whether the message could be sent."""
    with contextlib.suppress(OSError):
        channel.send(json.dumps(message).encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        return True
    return False


def ask(channel: socket.socket, job: Job, fds: Mapping[int, int]) -> Any:
    """A parent's answer: the `pid` of the new process, or why it `declined`."""
    try:
        message = json.dumps({**job, "fds": list(fds)}).encode()
        socket.send_fds(channel, [message], list(fds.values()))
        return json.loads(channel.recv(_MAX_MESSAGE_BYTES))
    except (OSError, ValueError):
        return {"declined": "the parent has ended"}


def be_parent(
    channel: socket.socket,
    launcher: socket.socket,
    objection: Callable[[Job], str | None],
    *,
    is_last: Callable[[Job], bool] = lambda _job: False,
) -> Job:
    """Forks a process for each job that comes. Returns only in such a process, with its job."""
    name = own_name()
    set_name(PARENT_NAME)
    poll = select.poll()
    poll.register(launcher, select.POLLHUP)
    poll.register(channel, select.POLLIN)
    # Whatever happens, a parent must not go on into the code of the process that it is a copy of.
    with contextlib.suppress(BaseException):
        while poll.poll() == [(channel.fileno(), select.POLLIN)]:
            message, fds, _flags, _address = socket.recv_fds(channel, _MAX_MESSAGE_BYTES, _MAX_FDS)
            job = json.loads(message)
            job["fds"] = dict(zip(job["fds"], fds, strict=True))
            if why := objection(job):
                tell(channel, declined=why)
            elif pid := fork_twice(new_session="words" in job):
                # Whoever has stopped waiting has started a process of its own by now.
                if not tell(channel, pid=pid):
                    os.kill(pid, signal.SIGKILL)
            else:
                set_name(name)
                return dict(job)
            for fd in fds:
                os.close(fd)
            if is_last(job):
                break
    os._exit(0)


def fork_twice(*, new_session: bool) -> int:
    """Forks as `os.fork` does, but the nearest subreaper has adopted the child by the return."""
    reader, writer = os.pipe()
    if not (middle := fork()):
        if fork():
            os._exit(0)
        if new_session:
            os.setsid()
        os.write(writer, b"%d" % os.getpid())
        os.close(reader)
        os.close(writer)
        return 0
    os.close(writer)
    os.waitpid(middle, 0)
    with os.fdopen(reader, "rb") as told:
        return int(told.read())


def inheritance() -> Job:
    """What a new Python would inherit from this process, besides descriptors."""
    return {
        "env": dict(os.environ),
        "cwd": str(Path.cwd()),
        "cpus": [*os.sched_getaffinity(0)],
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE),
        **numa.inherited,
    }


def take_on(job: Job, before: Mapping[str, str]) -> None:
    """Takes on that inheritance. What the imports have set since `before` stays."""
    lowest = max(job["fds"]) + 1
    moved = {to: fcntl.fcntl(fd, fcntl.F_DUPFD, lowest) for to, fd in job["fds"].items()}
    for fd in job["fds"].values():
        os.close(fd)
    for to, fd in moved.items():
        os.dup2(fd, to)
        os.close(fd)
    # One by one, since `os.environ.clear()` breaks the titles of processes.
    for name in before.keys() - job["env"].keys():
        os.environ.pop(name, None)
    os.environ.update(changed := dict(job["env"].items() - before.items()))
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    cpus = len(os.sched_getaffinity(0))
    if "cwd" in job:
        os.chdir(job["cwd"])
        os.sched_setaffinity(0, job["cpus"])
        resource.setrlimit(resource.RLIMIT_NOFILE, tuple(job["open_files"]))
    if "memory_policy" in job:
        numa.set_memory_policy(*job["memory_policy"])
    if not (torch := sys.modules.get("torch")):
        return
    # torch has counted its threads as it was imported.
    if changed.get("OMP_NUM_THREADS", "").isdecimal():
        torch.set_num_threads(int(changed["OMP_NUM_THREADS"]))
    elif "OMP_NUM_THREADS" not in os.environ and (bound := len(os.sched_getaffinity(0))) < cpus:
        torch.set_num_threads(max(1, torch.get_num_threads() * bound // cpus))

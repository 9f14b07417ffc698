"""Finds and ends the processes of one attempt, through /proc.

The keeper imports this too, so it stays small and uses only `os`.
"""

import os
import time

# Each process with the inode of its folder, which another process of the same id would not have.
Census = frozenset[tuple[int, int]]

ENGINE_TITLES = (b"VLLM::EngineCore", b"VLLM::Worker")
_SIGKILL = 9
_POLL_S = 0.02


def stat_fields(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on, or none if the process is gone."""
    # The name before them may hold spaces and brackets.
    return read_proc(pid, "stat").rpartition(b")")[2].split()


def open_files(pid: int) -> set[str] | None:
    """What a process has open, such as `socket:[123]`, or None if it may not be looked at."""
    try:
        names = os.listdir(f"/proc/{pid}/fd")
    except PermissionError:
        return None
    except OSError:
        return set()
    return {target for name in names if (target := link(pid, name))}


def members(
    session: int, outputs: frozenset[str] = frozenset(), older: Census = frozenset()
) -> set[int]:
    """The living processes of a session, and all that descend from them.

    An orphan that left the session counts if this process adopted it and it still writes to one
    of `outputs`. Other children are not ours to end: PID 1 also inherits what the entrypoint
    script started, and the orphans of `docker exec`. Processes that are `older` than the session
    are not even read, since a host may have thousands.
    """
    children: dict[int, list[int]] = {}
    found = []
    for pid, _inode in census() - older:
        fields = stat_fields(pid)
        # A zombie with threads left is still letting go of its memory and sockets.
        if len(fields) < 18 or (fields[0] == b"Z" and fields[17] == b"1"):
            continue
        parent = int(fields[1])
        children.setdefault(parent, []).append(pid)
        if int(fields[3]) == session or (
            parent == os.getpid() and outputs & {link(pid, "1"), link(pid, "2")}
        ):
            found.append(pid)
    for pid in found:
        found.extend(child for child in children.pop(pid, ()))
    return set(found)


def children(parent: int) -> set[int]:
    """The living children of a process."""
    found = ((pid, stat_fields(pid)[:2]) for pid in pids())
    return {pid for pid, fields in found if fields[1:] == [b"%d" % parent] and fields[0] != b"Z"}


def family(root: int) -> set[int]:
    """A process and all that descend from it. It is empty if /proc is not ours."""
    parents = {pid: stat_fields(pid)[1:2] for pid in pids()}
    found = [root] if root in parents else []
    for each in found:
        found.extend(pid for pid, parent in parents.items() if parent == [b"%d" % each])
    return set(found)


def send(pid: int, number: int) -> None:
    """Signal a process, or a group by its negative id, unless it is gone or not ours to signal."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return


def kill_all(session: int, outputs: frozenset[str], timeout_s: float) -> set[int]:
    """Kill until none is left, since any may fork meanwhile. Returns those that would not die."""
    deadline = time.monotonic() + timeout_s
    # Listed before any dies: a parent's death cuts the only link to a child in another session.
    living = members(session, outputs)
    send(-session, _SIGKILL)
    while living and time.monotonic() < deadline:
        for pid in living:
            send(pid, _SIGKILL)
        time.sleep(_POLL_S)
        living = members(session, outputs)
    return living


def trackers(among: set[int]) -> set[int]:
    return {pid for pid in among if b"multiprocessing.resource_tracker" in read_proc(pid)}


def kill_but_trackers(among: set[int], timeout_s: float) -> None:
    """Kills all but Python's resource trackers, and waits while those remove their segments."""
    if not (spared := trackers(among)):
        return
    for pid in among - spared:
        send(pid, _SIGKILL)
    deadline = time.monotonic() + timeout_s
    while any(map(read_proc, spared)) and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def runs_any(among: set[int], programs: frozenset[bytes]) -> bool:
    return any(read_proc(pid).partition(b"\0")[0].rpartition(b"/")[2] in programs for pid in among)


def runs_launcher(among: set[int]) -> bool:
    words = (word for pid in among for word in read_proc(pid).split(b"\0")[:3])
    endings = (b"/vllm-up", b"/vllm-up/bin/vllm", b"/vllm_up/__main__.py")
    return any(word.endswith(endings) or word == b"vllm_up" for word in words)


def has_signal(pid: int, field: bytes, number: int) -> bool:
    """Whether a signal is in a set of /proc/PID/status, such as `SigIgn`."""
    mask = read_proc(pid, "status").partition(b"\n%s:" % field)[2].split()[:1]
    return bool(mask and int(mask[0], 16) >> (number - 1) & 1)


def proc_is_ours() -> bool:
    """Whether /proc is there and is of our PID namespace. If not, its ids are not ours."""
    try:
        return os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False


def census() -> Census:
    if not proc_is_ours():
        return frozenset()
    with os.scandir("/proc") as entries:
        return frozenset((int(it.name), it.inode()) for it in entries if it.name.isdigit())


def pids() -> list[int]:
    return sorted(pid for pid, _inode in census())


def read_proc(pid: int, name: str = "cmdline") -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def link(pid: int, fd: str) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/fd/{fd}")
    except OSError:
        return None

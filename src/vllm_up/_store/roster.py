"""The servers that run on this machine, each in a file that its launcher keeps locked.

The kernel drops a dead launcher's lock, and tells the owner of a lock by the id that it has in the
asker's PID namespace. So containers that share a folder know of each other, and a file that is left
over, or that names another process, misleads nobody.
"""

import contextlib
import fcntl
import json
import os
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_up._machine.host import is_local
from vllm_up._request.folders import state_folder
from vllm_up._request.request import Endpoint, Request
from vllm_up._store.stored import from_json, read_json, to_json

_NAME = "vllm-up.{}.server"
# A process loses its lock when it closes any descriptor of the file, so it never reads its own.
_OWN_NAME = _NAME.format(os.urandom(8).hex())
# Linux's `struct flock`: type, whence, start, length and pid.
_FLOCK = struct.Struct("hhqqi0q")


@dataclass(frozen=True)
class Entry:
    model: str
    endpoint: Endpoint | None = None
    # The network namespace of that address.
    network: str = ""
    hostname: str = ""
    # A name for the memory of each of its GPUs.
    memories: tuple[str, ...] = ()
    # Its `--up-requests` or `--up-memory`, as it would be typed.
    limit: str | None = None
    in_container: bool = False


def roster_folders(request: Request) -> list[Path]:
    """Containers share the first, and a host's users the second. A remote one could hang."""
    folders = (state_folder(request), Path(request.env.get("TMPDIR") or "/tmp"))
    return [folder for folder in dict.fromkeys(folders) if is_local(folder)]


def enter(folders: Sequence[Path], entry: Entry) -> contextlib.ExitStack:
    """Lists this process until the stack is closed, in those folders that can be written."""
    stack = contextlib.ExitStack()
    for folder in folders:
        for path, _entry, pid in _read(folder):
            if pid is None:
                _remove(path)
        with contextlib.suppress(OSError):
            fd = os.open(folder / _OWN_NAME, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
            stack.callback(os.close, fd)
            stack.callback(_remove, folder / _OWN_NAME)
            # First, since a file with an entry and no lock is taken to be left over.
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.write(fd, json.dumps(to_json(entry)).encode())
    return stack


def read_roster(folders: Sequence[Path]) -> list[tuple[Entry, int]]:
    """The other servers, each with its launcher's id, which is 0 outside this PID namespace."""
    found = {
        path.name: (entry, pid)
        for folder in folders
        for path, entry, pid in _read(folder)
        if pid is not None
    }
    return sorted(found.values(), key=lambda each: (each[0].model, each[1]))


def _read(folder: Path) -> Iterator[tuple[Path, Entry, int | None]]:
    with contextlib.suppress(OSError):
        for path in folder.glob(_NAME.format("[0-9a-f]" * 16)):
            if path.name != _OWN_NAME:
                with contextlib.suppress(OSError, ValueError):
                    yield path, from_json(Entry, read_json(path)), _lock_owner(path)


def _lock_owner(path: Path) -> int | None:
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        answer = fcntl.fcntl(fd, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0))
    finally:
        os.close(fd)
    kind, *_range, pid = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else max(0, int(pid))


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()

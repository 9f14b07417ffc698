"""Removes what a killed engine leaves: its shared-memory segments and its socket file."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from vllm_up._supervisor.endpoint import Endpoint, accepts

_SHM = Path("/dev/shm")
# Python's shared memory and semaphores, and NCCL's buffers.
_PREFIXES = ("psm_", "sem.mp-", "nccl-")
# "7f3a1c000000-7f3a26001000 rw-s 00000000 00:1a 4711    /dev/shm/psm_59e3fc0c"
_MAPPING = re.compile(rb" (\d+) +/dev/shm/")


class Leftovers:
    """Under `--ipc=host` a new segment may be a neighbour's: ours are those we saw ours map."""

    def __init__(self, endpoint: Endpoint | None, *, late: bool = False) -> None:
        """Unless it is `late`, the attempt has not begun, and no segment so far can be its own."""
        self._endpoint = endpoint
        self._before = set() if late else _segments()
        self._ours: set[tuple[str, int]] = set()

    def look(self, members: Callable[[], set[int]]) -> None:
        if not (unclaimed := _segments() - self._before - self._ours):
            return
        mapped: set[int] = set()
        for pid in members():
            with contextlib.suppress(OSError):
                mapped.update(map(int, _MAPPING.findall(Path(f"/proc/{pid}/maps").read_bytes())))
        self._ours |= {(name, inode) for name, inode in unclaimed if inode in mapped}

    def remove(self) -> None:
        paths = [_SHM / name for name, _inode in self._ours & _segments()]
        # vLLM never removes its socket file, and then cannot bind it again.
        endpoint = self._endpoint
        with contextlib.suppress(OSError):
            if (
                endpoint
                and endpoint.uds
                and Path(endpoint.uds).is_socket()
                and not accepts(endpoint)
            ):
                paths.append(Path(endpoint.uds))
        for path in paths:
            with contextlib.suppress(OSError):
                path.unlink()


def _segments() -> set[tuple[str, int]]:
    try:
        with os.scandir(_SHM) as entries:
            return {
                (entry.name, entry.inode()) for entry in entries if entry.name.startswith(_PREFIXES)
            }
    except OSError:
        return set()

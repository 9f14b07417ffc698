"""Removes what a killed engine leaves: its shared-memory segments and its socket file."""

import contextlib
import math
import os
import re
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from vllm_up._machine.host import SEGMENT_PREFIXES
from vllm_up._process.endpoint import accepts
from vllm_up._request.request import Endpoint

_SHM = Path("/dev/shm")
# "7f3a1c000000-7f3a26001000 rw-s 00000000 00:1a 4711    /dev/shm/psm_59e3fc0c"
_MAPPING = re.compile(rb" ([0-9a-f]+):([0-9a-f]+) (\d+) +/dev/shm/")
# A segment that is still unclaimed after this is a neighbour's, and reading maps is not cheap.
_FRESH_S = 2.0

Segment = tuple[str, int, int]


class Leftovers:
    """The segments and the socket file of one attempt.

    Under `--ipc=host` a new segment may be a neighbour's: ours are those we saw ours hold.
    """

    def __init__(self, endpoint: Endpoint | None, *, late: bool = False) -> None:
        """Notes the segments that are there before the attempt, unless it is `late`."""
        self._endpoint = endpoint
        self._before = set() if late else _segments()
        self._ours: set[Segment] = set()
        self._first_seen: dict[Segment, float] = {}

    def look(self, members: Callable[[], set[int]], *, only_fresh: bool = False) -> None:
        now = time.monotonic()
        unclaimed = _segments() - self._before - self._ours
        self._first_seen = {segment: self._first_seen.get(segment, now) for segment in unclaimed}
        newest = max(self._first_seen.values(), default=-math.inf)
        if not unclaimed or (only_fresh and now - newest > _FRESH_S):
            return
        held = {file for pid in members() for file in _held_by(pid)}
        self._ours |= {segment for segment in unclaimed if segment[1:] in held}

    def remove(self, named: Collection[str] = ()) -> None:
        """Removes the attempt's segments, and its socket file.

        `named` are those that the engine's own errors name: it may never have mapped them.
        """
        new = _segments() - self._before
        paths = [_SHM / seen[0] for seen in new if seen in self._ours or seen[0] in named]
        # vLLM never removes its socket file, and then cannot bind it again.
        endpoint = self._endpoint
        with contextlib.suppress(OSError):
            path = Path(endpoint.uds) if endpoint and endpoint.uds else None
            if endpoint and path and path.is_socket() and not accepts(endpoint):
                paths.append(path)
        for path in paths:
            with contextlib.suppress(OSError):
                path.unlink()


def _held_by(pid: int) -> Iterator[tuple[int, int]]:
    """The device and inode of each segment that a process holds.

    On a private tmpfs the same inode is another file.
    """
    with contextlib.suppress(OSError):
        for major, minor, inode in _MAPPING.findall(Path(f"/proc/{pid}/maps").read_bytes()):
            yield os.makedev(int(major, 16), int(minor, 16)), int(inode)
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if link.readlink().parent == _SHM:
                    info = link.stat()
                    yield info.st_dev, info.st_ino


def _segments() -> set[Segment]:
    try:
        device = _SHM.stat().st_dev
        with os.scandir(_SHM) as entries:
            return {
                (entry.name, device, entry.inode())
                for entry in entries
                if entry.name.startswith(SEGMENT_PREFIXES)
            }
    except OSError:
        return set()

"""Tells a hang while the ranks connect from a start that is only slow."""

import re
import time
from collections.abc import Callable

from vllm_up._supervisor.tree import read_proc, stat_fields
from vllm_up._units import MIB

_LOOK_EVERY_S = 1.0
# Less than this is a process that polls or logs, not one that loads, downloads or builds.
_WORK_BYTES = 4 * MIB
_PAGE_BYTES = 4096
_TRAFFIC = re.compile(rb"^(?:rchar|wchar|read_bytes): (\d+)", re.MULTILINE)


class Activity:
    """Hung ranks spin, so CPU time says nothing. Ranks at work move data or start processes."""

    def __init__(self, members: Callable[[], set[int]]) -> None:
        self._members = members
        self._since = time.monotonic()
        self._work: dict[int, int] = {}

    def idle_s(self) -> float:
        now, work = time.monotonic(), {pid: _moved_bytes(pid) for pid in self._members()}
        moved = sum(abs(size - self._work.get(pid, 0)) for pid, size in work.items())
        if work.keys() - self._work.keys() or moved > _WORK_BYTES:
            self._since, self._work = now, work
        return now - self._since


class Stall:
    def __init__(self, timeout_s: float, members: Callable[[], set[int]]) -> None:
        self._timeout_s, self._members = timeout_s, members
        self._activity: Activity | None = None
        self._next_look = 0.0

    def has_lasted(self, *, connecting: bool) -> bool:
        if not connecting or time.monotonic() < self._next_look:
            return False
        self._activity = self._activity or Activity(self._members)
        left_s = self._timeout_s - self._activity.idle_s()
        self._next_look = time.monotonic() + min(_LOOK_EVERY_S, left_s)
        return left_s <= 0


def _moved_bytes(pid: int) -> int:
    """What a process has read, written and holds in RAM."""
    fields = stat_fields(pid)
    moved = int(fields[21]) * _PAGE_BYTES if len(fields) > 21 else 0
    return moved + sum(map(int, _TRAFFIC.findall(read_proc(pid, "io"))))

"""Tells an engine that has stopped getting anywhere from one that is only slow."""

import os
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from vllm_up._process.tree import read_proc, stat_fields
from vllm_up._units import MIB

COMPILERS = frozenset(b"ninja nvcc cicc ptxas cc1 cc1plus gcc g++ hipcc clang clang++".split())
_LOOK_EVERY_S = 0.25
# Callers look at least once a second, so in a longer gap the launcher itself was suspended.
_LONGEST_GAP_S = 1.5
# Less than this is a process that polls or logs, not one that loads, downloads or builds.
_WORK_BYTES = 4 * MIB
_WORK_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_TRAFFIC = re.compile(rb"^(?:rchar|wchar|read_bytes): (\d+)", re.MULTILINE)


class Work(NamedTuple):
    # What a process has read, written and holds in RAM, and its CPU time.
    moved_bytes: int
    ticks: int


class Activity:
    """Measures how long an attempt's processes have done no work.

    Ranks at work move data or start processes. Hung ones spin, so CPU time is only a hint.
    """

    def __init__(
        self,
        members: Callable[[], set[int]],
        was_held_up: Callable[[float], bool],
        *,
        counts_cpu: bool = False,
    ) -> None:
        self._members, self._was_held_up, self._counts_cpu = members, was_held_up, counts_cpu
        self._looked_at, self._idle_s = 0.0, 0.0
        self._work: dict[int, Work] = {}

    def idle_s(self) -> float:
        """The time since the last sign of work.

        Time in which the engine or the launcher was suspended does not count.
        """
        if (gap_s := time.monotonic() - self._looked_at) < _LOOK_EVERY_S:
            return self._idle_s
        work = read_work(self._members())
        pairs = [(self._work.get(pid, now), now) for pid, now in work.items()]
        moved = sum(max(0, now.moved_bytes - before.moved_bytes) for before, now in pairs)
        ticks = sum(max(0, now.ticks - before.ticks) for before, now in pairs)
        computes = self._counts_cpu and ticks > _WORK_TICKS
        is_at_work = work.keys() - self._work.keys() or moved > _WORK_BYTES or computes
        # An engine whose output nobody takes cannot get anywhere.
        if is_at_work or self._was_held_up(self._looked_at):
            self._idle_s, self._work = 0, work
        elif gap_s < _LONGEST_GAP_S and all(stat_fields(pid)[:1] != [b"T"] for pid in work):
            self._idle_s += gap_s
        self._looked_at = time.monotonic()
        return self._idle_s


def read_work(pids: set[int]) -> dict[int, Work]:
    return {pid: _work(pid, fields) for pid in pids if len(fields := stat_fields(pid)) > 21}


def _work(pid: int, fields: list[bytes]) -> Work:
    traffic = sum(map(int, _TRAFFIC.findall(read_proc(pid, "io"))))
    return Work(int(fields[21]) * _PAGE_BYTES + traffic, int(fields[11]) + int(fields[12]))

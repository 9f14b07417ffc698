"""Tells an engine that has stopped getting anywhere from one that is only slow."""

import math
import os
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from vllm_up._process.tree import read_proc, runs_any, stat_fields, trackers
from vllm_up._units import MIB

COMPILERS = frozenset(b"ninja nvcc cicc ptxas cc1 cc1plus gcc g++ hipcc clang clang++".split())
_LOOK_EVERY_S = 0.25
# Callers look at least once a second, so in a longer gap the launcher itself was suspended.
_LONGEST_GAP_S = 1.5
# Less than this is a process that polls or logs, not one that loads, downloads or builds.
_WORK_BYTES, _WORK_CPU_S = 4 * MIB, 1
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_TRAFFIC = re.compile(rb"^(?:rchar|wchar|read_bytes): (\d+)", re.MULTILINE)

# A process that builds kernels or loads weights moves more. Requests that queue up move less.
_WORK_BYTES_PER_S = MIB
# The share of a CPU that an engine takes when it computes, and an API server when it is not idle.
_ENGINE_SHARE, _SERVER_SHARE = 0.1, 0.03
_READ_BYTES = re.compile(rb"^rchar: (\d+)", re.MULTILINE)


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
        work = _read_work(self._members())
        pairs = [(self._work.get(pid, now), now) for pid, now in work.items()]
        moved = sum(max(0, now.moved_bytes - before.moved_bytes) for before, now in pairs)
        ticks = sum(max(0, now.ticks - before.ticks) for before, now in pairs)
        computes = self._counts_cpu and ticks > _WORK_CPU_S * _TICKS_PER_S
        is_at_work = work.keys() - self._work.keys() or moved > _WORK_BYTES or computes
        # An engine whose output nobody takes cannot get anywhere.
        if is_at_work or self._was_held_up(self._looked_at):
            self._idle_s, self._work = 0, work
        elif gap_s < _LONGEST_GAP_S and all(stat_fields(pid)[:1] != [b"T"] for pid in work):
            self._idle_s += gap_s
        self._looked_at = time.monotonic()
        return self._idle_s


def _read_work(pids: set[int]) -> dict[int, Work]:
    return {pid: _work(pid, fields) for pid in pids if len(fields := stat_fields(pid)) > 21}


def _work(pid: int, fields: list[bytes]) -> Work:
    traffic = sum(map(int, _TRAFFIC.findall(read_proc(pid, "io"))))
    return Work(int(fields[21]) * _PAGE_BYTES + traffic, int(fields[11]) + int(fields[12]))


class Processes:
    """What a server's processes do, which can excuse its silence, or show that it drains."""

    def __init__(self, server_pid: int, members: Callable[[], set[int]]) -> None:
        self._server_pid, self._members = server_pid, members
        self._all: set[int] = set()
        self._servers = {server_pid}
        self._work: dict[int, Work] = {}
        self._measured_at = -math.inf

    def find(self) -> None:
        """Lists the processes anew. That is too dear for each round of an idle server."""
        members = self._members()
        self._all = members - trackers(members)
        titled = {pid for pid in self._all if b"::APIServer" in read_proc(pid)}
        self._servers = titled | {self._server_pid}

    def stopped(self) -> frozenset[int] | None:
        """The processes that a signal has stopped.

        None where all are, or one is in a debugger: whoever did that will let them go on.
        """
        states = {pid: fields[0] for pid in self._all if (fields := stat_fields(pid))}
        if set(states.values()) == {b"T"} or b"t" in states.values():
            return None
        return frozenset(pid for pid, state in states.items() if state == b"T")

    def read_by_servers(self) -> int | None:
        """A count of bytes that each output of the engine adds to, if there is one."""
        # The Rust front end takes them in by calls that the kernel does not count.
        if runs_any(self._all, frozenset([b"vllm-rs"])):
            return None
        counts = [_READ_BYTES.search(read_proc(pid, "io")) for pid in self._servers]
        return sum(int(count[1]) for count in counts if count) or None

    def forget_work(self) -> None:
        self._work = {}

    def are_at_work(self, *, counts_engine_cpu: bool, counts_server_cpu: bool) -> bool:
        """Whether any has worked since the last call.

        An API server's work counts only where it is the silent one.
        """
        engine = (self._all - self._servers) or self._servers
        shares = dict.fromkeys(engine, _ENGINE_SHARE if counts_engine_cpu else math.inf)
        if counts_server_cpu:
            shares |= dict.fromkeys(self._servers, _SERVER_SHARE)
        before, self._work = self._work, _read_work(set(shares))
        then, self._measured_at = self._measured_at, time.monotonic()
        passed_s = self._measured_at - then
        if runs_any(engine, COMPILERS):
            return True
        if before and (self._work.keys() & engine) - before.keys():
            return True
        return any(
            moved - before[pid].moved_bytes > _WORK_BYTES_PER_S * passed_s
            or ticks - before[pid].ticks > shares[pid] * _TICKS_PER_S * passed_s
            for pid, (moved, ticks) in self._work.items()
            if pid in before
        )

"""What a server's processes do, which can excuse its silence, or show that it drains."""

import math
import os
import re
import time
from collections.abc import Callable

from vllm_up._process import tree
from vllm_up._process.stall import COMPILERS, Work, read_work
from vllm_up._units import MIB

# A process that builds kernels or loads weights moves more. Requests that queue up move less.
_WORK_BYTES_PER_S = MIB
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
# The share of a CPU that an engine takes when it computes, and an API server when it is not idle.
_ENGINE_SHARE, _SERVER_SHARE = 0.1, 0.03
_READ_BYTES = re.compile(rb"^rchar: (\d+)", re.MULTILINE)


class Processes:
    def __init__(self, server_pid: int, members: Callable[[], set[int]]) -> None:
        self._server_pid, self._members = server_pid, members
        self._all: set[int] = set()
        self._servers = {server_pid}
        self._work: dict[int, Work] = {}
        self._measured_at = -math.inf

    def find(self) -> None:
        """Lists the processes anew. That is too dear for each round of an idle server."""
        members = self._members()
        self._all = members - tree.trackers(members)
        titled = {pid for pid in self._all if b"::APIServer" in tree.read_proc(pid)}
        self._servers = titled | {self._server_pid}

    def stopped(self) -> frozenset[int] | None:
        """The processes that a signal has stopped.

        None where all are, or one is in a debugger: whoever did that will let them go on.
        """
        states = {pid: fields[0] for pid in self._all if (fields := tree.stat_fields(pid))}
        if set(states.values()) == {b"T"} or b"t" in states.values():
            return None
        return frozenset(pid for pid, state in states.items() if state == b"T")

    def read_by_servers(self) -> int | None:
        """A count of bytes that each output of the engine adds to, if there is one."""
        # The Rust front end takes them in by calls that the kernel does not count.
        if tree.runs_any(self._all, frozenset([b"vllm-rs"])):
            return None
        counts = [_READ_BYTES.search(tree.read_proc(pid, "io")) for pid in self._servers]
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
        before, self._work = self._work, read_work(set(shares))
        then, self._measured_at = self._measured_at, time.monotonic()
        passed_s = self._measured_at - then
        if tree.runs_any(engine, COMPILERS):
            return True
        if before and (self._work.keys() & engine) - before.keys():
            return True
        return any(
            moved - before[pid].moved_bytes > _WORK_BYTES_PER_S * passed_s
            or ticks - before[pid].ticks > shares[pid] * _TICKS_PER_S * passed_s
            for pid, (moved, ticks) in self._work.items()
            if pid in before
        )

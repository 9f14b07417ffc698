"""Finds a serving engine that has hung. A false kill is worse than a missed hang."""

import math
import os
import threading
import time
from collections.abc import Callable

from vllm_up._policy.events import Suspected
from vllm_up._situation import Failure
from vllm_up._situation.watch import Watch
from vllm_up._supervisor import tree
from vllm_up._supervisor.progress import Progress, Sign
from vllm_up._supervisor.stall import COMPILERS, read_work
from vllm_up._units import MIB

# A process that builds kernels or loads weights moves more. Requests that queue up move less.
_WORK_BYTES_PER_S = MIB
_WORK_TICKS_PER_S = os.sysconf("SC_CLK_TCK") / 10


class Watchdog:
    """It works in rounds, on a thread of its own."""

    def __init__(
        self,
        watch: Watch,
        api_key: str | None,
        members: Callable[[], set[int]],
        wake: Callable[[], None],
    ) -> None:
        self.suspicion = Suspected()
        # What it saw, once the time is up.
        self.verdict: Failure | None = None
        self._watch, self._progress = watch, Progress(watch, api_key)
        self._members, self._wake = members, wake
        self._cancelled = threading.Event()

    def start(self, server_pid: int) -> None:
        threading.Thread(target=self._keep_watch, args=(server_pid,), daemon=True).start()

    def cancel(self) -> None:
        self._cancelled.set()

    def _keep_watch(self, server_pid: int) -> None:
        watch, processes = self._watch, _Processes(server_pid, self._members)
        looked_at, still_s, first = time.monotonic(), 0.0, None
        self._progress.note_nodes()
        while not self._cancelled.wait(max(0, looked_at + watch.round_s - time.monotonic())):
            before, looked_at = looked_at, time.monotonic()
            sign = processes.weigh(self._progress.look(), counts_cpu=watch.counts_cpu)
            # Any more than a round with all its questions can take, the launcher was suspended.
            passed_s = min(looked_at - before, 2 * watch.round_s + 2)
            still_s = still_s + passed_s if first and sign.is_bad else 0
            first = (first or sign) if sign.is_bad else None
            now = Suspected()
            if first and still_s >= watch.suspect_s:
                now = Suspected(first.name.lower(), first.value, watch.timeout_s - still_s)
            # A closed connection is no matter of patience.
            if still_s >= watch.timeout_s or (still_s and sign is Sign.NODE_LOST):
                cause = "node_lost" if sign is Sign.NODE_LOST else "hang"
                self.verdict = Failure(cause, (f"for {still_s:.0f} s, {sign.value}",))
                self.cancel()
            if now.sign != self.suspicion.sign or self.verdict:
                self.suspicion = now
                self._wake()


class _Processes:
    """What vLLM's processes do can excuse its silence, or show a hang that its metrics hide."""

    def __init__(self, server_pid: int, members: Callable[[], set[int]]) -> None:
        self._server_pid, self._members = server_pid, members
        self._ranks = self._find()
        self._work: dict[int, tuple[int, int]] = {}
        self._measured_at = -math.inf

    def weigh(self, sign: Sign, *, counts_cpu: bool) -> Sign:
        if sign in (Sign.WELL, Sign.NODE_LOST):
            self._work = {}
            return sign
        # A search of all processes is too dear for each round of an idle server.
        self._ranks = self._find() if sign.is_bad else self._ranks
        states = {b"".join(tree.stat_fields(pid)[:1]) for pid in self._ranks} - {b""}
        # Whoever has stopped them all, or one in a debugger, means to let them go on.
        if states == {b"T"} or b"t" in states:
            return Sign.UNKNOWN
        if b"T" in states:
            return Sign.STOPPED_PROCESS
        if not sign.is_bad:
            self._work = {}
            return sign
        # An API server that is too busy to answer is at work. Else only the engine's work counts.
        server = {self._server_pid}
        engine = (self._ranks - server) or server
        computing = (engine if counts_cpu else set()) | (
            server if sign is Sign.NO_ANSWER else set()
        )
        return Sign.UNKNOWN if self._are_at_work(engine | computing, computing) else sign

    def _are_at_work(self, pids: set[int], computing: set[int]) -> bool:
        before, self._work = self._work, read_work(pids)
        then, self._measured_at = self._measured_at, time.monotonic()
        passed_s = self._measured_at - then
        gains = {
            pid: [new - old for new, old in zip(now, before[pid], strict=True)]
            for pid, now in self._work.items()
            if pid in before
        }
        return (
            tree.runs_any(pids, COMPILERS)
            or bool(before and self._work.keys() - before.keys())
            or any(moved > _WORK_BYTES_PER_S * passed_s for moved, _ticks in gains.values())
            or any(gains[pid][1] > _WORK_TICKS_PER_S * passed_s for pid in computing & gains.keys())
        )

    def _find(self) -> set[int]:
        members = self._members()
        return members - tree.trackers(members)

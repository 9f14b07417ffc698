"""Finds a serving engine that has hung. A false kill is worse than a missed hang."""

import math
import threading
import time
from collections.abc import Callable

from vllm_up._logs.events import Suspected
from vllm_up._process.endpoint import has_unsent_output
from vllm_up._process.progress import LEAST_TIMEOUT_S, Progress, Sign
from vllm_up._process.question import FEATURE
from vllm_up._process.stall import Processes
from vllm_up._situation import Cause, Failure
from vllm_up._situation.watch import Watch
from vllm_up._threads import contained, start_thread

_DRAIN_ROUND_S = 1.0
# A server reads a little as it begins to stop, whether its engine has hung or not.
_BEGINS_TO_STOP_S = 2.0
# ZeroMQ wakes a server by an eventfd, of which a read has this size. A signal adds a single byte.
_OUTPUT_BYTES = 8
# After a repeated stop, a server of which a part is stopped gets no longer than this.
_STOPPED_PATIENCE_S = 5.0


class Watchdog:
    """Looks at the engine in rounds, on a thread of its own, until it is cancelled."""

    def __init__(
        self,
        watch: Watch,
        api_key: str | None,
        members: Callable[[], set[int]],
        was_held_up: Callable[[float], bool],
        wake: Callable[[], None],
    ) -> None:
        """`was_held_up` says whether vLLM's output has had to wait for a reader since some time."""
        self.suspicion = Suspected()
        # The hang that it has found, from when the time is up until the engine goes on.
        self.hang: Failure | None = None
        self._watch, self._progress = watch, Progress(watch, api_key)
        self._members, self._was_held_up, self._wake = members, was_held_up, wake
        self._has_started = self._is_cancelled = self._is_urged = False
        self._nudge = threading.Event()
        self._stop_began = math.inf
        self._read_bytes: int | None = None
        # The first sign of the present silence, and how long that has lasted.
        self._first, self._still_s = Sign.NONE, 0.0

    def start(self, server_pid: int) -> None:
        if not self._has_started:
            self._has_started = True
            start_thread(FEATURE, lambda: self._keep_watch(Processes(server_pid, self._members)))

    def note_stop(self) -> None:
        """Notes a stop. After a second one, the server is ended as soon as a hang is suspected."""
        self._is_urged = self._stop_began < math.inf
        self._stop_began = min(self._stop_began, time.monotonic())
        self._progress.drop_question()
        self._nudge.set()
        if self._is_urged and (suspicion := self.suspicion).sign:
            self.hang = Failure(Cause.HANG, (suspicion.seen,))

    def cancel(self) -> None:
        self._is_cancelled = True
        self._progress.drop_question()
        self._nudge.set()

    @property
    def _is_stopping(self) -> bool:
        return self._stop_began < math.inf

    def _keep_watch(self, processes: Processes) -> None:
        watch, looked_at = self._watch, time.monotonic()
        with contained(FEATURE):
            self._progress.begin()
            processes.find()
        while True:
            round_s = min(watch.round_s, _DRAIN_ROUND_S) if self._is_stopping else watch.round_s
            was_nudged = self._nudge.wait(max(0, looked_at + round_s - time.monotonic()))
            self._nudge.clear()
            if self._is_cancelled:
                break
            if was_nudged:
                continue
            before, looked_at, sign = looked_at, time.monotonic(), Sign.NONE
            with contained(FEATURE):
                sign = self._look(processes, since=before)
            passed_s = looked_at - before
            # No round takes this long with all its questions, so the launcher was suspended.
            was_suspended = passed_s > 2 * max(watch.round_s, LEAST_TIMEOUT_S) + 2
            self._judge(sign, 0 if was_suspended else min(passed_s, 2 * watch.round_s + 2))
        self._progress.drop_question()

    def _look(self, processes: Processes, since: float) -> Sign:
        if self._first is not Sign.NONE or self._is_stopping:
            processes.find()
        if (stopped := processes.stopped()) is None:
            return Sign.NONE
        sign = Sign.NONE if self._is_stopping else self._progress.look(stopped)
        # The stop may also have come during that look, and have cut its question short.
        if self._is_stopping:
            sign = self._look_at_drain(processes, has_stopped_part=bool(stopped))
        if sign in (Sign.NONE, Sign.NODE_LOST, Sign.STOPPED_PROCESS):
            processes.forget_work()
            return sign
        if self._first is Sign.NONE:
            processes.find()
        # Without statistics, an engine sends nothing during a long prefill.
        is_unseen = self._is_stopping and bool(self._watch.no_gauges)
        is_at_work = processes.are_at_work(
            counts_engine_cpu=self._watch.counts_cpu or is_unseen,
            counts_server_cpu=sign in (Sign.NO_ANSWER, Sign.NO_EXIT),
        )
        return Sign.NONE if is_at_work or self._was_held_up(since) else sign

    def _look_at_drain(self, processes: Processes, *, has_stopped_part: bool) -> Sign:
        """Looks at a server that drains. It takes no question: the stop is what it must answer."""
        self._progress.drop_question()
        before, self._read_bytes = self._read_bytes, processes.read_by_servers()
        has_begun = time.monotonic() - self._stop_began > _BEGINS_TO_STOP_S + _DRAIN_ROUND_S
        if has_begun and before and (self._read_bytes or 0) - before >= _OUTPUT_BYTES:
            return Sign.NONE
        if not has_begun and self._first is Sign.NONE:
            return Sign.NONE
        if has_stopped_part:
            return Sign.STOPPED_PROCESS
        if self._first not in (Sign.NONE, Sign.STOPPED_PROCESS, Sign.NODE_LOST, Sign.NO_EXIT):
            return Sign.NO_EXIT
        port = self._watch.drain_port
        # The engine may have finished long ago, while the server waits for a slow client.
        if not (port and self._read_bytes) or has_unsent_output(port):
            return Sign.NONE
        return Sign.NO_EXIT

    def _judge(self, sign: Sign, passed_s: float) -> None:
        watch = self._watch
        if sign is Sign.NONE or self._first is Sign.NONE:
            self._first, self._still_s = sign, 0
            self.hang = None if sign is Sign.NONE else self.hang
        else:
            self._still_s += passed_s
        first, still_s, now = self._first, self._still_s, Suspected()
        if still_s >= watch.suspect_s:
            now = Suspected(first.name.lower(), first.value, watch.timeout_s - still_s)
        if still_s and still_s >= self._patience_s(sign):
            cause = Cause.NODE_LOST if sign is Sign.NODE_LOST else Cause.HANG
            self.hang = Failure(cause, (f"for {still_s:.0f} s, {sign.value}",))
        if now.sign != self.suspicion.sign or self.hang:
            self.suspicion = now
            self._wake()

    def _patience_s(self, sign: Sign) -> float:
        # A closed connection is no matter of patience.
        if sign is Sign.NODE_LOST:
            return 0
        if not self._is_urged:
            return self._watch.timeout_s
        if sign is Sign.STOPPED_PROCESS:
            return min(self._watch.suspect_s, _STOPPED_PATIENCE_S)
        return self._watch.suspect_s

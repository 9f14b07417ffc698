"""Ends an engine before it takes the last of a host's memory, which would hang the host."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from vllm_up._machine.host import read_ram
from vllm_up._situation.floor import GuardLimits
from vllm_up._units import GIB, show_bytes

# Memory has been seen to fall by 4.4 GiB a second.
_START_POLL_S = 0.04
_STRICT_POLL_S, _SERVING_POLL_S = 0.1, 1.0
# A fall is measured over this long, and is too steep if it would reach the floor within that.
_WINDOW_S, _HORIZON_S = 0.5, 1.0
# This many of its largest drops are taken for single allocations, such as the cache and the graphs.
_STEPS = 2
# A warning is repeated only after memory has been this far above the floor.
_RECOVERED = 1.5


class Trend:
    """Judges readings of available memory. Pure."""

    def __init__(self, limits: GuardLimits) -> None:
        self._limits = limits
        self._recent: deque[tuple[float, float]] = deque()

    def danger(self, now_s: float, available_bytes: int) -> str | None:
        floor, recent = self._limits.floor_bytes, self._recent
        if available_bytes <= floor:
            left = show_bytes(available_bytes)
            return f"only {left} was available; the floor is {show_bytes(floor)}"
        recent.append((now_s, min(available_bytes, self._limits.planned_bytes)))
        while now_s - recent[0][0] > _WINDOW_S:
            recent.popleft()
        drops = sorted(earlier[1] - later[1] for earlier, later in itertools.pairwise(recent))
        lasting_rate = sum(drops[:-_STEPS]) / _WINDOW_S
        if available_bytes - lasting_rate * _HORIZON_S <= floor:
            rate = sum(drops) / _WINDOW_S
            return (
                f"{show_bytes(available_bytes)} was available, less than planned, and falling by "
                f"{rate / GIB:.1f} GiB a second towards the floor of {show_bytes(floor)}"
            )
        return None


class Guard:
    """It has a thread of its own, so that nothing the main loop waits for can delay it."""

    def __init__(
        self,
        limits: GuardLimits,
        end_engine: Callable[[], None],
        warn: Callable[[str], None],
        may_end: Callable[[], bool],
    ) -> None:
        # Why it ended the engine, once it has.
        self.reason: str | None = None
        self._serving, self._mutex = False, threading.Lock()
        self._limits, self._end_engine, self._warn = limits, end_engine, warn
        self._may_end, self._cancelled = may_end, threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()

    def admit(self) -> bool:
        """Takes the start for finished, unless the guard has just ended it."""
        with self._mutex:
            self._serving = self.reason is None
        return self._serving

    def cancel(self) -> None:
        self._cancelled.set()

    def _watch(self) -> None:
        limits, fall, warned = self._limits, Trend(self._limits), False
        serving_poll_s = _STRICT_POLL_S if limits.strict else _SERVING_POLL_S
        while not self._cancelled.wait(serving_poll_s if self._serving else _START_POLL_S):
            if (ram := read_ram(Path("/"))) is None:
                continue
            available = ram.available_bytes
            low = available <= limits.floor_bytes
            with self._mutex:
                if not self._serving or (low and limits.strict):
                    danger = fall.danger(time.monotonic(), available)
                    self.reason = danger if danger and (limits.strict or self._may_end()) else None
            if self.reason:
                self._end_engine()
                return
            if low and not warned:
                self._warn(
                    f"only {show_bytes(available)} of memory is available, and the host may "
                    "hang if it runs out; raise --up-reserve, or set --up-memory-floor"
                )
            warned = low or (warned and available < _RECOVERED * limits.floor_bytes)

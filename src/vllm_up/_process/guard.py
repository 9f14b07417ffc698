"""Ends an engine before it takes the last of a host's memory, which would hang the host."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from vllm_up._machine.host import read_ram
from vllm_up._memory.budget import read_budget
from vllm_up._memory.floor import floor_bytes, reserve_bytes
from vllm_up._situation import Plan, Situation
from vllm_up._threads import contained, start_thread
from vllm_up._units import GIB, show_bytes

_FEATURE = "the memory guard"
# Memory has been seen to fall by 4.4 GiB a second.
_START_POLL_S = 0.04
_STRICT_POLL_S, _SERVING_POLL_S = 0.1, 1.0
# A fall is measured over this long, and is too steep if it would reach the floor within that.
_WINDOW_S, _HORIZON_S = 0.5, 1.0
# This many of its largest drops are taken for single allocations, such as the cache and the graphs.
_STEPS = 2
# A warning is repeated only after memory has been this far above the floor.
_RECOVERED = 1.5


@dataclass(frozen=True)
class GuardLimits:
    floor_bytes: int
    # What the plan leaves available. A fall down to here is the plan at work, however steep.
    planned_bytes: float
    # The floor ends a server too, not only a start.
    strict: bool


def memory_limits(situation: Situation, plan: Plan) -> GuardLimits | None:
    ram, budget, floor = situation.machine.ram, read_budget(situation), floor_bytes(situation)
    strict = situation.request.options.floor_bytes is not None
    if not floor or ram is None or budget is None:
        return None
    fraction = situation.fraction(plan)
    left = ram.available_bytes - fraction * ram.total_bytes - budget.allowance_bytes
    # The fraction does not tell what a cache of a given size leaves.
    planned = max(0 if situation.cache_is_fixed else left, reserve_bytes(situation)[1], 1.5 * floor)
    return GuardLimits(floor, planned, strict)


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
    """Watches memory on a thread of its own, so that nothing in the main loop can delay it."""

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
        self._trend, self._has_warned = Trend(limits), False

    def start(self) -> None:
        start_thread(_FEATURE, self._watch)

    def expect(self, limits: GuardLimits) -> None:
        """Takes the limits of a changed plan, which say how far memory is meant to fall."""
        with self._mutex:
            self._limits, self._trend = limits, Trend(limits)

    def admit(self) -> bool:
        """Takes the start for finished, unless the guard has just ended it."""
        with self._mutex:
            self._serving = self.reason is None
        return self._serving

    def cancel(self) -> None:
        self._cancelled.set()

    def _watch(self) -> None:
        serving_poll_s = _STRICT_POLL_S if self._limits.strict else _SERVING_POLL_S
        while not self.reason:
            if self._cancelled.wait(serving_poll_s if self._serving else _START_POLL_S):
                return
            with contained(_FEATURE):
                if ram := read_ram(Path("/")):
                    self._judge(ram.available_bytes)
        self._end_engine()

    def _judge(self, available: int) -> None:
        limits = self._limits
        low = available <= limits.floor_bytes
        with self._mutex:
            if not self._serving or (low and limits.strict):
                danger = self._trend.danger(time.monotonic(), available)
                self.reason = danger if danger and (limits.strict or self._may_end()) else None
        is_news = low and not self._has_warned and not self.reason
        is_near = available < _RECOVERED * limits.floor_bytes
        self._has_warned = low or (self._has_warned and is_near)
        if is_news:
            self._warn(
                f"only {show_bytes(available)} of memory is available, and the host may "
                "hang if it runs out; raise --up-reserve, or set --up-memory-floor"
            )

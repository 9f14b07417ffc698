"""Splits a saved log into its starts, whether its newest line comes first or last."""

from collections import deque
from collections.abc import Iterable

from vllm_up._logs.log import LogSummary, Meaning
from vllm_up._logs.markers import PHASES, Marker, Phase
from vllm_up._logs.reader import LogReader
from vllm_up._logs.scan import Hit

MAX_STARTS = 20
# Where the newest line comes first, the last start is at the top. This much of the top is kept.
_MAX_HEAD_HITS = 20_000
_MAX_HEAD_CHARS = 4 << 20
_ENGINE = Phase("engine")
# All the times of a log outweigh one phase or traceback, but not two.
_WEIGHT_OF_TIMES = 1.5


def split_starts(hits: Iterable[Hit[Meaning]]) -> list[LogSummary]:
    """The last starts among the hits of a log, oldest first."""
    starts, order = _Starts(), _Order()
    head: list[Hit[Meaning]] = []
    head_chars = 0
    for hit in hits:
        starts.take(hit)
        order.take(hit)
        if len(head) < _MAX_HEAD_HITS and head_chars < _MAX_HEAD_CHARS:
            head.append(hit)
            head_chars += sum(map(len, hit.lines))
    if order.newest_first:
        starts = _Starts()
        # The sort is stable, so the hits of one line keep their order.
        for hit in sorted(head, key=lambda hit: -hit.number):
            starts.take(hit)
    return starts.summaries()


class _Starts:
    def __init__(self) -> None:
        self._ended: deque[LogSummary] = deque(maxlen=MAX_STARTS)
        self._reader = LogReader()
        # The hits that follow the final error, and may be only stragglers of the same start.
        self._after_final_error = False

    def take(self, hit: Hit[Meaning]) -> None:
        if self._begins_another(hit):
            self._end()
            self._after_final_error = False
        if hit.meaning is Marker.LAUNCHER_SAID and self._after_final_error and self._ended:
            # The launcher speaks after vLLM, of the same start.
            self._reader.summary = self._ended.pop()
            self._after_final_error = False
        self._reader.take(hit)
        if hit.meaning is Marker.FINAL_ERROR and self._reader.summary.named:
            self._end()
            self._after_final_error = True

    def summaries(self) -> list[LogSummary]:
        self._end()
        return list(self._ended)

    def _begins_another(self, hit: Hit[Meaning]) -> bool:
        summary, meaning = self._reader.summary, hit.meaning
        ended = bool(summary.named or summary.fatal or summary.served or summary.stopped)
        if meaning is Marker.BEGIN:
            return (
                self._after_final_error
                or ended
                or summary.core_began
                or bool(summary.launcher_said)
            )
        if not isinstance(meaning, Phase) or meaning.name not in PHASES[:4]:
            return False
        # Each rank announces its phases, and one may be late.
        goes_back = summary.phase in PHASES[PHASES.index(meaning.name) + 1 :]
        if meaning != _ENGINE:
            # A server may load weights again, or open a group of NCCL's for a trainer.
            is_serving = summary.served and not (summary.fatal or summary.stopped)
            return ended and goes_back and not is_serving
        is_late = hit.process and summary.phase in PHASES[:3]
        return not is_late and (self._after_final_error or ended or summary.core_began)

    def _end(self) -> None:
        summary = self._reader.summary
        if not self._after_final_error or summary.named or summary.served:
            self._ended.append(summary)
        self._reader = LogReader()


class _Order:
    """Counts the evidence for each direction: times, phases and tracebacks."""

    def __init__(self) -> None:
        # Each is the steps that go backwards, less those that go forwards.
        self._backwards = self._times_backwards = 0
        self._time = b""
        self._phase: int | None = None

    @property
    def newest_first(self) -> bool:
        # A clock wraps or jumps as often as it likes, so all the times together get one say.
        if self._times_backwards > 0:
            return self._backwards + _WEIGHT_OF_TIMES > 0
        if self._times_backwards < 0:
            return self._backwards - _WEIGHT_OF_TIMES > 0
        return self._backwards > 0

    def take(self, hit: Hit[Meaning]) -> None:
        if hit.meaning is Marker.BACKWARDS:
            self._backwards += 1
        elif hit.meaning is Marker.FORWARDS:
            self._backwards -= 1
        elif isinstance(hit.meaning, Phase):
            self._see_phase(PHASES.index(hit.meaning.name))
        if hit.time:
            self._see_time(hit.time)

    def _see_phase(self, phase: int) -> None:
        # A new start leads back to the first phase, and a reversed one away from it.
        if self._phase is not None and phase != self._phase:
            self._backwards += 1 if phase < self._phase else -1
        self._phase = phase

    def _see_time(self, time: bytes) -> None:
        # Times of different lengths come from different clocks.
        if len(time) == len(self._time) and time != self._time:
            self._times_backwards += 1 if time < self._time else -1
        self._time = time

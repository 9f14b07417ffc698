"""Reads a log that someone saved: in any encoding, in either order, of any number of starts."""

import codecs
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from vllm_up._engine.log import LogReader, Meaning, Reading
from vllm_up._engine.marks import PHASES, Mark, Phase
from vllm_up._engine.scan import Hit, Rule, Scanner

MAX_STARTS = 20
# Where the newest line comes first, the last start is at the top. This much of the top is kept.
_MAX_HEAD_HITS = 20_000
_MAX_HEAD_CHARS = 4 << 20
_ENGINE = Phase("engine")


def read_starts(chunks: Iterable[bytes], rules: Sequence[Rule[Meaning]]) -> list[Reading]:
    """The last starts in a log, oldest first."""
    scanner, starts, order = Scanner(rules), _Starts(), _Order()
    head: list[Hit[Meaning]] = []
    head_chars = 0
    for chunk in itertools.chain(filter(None, _as_utf8(iter(chunks))), [b""]):
        for hit in scanner.feed(chunk):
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
    return starts.readings()


def _as_utf8(chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = b""
    while len(first) < len(codecs.BOM_UTF16) and (chunk := next(chunks, None)) is not None:
        first += chunk
    chunks = itertools.chain([first], chunks)
    # PowerShell's `>` writes UTF-16.
    if not first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return chunks
    return codecs.iterencode(codecs.iterdecode(chunks, "utf-16", "replace"), "utf-8")


class _Starts:
    def __init__(self) -> None:
        self._ended: deque[Reading] = deque(maxlen=MAX_STARTS)
        self._reader = LogReader()
        # The hits that follow last words, and may be no more than stragglers of the same start.
        self._after_last_words = False

    def take(self, hit: Hit[Meaning]) -> None:
        if self._begins_another(hit):
            self._end()
            self._after_last_words = False
        if hit.meaning is Mark.VERDICT and self._after_last_words and self._ended:
            # The launcher speaks after vLLM, of the same start.
            self._reader.reading = self._ended.pop()
            self._after_last_words = False
        self._reader.take(hit)
        if hit.meaning is Mark.LAST_WORDS and self._reader.reading.named:
            self._end()
            self._after_last_words = True

    def readings(self) -> list[Reading]:
        self._end()
        return list(self._ended)

    def _begins_another(self, hit: Hit[Meaning]) -> bool:
        reading, meaning = self._reader.reading, hit.meaning
        ended = bool(reading.named or reading.fatal or reading.served or reading.stopped)
        if meaning is Mark.BEGIN:
            return self._after_last_words or ended or reading.core_began or bool(reading.verdict)
        if not isinstance(meaning, Phase) or meaning.name not in PHASES[:4]:
            return False
        # Each rank announces its phases, and one may be late.
        goes_back = reading.phase in PHASES[PHASES.index(meaning.name) + 1 :]
        if meaning != _ENGINE:
            return ended and goes_back
        is_late = hit.process and reading.phase in PHASES[:3]
        return not is_late and (self._after_last_words or ended or reading.core_began)

    def _end(self) -> None:
        reading = self._reader.reading
        if not self._after_last_words or reading.named or reading.served:
            self._ended.append(reading)
        self._reader = LogReader()


class _Order:
    """Counts the evidence for each direction: times, phases and tracebacks."""

    def __init__(self) -> None:
        self._backwards = self._times_backwards = 0
        self._time = b""
        self._phase: int | None = None

    @property
    def newest_first(self) -> bool:
        # A clock wraps or jumps as often as it likes, so all the times together get one say.
        by_time = (self._times_backwards > 0) - (self._times_backwards < 0)
        return self._backwards + 1.5 * by_time > 0

    def take(self, hit: Hit[Meaning]) -> None:
        meaning = hit.meaning
        self._backwards += (meaning is Mark.BACKWARDS) - (meaning is Mark.FORWARDS)
        if hit.time:
            # Times of different lengths come from different clocks.
            if len(hit.time) == len(self._time):
                self._times_backwards += (hit.time < self._time) - (hit.time > self._time)
            self._time = hit.time
        if isinstance(meaning, Phase):
            phase = PHASES.index(meaning.name)
            # A new start leads back to the first phase, and a reversed one away from it.
            if self._phase is not None:
                self._backwards += (phase < self._phase) - (phase > self._phase)
            self._phase = phase

"""Reads a log that someone saved: in any encoding, in either order, of any number of starts."""

import codecs
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from vllm_up._errors import UsageError
from vllm_up._logs.log import LogReader, LogSummary, Meaning
from vllm_up._logs.markers import PHASES, Marker, Phase
from vllm_up._logs.scan import Hit, Rule, Scanner

MAX_STARTS = 20
# Where the newest line comes first, the last start is at the top. This much of the top is kept.
_MAX_HEAD_HITS = 20_000
_MAX_HEAD_CHARS = 4 << 20
_ENGINE = Phase("engine")
_CHUNK_BYTES = 256 * 1024
_COMPRESSED = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh91AY")


def read_log(name: str, rules: Sequence[Rule[Meaning]]) -> list[LogSummary]:
    if name == "-" and sys.stdin is None:
        raise UsageError("log '-' cannot be read: stdin is closed")
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            return read_starts(_chunks(file, name), rules)
    except OSError as error:
        raise UsageError(f"log {name!r} cannot be read: {error.strerror}") from None


def read_starts(chunks: Iterable[bytes], rules: Sequence[Rule[Meaning]]) -> list[LogSummary]:
    """The last starts in a log, oldest first."""
    scanner, starts, order = Scanner(rules), _Starts(), _Order()
    head: list[Hit[Meaning]] = []
    head_chars = 0
    for chunk, after in itertools.pairwise(
        itertools.chain(filter(None, _as_utf8(iter(chunks))), [b""])
    ):
        # The last line is read with those before it, of which it may be the wrapped end.
        for hit in scanner.feed(chunk if after else chunk + b"\n"):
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
            return ended and goes_back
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
        self._backwards += (meaning is Marker.BACKWARDS) - (meaning is Marker.FORWARDS)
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


def _chunks(file: BinaryIO, name: str) -> Iterator[bytes]:
    first = file.read(_CHUNK_BYTES)
    if first.startswith(_COMPRESSED):
        raise UsageError(
            f"log {name!r} is compressed; unpack it, as in `zcat LOG | vllm-up explain -`"
        )
    return itertools.chain([first], iter(lambda: file.read(_CHUNK_BYTES), b""))

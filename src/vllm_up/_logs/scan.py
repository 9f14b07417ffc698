"""Finds known messages in one stream of a log, however it was wrapped, quoted or prefixed.

Matching is done on *squeezed* text: lower case, without line prefixes, white space, quotes or
anything outside ASCII. A wrapped message then reads as an unwrapped one does. Patterns are written
as vLLM prints them, and are squeezed in the same way.
"""

import bisect
import functools
import itertools
import re
import string
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from vllm_up._logs.lines import PREFIX, Lines, Unwrap, unwrap_live
from vllm_up._units import GIB

T = TypeVar("T", covariant=True)

# A number, and a size with its unit, for patterns. A group named `*_gib` converts a size.
N = r"-?\d{1,18}(?:\.\d{1,18})?"
SIZE = rf"{N} (?:[KMG]iB|bytes)"

# No pattern spans more than this, so it is all that is kept from one piece of input to the next.
_SPAN = 1024
_MAX_KEPT_LINES = 64
_MAX_HITS_PER_LINE = 4
_MAX_QUOTE_BYTES = 2048
_MAX_QUOTED_LINES = 6
_LOOK_BACK = 120
# In a line that holds several records, how far back the level of one is looked for.
_LEVEL_REACH = 4096
_NEEDLE_LENGTH, _TELLING_LENGTH = 24, 12
_WIDEST_WRAP, _USUAL_WORD = 200, 12
_MAX_FOLLOWING_LINES = 12
# What a scheduler, a shell or a container's engine says once vLLM has ended.
_OF_TOOLS = rb"^(?:srun|slurmstepd|sbatch|mpirun|docker|make)\b\S{0,40}: |^\S{1,200}: line \d+:"
_OPENS_A_LINE = (
    rb"pid=\d|(?:ERROR|WARNING|INFO) \d\d-|^\s*(?:File \W|Traceback|[\w.]+Error\b)|" + _OF_TOOLS
)
_ENDS_A_LINE = rb"[.!?]$|validation errors? for \w+$"
_OPENS_A_LIST = rb":\s*$|validation errors? for \w+$"
_ENDS_A_MESSAGE = (
    rb"Traceback \(|^\s*File \W|^[\w.]+Error: |^The above exception|^During handling|" + _OF_TOOLS
)
_UNITS = {b"bytes": 1, b"kib": 1 << 10, b"mib": 1 << 20, b"gib": GIB}

_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_DROPPED = bytes([*range(1, 10), *range(11, 33), *range(127, 256)]) + b"\"'`\\"
_DIGITS, _EVERY_BYTE = string.digits.encode(), bytes(range(256))
_LEVEL = (
    rb"(debug|info|warning|\b[wi](?=\d{5,6}:))(?:\d\d-\d\d|\[[\w./-]{1,80}\.py|\d{5,6}:\d\d)"
    rb"|(?:error|critical)(?:\d\d-\d\d|\[[\w./-]{1,80}\.py)|traceback\(most"
)
_PROCESS = rb"pid=\d+|\[rank\d+\]"
# A process that was forked from the API server may have both their names, and V0 may run inside it.
_OF_CLIENTS = (
    rb"\(api_?server\w{0,8}pid=\d+\)(?!\(\w{1,40}pid=|error[\d:-]{13}\[async_llm_engine)"
    rb"|error[\d:.-]{13,20}\[?[\w/]{0,80}?"
    rb"(?:serving|api_server|chat_utils|protocol|dump_input|logger|parser)\w*\.py"
)
_TIME = rb"(?:\d\d-\d\d[ T])?\d\d:\d\d:\d\d(?:[.,]\d+)?"
# A traceback shows `raise ValueError(f"No available memory` before the message itself.
_IN_RAISE = rb"raise[\w.]{1,60}\(f?\Z"
_NAMES_EXCEPTION = rb"(?:raise|except\(?)[\w.,]{0,80}"


@dataclass(frozen=True, eq=False)
class Rule(Generic[T]):
    """A pattern that begins with plain text. Its named groups are figures."""

    pattern: str
    meaning: T
    # A pattern for what has to stand just before it.
    after: str = ""
    # Of many in a row, such as the steps of a progress bar, only the first tells anything.
    repeats: bool = False
    # Its hits come with the text around them.
    in_context: bool = False
    # Its message may go on over further lines.
    may_go_on: bool = False


@dataclass(frozen=True)
class Hit(Generic[T]):
    meaning: T
    figures: Mapping[str, float]
    # The lines that it stands on, at least one, without their prefixes, and the first's number.
    lines: tuple[str, ...]
    number: int
    process: bytes
    time: bytes
    # On a line of level WARNING or below, where healthy starts quote errors.
    harmless: bool
    in_source: bool
    # On a line of the API server's, or of a logger that deals with requests.
    of_clients: bool
    # What stands before it, squeezed, and its line as it was before any wrapping.
    before: str = ""
    whole: str = ""
    following: tuple[str, ...] = ()


class Scanner(Generic[T]):
    """Takes one stream in pieces of any size, in bounded memory and linear time."""

    def __init__(
        self, rules: Iterable[Rule[T]], *, live: bool = False, unwrap: Unwrap = unwrap_live
    ) -> None:
        needles = ((rule, _lead(rule.pattern)[:_NEEDLE_LENGTH]) for rule in rules)
        self._rules = [(rule, needle, needle.translate(None, _DIGITS)) for rule, needle in needles]
        self._lines, self._live = Lines(unwrap), live
        self._kept = b""
        self._first_number = 0

    def feed(self, data: bytes) -> Iterator[Hit[T]]:
        """The hits that `data` completes, in order. One that it lengthens is given again."""
        if not (text := self._lines.feed(data)):
            return
        page = _Page(self._kept + text, self._first_number, live=self._live)
        old_end = sum(map(len, page.squeezed[: self._kept.count(b"\n") + 1]))
        gist = page.gist()
        # Bars of progress and the like have few different characters, which rules out most needles.
        absent = _EVERY_BYTE.translate(None, gist)
        found = [
            (match.start(), order, rule, match)
            for order, (rule, needle, shape) in enumerate(self._rules)
            if shape.translate(None, absent) == shape and shape in gist
            for match in page.matches(rule, needle)
            if match.end() > old_end
        ]
        # The last of each kind of meaning, in a row of hits that repeat.
        row: dict[type, Rule[T]] = {}
        for _start, _order, rule, match in sorted(found, key=lambda item: item[:2]):
            if row.get(kind := type(rule.meaning)) is not rule:
                yield page.hit(rule, match)
                row = {**row, kind: rule} if rule.repeats else {}
        self._kept = page.tail()
        self._first_number += len(page.squeezed) - 1 - self._kept.count(b"\n")


def breaks_off_in(line: str, pattern: str) -> int:
    """How much of a pattern's first words a line ends with."""
    text, lead = _squeeze(line.encode().rstrip(b". ")), _lead(pattern)
    size = next((size for size in range(len(lead), 0, -1) if text.endswith(lead[:size])), 0)
    # A word or two may end any message, unless they are all of it.
    return size if size >= _TELLING_LENGTH or not text[-size - 1 : -size].isalpha() else 0


class _Page:
    """Some lines, as they came and squeezed into one string. The first line is always empty."""

    def __init__(self, text: bytes, first_number: int, *, live: bool) -> None:
        self._text, self._first_number, self._live = text, first_number, live
        self._bodies = re.sub(PREFIX, b"\n", text)
        self._squeezed_text = _squeeze(self._bodies)
        self.squeezed = self._squeezed_text.split(b"\n")
        self._flat = b"".join(self.squeezed)

    @functools.cached_property
    def _raw(self) -> list[bytes]:
        return self._text.split(b"\n")

    @functools.cached_property
    def _body(self) -> list[bytes]:
        return self._bodies.split(b"\n")

    @functools.cached_property
    def _ends(self) -> list[int]:
        return list(itertools.accumulate(map(len, self.squeezed)))

    def gist(self) -> bytes:
        """Text that holds every needle in the page. Logs repeat themselves but for the digits."""
        shapes = list(filter(None, self._squeezed_text.translate(None, _DIGITS).split(b"\n")))
        # A needle may be wrapped, so lines stay with their neighbours.
        runs = set(zip(shapes, shapes[1:], shapes[2:], strict=False))
        if not runs or 3 * len(runs) > len(shapes):
            return b"".join(shapes)
        return b"\n".join(map(b"".join, runs))

    def matches(self, rule: Rule[T], needle: bytes) -> Iterator[re.Match[bytes]]:
        flat, pattern = self._flat, _compile(rule.pattern)
        after = _compile(rf"(?:{rule.after})\Z") if rule.after else None
        at, line_end, on_line = flat.find(needle), 0, 0
        while at >= 0:
            match, resume = pattern.match(flat, at), at + 1
            if match and (after is None or after.search(flat, max(0, at - _LOOK_BACK), at)):
                yield match
                if at >= line_end:
                    line_end, on_line = self._ends[self._line_at(at)], 0
                if (on_line := on_line + 1) == _MAX_HITS_PER_LINE:
                    resume = line_end
            at = flat.find(needle, resume)

    def hit(self, rule: Rule[T], match: re.Match[bytes]) -> Hit[T]:
        start, index = match.start(), self._line_at(match.start())
        raw, body, line_start = self._raw[index], self._body[index], self._ends[index - 1]
        head = _squeeze(self._prefix(index))
        head += self._flat[max(line_start, start - _LEVEL_REACH) : start]
        levels, processes = re.findall(_LEVEL, head), re.findall(_PROCESS, head)
        # The innermost clock is vLLM's own.
        times = re.findall(_TIME, raw[: 2 * _LOOK_BACK])
        last = min(self._line_at(match.end() - 1), index + _MAX_QUOTED_LINES - 1)
        lines = [_from_column(body, start - line_start), *self._body[index + 1 : last + 1]]
        quotes = map(_quote, lines)
        before = self._flat[max(0, start - 2 * _LOOK_BACK) : start] if rule.in_context else b""
        return Hit(
            rule.meaning,
            self._figures(match),
            tuple(filter(None, quotes)),
            self._first_number + index,
            processes[-1] if processes else b"",
            times[-1] if times else b"",
            # In a saved log records may have been joined into one line, with no sign of their ends.
            harmless=any(levels[:1]) and (self._live or len(levels) == 1),
            in_source=bool(
                re.search(_IN_RAISE, self._flat[max(0, start - _LOOK_BACK) : start])
                or re.compile(_NAMES_EXCEPTION).fullmatch(self._flat, line_start, start)
            ),
            of_clients=re.search(_OF_CLIENTS, head) is not None,
            before=before.decode(),
            whole=self._unwrapped(index) if rule.in_context else "",
            following=tuple(self._following(index)) if rule.may_go_on else (),
        )

    def _following(self, index: int) -> Iterator[str]:
        """The further lines of a message. Without a prefix, only their form tells them."""
        speaker, last = self._speaker(index), self._wrapped_until(index)
        is_marked = re.search(_PROCESS + b"|" + _LEVEL, _squeeze(self._prefix(index)))
        is_list = re.search(_OPENS_A_LIST, self._body[last])
        for at in range(last + 1, min(last + 1 + _MAX_FOLLOWING_LINES, len(self._raw))):
            body = self._body[at]
            if self._speaker(at) != speaker or re.search(_ENDS_A_MESSAGE, body):
                return
            if not (is_marked or is_list or body.startswith(b" ")):
                return
            if text := _quote(body):
                yield text

    def _prefix(self, index: int) -> bytes:
        raw = self._raw[index]
        return raw[: len(raw) - len(self._body[index])]

    def _speaker(self, index: int) -> tuple[list[bytes], bytes]:
        prefix = _squeeze(self._prefix(index))
        return re.findall(_PROCESS, prefix), prefix.translate(None, _DIGITS)

    def _wrapped_until(self, index: int) -> int:
        last = index
        while last - index < _MAX_QUOTED_LINES and self._runs_on(last):
            last += 1
        return last

    def _unwrapped(self, index: int) -> str:
        first, last = index, self._wrapped_until(index)
        while index - first < _MAX_QUOTED_LINES and self._runs_on(first - 1):
            first -= 1
        gap = b"" if last > first and self._cuts_words else b" "
        return _quote(gap.join(self._body[first : last + 1]))

    @functools.cached_property
    def _width(self) -> int:
        return max(map(len, self._raw))

    @functools.cached_property
    def _full_sizes(self) -> list[int]:
        return [len(line) for line in self._raw if len(line) > self._width - _USUAL_WORD]

    @functools.cached_property
    def _cuts_words(self) -> bool:
        """Whether the lines were wrapped inside words. Those wrapped at spaces are seldom full."""
        return 2 * self._full_sizes.count(self._width) > len(self._full_sizes)

    def _runs_on(self, index: int) -> bool:
        """Whether the next line's first word would not have fitted on this one."""
        if self._live or self._width > _WIDEST_WRAP or not 0 < index < len(self._raw) - 1:
            return False
        word = b"".join(self._body[index + 1].split()[:1])
        needed = 1 if self._cuts_words else 1 + len(word)
        is_full = len(self._raw[index]) + needed > self._width
        # In any log some line is the longest.
        is_whole = len(self._full_sizes) == 1 and re.search(_ENDS_A_LINE, self._raw[index])
        return is_full and not is_whole and not re.search(_OPENS_A_LINE, self._raw[index + 1])

    def tail(self) -> bytes:
        """The last lines, in which a message may have begun."""
        count = size = 0
        while size < _SPAN and count < min(_MAX_KEPT_LINES, len(self.squeezed) - 1):
            count += 1
            size += len(self.squeezed[-count])
        lines = self._text.rsplit(b"\n", count)[1:]
        return b"".join(b"\n" + line[-2 * _LEVEL_REACH :] for line in lines)

    def _line_at(self, position: int) -> int:
        return bisect.bisect_right(self._ends, position)

    def _figures(self, match: re.Match[bytes]) -> dict[str, float]:
        figures = {}
        for name, text in match.groupdict().items():
            if text is None:
                continue
            start, end = match.span(name)
            # A number at the end of a pattern must not run on into digits that open the next line.
            is_open = (
                end == match.end()
                and text[-1:].isdigit()
                and self._flat[end : end + 1] not in b".,"
            )
            if is_open and end != self._ends[self._line_at(end - 1)]:
                text = text[: self._ends[self._line_at(start)] - start]
            if (value := _number(text)) is not None:
                figures[name] = value
        return figures


def _number(text: bytes) -> float | None:
    digits = text.rstrip(string.ascii_lowercase.encode())
    unit, digits = text[len(digits) :], digits.replace(b",", b"")
    try:
        if unit:
            return round(float(digits) * _UNITS[unit] / GIB, 3)
        return float(digits) if b"." in digits else int(digits)
    except (ValueError, KeyError):
        return None


def _from_column(line: bytes, column: int) -> bytes:
    """A line, or the part from its match on if much else comes first. `column` is squeezed."""
    # Squeezing drops any amount of space and of other scripts, so the column alone says too little.
    if column <= _LOOK_BACK and len(_squeeze(line[: _MAX_QUOTE_BYTES // 2])) > column:
        return line
    ends = range(1, len(line) + 1)
    return line[bisect.bisect_right(ends, column, key=lambda end: len(_squeeze(line[:end]))) :]


def _quote(line: bytes) -> str:
    return line.lstrip()[:_MAX_QUOTE_BYTES].decode(errors="replace").strip()


def _squeeze(text: bytes) -> bytes:
    return text.translate(_LOWER, _DROPPED)


def _squeeze_pattern(pattern: str) -> bytes:
    parts = re.split(rb"(\\.|\(\?P)", pattern.encode())
    parts[::2] = map(_squeeze, parts[::2])
    return b"".join(parts)


@functools.cache
def _compile(pattern: str) -> re.Pattern[bytes]:
    """Compiles a pattern at its first use. Compiling them all would delay every launch."""
    return re.compile(_squeeze_pattern(pattern))


@functools.cache
def _lead(pattern: str) -> bytes:
    """The plain text that a pattern begins with."""
    plain = re.match(rb"(?:(?:\\\W|[^\\.()[{|?*+])(?![?*{]))+", _squeeze_pattern(pattern))
    assert plain, pattern
    return plain[0].replace(b"\\", b"")

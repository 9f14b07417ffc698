"""Reads the log of one start: its phase, the figures it prints, and signs of failure."""

import enum
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from vllm_up._engine import marks
from vllm_up._engine.marks import Mark, Phase
from vllm_up._engine.release import Wording
from vllm_up._engine.scan import Hit, Rule

_MAX_SIGHTINGS_OF_A_SIGN = 16
_MAX_PROCESSES = 256
_MAX_SEGMENTS = 1024

# pydantic gives its reason, "Value error, ...", on the line after the exception's name.
_EXCEPTION = (
    r"(?:\b[A-Z]\w{0,60}(?:Error|Exception):|^\w{0,60}(?:Exception|Error|error):|(?<=: )error:"
    r"|Value error,) \S.*|^AssertionError$"
)
# What the other processes say when one has died.
_ECHO = (
    r"BrokenPipe|EOFError|CancelledError|Connection (?:reset|closed|refused)|cancelled|NCCL error"
    r"|ZMQError|ActorDied|RayActorError|remote process exited"
)
_VERSION = r"(?:\(v|version )(\d{1,4}\.\d{1,4}[\w.+]{0,40})"
_SEGMENT = r"/dev/shm/(nccl-\w{6})\b"
_VERDICT = r"\((\w+)\)"


class Weight(enum.IntEnum):
    """How far a sign is to be believed. A lower one gives way to a higher one anywhere."""

    # Tells the cause only if no error follows, as in a log that is cut off. It may be a warning.
    HINT = 1
    # Also follows another process's failure, so it gives way to any error before it.
    ECHO = 2
    # True, but may wrap a more exact cause.
    GENERAL = 3
    EXACT = 4


@dataclass(frozen=True, eq=False)
class Sign:
    """Messages that point to a cause. See `scan` for how their patterns are matched."""

    # Who prints those of them that are not vLLM's own.
    source: str
    patterns: tuple[str, ...]
    weight: Weight = Weight.EXACT
    # Which kind of its cause this is, where the cure depends on that.
    detail: str = ""
    # The start cannot succeed after this line, even if vLLM hangs instead of exiting.
    fatal: bool = False
    # It counts only under one of these frames, or only on a line that matches this.
    within: tuple[str, ...] = ()
    line: str = ""
    # Those of the patterns that are vLLM's own.
    wordings: tuple[Wording, ...] = ()


@dataclass(frozen=True)
class Frame:
    """A function or a file in a traceback."""

    name: str


Meaning = Mark | Phase | Sign | Frame


@dataclass(frozen=True)
class Sighting:
    sign: Sign
    weight: Weight
    lines: tuple[str, ...]
    figures: Mapping[str, float]
    frames: frozenset[str]
    phase: str
    process: bytes
    # The start went on after it, as healthy ones do after an error that was caught.
    outlived: bool = False


@dataclass(frozen=True)
class Reading:
    phase: str = "launch"
    # Every phase so far. A progress bar that is read late can take `phase` back.
    reached: frozenset[str] = frozenset()
    version: str | None = None
    on_cpu: bool = False
    figures: Mapping[str, float] = field(default_factory=dict)
    sightings: tuple[Sighting, ...] = ()
    # Frames that came after the first sighting: outer ones, or all in a notebook.
    later_frames: frozenset[str] = frozenset()
    # The line in which vLLM said that it had failed.
    fatal: str | None = None
    # The exception that best explains a failure which no sign names.
    exception: str | None = None
    # The same with what follows it, if the log ends there.
    ending: str = ""
    # The frames of that exception, or of a traceback that has none yet.
    frames: frozenset[str] = frozenset()
    # A traceback has begun, and the start has not gone on since.
    traceback: bool = False
    # The line with which the ranks began to connect, while they have not finished.
    connecting: str | None = None
    # It was asked to stop before anything had failed.
    stopped: bool = False
    # The launcher's own name for the cause, and its line, in a log of the launcher.
    verdict: tuple[str, str] | None = None
    segments: frozenset[str] = frozenset()

    @property
    def core_began(self) -> bool:
        return bool(self.fatal) or self.phase != Reading.phase

    @property
    def served(self) -> bool:
        return self.phase == "listening"

    @property
    def named(self) -> bool:
        return any(seen.weight is Weight.EXACT and not seen.outlived for seen in self.sightings)


def make_rules(signs: Iterable[Sign], frames: Iterable[str]) -> tuple[Rule[Meaning], ...]:
    """A frame with a slash or a dot is part of a path; any other is the name of a function."""
    rules: list[Rule[Meaning]] = [*marks.RULES]
    rules += [Rule(pattern, sign) for sign in signs for pattern in sign.patterns]
    # `line 7, in _name`, and a notebook's or Rich's `worker.py:7, in Class.name`.
    called = r"\d,? in (?:\w{1,60}\.)?_?"
    rules += [
        Rule(name, Frame(name), "" if re.search(r"[/.]", name) else called) for name in frames
    ]
    return tuple(rules)


class LogReader:
    """Takes the hits of one start, from all its streams, in bounded memory."""

    def __init__(self) -> None:
        self.reading = Reading()
        # Ranks print their tracebacks at the same time, so frames are kept by process.
        self._frames: dict[bytes, set[str]] = {}
        self._exception_is_root = False
        self._before_exception = self.reading
        self._exception_line = self._fatal_line = self._caught_line = -1
        self._caught = False

    def take(self, hit: Hit[Meaning]) -> None:
        meaning = hit.meaning
        if isinstance(meaning, Sign):
            self._see_sign(meaning, hit)
        elif isinstance(meaning, Frame):
            self._see_frame(meaning, hit)
        else:
            self._see_figures(hit.figures)
            if isinstance(meaning, Phase):
                self._see_phase(meaning.name, hit)
            else:
                self._see_news(meaning, hit)
                if not hit.harmless:
                    self._see_trouble(meaning, hit)

    def _note(self, **changes: object) -> None:
        self.reading = replace(self.reading, **changes)  # type: ignore[arg-type]

    def _see_figures(self, figures: Mapping[str, float]) -> None:
        if figures:
            known = self.reading.figures
            # Each rank gives its own, and the tightest sizes the cache.
            tighter = known.get("available_gib", math.inf) < figures.get("available_gib", -math.inf)
            # Once vLLM has chosen a length, it calls that its `max_model_len`.
            if "fitted_len" in known:
                figures = {**figures, "max_model_len": known["max_model_len"]}
            if tighter:
                return
            self._note(figures={**known, **figures})

    def _see_phase(self, phase: str, hit: Hit[Meaning]) -> None:
        reading = self.reading
        # An error may speak of a phase.
        if hit.number == self._exception_line and phase in ("cache", "graphs"):
            return
        if phase == "engine":
            self._see_version(hit)
        # A late rank, or Ray's summary of repeated lines, does not take the start back.
        is_early = marks.PHASES.index(phase) <= marks.PHASES.index("profile")
        goes_back = reading.phase in marks.PHASES[marks.PHASES.index(phase) :]
        if phase == reading.phase or (goes_back and (is_early or reading.served)):
            return
        connecting = hit.lines[0] if phase == "connect" else None
        self._note(phase=phase, reached=reading.reached | {phase}, connecting=connecting)
        self._go_on(hit)
        if phase == "listening" and not reading.fatal:
            self._note(sightings=(), later_frames=frozenset())

    def _see_version(self, hit: Hit[Meaning]) -> None:
        if found := re.search(_VERSION, hit.lines[-1]):
            self._note(version=found[1])

    def _go_on(self, hit: Hit[Meaning]) -> None:
        """Healthy starts print errors too, and this start has gone on since."""
        reading = self.reading
        if reading.fatal:
            return
        outlived = {}
        others = []
        for seen in reading.sightings:
            if seen.outlived or seen.process in (b"", hit.process):
                outlived[seen.sign] = replace(seen, outlived=True)
            else:
                others.append(seen)
        self._note(
            sightings=(*outlived.values(), *others),
            exception=None,
            frames=frozenset(),
            traceback=False,
        )
        self._frames.pop(hit.process, None)
        self._frames.pop(b"", None)
        self._caught = False
        if not self.reading.sightings:
            self._note(later_frames=frozenset())

    def _see_news(self, mark: Mark, hit: Hit[Meaning]) -> None:
        reading = self.reading
        if mark in (Mark.BEGIN, Mark.PROGRESS):
            self._see_version(hit)
            self._go_on(hit)
        elif mark is Mark.ON_CPU:
            self._note(on_cpu=True)
        elif mark is Mark.CONNECTED:
            self._note(connecting=None)
        elif mark is Mark.CAUGHT:
            self._caught = not hit.harmless
        elif mark is Mark.SHUTDOWN and reading.served and not reading.fatal:
            self._note(stopped=True)
        elif mark is Mark.VERDICT and (cause := re.search(_VERDICT, "".join(hit.lines))):
            self._note(verdict=(cause[1], hit.lines[0]))
        elif mark is Mark.SEGMENT and len(reading.segments) < _MAX_SEGMENTS:
            self._note(segments=reading.segments.union(re.findall(_SEGMENT, hit.lines[0])))

    def _see_trouble(self, mark: Mark, hit: Hit[Meaning]) -> None:
        reading = self.reading
        if mark in (Mark.TRACEBACK, Mark.FRAME):
            if mark is Mark.TRACEBACK:
                self._frames.pop(hit.process, None)
                self._frames.pop(b"", None)
            self._note(traceback=reading.traceback or not self._caught)
        elif mark is Mark.EXCEPTION:
            self._see_exception(hit)
        elif mark is Mark.INTERRUPTED and not reading.fatal:
            self._note(stopped=True)
        elif mark in (Mark.FATAL, Mark.LAST_WORDS):
            self._fatal_line, self._caught = hit.number, False
            # A wrapper is an exception too, and was taken for one a moment ago.
            if self._exception_line == hit.number:
                before = self._before_exception
                self._note(exception=before.exception, frames=before.frames)
                self._exception_is_root = False
            self._note(fatal=reading.fatal or hit.lines[0])

    def _see_exception(self, hit: Hit[Meaning]) -> None:
        whole = "".join(hit.lines)
        found = re.search(_EXCEPTION, hit.lines[0]) or re.search(_EXCEPTION, whole)
        if not found or hit.number in (self._exception_line, self._fatal_line, self._caught_line):
            return
        if self._caught:
            self._caught, self._caught_line = False, hit.number
        elif not self._exception_is_root and not re.search(_ECHO, found[0]):
            # The first exception after a fatal line is its cause. Otherwise the last is likeliest.
            self._before_exception, self._exception_line = self.reading, hit.number
            self._exception_is_root = bool(self.reading.fatal)
            self._note(exception=found[0], ending=whole, frames=self._frames_of(hit))

    def _frames_of(self, hit: Hit[Meaning]) -> frozenset[str]:
        """A line that was wrapped has lost the name of its process."""
        names = (hit.process, b"") if hit.process else self._frames
        return frozenset().union(*(self._frames.get(name, ()) for name in names))

    def _see_frame(self, frame: Frame, hit: Hit[Meaning]) -> None:
        if hit.harmless or self._caught:
            return
        if not self.reading.exception:
            self._note(frames=self.reading.frames | {frame.name})
        if hit.process not in self._frames and len(self._frames) >= _MAX_PROCESSES:
            self._frames.clear()
        self._frames.setdefault(hit.process, set()).add(frame.name)
        if self.reading.sightings or self.reading.exception:
            self._note(later_frames=self.reading.later_frames | {frame.name})

    def _see_sign(self, sign: Sign, hit: Hit[Meaning]) -> None:
        reading = self.reading
        frames = self._frames_of(hit)
        unexplained = reading.exception and self._exception_line != hit.number
        if (
            (hit.harmless and sign.weight is not Weight.HINT)
            or hit.number == self._caught_line
            or (sign.weight is Weight.ECHO and unexplained)
            or (sign.within and frames.isdisjoint(sign.within))
            or not re.search(sign.line, hit.lines[0])
            or sum(seen.sign is sign for seen in reading.sightings) >= _MAX_SIGHTINGS_OF_A_SIGN
        ):
            return
        second_hand = hit.in_source or "vllm-up: " in hit.lines[0]
        weight = Weight.HINT if second_hand else sign.weight
        seen = Sighting(sign, weight, hit.lines, hit.figures, frames, reading.phase, hit.process)
        fatal = reading.fatal or (hit.lines[0] if sign.fatal and not second_hand else None)
        self._note(sightings=(*reading.sightings, seen), fatal=fatal)

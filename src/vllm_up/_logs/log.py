"""Reads the log of one start: its phase, the figures it prints, and signatures of failure."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from vllm_up._logs import markers
from vllm_up._logs.markers import Marker, Phase
from vllm_up._logs.scan import Hit
from vllm_up._logs.signature import Signature, Weight
from vllm_up._logs.traceback import MAX_PLACES, Place, Raised, read_place
from vllm_up._situation import Detail

_MAX_MATCHES_OF_A_SIGNATURE = 16
_MAX_PROCESSES = 256
_MAX_SEGMENTS = 1024

# pydantic gives its reason, "Value error, ...", on the line after the exception's name.
_EXCEPTION = (
    r"(?:\b(?:[A-Z]\w{0,60}(?:Error|Exception|Timeout)|gaierror|NVMLError_\w{1,40}):|^\w{0,60}(?:Exception|Error|error):"
    r"|(?<=: )error:|Value error,|what\(\): *|CUDA error \(\S{1,400}\):|Fatal Python error:) \S.*"
    r"|(?:^|(?<=\| ))(?:Assertion|NotImplemented|Memory)Error$|Segfault encountered"
)
# These come before their frames, and the innermost of those first.
_CRASH = r"Fatal Python error:|Segfault"
_HTTP = r"(?m)^(?:httpx|httpcore|urllib3|requests|huggingface_hub)\w*/"
# A long prefill gives a line or two without tokens too, so these count for less than a wait.
_STALL_SIGNS = {Marker.WAITING: 2, Marker.NO_TOKENS: 1}
_SURE_STALL = 3
# What the other processes say when one has died.
_ECHO = (
    r"BrokenPipe|EOFError|CancelledError|Connection (?:reset|closed|refused)|cancelled|NCCL error"
    r"|ZMQError(?!: (?:No such|Cannot assign))|ActorDied|RayActorError|remote process exited"
)
_VERSION = r"(?:\(v|version )(\d{1,4}\.\d{1,4}[\w.+]{0,40})"
_SEGMENT = r"/dev/shm/(nccl-\w{6})\b"
_CAUSE_NAME = r"\((\w+)\)"


@dataclass(frozen=True)
class Frame:
    """A function or a file in a traceback."""

    name: str


Meaning = Marker | Phase | Signature | Frame | Detail


@dataclass(frozen=True)
class Match:
    signature: Signature
    weight: Weight
    lines: tuple[str, ...]
    figures: Mapping[str, float]
    frames: frozenset[str]
    phase: str
    process: bytes
    # The start went on after it, as healthy ones do after an error that was caught.
    outlived: bool = False


@dataclass(frozen=True)
class LogSummary:
    phase: str = "launch"
    # Every phase so far. A progress bar that is read late can take `phase` back.
    reached: frozenset[str] = frozenset()
    version: str | None = None
    on_cpu: bool = False
    on_arm: bool = False
    # What else the log shows of its surroundings: `xpu`, `rocm`, `slurm`, `ray`.
    platform: frozenset[Detail] = frozenset()
    has_cached_graphs: bool = False
    figures: Mapping[str, float] = field(default_factory=dict)
    matches: tuple[Match, ...] = ()
    # Frames that came after the first match: outer ones, or all in a notebook.
    later_frames: frozenset[str] = frozenset()
    # The first and the last line in which vLLM said that it had failed.
    fatal: str | None = None
    last_fatal: str = ""
    # The exception that best explains a failure which no signature names.
    raised: Raised | None = None
    # The same with what follows it, if the log ends there.
    ending: str = ""
    # The frames of that exception, or of a traceback that has none yet.
    frames: frozenset[str] = frozenset()
    # A traceback has begun, and the start has not gone on since.
    traceback: bool = False
    # The line with which the ranks began to connect, while they have not finished.
    connecting: str | None = None
    # How many steps FlashInfer's autotuner has shown, while it has not finished.
    tuning: int = 0
    # The signs of a stall since the last progress, and the latest of them.
    stall_signs: int = 0
    stall_line: str = ""
    # It was asked to stop before anything had failed.
    stopped: bool = False
    # The launcher's own name for the cause, and its line, in a log of the launcher.
    launcher_said: tuple[str, str] | None = None
    segments: frozenset[str] = frozenset()

    @property
    def exception(self) -> str | None:
        return self.raised.line if self.raised else None

    @property
    def crashed(self) -> bool:
        """Whether native code said why it ended the process."""
        return bool(self.exception and re.match(rf"{_CRASH}|what\(\)", self.exception))

    @property
    def stalled(self) -> bool:
        return self.stall_signs >= _SURE_STALL

    @property
    def core_began(self) -> bool:
        return bool(self.fatal) or self.phase != LogSummary.phase

    @property
    def served(self) -> bool:
        return self.phase == "listening"

    @property
    def named(self) -> bool:
        return any(seen.weight is Weight.EXACT and not seen.outlived for seen in self.matches)


class LogReader:
    """Takes the hits of one start, from all its streams, in bounded memory."""

    def __init__(self) -> None:
        self.summary = LogSummary()
        # Ranks print their tracebacks at the same time, so frames are kept by process.
        self._frames: dict[bytes, set[str]] = {}
        self._places: dict[bytes, list[Place]] = {}
        self._exception_is_root = False
        # The process of the exception in force, and whether that process has begun to chain it.
        self._raiser, self._chained = b"", False
        self._before_exception = self.summary
        self._exception_line = self._fatal_line = self._caught_line = self._chained_line = -1
        self._caught = False

    def take(self, hit: Hit[Meaning]) -> None:
        meaning = hit.meaning
        if isinstance(meaning, Signature):
            self._see_signature(meaning, hit)
        elif isinstance(meaning, Frame):
            self._see_frame(meaning, hit)
        elif isinstance(meaning, Detail):
            self.summary = replace(self.summary, platform=self.summary.platform | {meaning})
        else:
            self._see_figures(hit.figures)
            if isinstance(meaning, Phase):
                self._see_phase(meaning.name, hit)
            else:
                self._see_progress(meaning, hit)
                self._see_surroundings(meaning)
                self._see_pace(meaning, hit)
                if not hit.harmless:
                    self._see_error(meaning, hit)

    def _see_figures(self, figures: Mapping[str, float]) -> None:
        known = self.summary.figures
        # Each rank gives its own, and the tightest sizes the cache.
        is_roomier = figures.get("available_gib", -math.inf) > known.get("available_gib", math.inf)
        if not figures or is_roomier:
            return
        # Once vLLM has chosen a length, it calls that its `max_model_len`.
        if "fitted_len" in known and "max_model_len" in known:
            figures = {**figures, "max_model_len": known["max_model_len"]}
        self.summary = replace(self.summary, figures={**known, **figures})

    def _see_phase(self, phase: str, hit: Hit[Meaning]) -> None:
        summary = self.summary
        # An error may speak of a phase.
        if hit.number == self._exception_line and phase in ("cache", "graphs"):
            return
        if phase == "engine":
            self._see_version(hit)
        # A late rank, or Ray's summary of repeated lines, does not take the start back.
        is_early = markers.PHASES.index(phase) <= markers.PHASES.index("profile")
        goes_back = summary.phase in markers.PHASES[markers.PHASES.index(phase) :]
        if phase == summary.phase or (goes_back and (is_early or summary.served)):
            return
        connecting = hit.lines[0] if phase == "connect" else None
        self.summary = replace(
            self.summary,
            phase=phase,
            reached=summary.reached | {phase},
            connecting=connecting,
            tuning=0,
        )
        self._go_on(hit)
        if phase == "listening" and not summary.fatal:
            self.summary = replace(self.summary, matches=(), later_frames=frozenset())

    def _see_version(self, hit: Hit[Meaning]) -> None:
        if found := re.search(_VERSION, hit.lines[-1]):
            self.summary = replace(self.summary, version=found[1])

    def _go_on(self, hit: Hit[Meaning]) -> None:
        """Marks the errors so far as outlived. Healthy starts print errors too."""
        summary = self.summary
        if summary.fatal:
            return
        outlived = {}
        others = []
        for seen in summary.matches:
            if seen.outlived or seen.process in (b"", hit.process):
                outlived[seen.signature] = replace(seen, outlived=True)
            else:
                others.append(seen)
        self.summary = replace(
            summary,
            matches=(*outlived.values(), *others),
            later_frames=summary.later_frames if summary.matches else frozenset(),
            raised=None,
            frames=frozenset(),
            traceback=False,
            stall_signs=0,
        )
        self._forget_frames(hit)
        self._caught = False

    def _see_progress(self, marker: Marker, hit: Hit[Meaning]) -> None:
        summary = self.summary
        if marker in (Marker.BEGIN, Marker.PROGRESS):
            self._see_version(hit)
            self._go_on(hit)
        elif marker is Marker.CONNECTED:
            self.summary = replace(self.summary, connecting=None)
        elif marker is Marker.CAUGHT:
            self._caught = not hit.harmless
        elif marker is Marker.SHUTDOWN and summary.served and not summary.fatal:
            self.summary = replace(self.summary, stopped=True)
        elif marker is Marker.LAUNCHER_SAID and (
            cause := re.search(_CAUSE_NAME, "".join(hit.lines))
        ):
            self.summary = replace(self.summary, launcher_said=(cause[1], hit.lines[0]))
        elif marker is Marker.SEGMENT and len(summary.segments) < _MAX_SEGMENTS:
            self.summary = replace(
                self.summary, segments=summary.segments.union(re.findall(_SEGMENT, hit.lines[0]))
            )

    def _see_surroundings(self, marker: Marker) -> None:
        if marker is Marker.ON_CPU:
            self.summary = replace(self.summary, on_cpu=True)
        elif marker is Marker.ON_ARM:
            self.summary = replace(self.summary, on_arm=True)
        elif marker is Marker.CACHED_GRAPHS:
            self.summary = replace(self.summary, has_cached_graphs=True)

    def _see_pace(self, marker: Marker, hit: Hit[Meaning]) -> None:
        summary = self.summary
        if marker in _STALL_SIGNS:
            signs = summary.stall_signs + _STALL_SIGNS[marker]
            self.summary = replace(self.summary, stall_signs=signs, stall_line=hit.lines[0])
        elif marker is Marker.TOKENS:
            self._go_on(hit)
        elif marker in (Marker.TUNING, Marker.TUNED):
            steps = summary.tuning + 1 if marker is Marker.TUNING else 0
            self.summary = replace(self.summary, tuning=steps, stall_signs=0)

    def _see_error(self, marker: Marker, hit: Hit[Meaning]) -> None:
        summary = self.summary
        if marker is Marker.TRACEBACK:
            self._forget_frames(hit)
            self._see_traceback()
        elif marker is Marker.FRAME:
            self._see_place(hit)
            self._see_traceback()
        elif marker is Marker.CHAINED and hit.process == self._raiser:
            self._chained = True
        elif marker is Marker.EXCEPTION:
            self._see_exception(hit)
        elif marker is Marker.INTERRUPTED and not summary.fatal:
            self.summary = replace(self.summary, stopped=True)
        elif marker in (Marker.FATAL, Marker.FINAL_ERROR):
            self._fatal_line, self._caught = hit.number, False
            # A wrapper is an exception too, and was taken for one a moment ago.
            if self._exception_line == hit.number:
                before = self._before_exception
                self.summary = replace(self.summary, raised=before.raised, frames=before.frames)
                self._exception_is_root = False
            line = hit.lines[0]
            self.summary = replace(self.summary, fatal=summary.fatal or line, last_fatal=line)

    def _see_traceback(self) -> None:
        if not self.summary.traceback and not self._caught:
            self.summary = replace(self.summary, traceback=True)

    def _see_exception(self, hit: Hit[Meaning]) -> None:
        whole = "".join(hit.lines)
        texts = (hit.whole, hit.lines[0], whole)
        found = next(filter(None, (re.search(_EXCEPTION, text) for text in texts)), None)
        lines_taken = (
            self._exception_line,
            self._fatal_line,
            self._caught_line,
            self._chained_line,
        )
        if not found or hit.number in lines_taken:
            return
        places = self._places.pop(hit.process, None) or self._places.pop(b"", [])
        new, old = Raised(found[0], tuple(places), chain=(found[0],)), self.summary.raised
        if self._caught:
            self._caught, self._caught_line = False, hit.number
        elif re.search(_ECHO, new.line) and not re.search(_HTTP, new.trace):
            return
        elif old and (self._chained or old.is_wrapper or new.is_wrapper):
            self._chained, self._chained_line = False, hit.number
            self._before_exception = self.summary
            if (root := old.followed_by(new)).line == new.line:
                self._exception_line = hit.number
            self.summary = replace(
                self.summary, raised=root, frames=self.summary.frames | self._frames_of(hit)
            )
        elif not self._exception_is_root:
            # The first exception after a fatal line is its cause. Otherwise the last is likeliest.
            self._before_exception, self._exception_line = self.summary, hit.number
            self._exception_is_root = bool(self.summary.fatal)
            self._raiser, self._chained = hit.process, False
            self.summary = replace(
                self.summary, raised=new, ending=whole, frames=self._frames_of(hit)
            )

    def _see_place(self, hit: Hit[Meaning]) -> None:
        raised = self.summary.raised
        if raised and re.match(_CRASH, raised.line) and ", in" not in hit.lines[0]:
            outer = read_place(f"{hit.before}.py", hit.whole, None)
            self.summary = replace(
                self.summary, raised=replace(raised, places=(outer, *raised.places)[-MAX_PLACES:])
            )
            return
        if hit.process not in self._places and len(self._places) >= _MAX_PROCESSES:
            self._places.clear()
        places = self._places.setdefault(hit.process, [])
        places.append(read_place(f"{hit.before}.py", hit.whole, places[-1] if places else None))
        del places[:-MAX_PLACES]

    def _forget_frames(self, hit: Hit[Meaning]) -> None:
        for kept in (self._frames, self._places):
            kept.pop(hit.process, None)
            kept.pop(b"", None)

    def _frames_of(self, hit: Hit[Meaning]) -> frozenset[str]:
        """The frames of a hit's process, or of all where wrapping has cut its name off."""
        names = (hit.process, b"") if hit.process else self._frames
        return frozenset().union(*(self._frames.get(name, ()) for name in names))

    def _see_frame(self, frame: Frame, hit: Hit[Meaning]) -> None:
        if hit.harmless or self._caught:
            return
        if not self.summary.exception:
            self.summary = replace(self.summary, frames=self.summary.frames | {frame.name})
        if hit.process not in self._frames and len(self._frames) >= _MAX_PROCESSES:
            self._frames.clear()
        self._frames.setdefault(hit.process, set()).add(frame.name)
        if self.summary.matches or self.summary.exception:
            self.summary = replace(
                self.summary, later_frames=self.summary.later_frames | {frame.name}
            )

    def _see_signature(self, signature: Signature, hit: Hit[Meaning]) -> None:
        summary = self.summary
        frames = self._frames_of(hit)
        unexplained = summary.exception and self._exception_line != hit.number
        if (
            (hit.harmless and signature.weight is not Weight.HINT)
            or hit.number == self._caught_line
            or (signature.weight is Weight.ECHO and unexplained)
            or (signature.within and frames.isdisjoint(signature.within))
            or not re.search(signature.line, hit.lines[0])
            or sum(seen.signature is signature for seen in summary.matches)
            >= _MAX_MATCHES_OF_A_SIGNATURE
        ):
            return
        second_hand = hit.in_source or "vllm-up: " in hit.lines[0]
        weight = Weight.HINT if second_hand else signature.weight
        seen = Match(signature, weight, hit.lines, hit.figures, frames, summary.phase, hit.process)
        fatal = summary.fatal or (hit.lines[0] if signature.fatal and not second_hand else None)
        self.summary = replace(self.summary, matches=(*summary.matches, seen), fatal=fatal)


def read_on(summary: LogSummary, hits: Iterable[Hit[Meaning]]) -> LogSummary:
    reader = LogReader()
    reader.summary = summary
    for hit in hits:
        reader.take(hit)
    return reader.summary

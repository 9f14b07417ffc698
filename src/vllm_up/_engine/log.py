"""Reads vLLM's output as it passes: the phase, the figures it prints, and signs of failure."""

import re
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

MAX_LINE_BYTES = 64 * 1024
_MAX_SIGHTINGS = 64
_MAX_FRAMES = 200
_MAX_PROCESSES = 256

# A number, for the patterns here and in the table of causes.
N = r"-?\d{1,18}(?:\.\d{1,18})?"

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PROCESS = re.compile(r"\([^()]{1,80} pid=\d+[^()]{0,40}\)|\[rank\d+\]")
_FRAME = re.compile(r", line \d+, in (\w+)")
# As in `raise ValueError("`, where a JSON log has escaped the quote or not.
_OPENS_LITERAL = re.compile(r'\(f?\\?"$')
# Healthy starts quote errors in their advice and warnings.
_HARMLESS = re.compile(r'\b(?:DEBUG|INFO|WARNING) \d\d-\d\d |"level\w*": ?"(?:DEBUG|INFO|WARNING)"')
# pydantic gives its reason, "Value error, ...", on the line after the exception's name.
_EXCEPTION = re.compile(r"\b(?:(?:[A-Z]\w{0,60})?(?:Error|Exception):|error:|Value error,) \S.*")

# The lines that open each phase, from 0.3.2 on.
_PHASES = {
    "engine": r"Initializing an? (?:V[01] )?LLM engine",
    "connect": r"vLLM is using nccl==",
    "load": r"Starting to load model|Loading model from scratch|Using model weights format",
    "profile": r"Loading model weights took|Model loading took",
    "cache": r"Available KV cache memory|# (?:GPU|cuda) blocks|KV cache size: |Memory after warmup",
    "graphs": r"Capturing (?:the model for CUDA graphs|cudagraphs|CUDA graph)",
    "warm-up": r"Graph capturing finished",
    "server": r"init engine \(profile|Starting vLLM (?:API )?server",
    "listening": r"Application startup complete",
}
_PHASE = re.compile("|".join(f"({pattern})" for pattern in _PHASES.values()))

_FIGURES = tuple(
    re.compile(pattern)
    for pattern in (
        r"Initializing a V(?P<generation>[01]) LLM engine",
        rf"(?:Using max model len |max_seq_len=)(?P<max_model_len>{N})",
        rf" tensor_parallel_size=(?P<tensor_parallel_size>{N})",
        rf"non-default args: .*'gpu_memory_utilization': (?P<utilization>{N})",
        rf"Available KV cache memory: (?P<available_gib>{N}) GiB",
        rf"(?:reserved for KV Cache is |kv_cache_size=)(?P<available_gib>{N}) ?GiB",
        r"KV cache size: (?P<kv_tokens>\d[\d,]{0,23}) tokens",
        rf"# (?:GPU|cuda) blocks: (?P<kv_blocks>{N})",
        rf"Maximum concurrency for [\d,]+ tokens per request: (?P<concurrency>{N})x",
        # From 0.34 a provisional length comes first, and says that it is.
        rf"max_model_len(?:: reduced)? from (?P<max_model_len>{N}) to (?P<fitted_len>{N})\b"
        r"(?!.*final length is set)",
    )
)

# vLLM's own word that a start has failed. These wrap the cause, and never are it.
_CORE_FAILED = re.compile(
    r"EngineCore failed to start|WorkerProc (?:failed to start|initialization failed)"
    r"|Engine core initialization failed|Engine process failed to start"
)


@dataclass(frozen=True)
class Sign:
    """A message that points to a cause. Its named groups are its figures."""

    pattern: str
    seen_in: str
    # The start cannot succeed after this line, even if vLLM hangs instead of exiting.
    fatal: bool = False


@dataclass(frozen=True)
class Sighting:
    sign: Sign
    line: str
    figures: Mapping[str, float]
    frames: frozenset[str]
    phase: str


@dataclass(frozen=True)
class Reading:
    phase: str = "launch"
    figures: Mapping[str, float] = field(default_factory=dict)
    sightings: tuple[Sighting, ...] = ()
    # vLLM has said that this start failed.
    fatal: bool = False
    # The exception that best explains a failure which no sign names.
    exception: str | None = None

    @property
    def core_began(self) -> bool:
        return self.fatal or self.phase != Reading.phase


class Lines:
    """Cuts one stream into lines, at `\\r` too. Only the start of an overlong line is kept."""

    def __init__(self) -> None:
        self._partial = b""

    def feed(self, data: bytes) -> list[str]:
        """The lines that `data` completes. Empty data ends the stream."""
        *lines, rest = (self._partial + (data or b"\n")).replace(b"\r", b"\n").split(b"\n")
        self._partial = rest[:MAX_LINE_BYTES]
        return [line[:MAX_LINE_BYTES].decode(errors="replace") for line in lines if line]


class LogReader:
    """Takes the lines of one attempt, in bounded memory."""

    def __init__(self, signs: Iterable[Sign]) -> None:
        self._signs = [(sign, re.compile(sign.pattern)) for sign in signs]
        self._phase = Reading.phase
        self._figures: dict[str, float] = {}
        self._sightings: list[Sighting] = []
        # Ranks print their tracebacks at the same time, so frames are kept by process.
        self._frames: dict[str, deque[str]] = {}
        self._fatal = False
        self._exception: str | None = None
        self._exception_is_root = False

    def reading(self) -> Reading:
        return Reading(
            phase=self._phase,
            figures=dict(self._figures),
            sightings=tuple(self._sightings),
            fatal=self._fatal,
            exception=self._exception,
        )

    def see(self, line: str) -> None:
        line = _COLOUR.sub("", line)
        self._see_progress(line)
        if _HARMLESS.search(line):
            return
        frames = self._frames_after(line)
        if _CORE_FAILED.search(line):
            self._fatal = True
        elif not self._exception_is_root and (exception := _EXCEPTION.search(line)):
            # The first exception after a fatal line is its cause. Otherwise the last is likeliest.
            self._exception, self._exception_is_root = exception[0], self._fatal
        for sign, pattern in self._signs:
            if len(self._sightings) < _MAX_SIGHTINGS and (match := _message(pattern, line)):
                text = line[match.start() :].strip()
                sighting = Sighting(sign, text, _figures(match), frozenset(frames), self._phase)
                self._sightings.append(sighting)
                self._fatal |= sign.fatal

    def _see_progress(self, line: str) -> None:
        if (match := _PHASE.search(line)) and match.lastindex:
            self._phase = list(_PHASES)[match.lastindex - 1]
            # Healthy starts print tracebacks too, and this start has gone on since.
            if not self._fatal:
                self._exception = None
        for pattern in _FIGURES:
            if match := pattern.search(line):
                self._figures.update(_figures(match))

    def _frames_after(self, line: str) -> deque[str]:
        process = match[0] if (match := _PROCESS.search(line)) else ""
        if process not in self._frames and len(self._frames) >= _MAX_PROCESSES:
            self._frames.clear()
        frames = self._frames.setdefault(process, deque(maxlen=_MAX_FRAMES))
        if "Traceback (most recent call last)" in line:
            frames.clear()
        frames.extend(_FRAME.findall(line))
        return frames


def _message(pattern: re.Pattern[str], line: str) -> re.Match[str] | None:
    """The first match that is not a traceback's quote of the source that raises it."""
    for match in pattern.finditer(line):
        if not _OPENS_LITERAL.search(line, max(0, match.start() - 4), match.start()):
            return match
    return None


def _figures(match: re.Match[str]) -> dict[str, float]:
    texts = {name: text.replace(",", "") for name, text in match.groupdict().items() if text}
    return {name: float(text) if "." in text else int(text) for name, text in texts.items()}

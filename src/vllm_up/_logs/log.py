"""What is known of the log of one start: its phase, its figures, and signatures of failure."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_up._logs.markers import Marker, Phase
from vllm_up._logs.signature import Signature, Weight
from vllm_up._logs.traceback import CRASH, Raised
from vllm_up._request.grammar import Value
from vllm_up._situation import Detail
from vllm_up._situation.situation import UP_PHASES

SURE_STALL = 3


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
    process: bytes = b""
    line_number: int = -1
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
    # What else the log shows of its surroundings, such as `rocm`, `slurm` or `tegra`.
    platform: frozenset[Detail] = frozenset()
    # The flags and variables that it shows, and whether any flag that it does not is unset.
    settings: Mapping[str, Value] = field(default_factory=dict, repr=False)
    has_all_flags: bool = False
    has_cached_graphs: bool = False
    # Such as `generate` or `embed`.
    tasks: frozenset[str] = frozenset()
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
        return bool(self.exception and re.match(rf"{CRASH}|what\(\)", self.exception))

    @property
    def stalled(self) -> bool:
        return self.stall_signs >= SURE_STALL

    @property
    def core_began(self) -> bool:
        return bool(self.fatal) or self.phase != LogSummary.phase

    @property
    def served(self) -> bool:
        return self.phase == "listening"

    @property
    def came_up(self) -> bool:
        return self.phase in UP_PHASES

    @property
    def named(self) -> bool:
        return any(seen.weight is Weight.EXACT and not seen.outlived for seen in self.matches)

"""What happens to a launch, as its state machine is told."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vllm_up._diagnosis.log import LogSummary
from vllm_up._forecast.checkpoint import Checkpoint
from vllm_up._machine.readings import Machine
from vllm_up._policy.recall import Present, Record
from vllm_up._situation import Death, Ending, Problem


@dataclass(frozen=True)
class Began:
    # What an earlier launch of the same thing left.
    record: Record | None = None
    present: Present = field(default_factory=Present)
    # The model's files, if they are on this machine.
    checkpoint: Checkpoint | None = None
    # Its last attempt never ended, where the kernel kills a whole container for lack of RAM.
    was_killed: bool = False
    # How earlier servers of the same thing died on these GPUs.
    deaths: tuple[Death, ...] = ()


@dataclass(frozen=True)
class Measured:
    machine: Machine
    # How long it took, after an attempt had ended, for as much to be free as before it.
    waited_s: float = 0


@dataclass(frozen=True)
class Logged:
    summary: LogSummary


@dataclass(frozen=True)
class Reported:
    """From the plugin, in one of vLLM's processes. Its channel names the places and answers."""

    pid: int
    place: str
    figures: Mapping[str, float]
    # The error that it holds back while it waits, and the kinds of answer that it can apply.
    error: str = ""
    can: Sequence[str] = ()


@dataclass(frozen=True)
class Ready:
    summary: LogSummary
    # The context that the server gives its clients, if it was asked and told.
    offered_tokens: int | None = None


@dataclass(frozen=True)
class Suspected:
    """The watchdog has begun to suspect a hang. Without a sign, it has ceased to."""

    sign: str | None = None
    seen: str = ""
    left_s: float = 0


@dataclass(frozen=True)
class Ended:
    summary: LogSummary
    ending: Ending
    # The server had answered, or its log shows that it came and went between two probes.
    was_ready: bool = False
    stopped_by: int | None = None
    # Of a server: its last output, the Unix time, and whether a stop came just after its death.
    tail: bytes = field(default=b"", repr=False)
    at: float = 0
    is_unwanted: bool = False


@dataclass(frozen=True)
class Inspected:
    problems: tuple[Problem, ...] = ()
    # The model is whole in the Hub's cache.
    is_cached: bool = False


Event = Began | Inspected | Measured | Logged | Reported | Ready | Suspected | Ended

"""What an attempt shows of itself, from its first line to its end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vllm_up._logs.log import LogSummary
from vllm_up._situation import Ending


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


AttemptEvent = Logged | Reported | Ready | Suspected | Ended

"""What happens to a launch, as its state machine is told."""

from dataclasses import dataclass

from vllm_up._diagnosis.log import LogSummary
from vllm_up._forecast.checkpoint import Checkpoint
from vllm_up._machine.readings import Machine
from vllm_up._policy.recall import Record
from vllm_up._situation import Ending


@dataclass(frozen=True)
class Began:
    # What an earlier launch of the same thing left, and this boot, these GPUs and the time.
    record: Record | None = None
    place: str = ""
    now: float = 0
    # The model's files, if they are on this machine.
    checkpoint: Checkpoint | None = None


@dataclass(frozen=True)
class Measured:
    machine: Machine


@dataclass(frozen=True)
class Logged:
    summary: LogSummary


@dataclass(frozen=True)
class Ready:
    summary: LogSummary


@dataclass(frozen=True)
class Ended:
    summary: LogSummary
    ending: Ending
    # The server had answered, or its log shows that it came and went between two probes.
    was_ready: bool = False
    stopped_by: int | None = None


Event = Began | Measured | Logged | Ready | Ended

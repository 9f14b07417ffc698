"""What happens to a launch, as its state machine is told."""

from dataclasses import dataclass, field

from vllm_up._logs.events import AttemptEvent
from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._machine.readings import Machine, Problem
from vllm_up._situation import Failure
from vllm_up._situation.history import Record, Seen


@dataclass(frozen=True)
class Began:
    # What earlier launches of the same thing left.
    record: Record = field(default_factory=Record)
    seen: Seen = field(default_factory=Seen)
    model_is_folder: bool = False
    # The model's files, if they are on this machine.
    checkpoint: Checkpoint | None = None
    # The last attempt never ended, where the kernel kills a whole container for lack of RAM.
    was_killed: bool = False
    # What the kept code has been set aside for.
    code_set_aside: Failure | None = None


@dataclass(frozen=True)
class Measured:
    machine: Machine
    # How long it took, after an attempt had ended, for as much to be free as before it.
    waited_s: float = 0


@dataclass(frozen=True)
class Inspected:
    problems: tuple[Problem, ...] = ()
    # The model is whole in the Hub's cache.
    is_cached: bool = False


Event = Began | Inspected | Measured | AttemptEvent

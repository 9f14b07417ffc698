"""What a launch's state machine asks for, and the events that it is told of."""

import enum
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from vllm_up._errors import StoppedError
from vllm_up._logs.events import AttemptEvent, Suspected
from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._machine.readings import Machine, Problem
from vllm_up._memory.budget import has_neighbours
from vllm_up._policy.decide import Verdict
from vllm_up._policy.lost import gained_bytes, has_less_free, missing_bytes
from vllm_up._situation import Cause, Change, Failure, Situation
from vllm_up._situation.failure import Outcome, Record, Seen

# A driver takes some seconds to clear tens of GiB.
_RETURN_S = 30.0


@dataclass(frozen=True)
class Warn:
    message: str


@dataclass(frozen=True)
class Pause:
    seconds: float


@dataclass(frozen=True)
class Recalled:
    outcome: Outcome
    # If that launch gave up: why, and how long ago.
    verdict: Verdict | None = None
    age_s: float = 0


@dataclass(frozen=True)
class Remember:
    record: Record


@dataclass(frozen=True)
class SetCodeAside:
    """Later starts do without the kept code, until one of them has worked."""

    # What it is suspected of, or None once it is cleared of that.
    cause: Cause | None


@dataclass(frozen=True)
class AwaitMemory:
    """Measure for as long as something lacks, while no engine runs. `Measured` follows."""

    lacks: Callable[[Machine], object]
    timeout_s: float
    # If it may be moving by that reading, go on until it has stopped, too.
    may_move: Callable[[Machine], object] = lambda _machine: False


@dataclass(frozen=True)
class Answer:
    """To `Reported`. Without one, vLLM goes on as it would without the plugin."""

    values: Mapping[str, float]


@dataclass(frozen=True)
class Died:
    verdict: Verdict
    # None where it is not restarted.
    restart_in_s: float | None = None


@dataclass(frozen=True)
class Exit:
    code: int
    # The launcher's state from now on, and why, if there is more to say than the code.
    state: str
    why: Verdict | StoppedError | None = None


class Do(enum.Enum):
    # Start vLLM on the plan. `Logged`, `Ready` and `Ended` follow.
    START = enum.auto()
    # End the attempt that is running. `Ended` follows.
    ABORT = enum.auto()
    # Measure the memory beside the attempt. `Measured` follows.
    MEASURE = enum.auto()
    # Wait until no other launcher is starting on these GPUs.
    TAKE_TURN = enum.auto()
    # Look at the surroundings anew, for a restart. `Began` follows.
    RECALL = enum.auto()
    # Look at the installed packages and the model's files. `Inspected` follows.
    INSPECT = enum.auto()
    # Say that the server is ready, and let others start on its GPUs.
    SERVE = enum.auto()


Report = Warn | Change | Recalled | Failure | Suspected | Died
Action = Do | Answer | AwaitMemory | Pause | Remember | SetCodeAside | Exit | Report


def await_return(before: Situation, failure: Failure | None = None) -> list[Action]:
    """Waits until an ended attempt's memory is back, and steady if it has been seen to move."""
    lacks = functools.partial(missing_bytes, before, failure=failure)

    def may_move(now: Machine) -> bool:
        if failure:
            return failure.cause == Cause.MEMORY_CHANGED
        is_as_before = not (gained_bytes(before, now) or has_less_free(before, now))
        return has_neighbours(before) or not is_as_before

    return [Do.TAKE_TURN, AwaitMemory(lacks, _RETURN_S, may_move)]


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


@dataclass(frozen=True)
class Noticed:
    """Something that is wrong with the line, which was seen and told beside the first attempt."""

    problem: Problem


Event = Began | Inspected | Noticed | Measured | AttemptEvent

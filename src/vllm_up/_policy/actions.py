"""What a launch's state machine asks for. The details are in the state that comes with it."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from vllm_up._errors import StoppedError
from vllm_up._logs.events import Suspected
from vllm_up._policy.decide import Verdict
from vllm_up._policy.recall import Recalled, Record
from vllm_up._request.grammar import MAX_MODEL_LEN
from vllm_up._situation import Change, Death, Failure


@dataclass(frozen=True)
class Warn:
    message: str


@dataclass(frozen=True)
class Pause:
    seconds: float


@dataclass(frozen=True)
class Remember:
    # None forgets.
    record: Record | None


@dataclass(frozen=True)
class RememberDeaths:
    deaths: tuple[Death, ...]


@dataclass(frozen=True)
class SetCodeAside:
    """Later starts do without the kept code, until one of them has worked."""

    # What it is suspected of.
    cause: str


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
    why: Verdict | Died | StoppedError | None = None


class Do(enum.Enum):
    # Start vLLM on the plan. `Logged`, `Ready` and `Ended` follow.
    START = enum.auto()
    # End the attempt that is running. `Ended` follows.
    ABORT = enum.auto()
    # Measure the memory, beside the attempt if one is running. `Measured` follows.
    MEASURE = enum.auto()
    # Wait until the ended attempt's memory is back. `Measured` follows.
    AWAIT_MEMORY = enum.auto()
    # Look at the installed packages and the model's files. `Inspected` follows.
    INSPECT = enum.auto()
    # Say that the server is ready, and let others start on its GPUs.
    SERVE = enum.auto()


Report = Warn | Change | Recalled | Failure | Suspected | Died
Action = Do | Answer | Pause | Remember | RememberDeaths | SetCodeAside | Exit | Report


def but_context(actions: Iterable[Action]) -> list[Action]:
    """Without the context's single steps, which are reported as one."""
    return [it for it in actions if not (isinstance(it, Change) and it.setting == MAX_MODEL_LEN)]

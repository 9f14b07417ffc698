"""A launch's one history: its failures, of starts and of serving alike, oldest first."""

import enum
from dataclasses import dataclass

from vllm_up._situation.causes import Detail
from vllm_up._situation.failure import Failure

# The free and the spare bytes of each pool.
Memory = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Seen:
    """The surroundings at some moment, by which a later launch tells whether a cause holds."""

    time: float = 0
    # As it was before the attempt began.
    memory: Memory = ()
    shm_free_bytes: int | None = None
    # Digests of this boot with these GPUs, and of the model's files.
    place: str = ""
    model: str | None = None


@dataclass(frozen=True)
class Incident:
    """One failure, with what was seen around it."""

    failure: Failure
    seen: Seen = Seen()
    # It ended a server, not a start.
    is_death: bool = False
    # How many more starts were allowed. The last one gets the strongest remedy.
    attempts_left: int = 2
    exit_code: int | None = None
    # Others took memory meanwhile, so it says nothing of a later launch.
    had_visitor: bool = False
    # How much less was free after the attempt than before it.
    lost_bytes: float = 0
    # It is of an earlier launch. That launch gave up, for all that it did about it.
    is_remembered: bool = False
    was_in_vain: bool = False

    @property
    def is_in_place(self) -> bool:
        return Detail.IN_PLACE in self.failure.details

    @property
    def ended_attempt(self) -> bool:
        return not (self.is_death or self.is_in_place)


History = tuple[Incident, ...]


class Outcome(str, enum.Enum):
    TRYING = "trying"
    WORKED = "worked"
    HOPELESS = "hopeless"


@dataclass(frozen=True)
class Record:
    """What a launch leaves for the next: the failures that still hold, and how far it came."""

    history: History = ()
    outcome: Outcome = Outcome.TRYING

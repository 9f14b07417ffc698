"""Why an attempt failed, and a launch's one history of such failures."""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from vllm_up._machine.readings import Problem
from vllm_up._request.secrets import mask, quote
from vllm_up._situation.causes import Cause, Detail

# The free and the spare bytes of each pool.
Memory = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Failure:
    cause: Cause
    evidence: tuple[str, ...] = ()
    # vLLM's own numbers, from the message and the lines before it.
    figures: Mapping[str, float] = field(default_factory=dict)
    details: frozenset[Detail] = frozenset()
    phase: str = "launch"
    core_began: bool = True
    # The cache had been sized, so a lower fraction would have left more memory free.
    after_sizing: bool = True
    # The root exception, its file and function, and the optional part of vLLM that it came from.
    exception: str | None = None
    raised_in: str | None = None
    component: str | None = None
    # All lines of that exception's message, and a harmless setting that it asks for, as typed.
    message: str | None = None
    named_switch: str | None = None
    problems: tuple[Problem, ...] = ()
    # Where a shortcut is blamed, the cause that the log showed.
    stands_for: Cause | None = None

    def quoted(self, secrets: Collection[str]) -> "Failure":
        """Fit to be printed and stored."""
        exception = self.exception and mask(self.exception, secrets)
        message = self.message and mask(self.message, secrets)
        evidence = quote(self.evidence, secrets)
        return replace(self, evidence=evidence, exception=exception, message=message)


@dataclass(frozen=True)
class ProcessExit:
    name: str
    pid: int
    # As a shell gives it, or None where only its parent has seen it.
    exit_code: int | None


@dataclass(frozen=True)
class Ending:
    """How an attempt's processes ended, which its log does not show."""

    # As a shell gives it, or None if the launcher had to kill them.
    exit_code: int | None = None
    # They hung while the ranks were connecting, while kernels were being tuned, or after a fork.
    stalled: bool = False
    # Why the memory guard ended them, and whether compilers were running then.
    guard: str | None = None
    building: bool = False
    # The first of them to end, and what showed a lack of RAM at that moment, if anything did.
    first_exit: ProcessExit | None = None
    lack_of_ram: str | None = None
    # What the watchdog saw, if it ended the server.
    hang: Failure | None = None
    # They were forked, the folder for their compiled code, and whether that held any before.
    forked: bool = False
    caches: str | None = None
    had_kept_code: bool = False
    # That was only the shared kernels of Triton and Inductor.
    kept_only_kernels: bool = False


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
    seen: Seen = field(default_factory=Seen)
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


# Of starts and of serving alike, oldest first.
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

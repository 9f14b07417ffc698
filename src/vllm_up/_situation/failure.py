"""Why an attempt failed."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Failure:
    cause: str
    evidence: tuple[str, ...] = ()
    # vLLM's own numbers, from the message and the lines before it.
    figures: Mapping[str, float] = field(default_factory=dict)
    # Which kind of its cause this is, as the table of signatures names them.
    details: frozenset[str] = frozenset()
    phase: str = "launch"
    core_began: bool = True
    # The cache had been sized, so a lower fraction would have left more memory free.
    after_sizing: bool = True


@dataclass(frozen=True)
class Ending:
    """How an attempt's processes ended, which its log does not show."""

    # As a shell gives it, or None if the launcher had to kill them.
    exit_code: int | None = None
    # They hung while the ranks were connecting.
    stalled: bool = False
    # Why the memory guard ended them, and whether compilers were running then.
    guard: str | None = None
    building: bool = False
    # The cgroup's count of processes that the kernel has killed for memory went up.
    oom_killed: bool = False

    @property
    def lack_of_ram(self) -> str | None:
        if self.oom_killed and not self.guard:
            return "the kernel killed a process of this container for lack of RAM"
        return self.guard and f"the launcher ended vLLM: {self.guard}"

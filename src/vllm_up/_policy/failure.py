"""Why an attempt failed."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Failure:
    cause: str
    evidence: tuple[str, ...] = ()
    # vLLM's own numbers, from the message and the lines before it.
    figures: Mapping[str, float] = field(default_factory=dict)
    # Which kind of its cause this is, as the table of signs names them.
    details: frozenset[str] = frozenset()
    phase: str = "launch"
    core_began: bool = True
    # The cache had been sized, so a lower fraction would have left more memory free.
    after_sizing: bool = True

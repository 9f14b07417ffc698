"""A failed attempt, with all that is known when the next one is chosen."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_up._policy.budget import Budget, read_budget
from vllm_up._policy.plan import Plan
from vllm_up._policy.situation import Situation
from vllm_up._request import grammar
from vllm_up._units import GIB

# V0 counts its cache in blocks of this many tokens, unless told otherwise.
_BLOCK_TOKENS = 16


@dataclass(frozen=True)
class Failure:
    cause: str
    evidence: tuple[str, ...] = ()
    # vLLM's own numbers, from the message and the lines before it.
    figures: Mapping[str, float] = field(default_factory=dict)
    core_began: bool = True
    # The cache had been sized, so a lower fraction would have left more memory free.
    after_sizing: bool = True


@dataclass(frozen=True)
class Case:
    situation: Situation
    plan: Plan
    failure: Failure
    # The next attempt is the last, so it takes no chances.
    last: bool = False

    @property
    def budget(self) -> Budget | None:
        return read_budget(self.situation)

    @property
    def fraction(self) -> float:
        """The fraction that the failed attempt ran with."""
        if (logged := self.figure("utilization")) is not None:
            return logged
        return float(self.plan.flags.get(grammar.UTILIZATION, self.situation.asked_fraction))

    @property
    def total_bytes(self) -> float | None:
        if budget := self.budget:
            return budget.tightest.total_bytes
        return self.figure_bytes("total_gib") or None

    @property
    def eager(self) -> bool:
        asked = self.situation.request.switch(grammar.ENFORCE_EAGER)
        return bool(self.plan.flags.get(grammar.ENFORCE_EAGER, asked))

    @property
    def longest_context(self) -> float | None:
        """The longest context that vLLM said would fit."""
        return self.figure("estimated_max_len") or self.figure("kv_tokens")

    @property
    def requests_cached(self) -> float | None:
        """How many requests of the full context the cache could hold."""
        blocks, length = self.figure("kv_blocks"), self.figure("max_model_len")
        tokens = self.figure("kv_tokens") or (blocks and blocks * _BLOCK_TOKENS)
        return self.figure("concurrency") or (tokens / length if tokens and length else None)

    def count(self, flag: str) -> int | None:
        """A whole-number flag as the failed attempt had it."""
        ours = self.plan.flags.get(flag)
        return ours if isinstance(ours, int) else self.situation.request.count(flag)

    def figure(self, name: str) -> float | None:
        return self.failure.figures.get(name)

    def figure_bytes(self, name: str) -> float | None:
        gib = self.figure(name)
        return None if gib is None else gib * GIB

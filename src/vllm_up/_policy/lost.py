"""Unified memory that a failed attempt did not give back. Pure.

Each retry may lose more, so fitting every plan to what is left would spiral down. One plan is
fitted, and if memory fails that one too, the host has to free it.
"""

from dataclasses import dataclass, replace

from vllm_up._errors import EXIT_NO_FIT
from vllm_up._policy.advice import DROP_CACHES
from vllm_up._policy.budget import read_budget
from vllm_up._policy.causes import BY_NAME
from vllm_up._policy.decide import Verdict
from vllm_up._policy.failure import Failure
from vllm_up._policy.plan import Plan
from vllm_up._policy.recall import fit_to_present
from vllm_up._policy.situation import Situation
from vllm_up._units import GIB, show_bytes


@dataclass(frozen=True)
class LostMemory:
    missing_bytes: float = 0
    # A plan has been lowered for it.
    fitted: bool = False

    def face(
        self, missing_bytes: float, now: Situation, plan: Plan, failure: Failure
    ) -> tuple["LostMemory", Plan | Verdict]:
        lost = replace(self, missing_bytes=self.missing_bytes + missing_bytes)
        lower, budget = (
            fit_to_present(now, plan, "memory did not come back, and less is free"),
            read_budget(now),
        )
        if lower is None or budget is None:
            return lost, plan
        weights_gib = failure.figures.get("weights_gib", 0)
        if self.fitted or budget.ceiling * budget.tightest.total_bytes <= weights_gib * GIB:
            return lost, Verdict(failure, lost._fix, EXIT_NO_FIT)
        return replace(lost, fitted=True), lower

    def review(self, decision: Plan | Verdict, failure: Failure) -> Plan | Verdict:
        if not self.missing_bytes or BY_NAME[failure.cause].exit_code != EXIT_NO_FIT:
            return decision
        if isinstance(decision, Verdict):
            return replace(decision, fix=f"{self._fix}\nelse {decision.fix}")
        return Verdict(failure, self._fix, EXIT_NO_FIT) if self.fitted else decision

    @property
    def _fix(self) -> str:
        missing = show_bytes(self.missing_bytes)
        return f"free the {missing} that did not come back, by {DROP_CACHES}, and start again"

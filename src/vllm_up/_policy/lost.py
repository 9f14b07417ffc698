"""Memory that has come free since it was measured, or that a failed attempt did not give back.

On unified memory each retry may lose more, so fitting every plan to what is left would spiral down.
One plan is fitted, and if memory fails that one too, the host has to free it.
"""

import math
from dataclasses import dataclass, replace

from vllm_up._errors import EXIT_NO_FIT
from vllm_up._machine.host import DROP_CACHES
from vllm_up._machine.readings import Machine
from vllm_up._memory.budget import noise_bytes, pools, read_budget, round_up
from vllm_up._policy.decide import Verdict
from vllm_up._policy.failed import FailedAttempt, just_under
from vllm_up._policy.recall import fit_to_present
from vllm_up._policy.remedies.context import cut_context
from vllm_up._policy.responses import RESPONSES
from vllm_up._request.grammar import MAX_MODEL_LEN, UTILIZATION
from vllm_up._situation import Cause, Failure, Plan, Situation
from vllm_up._units import GIB, show_bytes


def missing_bytes(before: Situation, now: Machine, failure: Failure | None = None) -> float:
    """How much less is free than before. Plain RAM is back as soon as the processes are gone."""
    # If vLLM found less free than we did, a neighbour took it, and it is not coming back.
    seen = failure.figures if failure and failure.cause == Cause.FREE_MEMORY else {}
    missing = [0.0]
    for old, new in zip(pools(before), pools(replace(before, machine=now)), strict=False):
        less = min(old.spare_bytes, seen.get("free_gib", math.inf) * GIB) - new.spare_bytes
        if less > noise_bytes(before, old) and not before.on_cpu:
            missing.append(less)
    return max(missing)


def gained_bytes(before: Situation, now: Machine) -> float:
    """How much more is free than before. What the engine holds meanwhile can only hide some."""
    pairs = zip(pools(before), pools(replace(before, machine=now)), strict=False)
    gains = [(new.spare_bytes - old.spare_bytes, old) for old, new in pairs]
    return max((more for more, old in gains if more > noise_bytes(before, old)), default=0)


@dataclass(frozen=True)
class LostMemory:
    missing_bytes: float = 0
    # A plan has been lowered for it.
    fitted: bool = False

    def face(
        self, missing_bytes: float, now: Situation, plan: Plan, failure: Failure
    ) -> tuple["LostMemory", Plan | Verdict]:
        lost = replace(self, missing_bytes=self.missing_bytes + missing_bytes)
        lower = fit_to_present(now, plan, "memory did not come back, and less is free")
        if lower is None or (budget := read_budget(now)) is None:
            return lost, plan
        room = budget.ceiling * budget.tightest.total_bytes
        holds_weights = room > failure.figures.get("weights_gib", 0) * GIB
        if not self.fitted and holds_weights and (fitted := _with_context(now, lower, failure)):
            return replace(lost, fitted=True), fitted
        return lost, Verdict(failure, lost._fix, EXIT_NO_FIT)

    def review(self, decision: Plan | Verdict, failure: Failure) -> Plan | Verdict:
        if not self.missing_bytes or RESPONSES[failure.cause].exit_code != EXIT_NO_FIT:
            return decision
        if isinstance(decision, Verdict):
            return replace(decision, fix=f"{self._fix}\nelse {decision.fix}")
        return Verdict(failure, self._fix, EXIT_NO_FIT) if self.fitted else decision

    @property
    def _fix(self) -> str:
        missing = show_bytes(self.missing_bytes)
        return f"free the {missing} that did not come back, by {DROP_CACHES}, and start again"


def _with_context(now: Situation, lower: Plan, failure: Failure) -> Plan | None:
    """`lower`, with no more context than the failed attempt's figures give its smaller cache."""
    earlier = FailedAttempt(now, lower.history[-1][0], failure)
    failed = earlier.with_plan(lower)
    have, longest, total = earlier.cache_bytes, earlier.longest_context, earlier.total_bytes
    if not (have and have > 0 and longest and total) or lower.flags.get(MAX_MODEL_LEN) == "auto":
        return lower
    fits = longest * (1 + (failed.fraction - earlier.fraction) * total / have)
    if fits >= (failed.context or 0):
        return lower
    return cut_context(failed, just_under(fits), f"that cache holds about {fits:.0f} tokens")


def make_way(now: Situation, plan: Plan, missing_bytes: float) -> Plan:
    """For a neighbour that has come to a GPU. The failed attempt took its memory for its own."""
    lower = fit_to_present(now, plan, "")
    if lower is None or (budget := read_budget(now)) is None:
        return plan
    fraction = now.fraction(plan)
    same_cache = round_up(fraction - missing_bytes / budget.tightest.total_bytes)
    reason = f"others have taken {show_bytes(missing_bytes)}"
    return plan.with_flag(UTILIZATION, fraction, max(same_cache, now.fraction(lower)), reason)

"""Memory that has come free since it was measured, or that a failed attempt did not give back.

On unified memory each retry may lose more, so fitting every plan to what is left would spiral down.
One plan is fitted, and if memory fails that one too, the host has to free it.
"""

import math
from dataclasses import replace

from vllm_up._errors import EXIT_NO_FIT
from vllm_up._machine.host import DROP_CACHES
from vllm_up._machine.readings import Machine
from vllm_up._memory.budget import noise_bytes, pools, read_budget, round_up
from vllm_up._policy.decide import Verdict
from vllm_up._policy.failed import FailedAttempt, just_under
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


def has_less_free(before: Situation, now: Machine) -> bool:
    """Whether less is free than before, whoever has it."""
    return gained_bytes(replace(before, machine=now), before.machine) > 0


def lower_fraction(now: Situation, plan: Plan, why: str) -> Plan | None:
    """A lower fraction, if a plan that rests on an earlier reading needs one."""
    budget, fraction = read_budget(now.as_run(plan)), now.fraction(plan)
    if budget is None or fraction <= max(budget.bare_ceiling, budget.as_asked):
        return None
    if not now.request.may_change(UTILIZATION):
        return None
    if now.on_cpu and (now.cache_is_fixed or now.ignores_fraction):
        return None
    reason = f"{why}: {show_bytes(budget.tightest.free_bytes)}"
    return plan.with_flag(UTILIZATION, fraction, max(budget.start, budget.ceiling), reason)


def make_way(now: Situation, plan: Plan, missing_bytes: float) -> Plan:
    """Lowers the fraction for a neighbour that has come to a GPU, unless the plugin will.

    The failed attempt took the neighbour's memory for its own.
    """
    lower = lower_fraction(now, plan, "")
    if now.may_be_mended or lower is None or (budget := read_budget(now)) is None:
        return plan
    fraction = now.fraction(plan)
    same_cache = round_up(fraction - missing_bytes / budget.tightest.total_bytes)
    reason = f"others have taken {show_bytes(missing_bytes)}"
    return plan.with_flag(UTILIZATION, fraction, max(same_cache, now.fraction(lower)), reason)


def with_fitting_context(failed: FailedAttempt, lower: Plan) -> Plan | None:
    """`lower`, with no more context than the failed attempt's figures give its smaller cache."""
    budget, weights = failed.budget, failed.figure_bytes("weights_gib") or 0
    if budget and budget.ceiling * budget.tightest.total_bytes <= weights:
        return None
    lowered = failed.with_plan(lower)
    have, longest, total = failed.cache_bytes, failed.longest_context, failed.total_bytes
    if not (have and have > 0 and longest and total) or lower.flags.get(MAX_MODEL_LEN) == "auto":
        return lower
    fits = longest * (1 + (lowered.fraction - failed.fraction) * total / have)
    if fits >= (lowered.context or 0):
        return lower
    return cut_context(lowered, just_under(fits), f"that cache holds about {fits:.0f} tokens")


def review(
    decision: Plan | Verdict, failure: Failure, lost_bytes: float, was_lowered: bool
) -> Plan | Verdict:
    """The decision on a failure that came after the driver had kept memory."""
    if RESPONSES[failure.cause].exit_code != EXIT_NO_FIT:
        return decision
    verdict = verdict_for(failure, lost_bytes)
    if isinstance(decision, Verdict):
        return replace(decision, fix=f"{verdict.fix}\nelse {decision.fix}")
    return verdict if was_lowered else decision


def verdict_for(failure: Failure, lost_bytes: float) -> Verdict:
    lost = show_bytes(lost_bytes)
    fix = f"free the {lost} that did not come back, by {DROP_CACHES}, and start again"
    return Verdict(failure, fix, EXIT_NO_FIT)

"""What the forecast adds to the main job: a warning, or an attempt saved. It never refuses."""

from dataclasses import replace

from vllm_up._forecast.checkpoint import Checkpoint
from vllm_up._forecast.forecast import Need, forecast, read_need
from vllm_up._policy.remedies.context import MARGINS_MAY_COST
from vllm_up._request.grammar import MAX_MODEL_LEN, UTILIZATION
from vllm_up._situation import Plan, Situation
from vllm_up._situation.budget import Budget, highest_fraction, read_budget
from vllm_up._units import show_bytes


def advise(situation: Situation, plan: Plan, checkpoint: Checkpoint) -> tuple[Plan, list[str]]:
    if (budget := read_budget(situation)) is None:
        return plan, []
    need = read_need(situation, checkpoint)
    found = forecast(situation, plan, need)
    if found.obstacle or not need.keeps_cache:
        return plan, []
    for load in found.loads:
        if load.weights_bytes and load.weights_bytes > load.free_bytes:
            return plan, [
                f"the weights need about {show_bytes(load.weights_bytes)}, and {load.name} has "
                f"{show_bytes(load.free_bytes)} free; starting anyway. `vllm-up plan` with this "
                "line shows what would fit"
            ]
    may_choose = situation.may_be_capped and situation.may_pass_auto_length
    # Under a cap that the line may not need, `auto` would pay for our margin with context.
    may_choose &= situation.fraction(plan) >= budget.as_asked
    if may_choose and MAX_MODEL_LEN not in plan.flags and _surely_too_long(situation, plan, need):
        return _let_engine_choose(situation, plan, need, budget), []
    return plan, []


def _surely_too_long(situation: Situation, plan: Plan, need: Need) -> bool:
    """At the highest fraction, and even if the overhead were half of what is expected."""
    hopeful = replace(need, overhead_bytes=(need.overhead_bytes or 0) // 2)
    longest = forecast(situation, plan, hopeful).max_context
    return longest is not None and longest < (need.context or 0)


def _let_engine_choose(situation: Situation, plan: Plan, need: Need, budget: Budget) -> Plan:
    """`auto` ends the retries, so the fraction is raised now as a retry would have raised it."""
    first, highest = situation.fraction(plan), highest_fraction(situation, plan, budget)

    def longest(fraction: float) -> int:
        return forecast(situation, plan, need, fraction).max_context or 0

    candidates = [budget.roomy]
    if not budget.reserve_bytes:
        candidates.append(min(budget.ceiling, situation.asked_fraction))
    fraction = first
    for candidate in (min(candidate, highest) for candidate in candidates):
        if longest(fraction) < longest(candidate) * (1 - MARGINS_MAY_COST):
            fraction = candidate
    # Near the minimum more has to be given up, and only vLLM's own figures may decide that.
    if (tokens := longest(fraction)) < situation.min_context:
        return plan
    if fraction > first and situation.request.options.attempts > 1:
        plan = replace(plan, with_margins=(first, longest(first)))
        plan = plan.with_flag(UTILIZATION, first, fraction, "to keep more context")
    reason = (
        f"about {tokens} of the model's {need.context} tokens should fit, so vLLM picks how many"
    )
    return plan.with_flag(MAX_MODEL_LEN, None, "auto", reason)

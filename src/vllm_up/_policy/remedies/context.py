"""Remedies that shorten the context."""

from dataclasses import replace

from vllm_up._policy.case import Case
from vllm_up._policy.plan import Plan
from vllm_up._policy.remedies.cache import JITTER_BYTES, ceiling
from vllm_up._policy.situation import Situation
from vllm_up._request import grammar
from vllm_up._request.grammar import CHUNKED_PREFILL, MAX_MODEL_LEN, UTILIZATION

_ESTIMATE_SHARE = 0.99
# Our own margins are kept while they cost less of the context than this.
_MARGINS_MAY_COST = 0.02
# V0 turns chunked prefill on by itself only above this length.
_V0_CHUNKS_ABOVE = 32768


def shorten_context(case: Case) -> Plan | None:
    """The longest context that fits, in a cache as large as free memory allows."""
    length, longest = case.context, case.longest_context
    if length is None or longest is None:
        return None
    floor = least_context(case)
    for fraction, fits in _cache_options(case, longest):
        shorter = max(floor, just_under(min(fits, length)))
        if shorter > fits:
            continue
        plan = case.plan
        if fraction > case.fraction:
            plan = replace(plan, with_margins=(case.fraction, just_under(longest)))
            plan = plan.with_flag(UTILIZATION, case.fraction, fraction, "to keep more context")
        return cut_context(case.having(plan), shorter, f"the cache holds about {fits:.0f} tokens")
    return None


def take_margins_back(case: Case) -> Plan | None:
    """Memory that was spent on a little more context turned out to be needed outside the cache."""
    if case.plan.with_margins is None:
        return None
    fraction, length = case.plan.with_margins
    if fraction >= case.fraction:
        return None
    plan = replace(case.plan, with_margins=None, fraction_limit=fraction)
    plan = plan.with_flag(UTILIZATION, case.fraction, fraction, "our raise left too little free")
    return cut_context(case.having(plan), length, "the cache is as it was before that raise")


def use_model_limit(case: Case) -> Plan | None:
    limit = case.figure("model_limit")
    return cut_context(case, int(limit), "the model's own limit") if limit else None


def cut_context(case: Case, shorter: int, reason: str) -> Plan | None:
    length, situation = case.context, case.situation
    if situation.request.keeps("context") or not least_context(case) <= shorter < (length or 0):
        return None
    plan = case.plan.with_flag(MAX_MODEL_LEN, length, shorter, reason + context_warning(situation))
    chunked_unasked = case.figure("batched_tokens") and case.switch(CHUNKED_PREFILL) is None
    stops_chunking = situation.uses_v0 and chunked_unasked and shorter <= _V0_CHUNKS_ABOVE
    if stops_chunking and case.can_pass(CHUNKED_PREFILL):
        reason = "vLLM would turn it off at this length, and need more memory than before"
        plan = plan.with_flag(CHUNKED_PREFILL, None, True, reason)
    return plan


def least_context(case: Case) -> int:
    """The user's floor, and those that vLLM sets by other flags."""
    situation = case.situation
    floors = [situation.min_context, case.count(grammar.LONG_PREFILL) or 0]
    if situation.uses_v0:
        # Batched tokens follow the context there, and may not fall below the sequences.
        floors.append(case.count(grammar.MAX_NUM_SEQS) or 0)
    return max(floors)


def context_warning(situation: Situation) -> str:
    """What a shorter context costs. The two families are known by name only."""
    model = (situation.request.model or "").lower().replace("-", "").replace("_", "")
    cost = "; longer requests will be refused"
    if "phi3" in model or "phi4" in model:
        return f"{cost}, and a LongRoPE model answers differently at or below its original length"
    if "llama4" in model:
        return f"{cost}, and Llama 4 answers differently at 32768 or below"
    return cost


def just_under(tokens: float) -> int:
    return int(tokens * _ESTIMATE_SHARE) // 16 * 16


def _cache_options(case: Case, longest: float) -> list[tuple[float, float]]:
    """Fractions to run with, most wanted first, each with the context that would then fit."""
    have, budget = case.cache_bytes, case.budget
    utmost = ceiling(case, utmost=True)
    if case.last or not have or have < 0 or utmost is None or budget is None:
        return [(case.fraction, longest)]
    total = budget.tightest.total_bytes

    def option(highest: float) -> tuple[float, float]:
        fraction = max(case.fraction, min(highest, utmost))
        gained = max(0, (fraction - case.fraction) * total - JITTER_BYTES)
        return fraction, longest * (1 + gained / have)

    # Beyond what the line asked for, and out of a host's reserve, margins are given up only to
    # stay above the floor: the loss comes anyway.
    first, uncapped = (
        option(budget.roomy),
        option(min(budget.ceiling, case.situation.asked_fraction)),
    )
    if not budget.reserve_bytes and first[1] < uncapped[1] * (1 - _MARGINS_MAY_COST):
        first = uncapped
    return [first, option(budget.ceiling), option(utmost)]

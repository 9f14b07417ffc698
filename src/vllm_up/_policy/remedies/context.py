"""Remedies that shorten the context."""

from dataclasses import replace

from vllm_up._memory.budget import GRAPH_BYTES, round_down
from vllm_up._memory.defaults import V0_CHUNKS_ABOVE
from vllm_up._policy.failed import EXACT_SHARE, JITTER_BYTES, FailedAttempt, just_under
from vllm_up._policy.remedies.cache import ceiling, fit_to_free_memory
from vllm_up._request.grammar import CHUNKED_PREFILL, MAX_MODEL_LEN
from vllm_up._situation import Cause, Plan
from vllm_up._units import MIB

LONGER_IS_REFUSED = "longer requests will be refused"
# Our own margins are kept while they cost less of the context than this.
_MARGINS_MAY_COST = 0.02
# What a warm-up may lack beyond the allocation that failed.
_WARM_UP_BYTES = 256 * MIB


def shorten_context(failed: FailedAttempt) -> Plan | None:
    """A context just under the longest that fits."""
    length, longest = failed.context, failed.longest_context
    if length is None or longest is None:
        return None
    if longest >= failed.least_context:
        limit = min(failed.plan.fraction_limit, failed.plan.serving_limit)
        # No retry would follow for a program, which also puts the engine under full load at once.
        situation, budget = failed.situation, failed.budget
        if budget and not situation.request.is_server and not situation.unified:
            limit = min(limit, budget.safe)
        failed = failed.with_plan(replace(failed.plan, fraction_limit=limit))
    if failed.is_in_place and (highest := ceiling(failed)):
        # The engine then says what fits, which for some caches no proportion tells.
        before = failed.plan.with_margins or (failed.fraction, just_under(longest))
        return replace(failed.at_fraction(highest, "to keep more context"), with_margins=before)
    for fraction, fits in _cache_options(failed, longest):
        most = min(fits, length)
        under = just_under(most, EXACT_SHARE) if failed.is_in_place else just_under(most)
        shorter = max(failed.least_context, under)
        if shorter > fits:
            continue
        plan = failed.plan
        if fraction > failed.fraction:
            before = (failed.fraction, just_under(longest))
            plan = replace(
                failed.at_fraction(fraction, "to keep more context"), with_margins=before
            )
        elif fraction < failed.fraction:
            plan = failed.at_fraction(fraction, "no more than that is free")
        if failed.calls_for_auto and failed.line.logs_progress:
            reason = f"under {fits:.0f} tokens fit, and vLLM knows how many only after its warm-up"
            return plan.with_flag(MAX_MODEL_LEN, length, "auto", reason)
        reason = f"the cache holds about {fits:.0f} tokens"
        return cut_context(failed.with_plan(plan), shorter, reason)
    return None


def pass_fitted_length(failed: FailedAttempt) -> Plan | None:
    """That context as a number, less 1%, unless the line runs as typed."""
    if not failed.plan.changes_engine:
        return None
    fitted = failed.figure("fitted_len") or 0
    reason = f"the cache holds about {fitted:.0f} tokens, and only a number reaches the API server"
    return cut_context(failed, just_under(fitted), reason)


def take_margins_back(failed: FailedAttempt) -> Plan | None:
    """Take back a safety margin that was spent on more context."""
    if failed.plan.with_margins is None:
        return None
    fraction, length = failed.plan.with_margins
    if fraction >= failed.fraction:
        return None
    reason = "the higher value left too little memory outside the KV cache"
    if failed.situation.reading and not failed.repeats and not failed.last:
        return _take_some_back(failed, fraction, length, reason)
    plan = replace(failed.at_fraction(fraction, reason), with_margins=None, fraction_limit=fraction)
    return cut_context(failed.with_plan(plan), length, "the cache is that much smaller again")


def _take_some_back(
    failed: FailedAttempt, lowest: float, shortest: int, reason: str
) -> Plan | None:
    """The margins were measured, so they cannot have been far too small."""
    usual = GRAPH_BYTES if failed.failure.cause == Cause.OOM_GRAPHS else _WARM_UP_BYTES
    step = (usual + (failed.figure_bytes("tried_gib") or 0)) / (failed.total_bytes or 1)
    fraction = max(lowest, round_down(failed.fraction - step))
    plan = replace(failed.at_fraction(fraction, reason), fraction_limit=fraction)
    kept = (fraction - lowest) / (failed.fraction - lowest)
    length = int(shortest + kept * ((failed.context or shortest) - shortest)) // 16 * 16
    return cut_context(failed.with_plan(plan), length, "the cache is that much smaller again")


def give_margins_to_warm_up(failed: FailedAttempt) -> Plan | None:
    """Take back a safety margin that was spent on more context, once there is a cache."""
    return take_margins_back(failed) if failed.situation.reading and failed.has_cache else None


def use_model_limit(failed: FailedAttempt) -> Plan | None:
    """The model's own limit."""
    limit = failed.figure("model_limit")
    if not limit:
        return None
    # No context can be longer, so only a minimum that the user set stands against it.
    least = failed.situation.request.options.min_context or 1
    within = replace(failed, situation=failed.situation.with_min_context(least))
    return cut_context(within, int(limit), "the model's own limit")


def cut_context(failed: FailedAttempt, shorter: int, reason: str) -> Plan | None:
    length, situation = failed.context, failed.situation
    if not failed.can_pass(MAX_MODEL_LEN) or not failed.least_context <= shorter < (length or 0):
        return None
    reason += f"; {LONGER_IS_REFUSED}"
    if (threshold := failed.threshold) and shorter <= threshold.tokens:
        reason += f", and {threshold}"
    plan = failed.plan.with_flag(MAX_MODEL_LEN, length, shorter, reason)
    was_chunked = failed.may_hide_v0 and (length or 0) > V0_CHUNKS_ABOVE
    was_chunked |= situation.uses_v0 and bool(failed.figure("batched_tokens"))
    return keep_chunking(failed, plan) if was_chunked and shorter <= V0_CHUNKS_ABOVE else plan


def keep_chunking(failed: FailedAttempt, plan: Plan) -> Plan:
    if failed.line.has(CHUNKED_PREFILL) or not failed.can_pass(CHUNKED_PREFILL):
        return plan
    reason = "without it vLLM's V0 engine needs a batch as long as the context, and more memory"
    return plan.with_flag(CHUNKED_PREFILL, None, True, reason)


def _cache_options(failed: FailedAttempt, longest: float) -> list[tuple[float, float]]:
    """Fractions to run with, most wanted first, each with the context that would then fit."""
    have, budget = failed.cache_bytes, failed.budget
    if have and have > 0 and budget and fit_to_free_memory(failed):
        # V0 has sized a cache that it could not have allocated.
        lost = (failed.fraction - budget.ceiling) * budget.tightest.total_bytes
        return [(budget.ceiling, longest * (1 - lost / have))]
    bare_ceiling = ceiling(failed, without_graphs=True)
    if failed.last or not have or have < 0 or bare_ceiling is None or budget is None:
        return [(failed.fraction, longest)]
    total = budget.tightest.total_bytes

    def option(highest: float) -> tuple[float, float]:
        fraction = max(failed.fraction, min(highest, bare_ceiling))
        gained = max(0, (fraction - failed.fraction) * total - JITTER_BYTES)
        return fraction, longest * (1 + gained / have)

    # Where they are estimates, margins beyond what the line asked for are given up only to keep
    # the minimum context. A host's reserve never costs context.
    if failed.situation.reading or budget.reserve_bytes:
        return [option(budget.ceiling), option(bare_ceiling)]
    first, uncapped = (
        option(budget.safe),
        option(min(budget.ceiling, failed.situation.asked_fraction)),
    )
    if first[1] < uncapped[1] * (1 - _MARGINS_MAY_COST):
        first = uncapped
    return [first, option(budget.ceiling), option(bare_ceiling)]

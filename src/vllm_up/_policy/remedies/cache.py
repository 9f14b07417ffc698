"""Remedies that resize the KV cache, by the fraction or by its own size."""

import math
from dataclasses import replace

from vllm_up._engine import features
from vllm_up._engine.release import Regime
from vllm_up._memory.budget import (
    ENGINE_MARGIN_BYTES,
    GRAPH_BYTES,
    MIN_FRACTION,
    round_down,
    round_up,
)
from vllm_up._memory.floor import reserve_bytes
from vllm_up._policy.failed import CONTEXT_BYTES, JITTER_BYTES, FailedAttempt, just_under
from vllm_up._request.grammar import KV_CACHE_BYTES, UTILIZATION
from vllm_up._situation import Cause, Plan
from vllm_up._units import GIB, MIB, show_bytes

# The top of vLLM's own figure for graphs.
_STEP_BYTES = 3 * GIB
# Less cache than this is not worth an attempt.
_LEAST_STEP_BYTES = GIB // 2
# Of a small GPU's batches, where the plugin has not told it.
_USUAL_PEAK_BYTES = GIB
# A cache may hold this many times `--up-requests`. A new start aims at the second figure, since its
# trial run will not take quite the same.
SPARE_REQUESTS, _AIMED_REQUESTS = 1.1, 1.04


def restore_fraction(failed: FailedAttempt, *, wants_cache: bool) -> Plan | None:
    """The line's own fraction, where the failure may be due to one that we only estimated."""
    asked, total = failed.budget.as_asked if failed.budget else 0, failed.total_bytes
    # With the engine's own reading, the remedies know how far to go.
    if wants_cache and failed.situation.reading:
        return None
    if not asked or not total or not _fraction_counts(failed) or asked > failed.plan.fraction_limit:
        return None
    if not wants_cache:
        is_raised = failed.fraction > asked and not failed.earlier
        return failed.at_fraction(asked, "as the line had it") if is_raised else None
    # The figures are rounded, and not every cache grows in step with the context.
    lacking = failed.shortfall_bytes() if failed.failure.cause == Cause.KV_TOO_SMALL else None
    gain = (asked - failed.fraction) * total
    deficit = -min(failed.cache_bytes or 0, 0)
    if gain <= 0 or gain < 0.9 * (lacking or deficit) - JITTER_BYTES:
        return None
    fraction = asked
    if lacking and not failed.last and not failed.repeats:
        fraction = min(asked, round_up(failed.fraction + (lacking + JITTER_BYTES) / total))
    longest = failed.longest_context
    before = (failed.fraction, just_under(longest)) if longest else None
    reason = "the cache was too small, so the launcher gives up its safety margin"
    return replace(
        failed.at_fraction(fraction, reason), with_margins=failed.plan.with_margins or before
    )


def cap_again(failed: FailedAttempt) -> Plan | None:
    """Cap again, from the figures in vLLM's message."""
    if failed.situation.reading and (budget := failed.budget) and not failed.line.maps_held_weights:
        pool = budget.tightest
        reason = (
            f"{pool.name} has {show_bytes(pool.free_bytes)} of {show_bytes(pool.total_bytes)} free"
        )
        fraction = budget.safe if budget.safe >= MIN_FRACTION else budget.bare_ceiling
        return _lower(failed, fraction, 1.0, reason)
    room, fractions = failed.seen_free_bytes, failed.fitting_fractions
    if room is None or fractions is None:
        return None
    free, total = (show_bytes(failed.figure_bytes(name) or 0) for name in ("free_gib", "total_gib"))
    reason = f"vLLM saw {free} of {total} free"
    if failed.figure("cache_gib") is not None and failed.situation.cache_is_fixed:
        return _resize_cache(failed, room - reserve_bytes(failed.situation)[0], reason)
    return _lower(failed, *fractions, reason)


def raise_by_shortfall(failed: FailedAttempt) -> Plan | None:
    """Raise utilization by what the cache lacks, if that much is free and up to your own."""
    highest, total = ceiling(failed), failed.total_bytes
    if highest is None or total is None:
        return None
    if (shortfall := failed.shortfall_bytes()) is None:
        # The log gave no bytes. Taking back our own cap is still worth an attempt.
        fraction = min(highest, failed.situation.asked_fraction)
        if fraction <= failed.fraction or failed.plan.fraction_before_graphs is not None:
            return None
        reason = "the context did not fit, so the launcher's safety margin is used too"
        return failed.at_fraction(fraction, reason)
    if failed.fraction + shortfall / total > highest:
        return None
    step = shortfall + JITTER_BYTES
    if failed.is_in_place and failed.repeats > 1:
        # An extensible cache stops growing at vLLM's own margin, and the plugin's rounds are few.
        step *= 8 ** (failed.repeats - 1)
    fraction = min(highest, round_up(failed.fraction + step / total))
    reason = f"the cache lacks {show_bytes(shortfall)} for the full context, and that much is free"
    return failed.at_fraction(fraction, reason)


def raise_for_any_cache(failed: FailedAttempt) -> Plan | None:
    """Raise utilization."""
    deficit = -min(failed.cache_bytes or 0, 0)
    total, highest = failed.total_bytes or 0, ceiling(failed)
    fractions = [highest, ceiling(failed, without_graphs=True)]
    if highest and total and failed.is_in_place:
        # With any cache at all, vLLM goes on to say what the context needs.
        fractions.insert(0, min(highest, round_up(failed.fraction + (deficit + GIB) / total)))
    elif highest and failed.budget and failed.budget.reserve_bytes and not failed.last:
        fractions.insert(0, min(highest, failed.budget.safe))
    for fraction in fractions:
        if fraction and (fraction - failed.fraction) * total > deficit:
            reason = "no memory was left for the cache, and more is free"
            return failed.at_fraction(fraction, reason)
    return None


def raise_to_ceiling(failed: FailedAttempt) -> Plan | None:
    if (fraction := ceiling(failed)) is None:
        return None
    return failed.at_fraction(fraction, "the cache needs all that is free")


def lift_cap(failed: FailedAttempt) -> Plan | None:
    """Takes back a cap of ours, as far as the line's own `auto` lacks context for it."""
    if UTILIZATION not in failed.plan.flags:
        return None
    limit = min(failed.plan.fraction_limit, failed.situation.asked_fraction)
    failed = failed.with_plan(replace(failed.plan, fraction_limit=limit))
    return raise_by_shortfall(failed) or raise_to_ceiling(failed)


def fit_to_free_memory(failed: FailedAttempt) -> Plan | None:
    """On V0, which ignores its neighbours, the fraction that is free."""
    situation, budget = failed.situation, failed.budget
    if budget is None or situation.regime is not Regime.BLIND or situation.on_cpu:
        return None
    if failed.fraction <= max(budget.bare_ceiling, budget.as_asked) or not _fraction_counts(failed):
        return None
    reason = f"{budget.tightest.name} has only {show_bytes(budget.tightest.free_bytes)} free"
    return _lower(failed, budget.safe, 1.0, reason)


def fit_fixed_cache(failed: FailedAttempt) -> Plan | None:
    """A cache of a given size, down to what the weights have left."""
    if (room := failed.room_bytes) is None or failed.situation.on_cpu:
        return None
    beside = failed.figure_bytes("peak_gib") or _USUAL_PEAK_BYTES
    beside += _LEAST_STEP_BYTES / 2 if failed.eager else GRAPH_BYTES
    reserve, kept = reserve_bytes(failed.situation)
    fixed, requests = failed.fixed_cache_bytes, failed.requests_cached
    needed = fixed / requests + JITTER_BYTES if fixed and requests and requests > 0 else math.inf
    size = max(room - beside - reserve, min(needed, room - beside - kept))
    return _resize_cache(failed, size, f"the weights leave {show_bytes(room)}, for batches too")


def shrink_cache(failed: FailedAttempt) -> Plan | None:
    """A smaller cache."""
    return fit_fixed_cache(failed) or drop_spare_cache(failed) or _shrink_cache(failed, math.inf)


def drop_spare_cache(failed: FailedAttempt) -> Plan | None:
    """Give up cache that one request of the full context does not need."""
    have, requests = failed.fixed_cache_bytes or failed.cache_bytes, failed.requests_cached
    if requests is None or requests <= 0:
        spare = math.inf
    elif have is None:
        spare = math.inf if requests > 1.25 else 0
    else:
        spare = have * (1 - 1 / requests) - JITTER_BYTES
    return _shrink_cache(failed, spare)


def keep_to_requests(failed: FailedAttempt) -> Plan | None:
    """The fraction that leaves the cache which those requests need."""
    wanted, held = failed.situation.cached_requests, failed.requests_cached
    have, total = failed.cache_bytes, failed.total_bytes
    if not (wanted and held and have and total) or held <= wanted * SPARE_REQUESTS:
        return None
    needed = have * wanted / held
    if failed.situation.engine.has(features.ADMITS_WITHOUT_WINDOWS):
        # The size that it logs is the longest prompt that it admits.
        tokens = failed.figure("kv_tokens")
        needed = max(needed, have * failed.context / tokens) if failed.context and tokens else have
    spare = have - max(needed * _AIMED_REQUESTS, needed + JITTER_BYTES)
    if spare < _LEAST_STEP_BYTES or not _fraction_counts(failed):
        return None
    reason = f"--up-requests {wanted} needs {show_bytes(needed)} of {show_bytes(have)} of cache"
    taken = failed.fraction * total
    if failed.situation.regime is Regime.MEASURES and (budget := failed.budget):
        # An extensible cache ends where the free memory does, whatever the fraction.
        taken = min(taken, budget.tightest.free_bytes - ENGINE_MARGIN_BYTES - CONTEXT_BYTES / 2)
    return _lower(failed, round_up((taken - spare) / total), 1.0, reason)


def ceiling(failed: FailedAttempt, *, without_graphs: bool = False) -> float | None:
    """How far the fraction may be raised, if it may at all and that would enlarge the cache."""
    if (budget := failed.budget) is None or not _fraction_counts(failed):
        return None
    highest = min(
        budget.bare_ceiling if without_graphs else budget.ceiling, failed.plan.fraction_limit
    )
    return highest if highest > failed.fraction else None


def _fraction_counts(failed: FailedAttempt) -> bool:
    is_idle = failed.situation.cache_is_fixed or failed.situation.ignores_fraction
    return failed.can_pass(UTILIZATION) and not is_idle


def _shrink_cache(failed: FailedAttempt, most_bytes: float) -> Plan | None:
    situation, total, failure = failed.situation, failed.total_bytes, failed.failure
    # This regime commits the cache only after the graphs are captured.
    of_cache = failure.cause in (Cause.OOM_KV_ALLOC, Cause.HOST_OOM)
    cache_comes_last = situation.regime is Regime.MEASURES and not of_cache
    if cache_comes_last or not failure.after_sizing or not failed.can_pass(UTILIZATION):
        return None
    if (step := min(_STEP_BYTES << failed.repeats, most_bytes)) < _LEAST_STEP_BYTES:
        return None
    # What torch could not get is a lower bound, and on a small GPU a full step is all there is.
    step = min(max(step, failed.figure_bytes("tried_gib") or 0), most_bytes)
    fixed = failed.fixed_cache_bytes
    if (have := fixed or failed.cache_bytes) and 0 < have < step:
        step = have / 2
    reason = "memory ran out once the cache was sized, so it gives up"
    if situation.cache_is_fixed:
        return _resize_cache(failed, (fixed or 0) - step, f"{reason} {show_bytes(step)}")
    if total is None or situation.ignores_fraction:
        return None
    fraction = round_up(max(failed.fraction / 2, failed.fraction - step / total))
    if budget := failed.budget:
        # The engine may have turned out to be one that ignores its neighbours.
        fraction = min(fraction, max(budget.start, budget.safe))
    reason += f" {show_bytes(min(step, failed.fraction * total / 2))}"
    return _lower(failed, fraction, round_down(failed.fraction - _LEAST_STEP_BYTES / total), reason)


def _resize_cache(failed: FailedAttempt, size: float, reason: str) -> Plan | None:
    fixed = failed.fixed_cache_bytes
    # The variable beats the flag, and is the user's.
    if fixed is None or failed.situation.cache_is_in_variable or not MIB <= size < fixed:
        return None
    return failed.plan.with_flag(KV_CACHE_BYTES, fixed, int(size) // MIB * MIB, reason)


def _lower(failed: FailedAttempt, fraction: float, limit: float, reason: str) -> Plan | None:
    if not MIN_FRACTION <= fraction < failed.fraction:
        return None
    limit = min(failed.plan.fraction_limit, limit)
    return replace(failed.at_fraction(fraction, reason), fraction_limit=limit)

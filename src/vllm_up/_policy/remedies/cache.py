"""Remedies that resize the KV cache, by the fraction or by its own size."""

import math
from dataclasses import replace

from vllm_up._engine.release import Regime
from vllm_up._policy.budget import MIN_FRACTION, graph_bytes, reserve_bytes, round_down, round_up
from vllm_up._policy.case import Case
from vllm_up._policy.plan import Plan
from vllm_up._request.grammar import KV_CACHE_BYTES, UTILIZATION
from vllm_up._units import GIB, MIB, show_bytes

# vLLM's figures are rounded to 0.01 GiB, and its profile moves a little from start to start.
JITTER_BYTES = 64 * MIB
# Free memory moves between a failed check and the next one; host RAM moves most.
_DRIFT_BYTES = 256 * MIB
_RAM_DRIFT_BYTES = 768 * MIB
# The top of vLLM's own figure for graphs.
_STEP_BYTES = 3 * GIB
# Less cache than this is not worth an attempt.
_LEAST_STEP_BYTES = GIB // 2


def cap_again(case: Case) -> Plan | None:
    """Fit the free memory that vLLM itself saw."""
    situation = case.situation
    free, total = case.figure_bytes("free_gib"), case.figure_bytes("total_gib")
    if free is None or not total or situation.request.keeps("utilization"):
        return None
    reserve, kept = reserve_bytes(situation)
    drift = _RAM_DRIFT_BYTES if situation.on_cpu else _DRIFT_BYTES
    room = free - drift * (4 if case.last else 1)
    reason = f"vLLM saw {show_bytes(free)} of {show_bytes(total)} free"
    if (cache := case.figure_bytes("cache_gib")) is not None:
        if situation.cache_is_fixed:
            return _resize_cache(case, room - reserve, reason)
        # The CPU backend compares only the cache: what the worker holds is already out of `free`.
        room += (case.figure_bytes("needed_gib") or cache) - cache
    limit = min(round_down((room - kept) / total), round_down(case.fraction - 0.001))
    fraction = min(limit, round_down((room - reserve - graph_bytes(situation)) / total))
    return _lower(case, fraction if fraction >= MIN_FRACTION else limit, limit, reason)


def raise_by_shortfall(case: Case) -> Plan | None:
    """Give the cache what the context lacks, out of memory that is free."""
    highest, total = ceiling(case), case.total_bytes
    if highest is None or total is None:
        return None
    if (shortfall := shortfall_bytes(case)) is None:
        # The log gave no bytes. Taking back our own cap is still worth an attempt.
        fraction = min(highest, case.situation.asked_fraction)
        if fraction <= case.fraction or case.plan.fraction_before_graphs is not None:
            return None
        reason = "the context did not fit, so our own margins are given up"
        return case.plan.with_flag(UTILIZATION, case.fraction, fraction, reason)
    if case.fraction + shortfall / total > highest:
        return None
    fraction = min(highest, round_up(case.fraction + (shortfall + JITTER_BYTES) / total))
    reason = f"the cache lacks {show_bytes(shortfall)} for the full context, and that much is free"
    return case.plan.with_flag(UTILIZATION, case.fraction, fraction, reason)


def raise_for_any_cache(case: Case) -> Plan | None:
    deficit = -min(case.cache_bytes or 0, 0)
    for fraction in (ceiling(case), ceiling(case, utmost=True)):
        if fraction and (fraction - case.fraction) * (case.total_bytes or 0) > deficit:
            reason = "no memory was left for the cache, and more is free"
            return case.plan.with_flag(UTILIZATION, case.fraction, fraction, reason)
    return None


def raise_to_ceiling(case: Case) -> Plan | None:
    if (fraction := ceiling(case)) is None:
        return None
    return case.plan.with_flag(
        UTILIZATION, case.fraction, fraction, "the cache needs all that is free"
    )


def shrink_cache(case: Case) -> Plan | None:
    return drop_spare_cache(case) or _shrink_cache(case, math.inf)


def drop_spare_cache(case: Case) -> Plan | None:
    """Give up cache that one request of the full context does not need."""
    have, requests = case.count(KV_CACHE_BYTES) or case.cache_bytes, case.requests_cached
    if requests is None or requests <= 0:
        spare = math.inf
    elif have is None:
        spare = math.inf if requests > 1.25 else 0
    else:
        spare = have * (1 - 1 / requests) - JITTER_BYTES
    return _shrink_cache(case, spare)


def ceiling(case: Case, *, utmost: bool = False) -> float | None:
    """How far the fraction may be raised, if it may at all and that would enlarge the cache."""
    situation, budget = case.situation, case.budget
    if budget is None or situation.cache_is_fixed or situation.request.keeps("utilization"):
        return None
    if situation.ignores_fraction:
        return None
    highest = min(budget.utmost if utmost else budget.ceiling, case.plan.fraction_limit)
    return highest if highest > case.fraction else None


def shortfall_bytes(case: Case, length: float | None = None) -> float | None:
    """What the cache lacks for `length` tokens, or for the full context."""
    have, need = case.cache_bytes, case.figure_bytes("needed_gib")
    full, longest = case.context, case.longest_context
    if have is None or have <= 0:
        return None
    if need is None and full and longest:
        need = have * full / longest
    if need is not None and length and full:
        need *= length / full
    return None if need is None else max(0, need - have)


def _shrink_cache(case: Case, most_bytes: float) -> Plan | None:
    situation, total, failure = case.situation, case.total_bytes, case.failure
    # This regime commits the cache only after the graphs are captured.
    cache_comes_last = situation.regime is Regime.MEASURES and failure.cause not in (
        "oom_kv_alloc",
        "host_oom",
    )
    if cache_comes_last or not failure.after_sizing or situation.request.keeps("utilization"):
        return None
    if (step := min(_STEP_BYTES << case.repeats, most_bytes)) < _LEAST_STEP_BYTES:
        return None
    # What torch could not get is a lower bound, and on a small GPU a full step is all there is.
    step = min(max(step, case.figure_bytes("tried_gib") or 0), most_bytes)
    fixed = case.count(KV_CACHE_BYTES)
    if (have := fixed or case.cache_bytes) and 0 < have < step:
        step = have / 2
    reason = f"memory ran out once the cache was sized, so it gives up {show_bytes(step)}"
    if situation.cache_is_fixed:
        return _resize_cache(case, (fixed or 0) - step, reason)
    if total is None or situation.ignores_fraction:
        return None
    fraction = round_up(max(case.fraction / 2, case.fraction - step / total))
    if budget := case.budget:
        # The engine may have turned out to be one that ignores its neighbours.
        fraction = min(fraction, max(budget.start, budget.roomy))
    return _lower(case, fraction, round_down(case.fraction - _LEAST_STEP_BYTES / total), reason)


def _resize_cache(case: Case, size: float, reason: str) -> Plan | None:
    fixed = case.count(KV_CACHE_BYTES)
    # The variable beats the flag, and is the user's.
    if fixed is None or case.situation.cache_is_in_variable or not MIB <= size < fixed:
        return None
    return case.plan.with_flag(KV_CACHE_BYTES, fixed, int(size) // MIB * MIB, reason)


def _lower(case: Case, fraction: float, limit: float, reason: str) -> Plan | None:
    if not MIN_FRACTION <= fraction < case.fraction:
        return None
    plan = replace(case.plan, fraction_limit=min(case.plan.fraction_limit, limit))
    return plan.with_flag(UTILIZATION, case.fraction, fraction, reason)

"""The remedies. Each gives the next plan, or None where it cannot help or is not allowed."""

import math
from collections.abc import Callable
from dataclasses import replace

from vllm_up._engine.release import Regime
from vllm_up._policy.budget import MIN_FRACTION, graph_bytes, reserve_bytes, round_down, round_up
from vllm_up._policy.case import Case
from vllm_up._policy.plan import Plan
from vllm_up._policy.shm import relieve_shm
from vllm_up._policy.situation import Situation
from vllm_up._request import grammar
from vllm_up._request.grammar import KV_CACHE_BYTES, MAX_MODEL_LEN, UTILIZATION
from vllm_up._units import GIB, MIB, show_bytes

Remedy = Callable[[Case], Plan | None]

# vLLM's figures are rounded to 0.01 GiB, and its profile moves a little from start to start.
_JITTER_BYTES = 64 * MIB
_ESTIMATE_SHARE = 0.99
# Free memory moves between a failed check and the next one; host RAM moves most.
_DRIFT_BYTES = 256 * MIB
_RAM_DRIFT_BYTES = 768 * MIB
# The top of vLLM's own figure for graphs.
_STEP_BYTES = 3 * GIB
# Less spare cache than this is not worth an attempt.
_LEAST_STEP_BYTES = GIB // 2
_SMALL_GRAPH_BATCH = 64
_SMALLEST_GRAPH_BATCH = 8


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
    ceiling, total = _ceiling(case), case.total_bytes
    if ceiling is None or total is None:
        return None
    if (shortfall := _shortfall_bytes(case)) is None:
        # Old releases give no bytes. Taking back our own cap is still worth an attempt.
        fraction = min(ceiling, case.situation.asked_fraction)
        if fraction <= case.fraction or case.plan.fraction_before_graphs is not None:
            return None
        reason = "the context did not fit, so our own margins are given up"
        return case.plan.with_flag(UTILIZATION, case.fraction, fraction, reason)
    if case.fraction + shortfall / total > ceiling:
        return None
    fraction = min(ceiling, round_up(case.fraction + (shortfall + _JITTER_BYTES) / total))
    reason = f"the cache lacks {show_bytes(shortfall)} for the full context, and that much is free"
    return case.plan.with_flag(UTILIZATION, case.fraction, fraction, reason)


def raise_for_any_cache(case: Case) -> Plan | None:
    deficit = -min(case.figure_bytes("available_gib") or 0, 0)
    for fraction in (_ceiling(case), _ceiling(case, utmost=True)):
        if fraction and (fraction - case.fraction) * (case.total_bytes or 0) > deficit:
            reason = "no memory was left for the cache, and more is free"
            return case.plan.with_flag(UTILIZATION, case.fraction, fraction, reason)
    return None


def trade_graphs_for_cache(case: Case) -> Plan | None:
    """Cache that was given up for graphs turned out to be needed: the graphs go instead."""
    before = case.plan.fraction_before_graphs
    if before is None or case.fraction >= before or (plan := go_eager(case)) is None:
        return None
    plan = replace(plan, fraction_limit=before)
    return plan.with_flag(UTILIZATION, case.fraction, before, "the context needs that cache back")


def shorten_context(case: Case) -> Plan | None:
    """The longest context that fits, in a cache as large as free memory allows."""
    length, longest = case.figure("max_model_len"), case.longest_context
    if length is None or longest is None or case.situation.request.keeps("context"):
        return None
    floor = case.situation.min_context
    for fraction, fits in _cache_options(case, longest):
        shorter = max(floor, int(min(fits, length) * _ESTIMATE_SHARE) // 16 * 16)
        if shorter > fits or shorter >= length:
            continue
        plan = case.plan
        if fraction > case.fraction:
            plan = plan.with_flag(UTILIZATION, case.fraction, fraction, "to keep more context")
        reason = f"the cache holds about {fits:.0f} tokens" + context_warning(case.situation)
        return plan.with_flag(MAX_MODEL_LEN, int(length), shorter, reason)
    return None


def give_up_spare_cache(case: Case) -> Plan | None:
    """Make room for graphs out of cache that the context does not need."""
    tries = case.plan.after.count(case.failure.cause)
    if tries > 1 or (plan := _shrink_cache(case, spare_only=True)) is None:
        return None
    if plan.fraction_before_graphs is None and not case.situation.cache_is_fixed:
        plan = replace(plan, fraction_before_graphs=case.fraction)
    # The first step was more than graphs usually take, so the second does not come alone.
    return (tries and shrink_graphs(replace(case, plan=plan))) or plan


def shrink_cache(case: Case) -> Plan | None:
    return _shrink_cache(case, spare_only=True) or _shrink_cache(case, spare_only=False)


def shrink_graphs(case: Case) -> Plan | None:
    """Capture graphs for small batches only. Larger ones still run, without graphs."""
    situation, request = case.situation, case.situation.request
    if case.eager or situation.on_cpu:
        return None
    seqs = case.count(grammar.MAX_NUM_SEQS) or 256
    if situation.uses_v0:
        # The old engine captures one graph for each batch size up to this.
        flag, lever, size = grammar.MAX_NUM_SEQS, "concurrency", seqs
    else:
        flags = situation.engine.optional_flags
        flag = grammar.MAX_GRAPH_SIZE if grammar.MAX_GRAPH_SIZE in flags else grammar.GRAPH_SIZES
        # vLLM refuses a largest size beside the user's own list of sizes.
        own_sizes = ("--compilation-config", "--cudagraph-capture-sizes", grammar.GRAPH_SIZES)
        if flag not in flags or any(request.has(own) for own in own_sizes):
            return None
        lever, size = "graphs", case.count(flag) or min(2 * seqs, 512)
    smaller = min(_SMALL_GRAPH_BATCH, size // 4 // 8 * 8)
    if request.keeps(lever) or flag in case.plan.flags or smaller < _SMALLEST_GRAPH_BATCH:
        return None
    reason = "memory ran out for CUDA graphs, and those for smaller batches take less"
    return case.plan.with_flag(flag, size, smaller, reason)


def go_eager(case: Case) -> Plan | None:
    return _eager(case, "CUDA graphs do not fit; decoding is slower without them")


def go_eager_for_cache(case: Case) -> Plan | None:
    """Only where graphs count against the budget does dropping them make room for a cache."""
    situation = case.situation
    if situation.regime.graphs_on_top or situation.cache_is_fixed or situation.on_cpu:
        return None
    return go_eager(case)


def try_eager(case: Case) -> Plan | None:
    if not case.failure.core_began:
        return None
    return _eager(case, "the engine core failed, and eager mode skips compiling and graphs")


def use_less_shm(case: Case) -> Plan | None:
    # That figure comes with vLLM's own refusal of a queue, which no variable changes.
    if case.figure("required_mib") is not None:
        return None
    return relieve_shm(case.situation, case.plan, case.situation.request.workers)


def _eager(case: Case, reason: str) -> Plan | None:
    if case.eager or case.situation.request.keeps("graphs"):
        return None
    return case.plan.with_flag(grammar.ENFORCE_EAGER, False, True, reason)


def _ceiling(case: Case, *, utmost: bool = False) -> float | None:
    """How far the fraction may be raised, if it may at all and that would enlarge the cache."""
    situation, budget = case.situation, case.budget
    if budget is None or situation.cache_is_fixed or situation.request.keeps("utilization"):
        return None
    if situation.ignores_fraction:
        return None
    ceiling = min(budget.utmost if utmost else budget.ceiling, case.plan.fraction_limit)
    return ceiling if ceiling > case.fraction else None


def _shortfall_bytes(case: Case) -> float | None:
    have, need = case.figure_bytes("available_gib"), case.figure_bytes("needed_gib")
    length, longest = case.figure("max_model_len"), case.longest_context
    if have is None or have <= 0:
        return None
    if need is None and length and longest:
        need = have * length / longest
    return None if need is None else max(0, need - have)


def _cache_options(case: Case, longest: float) -> list[tuple[float, float]]:
    """Fractions to run with, most wanted first, each with the context that would then fit."""
    have, budget = case.figure_bytes("available_gib"), case.budget
    utmost = _ceiling(case, utmost=True)
    if case.last or not have or have < 0 or utmost is None or budget is None:
        return [(case.fraction, longest)]
    total = budget.tightest.total_bytes

    def option(highest: float) -> tuple[float, float]:
        fraction = max(case.fraction, min(highest, utmost))
        gained = max(0, (fraction - case.fraction) * total - _JITTER_BYTES)
        return fraction, longest * (1 + gained / have)

    # For a loss that comes anyway, margins are given up only to stay above the floor.
    return [option(budget.roomy), option(budget.ceiling), option(utmost)]


def context_warning(situation: Situation) -> str:
    """What a shorter context costs. The two families are known by name only."""
    model = (situation.request.model or "").lower().replace("-", "").replace("_", "")
    cost = "; longer requests will be refused"
    if "phi3" in model or "phi4" in model:
        return f"{cost}, and a LongRoPE model answers differently at or below its original length"
    if "llama4" in model:
        return f"{cost}, and Llama 4 answers differently at 32768 or below"
    return cost


def _shrink_cache(case: Case, *, spare_only: bool) -> Plan | None:
    situation, total = case.situation, case.total_bytes
    fixed = case.count(KV_CACHE_BYTES)
    # This regime commits the cache only after the graphs are captured.
    graphs_come_first = situation.regime is Regime.MEASURES and case.failure.cause != "oom_kv_alloc"
    if graphs_come_first or not case.failure.after_sizing or situation.request.keeps("utilization"):
        return None
    step = float(_STEP_BYTES << case.plan.after.count(case.failure.cause))
    if spare_only:
        step = min(step, _spare_bytes(case, fixed))
    if step < _LEAST_STEP_BYTES:
        return None
    reason = f"memory ran out once the cache was sized, so it gives up {show_bytes(step)}"
    if situation.cache_is_fixed:
        return _resize_cache(case, (fixed or 0) - step, reason)
    if total is None:
        return None
    fraction = round_up(case.fraction - step / total)
    if budget := case.budget:
        # The engine may have turned out to be one that ignores its neighbours.
        fraction = min(fraction, budget.start)
    return _lower(case, fraction, round_down(case.fraction - _LEAST_STEP_BYTES / total), reason)


def _spare_bytes(case: Case, fixed: int | None) -> float:
    """The part of the cache that one request of the full context does not need."""
    have, requests = fixed or case.figure_bytes("available_gib"), case.requests_cached
    if requests is None:
        return math.inf
    if have is None:
        return math.inf if requests > 1.25 else 0
    return have * (1 - 1 / requests) - _JITTER_BYTES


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

"""Remedies that make room for CUDA graphs, shrink them, or do without."""

from dataclasses import replace

from vllm_up._policy.case import Case
from vllm_up._policy.plan import Plan
from vllm_up._policy.remedies.batches import least_seqs, may_free_enough
from vllm_up._policy.remedies.cache import drop_spare_cache
from vllm_up._request import grammar

_SMALL_GRAPH_BATCH = 64
_SMALLEST_GRAPH_BATCH = 8


def give_up_spare_cache(case: Case) -> Plan | None:
    """Make room for graphs out of cache that the context does not need."""
    if case.repeats > 1 or (plan := drop_spare_cache(case)) is None:
        return None
    if plan.fraction_before_graphs is None and not case.situation.cache_is_fixed:
        plan = replace(plan, fraction_before_graphs=case.fraction)
    # The first step was more than graphs usually take, so the second does not come alone.
    return (case.repeats and shrink_graphs(case.having(plan))) or plan


def trade_graphs_for_cache(case: Case) -> Plan | None:
    """Cache that was given up for graphs turned out to be needed: the graphs go instead."""
    before = case.plan.fraction_before_graphs
    if before is None or case.fraction >= before or (plan := go_eager(case)) is None:
        return None
    plan = replace(plan, fraction_limit=before)
    reason = "the context needs that cache back"
    return plan.with_flag(grammar.UTILIZATION, case.fraction, before, reason)


def shrink_graphs(case: Case) -> Plan | None:
    """Capture graphs for small batches only. Larger ones still run, without graphs."""
    situation, request = case.situation, case.situation.request
    if case.eager or situation.on_cpu:
        return None
    seqs, least = case.count(grammar.MAX_NUM_SEQS) or 256, _SMALLEST_GRAPH_BATCH
    if situation.uses_v0:
        # The old engine captures one graph for each batch size up to this.
        flag, lever, size = grammar.MAX_NUM_SEQS, "concurrency", seqs
        least = max(least, least_seqs(case))
    else:
        newer = situation.engine.has_flag(grammar.MAX_GRAPH_SIZE)
        flag = grammar.MAX_GRAPH_SIZE if newer else grammar.GRAPH_SIZES
        # vLLM refuses a largest size beside the user's own list of sizes.
        own_sizes = ("--compilation-config", "--cudagraph-capture-sizes", grammar.GRAPH_SIZES)
        if not case.can_pass(flag) or any(request.has(own) for own in own_sizes):
            return None
        lever, size = "graphs", case.count(flag) or min(2 * seqs, 512)
    smaller = min(_SMALL_GRAPH_BATCH, size // 4 // 8 * 8)
    if request.keeps(lever) or flag in case.plan.flags or smaller < least:
        return None
    reason = "memory ran out for CUDA graphs, and those for smaller batches take less"
    return case.plan.with_flag(flag, size, smaller, reason)


def go_eager(case: Case) -> Plan | None:
    return _eager(case, "CUDA graphs do not fit; decoding is slower without them")


def go_eager_for_cache(case: Case) -> Plan | None:
    """Only where graphs count against the budget does dropping them make room for a cache."""
    if case.situation.regime.graphs_on_top or not may_free_enough(case):
        return None
    return go_eager(case)


def skip_compiling(case: Case) -> Plan | None:
    return _eager(case, "eager mode does not compile the model; decoding is slower")


def try_eager(case: Case) -> Plan | None:
    if not case.failure.core_began:
        return None
    return _eager(case, "the engine core failed, and eager mode skips compiling and graphs")


def _eager(case: Case, reason: str) -> Plan | None:
    if case.eager or case.situation.request.keeps("graphs"):
        return None
    return case.plan.with_flag(grammar.ENFORCE_EAGER, False, True, reason)

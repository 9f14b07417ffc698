"""Remedies that make room for CUDA graphs, shrink them, or do without."""

from dataclasses import replace

from vllm_up._logs.markers import PHASES
from vllm_up._memory import defaults
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.remedies.batches import least_seqs, may_free_enough
from vllm_up._policy.remedies.cache import drop_spare_cache
from vllm_up._request import grammar
from vllm_up._situation import Detail, Plan

_SMALL_GRAPH_BATCH = 64
_SMALLEST_GRAPH_BATCH = 8


def give_up_spare_cache(failed: FailedAttempt) -> Plan | None:
    """Give up spare cache for the graphs."""
    if failed.repeats > 1 or (plan := drop_spare_cache(failed)) is None:
        return None
    if plan.fraction_before_graphs is None and not failed.situation.cache_is_fixed:
        plan = replace(plan, fraction_before_graphs=failed.fraction)
    # The first step was more than graphs usually take, so the second does not come alone.
    return (failed.repeats and shrink_graphs(failed.with_plan(plan))) or plan


def trade_graphs_for_cache(failed: FailedAttempt) -> Plan | None:
    """Take back cache that was given up for graphs, and do without them."""
    before = failed.plan.fraction_before_graphs
    if before is None or failed.fraction >= before or (plan := go_eager(failed)) is None:
        return None
    reason = "the context needs that cache back"
    return replace(failed.with_plan(plan).at_fraction(before, reason), fraction_limit=before)


def shrink_graphs(failed: FailedAttempt) -> Plan | None:
    """Graphs for batches up to 64 only (on V0, fewer sequences)."""
    situation, request = failed.situation, failed.situation.request
    if failed.eager or situation.on_cpu:
        return None
    seqs, least = (
        failed.line.count(grammar.MAX_NUM_SEQS) or defaults.SMALL_SEQS,
        _SMALLEST_GRAPH_BATCH,
    )
    if situation.uses_v0:
        # V0 captures one graph for each batch size up to this.
        flag, size = grammar.MAX_NUM_SEQS, seqs
        least = max(least, least_seqs(failed))
    else:
        newer = situation.engine.has_flag(grammar.MAX_GRAPH_SIZE)
        flag = grammar.MAX_GRAPH_SIZE if newer else grammar.GRAPH_SIZES
        # vLLM refuses a largest size beside the user's own list of sizes.
        own_sizes = (grammar.COMPILATION, "--cudagraph-capture-sizes", grammar.GRAPH_SIZES)
        if any(map(request.has, own_sizes)):
            return None
        size = failed.line.count(flag) or min(2 * seqs, 512)
    smaller = min(_SMALL_GRAPH_BATCH, size // 4 // 8 * 8)
    if not failed.can_pass(flag) or flag in failed.plan.flags or smaller < least:
        return None
    reason = "memory ran out for CUDA graphs, and those for smaller batches take less"
    return failed.plan.with_flag(flag, size, smaller, reason)


def go_eager(failed: FailedAttempt) -> Plan | None:
    """Eager mode."""
    return _eager(failed, "CUDA graphs do not fit; decoding is slower without them")


def go_eager_for_cache(failed: FailedAttempt) -> Plan | None:
    """Eager mode, where graphs count against `--gpu-memory-utilization`."""
    if failed.situation.regime.graphs_on_top or not may_free_enough(failed):
        return None
    return go_eager(failed)


def skip_compiling(failed: FailedAttempt) -> Plan | None:
    """Eager mode, unless a kernel failed that is built in eager mode too."""
    if failed.fails_in_eager_mode_too:
        return None
    return _eager(failed, "eager mode does not compile the model; decoding is slower")


def skip_compiling_for_room(failed: FailedAttempt) -> Plan | None:
    """Eager mode, if it was the compiler that ran out."""
    reason = "the weights leave too little for compiling; decoding is slower without it"
    return _eager(failed, reason) if failed.ran_out_compiling else None


def leave_compiled_code(failed: FailedAttempt) -> Plan | None:
    """Eager mode, if it failed in compiled code or a graph."""
    return skip_compiling(failed) if failed.shows(Detail.COMPILED) else None


def try_eager(failed: FailedAttempt) -> Plan | None:
    """One retry in eager mode, if the model had begun to run."""
    if failed.failure.phase not in PHASES[PHASES.index("profile") :] and not failed.shows(
        Detail.RAN
    ):
        return None
    return _eager(failed, "the model failed as it ran, and eager mode skips compiling and graphs")


def _eager(failed: FailedAttempt, reason: str) -> Plan | None:
    return (
        None if failed.eager else failed.plan.with_flag(grammar.ENFORCE_EAGER, False, True, reason)
    )

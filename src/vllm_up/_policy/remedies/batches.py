"""Remedies that lower `--max-num-seqs` and `--max-num-batched-tokens`.

vLLM's defaults for the two depend on the GPU, the release and the model. Where the log has not
told a value, the least that it can be stands in for it, so that lowering never raises.
"""

from dataclasses import replace

from vllm_up._engine.release import Regime
from vllm_up._memory import defaults
from vllm_up._memory.budget import ENGINE_MARGIN_BYTES, GRAPH_BYTES
from vllm_up._memory.defaults import MOST_SEQS, SMALL_SEQS, SMALL_TOKENS, V0_LEAST_TOKENS
from vllm_up._policy.failed import JITTER_BYTES, FailedAttempt
from vllm_up._policy.remedies.cache import ceiling, drop_spare_cache, raise_to_ceiling
from vllm_up._policy.remedies.context import cut_context, keep_chunking
from vllm_up._request import grammar
from vllm_up._request.grammar import BATCHED_TOKENS, CHUNKED_PREFILL, MAX_NUM_SEQS
from vllm_up._situation import Cause, Detail, Plan
from vllm_up._situation.situation import DEFAULT_MIN_CONTEXT
from vllm_up._units import GIB, KIB, show_bytes

# Below these a server is of little use.
_LEAST_TOKENS = 256
_LEAST_SEQS = 4
# Of what vLLM takes beside weights and cache, the part that the smallest batches give back.
_FREED_SHARE = 0.9
# That overhead, where the log does not tell it.
_USUAL_OVERHEAD_BYTES = 4 * GIB
# The part of it that no batch changes, and the activations of a token at a hidden size of 4096.
_FIXED_OVERHEAD_BYTES, _USUAL_TOKEN_BYTES = GIB // 4, 128 * KIB
# A smaller batch costs speed and an attempt, so it has to gain this much of the context.
WORTH_SHARE = 0.1


def give_up_cache_for_warm_up(failed: FailedAttempt) -> Plan | None:
    """Give up spare cache, once there is a cache: the trial run is then repeated."""
    return drop_spare_cache(failed) if failed.has_cache and not failed.repeats else None


def shrink_failed_batch(failed: FailedAttempt) -> Plan | None:
    """Fewer sequences if the sampler failed, else fewer batched tokens."""
    if failed.batches_are_known or failed.ran_out_compiling:
        return None
    divisor, reason = _divisor(failed, first=2), "memory ran out in the trial run"
    if failed.shows(Detail.SAMPLER):
        return _fewer_seqs(failed, divisor, reason) or _fewer_tokens(failed, divisor, reason)
    plan = _fewer_tokens(failed, divisor, reason)
    # Only a traceback tells that it was not the sampler.
    if plan and not failed.last and not (failed.repeats or failed.shows(Detail.NO_FRAMES)):
        return plan
    return _fewer_seqs(failed.with_plan(plan), divisor, reason) or plan


def trade_batch_for_context(failed: FailedAttempt) -> Plan | None:
    """Fewer batched tokens, down to 2048, if that keeps the context or a tenth more of it."""
    tokens, have, lacking = _tokens(failed), failed.cache_bytes, failed.shortfall_bytes()
    budget, total = failed.budget, failed.total_bytes
    if not (tokens and have and lacking and budget and total) or tokens <= SMALL_TOKENS:
        return None
    if failed.situation.cache_is_fixed or failed.situation.on_cpu or not _is_chunked(failed):
        return None
    if failed.batches_are_known:
        return None
    fraction = max(failed.fraction, min(budget.safe, ceiling(failed) or 0))
    gained, each = (fraction - failed.fraction) * total, _bytes_per_token(failed, tokens)
    if failed.is_first_estimate:
        # The second check will count what is not free, the graphs and vLLM's margin.
        unseen = max(0, fraction * total - budget.tightest.free_bytes)
        lacking += unseen + GRAPH_BYTES + ENGINE_MARGIN_BYTES
    sizes = [size for power in range(20, 10, -1) if (size := 1 << power) < tokens]
    enough = [size for size in sizes if gained + (tokens - size) * each > lacking + JITTER_BYTES]
    if not enough and (tokens - SMALL_TOKENS) * each < WORTH_SHARE * (have + gained):
        return None
    if gained:
        failed = failed.with_plan(failed.at_fraction(fraction, "to keep more context"))
    reason = f"a batch takes about {show_bytes(tokens * each)} that the context needs"
    return _with_tokens(failed, max(enough, default=SMALL_TOKENS), reason)


def _bytes_per_token(failed: FailedAttempt, tokens: int) -> float:
    """Measured, if an earlier attempt had another batch. Else most of what is unaccounted for."""
    outside = _outside_cache_bytes(failed)
    for tried in reversed(failed.earlier):
        earlier = replace(failed, plan=tried.plan, failure=tried.failure)
        if earlier.cache_bytes is not None and (more := (_tokens(earlier) or 0) - tokens) > 0:
            return max(0, _outside_cache_bytes(earlier) - outside) / more
    if (weights := failed.figure_bytes("weights_gib")) is None or failed.budget is None:
        return _USUAL_TOKEN_BYTES
    regime, pool = failed.situation.regime, failed.budget.tightest
    fixed: float = _FIXED_OVERHEAD_BYTES
    if regime is Regime.SUBTRACTS or (regime is Regime.MEASURES and not failed.is_first_estimate):
        fixed += max(0, failed.fraction * pool.total_bytes - pool.free_bytes) + GRAPH_BYTES
    if not (regime.graphs_on_top or failed.eager):
        fixed += GRAPH_BYTES
    return max(0, outside - weights - fixed) / tokens


def _outside_cache_bytes(failed: FailedAttempt) -> float:
    return failed.fraction * (failed.total_bytes or 0) - (failed.cache_bytes or 0)


def shrink_batches_for_cache(failed: FailedAttempt) -> Plan | None:
    """Fewer batched tokens and sequences."""
    if not may_free_enough(failed):
        return None
    reason = "smaller batches leave more memory for the cache"
    ours = (BATCHED_TOKENS, MAX_NUM_SEQS)
    divisor = 64 if failed.last or any(flag in failed.plan.flags for flag in ours) else 4
    raised = failed.with_plan(raise_to_ceiling(failed))
    tokens = _fewer_tokens(raised, divisor, reason)
    return _fewer_seqs(raised.with_plan(tokens), divisor, reason) or tokens


def fit_mamba_slots(failed: FailedAttempt) -> Plan | None:
    """Sequences down to vLLM's figure."""
    slots, seqs = int(failed.figure("mamba_slots") or 0), _seqs(failed)
    if slots < least_seqs(failed):
        return None
    # The cache is a little smaller or larger at each start.
    fewer = max(least_seqs(failed), slots * 9 // 10) if failed.repeats or failed.last else slots
    if seqs is not None and fewer >= seqs:
        return None
    reason = f"the cache has {slots} slots of recurrent state, and each sequence needs one"
    return failed.plan.with_flag(MAX_NUM_SEQS, seqs, fewer, reason)


def may_free_enough(failed: FailedAttempt) -> bool:
    """Whether smaller batches and no graphs could leave enough for the cache."""
    situation, request = failed.situation, failed.situation.request
    if situation.cache_is_fixed or situation.on_cpu or failed.batches_are_known:
        return False
    have, lacking = failed.cache_bytes, 0.0
    if failed.failure.cause == Cause.KV_TOO_SMALL:
        # One who set a minimum is told at once what fits, unless we are on this path already.
        is_strict = request.keeps("context") or request.options.min_context is not None
        is_strict |= situation.min_context > DEFAULT_MIN_CONTEXT
        if is_strict and not failed.failures_of(Cause.NO_KV_MEMORY):
            return False
        least = failed.context if request.keeps("context") else failed.least_context
        if (short := failed.shortfall_bytes(least)) is None:
            return bool(failed.longest_context)
        lacking = short
    elif have is not None:
        lacking = -have
    weights, total = failed.figure_bytes("weights_gib"), failed.total_bytes
    raised = failed.with_plan(raise_to_ceiling(failed))
    lacking -= (raised.fraction - failed.fraction) * (total or 0)
    if weights is None or total is None:
        return lacking < _USUAL_OVERHEAD_BYTES
    return lacking < _FREED_SHARE * (failed.fraction * total - weights - (have or 0))


def least_seqs(failed: FailedAttempt) -> int:
    return failed.line.count(grammar.ACTIVE_SEQS) or 1


def _divisor(failed: FailedAttempt, *, first: int) -> int:
    return 64 if failed.last else first << 2 * failed.repeats


def _seqs(failed: FailedAttempt) -> int | None:
    return failed.line.count(MAX_NUM_SEQS) or int(failed.figure("max_num_seqs") or 0) or None


def _lowered(failed: FailedAttempt, value: int | None, least_default: int, divisor: int) -> int:
    if value is not None:
        return value // divisor
    # A large GPU's defaults are four times the least. An integrated one is not taken for large.
    situation = failed.situation
    is_measured = any(gpu.total_bytes for gpu in situation.gpus)
    scale = defaults.batch(situation)[1] // SMALL_SEQS if is_measured else 1
    return min(least_default, scale * least_default // divisor)


def _fewer_seqs(failed: FailedAttempt, divisor: int, reason: str) -> Plan | None:
    seqs = _seqs(failed)
    default = defaults.least_seqs(failed.situation)
    fewer = max(_lowered(failed, seqs, default, divisor), _LEAST_SEQS, least_seqs(failed))
    if not failed.can_pass(MAX_NUM_SEQS) or fewer >= (seqs or default + 1):
        return None
    return failed.plan.with_flag(MAX_NUM_SEQS, seqs, fewer, f"{reason}; fewer requests run at once")


def _tokens(failed: FailedAttempt) -> int | None:
    return failed.line.count(BATCHED_TOKENS) or int(failed.figure("batched_tokens") or 0) or None


def _is_chunked(failed: FailedAttempt) -> bool:
    chosen = failed.line.switch(CHUNKED_PREFILL)
    by_default = bool(failed.figure("batched_tokens")) or not failed.situation.uses_v0
    return by_default if chosen is None else chosen


def _fewer_tokens(failed: FailedAttempt, divisor: int, reason: str) -> Plan | None:
    if not _is_chunked(failed):
        return _shorter_prefill(failed, divisor, reason)
    default = V0_LEAST_TOKENS if failed.situation.uses_v0 else SMALL_TOKENS
    fewer = _lowered(failed, _tokens(failed), default, divisor)
    return _with_tokens(failed, fewer, reason, default)


def _with_tokens(failed: FailedAttempt, fewer: int, reason: str, default: int = 0) -> Plan | None:
    situation, tokens = failed.situation, _tokens(failed)
    fewer = max(fewer, _LEAST_TOKENS, failed.plan.least_batched_tokens, least_seqs(failed))
    if not failed.can_pass(BATCHED_TOKENS) or fewer >= (tokens or default + 1):
        return None
    plan = failed.plan.with_flag(
        BATCHED_TOKENS, tokens, fewer, f"{reason}; long prompts are slower"
    )
    # vLLM wants at least one token for each sequence, of which it may have chosen 1024.
    seqs = _seqs(failed)
    if (seqs or MOST_SEQS) > fewer:
        as_many = max(min(fewer, seqs or defaults.least_seqs(situation)), least_seqs(failed))
        plan = plan.with_flag(MAX_NUM_SEQS, seqs, as_many, "it may not exceed the batched tokens")
    return keep_chunking(failed, plan) if failed.may_hide_v0 else plan


def _shorter_prefill(failed: FailedAttempt, divisor: int, reason: str) -> Plan | None:
    """Without chunked prefill, a batch has to hold the whole context."""
    given = failed.situation.request.has(BATCHED_TOKENS)
    length = failed.context or 0
    if given and (tokens := failed.line.count(BATCHED_TOKENS) or 0) > length > 0:
        fewer = max(length, _seqs(failed) or MOST_SEQS)
        if fewer < tokens and failed.can_pass(BATCHED_TOKENS):
            return failed.plan.with_flag(BATCHED_TOKENS, tokens, fewer, reason)
    unset = failed.line.switch(CHUNKED_PREFILL) is None
    few_seqs = (_seqs(failed) or 0) <= V0_LEAST_TOKENS
    if unset and few_seqs and not given and failed.can_pass(CHUNKED_PREFILL):
        reason += "; prompts are then read in parts"
        return failed.plan.with_flag(CHUNKED_PREFILL, False, True, reason)
    shorter = max(failed.least_context, length // min(divisor, 4))
    plan = cut_context(failed, shorter, f"{reason}, which takes a whole prompt at once")
    if plan and given:
        return _shorter_prefill(failed.with_plan(plan), 1, reason) or plan
    return plan

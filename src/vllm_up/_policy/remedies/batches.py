"""Remedies that lower `--max-num-seqs` and `--max-num-batched-tokens`.

vLLM's defaults for the two depend on the GPU, the release and the model. Where the log has not
told a value, the least that it can be stands in for it, so that lowering never raises.
"""

from vllm_up._policy.case import Case
from vllm_up._policy.plan import Plan
from vllm_up._policy.remedies.cache import drop_spare_cache, raise_to_ceiling, shortfall_bytes
from vllm_up._policy.remedies.context import cut_context, least_context
from vllm_up._policy.situation import DEFAULT_MIN_CONTEXT, Situation
from vllm_up._request import grammar
from vllm_up._request.grammar import BATCHED_TOKENS, CHUNKED_PREFILL, MAX_NUM_SEQS
from vllm_up._units import GIB

# Below these a server is of little use.
_LEAST_TOKENS = 256
_LEAST_SEQS = 4
# The least defaults, from vLLM's `engine/arg_utils.py` and `config.py`.
_DEFAULT_TOKENS, _V0_DEFAULT_TOKENS = 2048, 512
_DEFAULT_SEQS, _CPU_DEFAULT_SEQS, _FIRST_CPU_DEFAULT_SEQS = 256, 128, 32
# From this size on, the defaults are usually four times as large.
_LARGE_GPU_BYTES = 70 * GIB
# Of what vLLM takes beside weights and cache, the part that the smallest batches give back.
_FREED_SHARE = 0.9
# That overhead, where the log does not tell it.
_USUAL_OVERHEAD_BYTES = 4 * GIB


def give_up_cache_for_warm_up(case: Case) -> Plan | None:
    """The trial run is repeated once the cache exists, and then spare cache is the cheaper loss."""
    failure = case.failure
    cache_exists = failure.phase in ("cache", "graphs", "warm-up") or case.shows("warm_up")
    return drop_spare_cache(case) if cache_exists and not case.repeats else None


def shrink_failed_batch(case: Case) -> Plan | None:
    """The sampler's memory grows with the sequences, and the model's with the tokens."""
    divisor, reason = _divisor(case, first=2), "memory ran out in the trial run"
    if case.shows("sampler"):
        return _fewer_seqs(case, divisor, reason) or _fewer_tokens(case, divisor, reason)
    plan = _fewer_tokens(case, divisor, reason)
    # Only a traceback tells that it was not the sampler.
    if plan and not case.last and not (case.repeats or case.shows("no_frames")):
        return plan
    return _fewer_seqs(case.having(plan), divisor, reason) or plan


def shrink_batches_for_cache(case: Case) -> Plan | None:
    if not may_free_enough(case):
        return None
    reason = "smaller batches leave more memory for the cache"
    ours = (BATCHED_TOKENS, MAX_NUM_SEQS)
    divisor = 64 if case.last or any(flag in case.plan.flags for flag in ours) else 4
    raised = case.having(raise_to_ceiling(case))
    tokens = _fewer_tokens(raised, divisor, reason)
    return _fewer_seqs(raised.having(tokens), divisor, reason) or tokens


def fit_mamba_slots(case: Case) -> Plan | None:
    slots, seqs = int(case.figure("mamba_slots") or 0), _seqs(case)
    if case.situation.request.keeps("concurrency") or slots < least_seqs(case):
        return None
    # The cache is a little smaller or larger at each start.
    fewer = max(least_seqs(case), slots * 9 // 10) if case.repeats or case.last else slots
    if seqs is not None and fewer >= seqs:
        return None
    reason = f"the cache has {slots} slots of recurrent state, and each sequence needs one"
    return case.plan.with_flag(MAX_NUM_SEQS, seqs, fewer, reason)


def least_default_seqs(situation: Situation) -> int:
    if not situation.on_cpu:
        return _DEFAULT_SEQS
    is_first = situation.engine.release[:3] == (0, 9, 2)
    return _FIRST_CPU_DEFAULT_SEQS if is_first else _CPU_DEFAULT_SEQS


def may_free_enough(case: Case) -> bool:
    """Whether smaller batches and no graphs could leave enough for the cache."""
    situation, request = case.situation, case.situation.request
    if situation.cache_is_fixed or situation.on_cpu:
        return False
    have, lacking = case.cache_bytes, 0.0
    if case.failure.cause == "kv_too_small":
        # One who set a floor is told at once what fits, unless we are on this path already.
        own_floor = request.keeps("context") or request.options.min_context is not None
        own_floor |= situation.min_context > DEFAULT_MIN_CONTEXT
        if own_floor and not case.plan.failures_of("no_kv_memory"):
            return False
        floor = case.context if request.keeps("context") else least_context(case)
        if (short := shortfall_bytes(case, floor)) is None:
            return bool(case.longest_context)
        lacking = short
    elif have is not None:
        lacking = -have
    weights, total = case.figure_bytes("weights_gib"), case.total_bytes
    if total is None:
        return lacking < _USUAL_OVERHEAD_BYTES
    lacking -= (case.having(raise_to_ceiling(case)).fraction - case.fraction) * total
    if weights is None:
        return lacking < _USUAL_OVERHEAD_BYTES
    return lacking < _FREED_SHARE * (case.fraction * total - weights - (have or 0))


def least_seqs(case: Case) -> int:
    return case.count(grammar.ACTIVE_SEQS) or 1


def _divisor(case: Case, *, first: int) -> int:
    return 64 if case.last else first << 2 * case.repeats


def _seqs(case: Case) -> int | None:
    return case.count(MAX_NUM_SEQS) or int(case.figure("max_num_seqs") or 0) or None


def _lowered(case: Case, value: int | None, least_default: int, divisor: int) -> int:
    if value is not None:
        return value // divisor
    gpus = case.situation.gpus
    large = any(
        (gpu.total_bytes or 0) >= _LARGE_GPU_BYTES and "A100" not in gpu.name for gpu in gpus
    )
    if large and not case.situation.uses_v0:
        return min(least_default, 4 * least_default // divisor)
    return least_default // divisor


def _fewer_seqs(case: Case, divisor: int, reason: str) -> Plan | None:
    seqs = _seqs(case)
    default = least_default_seqs(case.situation)
    fewer = max(_lowered(case, seqs, default, divisor), _LEAST_SEQS, least_seqs(case))
    if case.situation.request.keeps("concurrency") or fewer >= (seqs or default + 1):
        return None
    return case.plan.with_flag(MAX_NUM_SEQS, seqs, fewer, f"{reason}; fewer requests run at once")


def _fewer_tokens(case: Case, divisor: int, reason: str) -> Plan | None:
    situation = case.situation
    tokens = case.count(BATCHED_TOKENS) or int(case.figure("batched_tokens") or 0) or None
    chunked = case.switch(CHUNKED_PREFILL)
    if not (
        chunked or (chunked is None and (case.figure("batched_tokens") or not situation.uses_v0))
    ):
        return _shorter_prefill(case, divisor, reason)
    default = _V0_DEFAULT_TOKENS if situation.uses_v0 else _DEFAULT_TOKENS
    floor = max(_LEAST_TOKENS, case.plan.least_batched_tokens, least_seqs(case))
    fewer = max(_lowered(case, tokens, default, divisor), floor)
    if situation.request.keeps("concurrency") or fewer >= (tokens or default + 1):
        return None
    if not case.can_pass(BATCHED_TOKENS):
        return None
    plan = case.plan.with_flag(BATCHED_TOKENS, tokens, fewer, f"{reason}; long prompts are slower")
    # vLLM wants at least one token for each sequence, of which it may have chosen 1024.
    seqs = _seqs(case)
    if (seqs or 4 * _DEFAULT_SEQS) > fewer:
        as_many = max(min(fewer, seqs or least_default_seqs(situation)), least_seqs(case))
        plan = plan.with_flag(MAX_NUM_SEQS, seqs, as_many, "it may not exceed the batched tokens")
    return plan


def _shorter_prefill(case: Case, divisor: int, reason: str) -> Plan | None:
    """Without chunked prefill, a batch has to hold the whole context."""
    given = case.situation.request.has(BATCHED_TOKENS)
    length = case.context or 0
    if given and (tokens := case.count(BATCHED_TOKENS) or 0) > length > 0:
        fewer = max(length, _seqs(case) or 4 * _DEFAULT_SEQS)
        if fewer < tokens and not case.situation.request.keeps("concurrency"):
            return case.plan.with_flag(BATCHED_TOKENS, tokens, fewer, reason)
    unset = case.switch(CHUNKED_PREFILL) is None
    few_seqs = (_seqs(case) or 0) <= _V0_DEFAULT_TOKENS
    if unset and few_seqs and not given and case.can_pass(CHUNKED_PREFILL):
        reason += "; prompts are then read in parts"
        return case.plan.with_flag(CHUNKED_PREFILL, False, True, reason)
    shorter = max(least_context(case), length // min(divisor, 4))
    plan = cut_context(case, shorter, f"{reason}, which takes a whole prompt at once")
    if plan and given:
        return _shorter_prefill(case.having(plan), 1, reason) or plan
    return plan

"""Remedies that change answers or placement, and so need `--up-allow`."""

import math
from dataclasses import replace

from vllm_up._policy.budget import MIN_FRACTION, read_budget
from vllm_up._policy.case import Case
from vllm_up._policy.plan import Plan
from vllm_up._policy.remedies.cache import raise_by_shortfall, shortfall_bytes
from vllm_up._policy.remedies.context import least_context, shorten_context
from vllm_up._policy.shm import prepare_shm
from vllm_up._request import grammar
from vllm_up._request.grammar import CPU_OFFLOAD, KV_CACHE_DTYPE, TENSOR_PARALLEL, UTILIZATION
from vllm_up._units import GIB

# A GPU is added only if it has nearly as much free as those in use.
_ALIKE_SHARE = 0.9
# Beside the weights: activations, graphs and a small cache.
_WORKING_BYTES = 4 * GIB
# Offloaded weights are pinned, and the host has to live on.
_HOST_SHARE = 0.75
_NO_MEDIA = '{"image":0,"video":0,"audio":0}'


def use_float16(case: Case) -> Plan | None:
    if not case.situation.request.allows("float16") or not case.shows("bfloat16"):
        return None
    old = case.situation.request.text(grammar.DTYPE)
    reason = "bfloat16 cannot be used here; float16 has a smaller range, so answers may change"
    return case.plan.with_flag(grammar.DTYPE, old, "float16", reason)


def use_fp8_cache(case: Case) -> Plan | None:
    situation = case.situation
    old = case.plan.flags.get(KV_CACHE_DTYPE) or situation.request.text(KV_CACHE_DTYPE)
    is_wide = old in (None, "auto", "bfloat16", "float16") and not case.figure("kv_cache_bits")
    if not situation.request.allows("fp8-kv") or situation.on_cpu or not is_wide:
        return None
    if not (length := case.context) or not (longest := case.longest_context):
        return None
    name = "fp8" if situation.engine.release >= (0, 4, 1) else "fp8_e5m2"
    reason = "the cache then holds twice the tokens, at lower precision, so answers may change"
    plan = case.plan.with_flag(KV_CACHE_DTYPE, old, name, reason)
    if 2 * longest >= length:
        return plan
    figures = {**case.failure.figures, "estimated_max_len": 2 * longest}
    if "needed_gib" in figures:
        figures["needed_gib"] /= 2
    halved = replace(case, plan=plan, failure=replace(case.failure, figures=figures))
    return raise_by_shortfall(halved) or shorten_context(halved)


def drop_media(case: Case) -> Plan | None:
    request = case.situation.request
    if not request.allows("text-only") or case.switch(grammar.TEXT_ONLY):
        return None
    reason = "a media encoder, if the model has one, is left out; images and audio are refused"
    if case.can_pass(grammar.TEXT_ONLY):
        return case.plan.with_flag(grammar.TEXT_ONLY, False, True, reason)
    # Before 0.8.5 this flag has another syntax.
    if request.has(grammar.MEDIA_LIMITS) or case.situation.engine.release < (0, 8, 5):
        return None
    return case.plan.with_flag(grammar.MEDIA_LIMITS, None, _NO_MEDIA, reason)


def drop_failed_encoder(case: Case) -> Plan | None:
    return drop_media(case) if case.shows("media") else None


def use_more_gpus(case: Case) -> Plan | None:
    situation, request = case.situation, case.situation.request
    if not request.allows("more-gpus") or situation.unified or not case.can_pass(TENSOR_PARALLEL):
        return None
    size = request.count(TENSOR_PARALLEL) or 1
    wider = situation.spread_over(2 * size)
    free = [gpu.free_bytes or 0 for gpu in wider.gpus]
    if len(free) < wider.request.workers or not (budget := read_budget(wider)):
        return None
    if min(free) < _ALIKE_SHARE * min(free[: request.workers]):
        return None
    reason = "the weights and the cache are then split over twice the GPUs"
    plan = case.plan.with_flag(TENSOR_PARALLEL, size, 2 * size, reason)
    if MIN_FRACTION <= budget.roomy < case.fraction and not request.keeps("utilization"):
        plan = plan.with_flag(UTILIZATION, case.fraction, budget.roomy, "NCCL needs room too")
    return prepare_shm(wider, plan, wider.request.workers)


def offload_weights(case: Case) -> Plan | None:
    situation, ram, total = case.situation, case.situation.machine.ram, case.total_bytes
    # On unified memory the host's RAM is the GPU's.
    if not situation.request.allows("cpu-offload") or situation.unified or situation.on_cpu:
        return None
    if not case.can_pass(CPU_OFFLOAD) or ram is None or total is None:
        return None
    host_bytes = ram.available_bytes
    if cgroup := situation.machine.cgroup:
        host_bytes = min(host_bytes, cgroup.headroom_bytes)
    most_gib = int(_HOST_SHARE * host_bytes / situation.request.workers / GIB)
    old_gib = case.number(CPU_OFFLOAD) or 0
    new_gib = min(most_gib, math.ceil(old_gib + _lacking_bytes(case, total, old_gib * GIB) / GIB))
    if new_gib <= old_gib:
        return None
    reason = "that many GiB of weights stay in host RAM, which makes every token much slower"
    return case.plan.with_flag(CPU_OFFLOAD, old_gib, new_gib, reason)


def _lacking_bytes(case: Case, total: float, offloaded: float) -> float:
    if case.failure.cause == "kv_too_small":
        length = None if case.situation.request.keeps("context") else least_context(case)
        return (shortfall_bytes(case, length) or 0) + GIB
    if case.failure.cause == "no_kv_memory":
        return _WORKING_BYTES - min(case.cache_bytes or 0, 0)
    if (checkpoint := case.figure_bytes("checkpoint_gib")) and not offloaded:
        weights = checkpoint / case.situation.request.ranks_per_replica
        return max(0, weights - case.fraction * total) + _WORKING_BYTES
    # Nothing tells how large the weights are.
    return max(total / 2, offloaded)

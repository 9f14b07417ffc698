"""Remedies that change answers or placement, and so need `--up-allow`."""

import math
from dataclasses import replace

from vllm_up._engine import features
from vllm_up._memory.budget import MIN_FRACTION, read_budget
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.remedies.cache import raise_by_shortfall
from vllm_up._policy.remedies.context import shorten_context
from vllm_up._policy.shm import prepare_shm
from vllm_up._request import grammar
from vllm_up._request.grammar import CPU_OFFLOAD, KV_CACHE_DTYPE, TENSOR_PARALLEL, UTILIZATION
from vllm_up._situation import Cause, Detail, Plan
from vllm_up._units import GIB

# A GPU is added only if it has nearly as much free as those in use.
_ALIKE_SHARE = 0.9
# Beside the weights: activations, graphs and a small cache.
_WORKING_BYTES = 4 * GIB
# Offloaded weights are pinned, and the host has to live on.
_HOST_SHARE = 0.75


def use_float16(failed: FailedAttempt) -> Plan | None:
    """`float16`."""
    if not failed.shows(Detail.BFLOAT16):
        return None
    old = failed.situation.request.text(grammar.DTYPE)
    reason = "bfloat16 cannot be used here; float16 has a smaller range, so answers may change"
    return failed.plan.with_flag(grammar.DTYPE, old, "float16", reason)


def use_fp8_cache(failed: FailedAttempt) -> Plan | None:
    """`fp8-kv`."""
    situation = failed.situation
    old = failed.line.text(KV_CACHE_DTYPE)
    is_wide = old in (None, "auto", "bfloat16", "float16") and not failed.figure("kv_cache_bits")
    if situation.on_cpu or not is_wide:
        return None
    if not (length := failed.context) or not (longest := failed.longest_context):
        return None
    name = "fp8" if situation.engine.has(features.PLAIN_FP8_CACHE) else "fp8_e5m2"
    reason = "the cache then holds twice the tokens, at lower precision, so answers may change"
    plan = failed.plan.with_flag(KV_CACHE_DTYPE, old, name, reason)
    if 2 * longest >= length:
        return plan
    figures = {**failed.failure.figures, "estimated_max_len": 2 * longest}
    if "needed_gib" in figures:
        figures["needed_gib"] /= 2
    halved = replace(failed, plan=plan, failure=replace(failed.failure, figures=figures))
    return raise_by_shortfall(halved) or shorten_context(halved)


def drop_media(failed: FailedAttempt) -> Plan | None:
    """`text-only`."""
    request, engine = failed.situation.request, failed.situation.engine
    if failed.line.switch(grammar.TEXT_ONLY):
        return None
    reason = "a media encoder, if the model has one, is left out; images and audio are refused"
    if failed.can_pass(grammar.TEXT_ONLY):
        return failed.plan.with_flag(grammar.TEXT_ONLY, False, True, reason)
    if request.has(grammar.MEDIA_LIMITS) or not engine.has(features.JSON_MEDIA_LIMITS):
        return None
    return failed.plan.with_flag(grammar.MEDIA_LIMITS, None, grammar.NO_MEDIA, reason)


def drop_failed_encoder(failed: FailedAttempt) -> Plan | None:
    """`text-only` if the media encoder failed, or the checkpoint has none."""
    return drop_media(failed) if failed.shows(Detail.MEDIA, Detail.NO_ENCODER) else None


def use_more_gpus(failed: FailedAttempt) -> Plan | None:
    """`more-gpus`."""
    situation, request = failed.situation, failed.situation.request
    size = request.tensor_ranks
    wider = situation.with_flags({TENSOR_PARALLEL: 2 * size})
    free = [gpu.free_bytes or 0 for gpu in wider.gpus]
    if situation.unified or len(free) < wider.request.workers or not (budget := read_budget(wider)):
        return None
    if min(free) < _ALIKE_SHARE * min(free[: request.workers]):
        return None
    reason = "the weights and the cache are then split over twice the GPUs"
    plan = failed.plan.with_flag(TENSOR_PARALLEL, size, 2 * size, reason)
    if MIN_FRACTION <= budget.safe < failed.fraction and failed.can_pass(UTILIZATION):
        plan = plan.with_flag(UTILIZATION, failed.fraction, budget.safe, "NCCL needs room too")
    return prepare_shm(wider, plan, wider.request.workers)


def offload_weights(failed: FailedAttempt) -> Plan | None:
    """`cpu-offload`."""
    situation, ram, total = failed.situation, failed.situation.machine.ram, failed.total_bytes
    # On unified memory the host's RAM is the GPU's.
    if situation.unified or situation.on_cpu or ram is None or total is None:
        return None
    host_bytes = ram.available_bytes
    if cgroup := situation.machine.cgroup:
        host_bytes = min(host_bytes, cgroup.headroom_bytes)
    most_gib = int(_HOST_SHARE * host_bytes / situation.request.workers / GIB)
    old_gib = failed.line.number(CPU_OFFLOAD) or 0
    new_gib = min(most_gib, math.ceil(old_gib + _lacking_bytes(failed, total, old_gib * GIB) / GIB))
    if new_gib <= old_gib:
        return None
    reason = "that many GiB of weights stay in host RAM, which makes every token much slower"
    return failed.plan.with_flag(CPU_OFFLOAD, old_gib, new_gib, reason)


def _lacking_bytes(failed: FailedAttempt, total: float, offloaded: float) -> float:
    if failed.failure.cause == Cause.KV_TOO_SMALL:
        length = None if failed.situation.request.keeps("context") else failed.least_context
        return (failed.shortfall_bytes(length) or 0) + GIB
    if failed.failure.cause == Cause.NO_KV_MEMORY:
        return _WORKING_BYTES - min(failed.cache_bytes or 0, 0)
    if failed.failure.cause != Cause.OOM_WEIGHTS and (room := failed.room_bytes) is not None:
        return max(GIB, _WORKING_BYTES - room)
    if (checkpoint := failed.figure_bytes("checkpoint_gib")) and not offloaded:
        weights = checkpoint / failed.situation.request.ranks_per_replica
        return max(0, weights - failed.fraction * total) + _WORKING_BYTES
    # Nothing tells how large the weights are.
    return max(total / 2, offloaded)

"""Leaves out the cache that a number of requests of the full context do not need.

What a request takes is vLLM's own figure, so windows, latents and recurrent state count as they
do for the scheduler. The cache only ever gets smaller, once the context is known to fit.
"""

import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

from . import channel

# The number of requests.
VARIABLE = "VLLMUP_CACHED_REQUESTS"
_FEATURE = "--up-requests"


def trim(vllm_config: Any, size_cache: Callable[[], Any], result: Any) -> Any:
    """Sizes the cache again with fewer blocks, where `result` has some to spare."""
    if VARIABLE not in os.environ:
        return result
    with channel.stepping_aside(_FEATURE):
        if _has_own_size(vllm_config.cache_config):
            return result
        # The workers' configurations, or from 0.36 the scheduler's and then those.
        caches = result if isinstance(result, list) else result[:1]
        if not (caches := [cache for cache in caches if cache.kv_cache_groups]):
            return result
        per_request = max(blocks_per_request(vllm_config, cache) for cache in caches)
        blocks = caches[0].num_blocks
        needed = max(_needed(per_request, cache) for cache in caches)
        kept = min(blocks, max(needed, _blocks_for_graphs(vllm_config, caches[0])))
        if kept < blocks:
            result = _size_with(kept, vllm_config, size_cache)
        _tell(blocks, kept, per_request)
    return result


def _size_with(blocks: int, vllm_config: Any, size_cache: Callable[[], Any]) -> Any:
    """Raises where the context does not fit after all, also if vLLM is left to shorten it."""
    model, length = vllm_config.model_config, vllm_config.model_config.max_model_len
    vllm_config.cache_config.num_gpu_blocks_override = blocks
    try:
        result = size_cache()
        if model.max_model_len < length:
            raise ValueError(f"{blocks} blocks do not hold {length} tokens")
    finally:
        vllm_config.cache_config.num_gpu_blocks_override, model.max_model_len = None, length
    return result


def trim_measured(original: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
    """Lowers the blocks that the workers have measured for an extensible cache."""
    if VARIABLE not in os.environ:
        return
    with channel.stepping_aside(_FEATURE):
        call = inspect.signature(original).bind(vllm_config, *args, **kwargs)
        cache, results = call.arguments["kv_cache_config"], call.arguments["compilation_times"]
        if not cache.kv_cache_groups or _has_own_size(vllm_config.cache_config):
            return
        per_request = blocks_per_request(vllm_config, cache)
        blocks = min(cache.num_blocks, *(each.num_kv_blocks for each in results))
        kept = min(blocks, _needed(per_request, cache))
        results[:] = [each._replace(num_kv_blocks=kept) for each in results]
        _tell(blocks, kept, per_request)


def _has_own_size(cache_config: Any) -> bool:
    """A program can give one in ways that the launcher does not see."""
    return bool(cache_config.num_gpu_blocks_override or cache_config.kv_cache_memory_bytes)


def _needed(per_request: int, cache: Any) -> int:
    # The scheduler holds one block back.
    uncounted = 1 + sum(map(_uncounted_blocks, cache.kv_cache_groups))
    return int(os.environ[VARIABLE]) * per_request + uncounted


def _uncounted_blocks(group: Any) -> int:
    """What a group of layers may take beyond vLLM's figure. Without it a lone request can stall.

    One is the copy after a partial prefix hit, or the recurrent state of a step in flight.
    """
    # From 0.36 a group has no single spec, and nothing else is left out.
    if (spec := getattr(group, "kv_cache_spec", None)) is None:
        return 1
    sinks = (getattr(spec, "sink_len", None) or 0) // spec.block_size
    return int(1 + getattr(spec, "num_speculative_blocks", 0) + sinks)


def blocks_per_request(vllm_config: Any, cache: Any) -> int:
    concurrency = sys.modules["vllm.v1.core.kv_cache_utils"].get_max_concurrency_for_kv_cache_config
    return round(float(cache.num_blocks / concurrency(vllm_config, cache)))


def _blocks_for_graphs(vllm_config: Any, cache: Any) -> int:
    """vLLM refuses to capture a recurrent model's graphs with fewer blocks than sequences."""
    compilation = vllm_config.compilation_config
    captures_fewer = hasattr(compilation, "adjust_cudagraph_sizes_for_mamba_cache")
    if captures_fewer or not getattr(cache, "has_mamba_layers", False):
        return 0
    has_graphs = compilation.cudagraph_mode.has_full_cudagraphs()
    return int(vllm_config.scheduler_config.max_num_seqs) if has_graphs else 0


def _tell(blocks: int, kept: int, per_request: int) -> None:
    channel.tell({"possible_requests": blocks / per_request, "kept_requests": kept / per_request})

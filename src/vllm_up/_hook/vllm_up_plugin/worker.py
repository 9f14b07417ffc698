"""Inside a GPU's worker: vLLM's check of free memory, and what is left for the cache."""

import math
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from . import batches, channel
from .channel import FRACTION, GIB, MEASURE, WAIT_S, stepping_aside

# The cache can take a gap in torch's memory that is larger than this, such as a compiler leaves.
_FRAGMENT_BYTES = GIB // 2

# vLLM may check again once the weights are loaded, and a new reading would then count them.
_has_checked = False
# Sizes an extensible cache again, for another budget.
_measure_blocks: Callable[..., int] | None = None


def forget() -> None:
    """Lets go of the cache of an engine that has started."""
    global _has_checked, _measure_blocks
    _has_checked, _measure_blocks = False, None


def check(original: Any, init_snapshot: Any, cache_config: Any, *args: Any, **kwargs: Any) -> Any:
    global _has_checked
    can = [FRACTION] if _has_checked else [FRACTION, WAIT_S]
    _has_checked = True
    while True:
        try:
            requested = original(init_snapshot, cache_config, *args, **kwargs)
        except ValueError as error:
            if not _mend_check(error, init_snapshot, cache_config, can):
                raise
        else:
            with stepping_aside("the engine's figures"):
                channel.tell(_reading(init_snapshot, cache_config))
            return requested


def _mend_check(error: ValueError, snapshot: Any, cache_config: Any, can: list[str]) -> bool:
    with stepping_aside("a cap in place"):
        answer = channel.ask(channel.CHECK, error, can, _reading(snapshot, cache_config))
        if WAIT_S in answer:
            time.sleep(answer[WAIT_S])
            snapshot.measure()
            return True
        if answer.get(FRACTION, math.inf) < _fraction(cache_config):
            cache_config.gpu_memory_utilization = answer[FRACTION]
            return True
    return False


def profile(original: Any, worker: Any, *args: Any, **kwargs: Any) -> Any:
    # Other workers than CUDA's inherit this method, without the check.
    if not _has_checked:
        return original(worker, *args, **kwargs)
    cuda, is_fixed, before = sys.modules["torch"].cuda, False, 0
    with stepping_aside("the engine's figures"):
        before = cuda.memory_allocated()
        # With a cache of a given size, vLLM does not measure its trial run.
        if is_fixed := bool(worker.cache_config.kv_cache_memory_bytes):
            cuda.reset_peak_memory_stats()
    try:
        available = original(worker, *args, **kwargs)
    except Exception as error:
        with stepping_aside("measuring batches"):
            _measure_after(error, worker)
        raise
    with stepping_aside("the engine's figures"):
        figures = {"available_gib": available / GIB, **batches.room(worker)}
        if is_fixed:
            figures["peak_gib"] = batches.peak_bytes() / GIB
        else:
            figures["overrun_gib"] = _overrun_bytes(worker, available, before) / GIB
        if graph_bytes := getattr(worker, "cudagraph_memory_estimate", 0):
            figures["graphs_gib"] = graph_bytes / GIB
        channel.tell(figures)
    return available


def _measure_after(error: BaseException, worker: Any) -> None:
    """Measures batches after a trial run that ran out of memory, if the launcher asks.

    Only a lone worker can: other ranks would wait in a collective for one that has failed.
    """
    parallel = worker.vllm_config.parallel_config
    if parallel.world_size * parallel.data_parallel_size > 1 or "out of memory" not in str(error):
        return
    # The frames hold the failed batch's tensors. They are printed as before without them.
    link: BaseException | None = error
    while link:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    if MEASURE in channel.ask(channel.TRIAL, error, [MEASURE], batches.room(worker)):
        channel.ask(channel.NOTE, None, [], batches.measure(worker))


def _overrun_bytes(worker: Any, available: int, allocated_before: int) -> int:
    """What the engine holds at a batch's peak beyond vLLM's count, in buffers and fragments."""
    cuda = sys.modules["torch"].cuda
    blocks = (block for segment in cuda.memory_snapshot() for block in segment["blocks"])
    gaps = (block["size"] for block in blocks if block["state"] == "inactive")
    unused = sum(size for size in gaps if size < _FRAGMENT_BYTES)
    held = worker.init_snapshot.free_memory - batches.free_bytes() + unused
    # torch's own peak may be that of the graphs, which vLLM tries out afterwards.
    most = min(cuda.max_memory_allocated(), allocated_before + worker.peak_activation_memory)
    peak = most - cuda.memory_allocated()
    return int(max(0, held + peak + available - worker.requested_memory))


def measure_blocks(original: Any, kv_cache: Any, *args: Any, **kwargs: Any) -> Any:
    global _measure_blocks

    def measure(**changes: int) -> int:
        blocks: int = original(kv_cache, *args, **{**kwargs, **changes})
        with stepping_aside("the engine's figures"):
            peak = max(kv_cache.reserved_headroom_bytes, kv_cache.torch_reserve_growth_bytes)
            sizes = {
                "available_gib": blocks * kv_cache.bytes_per_block,
                "room_gib": batches.free_bytes() + kv_cache.physical_bytes,
                "peak_gib": peak,
            }
            channel.tell({name: size / GIB for name, size in sizes.items()})
        return blocks

    _measure_blocks = measure
    return measure()


def resize(wrapper: Any, fraction: float) -> int | None:
    """Gives the worker another fraction. The engine core calls this on each of them.

    It returns the bytes that the cache gains, or after the warm-up the blocks that it then has.
    """
    with stepping_aside("a new fraction in place"):
        worker = wrapper.worker
        config, total = worker.cache_config, worker.init_snapshot.total_memory
        gained = math.ceil(fraction * total) - math.ceil(_fraction(config) * total)
        worker.requested_memory += gained
        worker.available_kv_cache_memory_bytes += gained
        config.gpu_memory_utilization = fraction
        available = int(worker.available_kv_cache_memory_bytes)
        channel.tell({"utilization": fraction, "available_gib": available / GIB})
        if _measure_blocks:
            return int(_measure_blocks(requested_memory=int(worker.requested_memory)))
        return int(gained)
    return None


def _reading(snapshot: Any, cache_config: Any) -> dict[str, float]:
    return {
        "start_free_gib": snapshot.free_memory / GIB,
        "device_gib": snapshot.total_memory / GIB,
        "utilization": _fraction(cache_config),
        "is_extensible": int(bool(getattr(cache_config, "enable_extensible_kv_cache", False))),
    }


def _fraction(cache_config: Any) -> float:
    """The fraction in force. From 0.34 the default is not in the field itself."""
    fraction = getattr(cache_config, "resolved_gpu_memory_utilization", None)
    return float(fraction or cache_config.gpu_memory_utilization)

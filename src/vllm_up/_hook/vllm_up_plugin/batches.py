"""Measures what batches take, by repeating the trial run in an engine that is short of memory."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any

from . import channel
from .channel import GIB

LEAST_TOKENS, LEAST_SEQS = 256, 4
# Large enough to show a slope, and small enough to take a second or two.
_MOST_TOKENS, _MOST_SEQS = 8192, 512


def free_bytes() -> int:
    """Free memory as vLLM reads it, with what torch holds and does not use."""
    torch = sys.modules["torch"]
    device = torch.device("cuda", torch.cuda.current_device())
    snapshot = sys.modules["vllm.v1.worker.gpu_worker"].MemorySnapshot(device=device)
    return int(snapshot.free_memory + torch.cuda.memory_reserved() - torch.cuda.memory_allocated())


def room(worker: Any) -> dict[str, float]:
    """What is left for the cache, the batches and the graphs, and the limits of those."""
    config = worker.vllm_config.scheduler_config
    return {
        "room_gib": free_bytes() / GIB,
        "max_model_len": worker.model_config.max_model_len,
        "layers": worker.model_config.get_num_layers(worker.parallel_config),
        "max_num_batched_tokens": config.max_num_batched_tokens,
        "max_num_seqs": config.max_num_seqs,
        "is_chunked": int(bool(config.enable_chunked_prefill)),
    }


def peak_bytes() -> int:
    """How much more torch has held since its statistics were reset, than it needs now."""
    cuda = sys.modules["torch"].cuda
    return int(cuda.max_memory_reserved() - cuda.memory_allocated())


def report(wrapper: Any) -> None:
    """Measures batches, and tells the launcher. The engine core calls this on each worker."""
    with channel.stepping_aside("measuring batches"):
        channel.tell(measure(wrapper.worker))


def measure(worker: Any) -> dict[str, float]:
    """The peaks of the least batch, of one of many tokens, of many sequences, and of both."""
    config = worker.vllm_config.scheduler_config
    tokens = min(config.max_num_batched_tokens, _MOST_TOKENS)
    seqs = min(config.max_num_seqs, _MOST_SEQS, tokens)
    few_tokens, few_seqs = min(tokens, LEAST_TOKENS), min(seqs, LEAST_SEQS)
    if (least := _peak_gib(worker, few_tokens, few_seqs)) is None:
        return {"no_batch_fits": 1}
    while (both := _peak_gib(worker, tokens, seqs)) is None:
        if (tokens, seqs) == (few_tokens, few_seqs):
            return {}
        tokens, seqs = max(few_tokens, tokens // 2), max(few_seqs, seqs // 2)
    figures = {
        "trial_tokens": tokens,
        "trial_seqs": seqs,
        "least_peak_gib": least,
        "tokens_peak_gib": _peak_gib(worker, tokens, few_seqs) or both,
        "seqs_peak_gib": _peak_gib(worker, max(seqs, few_tokens), seqs) or both,
        "both_peak_gib": both,
    }
    return {**figures, **_request(worker)}


def _request(worker: Any) -> dict[str, float]:
    """The cache that one request of the full context takes. The method is renamed in 0.36."""
    layers = getattr(worker, "get_kv_cache_layer_configs", None) or worker.get_kv_cache_spec
    size = sum(layer.max_memory_usage_bytes(worker.vllm_config) for layer in layers().values())
    return {"request_gib": size / GIB, "request_tokens": worker.model_config.max_model_len}


def _peak_gib(worker: Any, tokens: int, seqs: int) -> float | None:
    """The peak of a trial run with this batch, or None if memory runs out."""
    torch = sys.modules["torch"]
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    in_force = sys.modules["vllm.config"].set_current_vllm_config(worker.vllm_config)
    try:
        with _limits(worker, tokens, seqs), in_force, torch.inference_mode():
            worker.model_runner.profile_run()
    except RuntimeError as error:
        # vLLM and Inductor wrap torch's error.
        if "out of memory" not in str(error):
            raise
        return None
    return peak_bytes() / GIB


@contextlib.contextmanager
def _limits(worker: Any, tokens: int, seqs: int) -> Iterator[None]:
    runner, config = worker.model_runner, worker.vllm_config.scheduler_config
    before = runner.max_num_tokens, runner.max_num_reqs, config.max_num_seqs
    runner.max_num_tokens, runner.max_num_reqs, config.max_num_seqs = tokens, seqs, seqs
    try:
        yield
    finally:
        runner.max_num_tokens, runner.max_num_reqs, config.max_num_seqs = before

"""What a GPU has left for weights and cache, after all that is neither. Pure."""

from dataclasses import replace

from vllm_up._engine.release import Regime
from vllm_up._memory import defaults
from vllm_up._memory.budget import ENGINE_MARGIN_BYTES, Pool, pools
from vllm_up._memory.floor import reserve_bytes
from vllm_up._memory.forecast.fields import MAX_LAYERS, Fields
from vllm_up._memory.forecast.settings import batch_limits
from vllm_up._memory.forecast.shape import HIDDEN_SIZE
from vllm_up._memory.forecast.weights import vocabulary
from vllm_up._request import grammar
from vllm_up._situation import Plan, Situation
from vllm_up._situation.situation import EngineReading
from vllm_up._units import GIB, MIB

# These are estimates, fitted to vLLM's CUDA wheels on the emulated GPUs, and to no real one.
# The profile run holds a few copies of every sequence's logits, or the activations of a full batch
# in a layer's MLP, whichever is more. Where the cache is extensible there are fewer copies, and
# vLLM also keeps free what torch's allocator took beyond them.
_LOGIT_BYTES, _FEWER_LOGIT_BYTES, _ALLOCATOR_BYTES = 14, 6, 288 * MIB
_ACTIVATION_BYTES = 28
_UNPACKED_TOKENS = 65536
_LAYER_GRAPH_BYTES, _USUAL_LAYERS = 13 * MIB, 64
_USUAL_VOCABULARY, _USUAL_HIDDEN_SIZE = 150_000, 4096
_LIBRARY_BYTES = 128 * MIB
_ENCODER_BYTES = GIB
# A CPU worker that had loaded 0.5 GiB of weights held 1.1 GiB.
_CPU_WORKER_BYTES = int(0.6 * GIB)
# The CUDA context, and with several GPUs NCCL's buffers. The fraction has to leave them free.
_CONTEXT_BYTES, _NCCL_BYTES = 400 * MIB, GIB


def overhead_bytes(situation: Situation, config: Fields, text: Fields, context: int) -> int:
    """What vLLM takes within its fraction, apart from weights and cache."""
    if situation.on_cpu:
        return _CPU_WORKER_BYTES
    request = situation.request
    tokens, sequences = batch_limits(situation, config, context)
    measures = situation.regime is Regime.MEASURES
    logits = sequences * (vocabulary(text) or _USUAL_VOCABULARY)
    logits *= _FEWER_LOGIT_BYTES if measures else _LOGIT_BYTES
    activations = tokens * (text.optional(*HIDDEN_SIZE) or _USUAL_HIDDEN_SIZE) * _ACTIVATION_BYTES
    total = max(logits, activations) + _LIBRARY_BYTES + _latent_workspace_bytes(situation, text)
    if measures:
        total += _ALLOCATOR_BYTES
    if not situation.regime.graphs_on_top:
        total += graph_bytes(situation, text)
    if config.get("vision_config") and not request.switch(grammar.TEXT_ONLY):
        total += _ENCODER_BYTES
    return total


def _latent_workspace_bytes(situation: Situation, text: Fields) -> int:
    """The room in which latent attention unpacks a part of a long context into keys and values."""
    if not (latent := text.optional("kv_lora_rank")):
        return 0
    heads = (text.optional("num_attention_heads") or 0) // situation.request.tensor_ranks
    head = (text.optional("qk_nope_head_dim") or 0) + (text.optional("v_head_dim") or 0)
    return 2 * _UNPACKED_TOKENS * (heads * head + latent)


def graph_bytes(situation: Situation, text: Fields) -> int:
    if situation.request.switch(grammar.ENFORCE_EAGER):
        return 0
    layers = text.optional("num_hidden_layers", most=MAX_LAYERS) or _USUAL_LAYERS
    return layers * _LAYER_GRAPH_BYTES


def as_the_plugin_will_see(situation: Situation, graphs: int) -> Situation:
    """The situation with the reading that the engine is expected to give the plugin."""
    memory = pools(situation)
    if not (memory and situation.is_mended_at_the_cache) or situation.on_cpu or situation.unified:
        return situation
    pool = min(memory, key=lambda each: each.free_bytes / each.total_bytes)
    free = max(0, pool.free_bytes - outside_bytes(situation))
    return replace(
        situation, reading=EngineReading(free, pool.total_bytes, graphs, layers=_USUAL_LAYERS)
    )


def outside_bytes(situation: Situation) -> int:
    """What a worker takes before vLLM begins to count."""
    ranks = max(situation.request.workers, situation.request.ranks_per_replica)
    return _CONTEXT_BYTES + _NCCL_BYTES if ranks > 1 else _CONTEXT_BYTES


def usable_bytes(situation: Situation, pool: Pool, fraction: float) -> int:
    """What one worker may take for weights, overhead and cache together."""
    free = pool.room(reserve_bytes(situation)[1]) // pool.sharers
    share = fraction * pool.total_bytes
    if not situation.on_cpu:
        outside = outside_bytes(situation)
        free -= outside
        if situation.regime is Regime.MEASURES:
            share, free = share - outside, free - ENGINE_MARGIN_BYTES
        elif situation.regime is Regime.SUBTRACTS:
            share -= pool.total_bytes - pool.free_bytes + outside
    by_fraction = not (situation.cache_is_fixed or situation.ignores_fraction)
    return max(0, int(min(share, free) if by_fraction else free))


def fixed_cache_bytes(situation: Situation, plan: Plan, pool: Pool, block_bytes: int) -> int | None:
    """The size of a cache that the fraction does not decide."""
    request = situation.request
    if blocks := request.count("--num-gpu-blocks-override"):
        return blocks * block_bytes
    space = {**request.env, **plan.env}.get("VLLM_CPU_KVCACHE_SPACE", "").strip()
    if situation.on_cpu and space.isdecimal() and len(space) < 10 and int(space):
        return int(space) * GIB
    if situation.ignores_fraction:
        return defaults.cpu_cache_bytes(situation, pool)
    return request.count(grammar.KV_CACHE_BYTES)

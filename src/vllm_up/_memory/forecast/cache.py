"""The KV cache that one request takes on a GPU, by vLLM's own arithmetic. Pure.

vLLM gives all layers pages of one size, and sorts them into groups of equally many layers of one
kind. A block of the pool is a page for each layer of a group, and each group takes blocks by its
own rule. The sources are `v1/core/kv_cache_utils.py` and, later, `kv_cache_planning.py`.
"""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_up._engine import features
from vllm_up._machine.checkpoint import UnknownError
from vllm_up._memory.forecast.families import State
from vllm_up._memory.forecast.settings import Settings, bytes_of
from vllm_up._memory.forecast.shape import Kind, Layer, Recurrent, Shape

# 512 latents in 8 bits, four float32 scales, and 64 RoPE values in 16 bits.
_PACKED_LATENT_BYTES, _PACKED_LATENT_WIDTH = 656, 576
# An indexer's keys are always in 8 bits, with a float32 scale for each 128.
_INDEXER_SCALE_SHARE = 4 / 128


@dataclass(frozen=True)
class Group:
    kind: Kind
    block_tokens: int
    # The most tokens that a windowed layer holds, or the blocks of a recurrent one.
    most: int = 0


@dataclass(frozen=True)
class Cache:
    groups: tuple[Group, ...]
    # One block of the pool on each pipeline stage.
    block_bytes: tuple[int, ...]
    context_ranks: int

    def blocks(self, tokens: int) -> int:
        return sum(self._blocks(group, tokens) for group in self.groups)

    def stage_bytes(self, stage: int, tokens: int) -> int:
        return self.block_bytes[stage] * self.blocks(tokens)

    def longest(self, stage: int, room_bytes: float, limit: int) -> int:
        """The longest context up to `limit` that fits. vLLM keeps one block of the pool aside."""
        room = room_bytes - self.block_bytes[stage]
        lengths = range(1, limit + 1)
        return bisect.bisect(lengths, room, key=lambda tokens: self.stage_bytes(stage, tokens))

    def _blocks(self, group: Group, tokens: int) -> int:
        if group.kind is Kind.STATE:
            return group.most
        if group.kind is Kind.FULL:
            return _ceil(tokens, group.block_tokens * self.context_ranks)
        blocks = _ceil(min(tokens, group.most), group.block_tokens)
        # A sliding window seldom begins where a block does.
        return blocks + 1 if group.kind is Kind.SLIDING else blocks


def lay_out(shape: Shape, settings: Settings) -> Cache:
    alike: dict[tuple[Kind, int, int], list[Layer]] = defaultdict(list)
    for layer in shape.layers:
        kind, window = _policy(layer, settings)
        alike[kind, window, _token_bytes(layer, settings)].append(layer)
    if len({key[:2] for key in alike}) == 1:
        return _one_group(shape, settings)
    widest = max(token_bytes for _kind, _window, token_bytes in alike)
    block_tokens = settings.block_tokens
    if shape.recurrent:
        block_tokens = _hybrid_block_tokens(shape, shape.recurrent, settings, widest)
    size = _group_size([len(layers) for layers in alike.values()], settings)
    groups, members = [], []
    for (kind, window, token_bytes), layers in alike.items():
        # A narrower layer fills the page with more tokens, or else is padded.
        scale = widest // token_bytes if token_bytes and widest % token_bytes == 0 else 1
        count = _ceil(len(layers), size)
        groups += [_group(shape, settings, kind, window, block_tokens * scale)] * count
        members += [layers[start::count] for start in range(count)]
    pages = [
        max(sum(layer.index in stage for layer in layers) for layers in members)
        for stage in settings.stages
    ]
    block_bytes = tuple(count * widest * block_tokens for count in pages)
    return Cache(tuple(groups), block_bytes, settings.context_ranks)


def _one_group(shape: Shape, settings: Settings) -> Cache:
    """The cache of layers that all keep the same tokens, and so need no common page size."""
    group = _group(shape, settings, *_policy(shape.layers[0], settings), settings.block_tokens)
    block_bytes = tuple(
        settings.block_tokens
        * sum(_token_bytes(layer, settings) for layer in shape.layers if layer.index in stage)
        for stage in settings.stages
    )
    return Cache((group,), block_bytes, settings.context_ranks)


def _policy(layer: Layer, settings: Settings) -> tuple[Kind, int]:
    if layer.kind is Kind.STATE or (layer.window and settings.frees_windows):
        return layer.kind, layer.window
    return Kind.FULL, 0


def _group(shape: Shape, settings: Settings, kind: Kind, window: int, block_tokens: int) -> Group:
    if kind is Kind.STATE and shape.recurrent:
        return Group(kind, block_tokens, _state_blocks(shape.recurrent, settings))
    # A sliding window includes the token that is being computed.
    past_tokens = window - 1 if kind is Kind.SLIDING else window
    return Group(kind, block_tokens, past_tokens + settings.in_flight_tokens)


def _token_bytes(layer: Layer, settings: Settings) -> int:
    if layer.kind is Kind.INDEXER:
        return int(layer.width * (1 + _INDEXER_SCALE_SHARE))
    if layer.kind is Kind.LATENT and settings.packs_latents:
        if layer.width != _PACKED_LATENT_WIDTH:
            raise UnknownError("the launcher cannot size fp8_ds_mla for latents of this size")
        return _PACKED_LATENT_BYTES
    # Heads that are fewer than the ranks are copied. So is a latent, which is one head.
    return max(1, layer.kv_heads // settings.tensor_ranks) * layer.width * settings.cache_bytes


def _group_size(counts: Sequence[int], settings: Settings) -> int:
    """The rarest kind's count, or the commonest's where padding up to that wastes less."""
    ratios = {features.PADS_GROUPS_BY_HALF: 1.5, features.PADS_GROUPS_BY_A_QUARTER: 1.25}
    ratio = next((ratio for feature, ratio in ratios.items() if settings.has(feature)), 1)
    return max(counts) if max(counts) < min(counts) * ratio else min(counts)


def _hybrid_block_tokens(shape: Shape, state: Recurrent, settings: Settings, widest: int) -> int:
    """The tokens of a block, grown until a page of attention is as large as one layer's state."""
    ranks = settings.tensor_ranks
    number_bytes = bytes_of(settings.state_dtype) if settings.state_dtype else settings.model_bytes
    dtype = settings.memory_dtype or state.dtype.removeprefix("auto")
    convolution = state.convolution + max(state.groups, ranks) * state.per_group
    memory_bytes = state.memory * (bytes_of(dtype) if dtype else number_bytes)
    state_bytes = (convolution * number_bytes + memory_bytes) // ranks
    step = settings.block_tokens
    if shape.has(Kind.LATENT) and settings.has(features.LARGE_HYBRID_LATENT_BLOCKS):
        step = max(step, 128)
    if state.kind is State.GATED_DELTA and _keeps_checkpoint(settings):
        step = max(step, 64)
    return step * max(1, _ceil(state_bytes, step * widest))


def _state_blocks(state: Recurrent, settings: Settings) -> int:
    if not settings.caches_prefixes:
        return 1
    default = "align" if settings.has(features.HYBRIDS_CACHE_PREFIXES) else "all"
    mode = settings.state_mode or default
    if state.kind in (State.MAMBA1, State.MAMBA2) and mode != "align":
        raise UnknownError("the launcher cannot size a Mamba cache that keeps every block's state")
    return 3 if _keeps_checkpoint(settings) else 2


def _keeps_checkpoint(settings: Settings) -> bool:
    """Whether a state from the middle of a prefill is kept, beside the last and the running one."""
    can = settings.has(features.PREFILL_CHECKPOINTS) and not settings.on_cpu
    return can and settings.caches_prefixes


def _ceil(count: int, unit: int) -> int:
    return -(-count // unit)

"""A model's need against a machine's memory. Pure."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from vllm_up._machine.checkpoint import Checkpoint, UnknownError
from vllm_up._memory.budget import Pool, highest_fraction, pools, read_budget
from vllm_up._memory.floor import reserve_bytes
from vllm_up._memory.forecast import room
from vllm_up._memory.forecast.cache import Cache, lay_out
from vllm_up._memory.forecast.families import read_language, text_part
from vllm_up._memory.forecast.fields import MAX_LAYERS
from vllm_up._memory.forecast.length import read_lengths
from vllm_up._memory.forecast.settings import overridden, pipeline_stages, read_settings
from vllm_up._memory.forecast.shape import Shape, read_shape
from vllm_up._memory.forecast.weights import stage_weights
from vllm_up._request.grammar import MAX_MODEL_LEN, UTILIZATION
from vllm_up._situation import Plan, Situation

T = TypeVar("T")


@dataclass(frozen=True)
class Need:
    """What the model takes, whatever memory there is. Each part may be unknown by itself."""

    context: int | None = None
    # The longest context that vLLM accepts for this model.
    limit: int | None = None
    shape: Shape | None = None
    cache: Cache | None = None
    # On one GPU of each pipeline stage.
    weights: tuple[int, ...] | None = None
    overhead_bytes: int | None = None
    # Why a part is unknown.
    notes: tuple[str, ...] = ()
    # An encoder reads each request once, and keeps nothing of it.
    keeps_cache: bool = True
    graph_bytes: int = 0

    @property
    def stages(self) -> int:
        return len(self.weights or (self.cache.block_bytes if self.cache else [0]))

    def kv_bytes(self, stage: int) -> int | None:
        if not self.keeps_cache:
            return 0
        return self.cache.stage_bytes(stage, self.context) if self.cache and self.context else None


@dataclass(frozen=True)
class Load:
    """One GPU, or one worker's share of RAM."""

    name: str
    total_bytes: int
    free_bytes: int
    reserve_bytes: int
    # What is left for the next three, after the reserve, the fraction and the CUDA context.
    usable_bytes: int
    weights_bytes: int | None
    kv_bytes: int | None
    overhead_bytes: int | None
    # The size that the whole cache can have.
    cache_room_bytes: int | None
    max_context: int | None
    # The size that the line gives the cache, if that is more than there is room for.
    oversized_bytes: int | None = None

    @property
    def needed_bytes(self) -> int:
        """Weights, cache and overhead together. Where a part is unknown, it is a lower bound."""
        return (self.weights_bytes or 0) + (self.kv_bytes or 0) + (self.overhead_bytes or 0)

    @property
    def is_surely_short(self) -> bool:
        room = self.usable_bytes if self.cache_room_bytes is None else self.cache_room_bytes
        return self.needed_bytes > self.usable_bytes or (self.kv_bytes or 0) > room


@dataclass(frozen=True)
class Forecast:
    need: Need
    loads: tuple[Load, ...] = ()
    # The fraction that the loads assume.
    fraction: float | None = None
    # Why vLLM would refuse the line however small the model were.
    obstacle: str | None = None

    @property
    def kv_bytes_per_gpu(self) -> int | None:
        return max(self.need.kv_bytes(stage) or 0 for stage in range(self.need.stages)) or None

    @property
    def weights_bytes_per_gpu(self) -> int | None:
        return max(self.need.weights) if self.need.weights else None

    @property
    def max_context(self) -> int | None:
        lengths = [load.max_context for load in self.loads if load.max_context is not None]
        return min(lengths) if lengths and not self.obstacle else None

    @property
    def requests(self) -> int | None:
        """How many requests of the longest context the cache holds at once."""
        length, cache = min(self.max_context or 0, self.need.context or 0), self.need.cache
        if not length or cache is None:
            return None
        one = max(cache.stage_bytes(stage, length) for stage in range(self.need.stages))
        return max(1, min(load.cache_room_bytes or 0 for load in self.loads) // one)

    @property
    def weights_overflow(self) -> Load | None:
        return next((it for it in self.loads if (it.weights_bytes or 0) > it.usable_bytes), None)

    @property
    def oversized(self) -> Load | None:
        return next((load for load in self.loads if load.oversized_bytes), None)

    @property
    def fits(self) -> bool | None:
        context, limit = self.need.context, self.need.limit
        if self.obstacle or self.oversized or (context and limit and context > limit):
            return False
        if context and self.max_context is not None:
            return self.max_context >= context
        return False if any(load.is_surely_short for load in self.loads) else None


def read_need(situation: Situation, checkpoint: Checkpoint) -> Need:
    request, notes = situation.request, []

    def attempt(read: Callable[[], T]) -> T | None:
        try:
            return read()
        except UnknownError as error:
            notes.append(str(error))
            return None

    if (config := attempt(lambda: overridden(checkpoint.config, request))) is None:
        return Need(notes=tuple(notes))
    language = None if checkpoint.is_encoder else attempt(lambda: read_language(config))
    text = language.fields if language else text_part(config)
    shape = attempt(lambda: read_shape(language)) if language else None
    context, limit = attempt(lambda: read_lengths(situation, config, text)) or (None, None)
    cache = None
    if shape and context:
        cache = attempt(lambda: lay_out(shape, read_settings(situation, config, shape, context)))

    def weigh() -> tuple[int, ...]:
        depth = shape.depth if shape else text.optional("num_hidden_layers", most=MAX_LAYERS)
        return stage_weights(
            situation, checkpoint, config, text, pipeline_stages(request, depth or 1)
        )

    weights = attempt(weigh)
    overhead = attempt(lambda: room.overhead_bytes(situation, config, text, context or 0))
    graphs = attempt(lambda: room.graph_bytes(situation, text))
    return Need(
        context,
        limit,
        shape,
        cache,
        weights,
        overhead,
        notes=tuple(dict.fromkeys(notes)),
        keeps_cache=not checkpoint.is_encoder,
        graph_bytes=graphs or 0,
    )


def forecast(
    situation: Situation, plan: Plan, need: Need, fraction: float | None = None
) -> Forecast:
    """How the need fits at `fraction`, or else at the highest that the launcher would go to."""
    obstacle = _obstacle(situation, need)
    if (budget := read_budget(room.as_the_plugin_will_see(situation, need.graph_bytes))) is None:
        return Forecast(need, obstacle=obstacle)
    highest = highest_fraction(situation, plan, budget)
    # A vLLM that chooses the length does not fail, so nothing raises the line's own fraction.
    chooses = situation.asks_for_auto or plan.flags.get(MAX_MODEL_LEN) == "auto"
    fraction = fraction or (min(situation.fraction(plan), highest) if chooses else highest)
    loads = tuple(
        _load(situation, plan, need, pool, stage, fraction)
        for pool, stage in _placement(situation, need)
    )
    found = Forecast(need, loads, fraction, obstacle)
    if situation.asks_for_auto and need.context and found.max_context:
        shortened = replace(need, context=min(need.context, found.max_context))
        return found if shortened == need else forecast(situation, plan, shortened, fraction)
    return found


def _placement(situation: Situation, need: Need) -> list[tuple[Pool, int]]:
    """The pipeline stage on each GPU. Where that cannot be told, the heaviest."""
    request = situation.request
    heaviest = max(
        range(need.stages),
        key=lambda stage: (
            (need.kv_bytes(stage) or 0) + (need.weights[stage] if need.weights else 0)
        ),
    )
    memory = pools(situation)
    if situation.on_cpu or len(memory) < request.ranks_per_replica:
        return [(pool, heaviest) for pool in memory]
    per_stage = request.ranks_per_replica // need.stages
    return [(pool, rank // per_stage % need.stages) for rank, pool in enumerate(memory)]


def _load(
    situation: Situation, plan: Plan, need: Need, pool: Pool, stage: int, fraction: float
) -> Load:
    usable = room.usable_bytes(situation, pool, fraction)
    weights = need.weights[stage] if need.weights else None
    block_bytes = need.cache.block_bytes[stage] if need.cache else 0
    fixed = room.fixed_cache_bytes(situation, plan, pool, block_bytes) if need.cache else None
    cache_room, longest = fixed or None, None
    if need.cache and need.context and weights is not None and need.overhead_bytes is not None:
        cache_room = max(0, usable - weights - need.overhead_bytes)
        cache_room = min(cache_room, fixed or cache_room)
        longest = need.cache.longest(stage, cache_room, need.limit or need.context)
    elif not need.keeps_cache and weights is not None and need.overhead_bytes is not None:
        longest = (need.limit or need.context) if weights + need.overhead_bytes <= usable else 0
    is_oversized = fixed and fixed > (cache_room or 0) and not situation.on_cpu
    return Load(
        name=pool.name,
        total_bytes=pool.total_bytes,
        free_bytes=pool.free_bytes // pool.sharers,
        reserve_bytes=reserve_bytes(situation)[1] // pool.sharers,
        usable_bytes=usable,
        weights_bytes=weights,
        kv_bytes=need.kv_bytes(stage),
        overhead_bytes=need.overhead_bytes,
        cache_room_bytes=cache_room,
        max_context=longest,
        oversized_bytes=fixed if is_oversized else None,
    )


def _obstacle(situation: Situation, need: Need) -> str | None:
    request, gpus = situation.request, len(situation.machine.gpus)
    ranks = request.tensor_ranks
    if need.shape and not need.shape.splits_over(ranks):
        return f"the model's heads cannot be divided among {ranks} ranks"
    elsewhere = situation.on_cpu or request.names_other_nodes or request.names_ray
    if 0 < gpus < request.workers and not elsewhere:
        return f"the line needs {request.workers} GPUs, and this machine shows {gpus}"
    if request.keeps("utilization") and situation.regime.checks and not situation.on_cpu:
        for pool in pools(situation):
            if situation.asked_fraction * pool.total_bytes > pool.free_bytes:
                return f"{UTILIZATION} {situation.asked_fraction:g} of {pool.name} is not free"
    return None

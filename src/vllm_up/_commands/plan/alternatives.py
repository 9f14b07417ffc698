"""Changes to a line that does not fit, each of which is forecast to fit."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from vllm_up._engine import features
from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._memory.forecast.forecast import Forecast, forecast, read_need
from vllm_up._memory.forecast.weights import in_four_bits
from vllm_up._memory.placement import emptier_gpus
from vllm_up._policy.failed import just_under
from vllm_up._policy.first import first_plan
from vllm_up._request.grammar import KV_CACHE_BYTES, KV_CACHE_DTYPE, MAX_MODEL_LEN, TENSOR_PARALLEL
from vllm_up._situation import Situation
from vllm_up._units import MIB

NODES, QUANTIZATION = "--nnodes", "--quantization"
# The one setting that is neither a flag nor a variable.
CHECKPOINT = "checkpoint"
# A line may ask for any number, and no more than these are forecast.
MAX_GPUS = 256
_MAX_RANKS = 16
# A shorter context than this is not worth suggesting.
_LEAST_CONTEXT = 256

Settings = Mapping[str, str | int]


@dataclass(frozen=True)
class Alternative:
    setting: str
    value: str | int
    effect: str
    # The flags and variables that it needs beside its own.
    also: Settings = field(default_factory=dict)


@dataclass(frozen=True)
class Quantized:
    """A line at a lower precision."""

    name: str
    way: Alternative
    found: Forecast


def forecast_line(situation: Situation, checkpoint: Checkpoint) -> Forecast:
    """The forecast for a line of which nothing is remembered."""
    return forecast(situation, first_plan(situation), read_need(situation, checkpoint))


def alternatives(
    situation: Situation, checkpoint: Checkpoint, found: Forecast, boards: int = 1
) -> list[Alternative]:
    """The ways to fit, on idle GPUs first. `boards` counts machines with unified memory."""
    if found.fits is not False:
        return []
    spread = _spread(situation, checkpoint, found, boards)
    if (other := emptier_gpus(situation)) is None:
        smaller, quantized = (
            _smaller(situation, checkpoint, found),
            _quantize(situation, checkpoint),
        )
        return [*smaller, *spread, *quantized]
    there, move = forecast_line(other.situation, checkpoint), other.change
    if there.fits:
        effect = f"{move.reason}; --up-allow other-gpus does the same"
        idle = Alternative(move.setting, str(move.new), effect)
        return [idle, *_smaller(situation, checkpoint, found)]

    def moved(ways: list[Alternative]) -> list[Alternative]:
        return [replace(way, also={move.setting: str(move.new), **way.also}) for way in ways]

    smaller = _smaller(other.situation, checkpoint, there)
    return [*moved(smaller), *spread, *moved(_quantize(other.situation, checkpoint))]


def _smaller(situation: Situation, checkpoint: Checkpoint, found: Forecast) -> list[Alternative]:
    """A smaller cache, if the line gives one that is too large, or else a shorter context."""
    if load := found.oversized:
        size = (load.cache_room_bytes or 0) // MIB * MIB
        if size and forecast_line(situation.with_flags({KV_CACHE_BYTES: size}), checkpoint).fits:
            return [Alternative(KV_CACHE_BYTES, size, "fewer requests run at once")]
    elif length := _shorter_context(found):
        return [Alternative(MAX_MODEL_LEN, length, "longer requests are refused")]
    return []


def _shorter_context(found: Forecast) -> int | None:
    if found.oversized or (longest := found.max_context or 0) < _LEAST_CONTEXT:
        return None
    return longest if longest == found.need.limit else just_under(longest)


def quantizations(situation: Situation, checkpoint: Checkpoint) -> Iterator[Quantized]:
    """The lower precisions that this line and GPU allow, the gentlest first."""
    if situation.on_cpu:
        return
    cache = {KV_CACHE_DTYPE: "fp8"}

    def tried(name: str, way: Alternative, weights: Checkpoint = checkpoint) -> Quantized:
        flags = {way.setting: way.value, **way.also}
        flags.pop(CHECKPOINT, None)
        return Quantized(name, way, forecast_line(situation.with_flags(flags), weights))

    effect = "an 8-bit cache, which changes answers slightly"
    yield tried("fp8 cache", Alternative(KV_CACHE_DTYPE, "fp8", effect))
    if situation.request.has(QUANTIZATION) or not (small := in_four_bits(checkpoint)):
        return
    if _loads_as_fp8(situation):
        way = Alternative(QUANTIZATION, "fp8", "8-bit weights, which change answers slightly")
        yield tried("fp8 weights", way)
        effect = "8-bit weights and cache, which change answers slightly"
        yield tried("fp8 weights and cache", replace(way, effect=effect, also=cache))
    way = Alternative(CHECKPOINT, "4-bit", "such as AWQ or GPTQ, which changes answers more")
    yield tried("4-bit weights", way, small)
    yield tried("4-bit weights, fp8 cache", replace(way, also=cache), small)


def _loads_as_fp8(situation: Situation) -> bool:
    """Of AMD's GPUs only the Instinct ones have the kernels."""
    has_kernels = all(
        gpu.capability >= (8, 0) if gpu.capability else "MI3" in gpu.name for gpu in situation.gpus
    )
    return has_kernels and situation.engine.has(features.QUANTIZES_WHILE_LOADING)


def _quantize(situation: Situation, checkpoint: Checkpoint) -> list[Alternative]:
    """Each kind of quantization that holds the context, or else the gentlest that holds any."""
    tried = list(quantizations(situation, checkpoint))
    ways: dict[str, Alternative] = {}
    for each in tried:
        is_redundant = KV_CACHE_DTYPE in each.way.also and KV_CACHE_DTYPE in ways
        if each.found.fits and not is_redundant:
            ways.setdefault(each.way.setting, each.way)
    if ways or _shorter_context(forecast_line(situation, checkpoint)):
        return list(ways.values())
    for each in tried:
        if length := _shorter_context(each.found):
            return [replace(each.way, also={**each.way.also, MAX_MODEL_LEN: length})]
    return []


def across_boards(situation: Situation, boards: int) -> Situation:
    """The line as it would run on that many boards, each of which is a node with one GPU."""
    request = situation.request
    if 1 < request.workers <= boards and not (request.names_other_nodes or request.names_ray):
        return situation.with_flags({NODES: request.workers})
    return situation


def _when_idle(situation: Situation, count: int) -> Situation:
    """The situation on that many idle GPUs like the first."""
    first = situation.machine.gpus[0]
    idle = replace(first, free_bytes=first.total_bytes, holders=None)
    return replace(situation, machine=replace(situation.machine, gpus=(idle,) * count))


def _spread(
    situation: Situation, checkpoint: Checkpoint, found: Forecast, boards: int
) -> list[Alternative]:
    """The fewest ranks that fit on the GPUs that are here, or else on more of their kind."""
    shape = found.need.shape
    if situation.on_cpu or not situation.machine.gpus or shape is None:
        return []
    sizes = filter(shape.splits_over, range(1, _MAX_RANKS + 1))
    lines = [situation.with_flags({TENSOR_PARALLEL: ranks}) for ranks in sizes]
    lines = [line for line in lines if line.request.workers <= MAX_GPUS]
    if situation.unified:
        way = next(_on_boards(lines, checkpoint, boards), None)
    else:
        way = next(_on_these_gpus(lines, checkpoint), None)
        way = way or next(_on_more_gpus(lines, checkpoint), None)
    return [way] if way else []


def _on_boards(
    lines: list[Situation], checkpoint: Checkpoint, boards: int
) -> Iterator[Alternative]:
    for line in lines:
        count = line.request.ranks_per_replica
        if count <= boards and forecast_line(line.with_flags({NODES: count}), checkpoint).fits:
            also = {NODES: count} if count > 1 and not line.request.names_ray else {}
            effect = f"on {_counted(count, 'machine')}"
            yield Alternative(TENSOR_PARALLEL, line.request.tensor_ranks, effect, also)


def _on_these_gpus(lines: list[Situation], checkpoint: Checkpoint) -> Iterator[Alternative]:
    for line in lines:
        request = line.request
        way = Alternative(TENSOR_PARALLEL, request.tensor_ranks, f"on {_counted(request.workers)}")
        if other := emptier_gpus(line):
            line, way = (
                other.situation,
                replace(way, also={other.change.setting: str(other.change.new)}),
            )
        if request.workers <= len(line.machine.gpus) and forecast_line(line, checkpoint).fits:
            yield way


def _on_more_gpus(lines: list[Situation], checkpoint: Checkpoint) -> Iterator[Alternative]:
    """Nothing where the GPUs that are here would do, were they idle."""
    for line in lines:
        count, here = line.request.workers, len(line.machine.gpus)
        if forecast_line(_when_idle(line, count), checkpoint).fits:
            if count > here:
                effect = f"on {count} idle GPUs like this one; the machine shows {here}"
                yield Alternative(TENSOR_PARALLEL, line.request.tensor_ranks, effect)
            return


def neighbours_note(situation: Situation, checkpoint: Checkpoint, found: Forecast) -> str | None:
    """Says so where only what others hold keeps the line from fitting, and no GPU is emptier."""
    gpus, shape = situation.machine.gpus, found.need.shape
    if found.fits is not False or situation.on_cpu or situation.unified or not (gpus and shape):
        return None
    idle = _when_idle(situation, len(gpus))
    if any(_on_these_gpus([situation], checkpoint)):
        return None
    end = "if others held no memory here; `vllm-up doctor` names them"
    if forecast_line(idle, checkpoint).fits:
        return f"the line would fit {end}"
    if _spread(situation, checkpoint, found, 1):
        return None
    ways = _spread(idle, checkpoint, found, 1)
    return f"{TENSOR_PARALLEL} {ways[0].value} would fit {end}" if ways else None


def _counted(count: int, noun: str = "GPU") -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"

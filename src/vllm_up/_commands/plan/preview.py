"""What `plan` finds: the first attempt of a line, and the forecast for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from vllm_up._machine.catalogue import CARDS, Card
from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._memory.forecast.forecast import Forecast, forecast, read_need
from vllm_up._policy.actions import Recalled
from vllm_up._policy.failed import just_under
from vllm_up._policy.first import first_plan
from vllm_up._request.grammar import (
    KV_CACHE_BYTES,
    KV_CACHE_DTYPE,
    MAX_MODEL_LEN,
    TENSOR_PARALLEL,
    UTILIZATION,
)
from vllm_up._situation import Plan, Situation
from vllm_up._units import MIB

_MAX_RANKS = 16
# A line may ask for any number, and no more than these are forecast.
_MAX_GPUS = 256
# A shorter context than this is not worth suggesting.
_LEAST_CONTEXT = 256
# As machines are rented.
_GPU_COUNTS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Alternative:
    setting: str
    value: str | int
    effect: str


@dataclass(frozen=True)
class Preview:
    situation: Situation
    # Already masked: quoting for a shell could disguise a secret.
    argv: Sequence[str]
    plan: Plan
    # The earlier launch that the plan comes from.
    recalled: Recalled | None
    forecast: Forecast
    source: str | None = None
    alternatives: Sequence[Alternative] = ()
    # The context fits only at a higher fraction than the first attempt's.
    needs_retry: bool = False
    # Why vLLM would not start, whatever the memory.
    refusals: Sequence[str] = ()


@dataclass(frozen=True)
class Offer:
    """The fewest GPUs of one kind that hold the line's context. If none do, the most context."""

    card: Card
    gpus: int
    forecast: Forecast


def with_forecast(shown: Preview, checkpoint: Checkpoint) -> Preview:
    """`shown`, with the forecast for its command."""
    situation, plan = shown.situation, shown.plan
    if shown.recalled:
        # The forecast reads the fraction and `auto` from the plan, and the rest from the line.
        learned = dict(plan.flags.items() - {(MAX_MODEL_LEN, "auto")})
        learned.pop(UTILIZATION, None)
        situation = situation.with_flags(learned)
    need = read_need(situation, checkpoint)
    found = forecast(situation, plan, need)
    ways = alternatives(situation, checkpoint, found)
    needs_retry = not forecast(situation, plan, need, situation.fraction(plan)).fits
    return Preview(
        situation, shown.argv, plan, shown.recalled, found, checkpoint.source, ways, needs_retry
    )


def alternatives(
    situation: Situation, checkpoint: Checkpoint, found: Forecast
) -> list[Alternative]:
    """Changes to a line that does not fit, each of which is forecast to fit by itself."""
    if found.fits is not False:
        return []
    ways = []
    if load := found.oversized:
        size = (load.cache_room_bytes or 0) // MIB * MIB
        if (
            size
            and _forecast_first_attempt(
                situation.with_flags({KV_CACHE_BYTES: size}), checkpoint
            ).fits
        ):
            ways.append(Alternative(KV_CACHE_BYTES, size, "fewer requests run at once"))
    elif (longest := found.max_context or 0) >= _LEAST_CONTEXT:
        length = longest if longest == found.need.limit else just_under(longest)
        ways.append(Alternative(MAX_MODEL_LEN, length, "longer requests are refused"))
    if ranks := next(_tensor_parallel_sizes(situation, checkpoint, found), None):
        ways.append(ranks)
    if not situation.on_cpu:
        quantized = _forecast_first_attempt(
            situation.with_flags({KV_CACHE_DTYPE: "fp8"}), checkpoint
        )
        effect = "an 8-bit cache, which changes answers slightly"
        if quantized.fits:
            ways.append(Alternative(KV_CACHE_DTYPE, "fp8", effect))
    return ways


def _tensor_parallel_sizes(
    situation: Situation, checkpoint: Checkpoint, found: Forecast
) -> Iterator[Alternative]:
    """Numbers of ranks that fit, fewest first, on the GPUs that are here and more of their kind."""
    gpus, shape = situation.machine.gpus, found.need.shape
    if situation.on_cpu or situation.unified or not gpus or shape is None:
        return
    idle = replace(gpus[0], free_bytes=gpus[0].total_bytes, holders=None)
    for ranks in filter(shape.splits_over, range(1, _MAX_RANKS + 1)):
        spread = situation.with_flags({TENSOR_PARALLEL: ranks})
        workers = spread.request.workers
        if workers > _MAX_GPUS:
            return
        more = (idle,) * (workers - len(gpus))
        larger = replace(spread, machine=replace(spread.machine, gpus=gpus + more))
        if _forecast_first_attempt(larger, checkpoint).fits:
            count = "1 GPU" if workers == 1 else f"{workers} GPUs"
            where = f"{count} like this one; the machine shows {len(gpus)}" if more else count
            yield Alternative(TENSOR_PARALLEL, ranks, f"on {where}")


def compare_machines(situation: Situation, checkpoint: Checkpoint) -> Iterator[Offer]:
    """`plan --machine all`: the forecast for each GPU of the catalogue."""
    for card in CARDS:
        offers = []
        for ranks in (1,) if card.available_gib else _GPU_COUNTS:
            spread = situation.with_flags({TENSOR_PARALLEL: ranks})
            count = 1 if card.available_gib else min(spread.request.workers, _MAX_GPUS)
            found = _forecast_first_attempt(
                replace(spread, machine=card.machine(count)), checkpoint
            )
            offers.append(Offer(card, count, found))
            if found.fits:
                break
        yield max(offers, key=lambda it: (bool(it.forecast.fits), it.forecast.max_context or 0))


def _forecast_first_attempt(situation: Situation, checkpoint: Checkpoint) -> Forecast:
    return forecast(situation, first_plan(situation), read_need(situation, checkpoint))

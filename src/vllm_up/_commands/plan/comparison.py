"""`plan --machine all`: the forecast for each GPU of the catalogue, as text or JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from vllm_up._commands.plan.alternatives import (
    MAX_GPUS,
    NODES,
    Quantized,
    across_boards,
    forecast_line,
    quantizations,
)
from vllm_up._commands.table import table, wrapped
from vllm_up._machine.catalogue import CARDS, Card
from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._memory.forecast.forecast import Forecast
from vllm_up._memory.forecast.holding import Holding, holding
from vllm_up._policy.first import first_plan
from vllm_up._request.grammar import TENSOR_PARALLEL
from vllm_up._situation import Situation
from vllm_up._store.stored import pick
from vllm_up._units import GIB

# As machines are rented.
_GPU_COUNTS = (1, 2, 4, 8)
_ESTIMATES = "All are estimates, and say nothing of speed or of kernels"


@dataclass(frozen=True)
class Trial:
    """The line on some GPUs of one kind."""

    situation: Situation
    gpus: int
    forecast: Forecast


@dataclass(frozen=True)
class Offer:
    card: Card
    # With the line's own number of ranks.
    as_typed: Trial
    # The fewest GPUs that hold the line's context. If none do, those that hold the most.
    best: Trial
    holding: Holding | None
    # The gentlest that makes the line as typed hold its context, or else one that holds any.
    quantized: Quantized | None


def compare_machines(situation: Situation, checkpoint: Checkpoint) -> list[Offer]:
    return [_offer(card, situation, checkpoint) for card in CARDS]


def _offer(card: Card, situation: Situation, checkpoint: Checkpoint) -> Offer:
    typed = best = _try(card, situation, checkpoint)
    is_given = situation.request.has(TENSOR_PARALLEL) or situation.request.has(NODES)
    for ranks in () if is_given else _GPU_COUNTS[1:]:
        if best.forecast.fits:
            break
        wider = _try(card, situation.with_flags({TENSOR_PARALLEL: ranks}), checkpoint)
        best = max(best, wider, key=lambda trial: trial.forecast.max_context or 0)
    held = holding(best.situation, first_plan(best.situation), best.forecast)
    return Offer(card, typed, best, held, _gentlest(typed, checkpoint))


def _try(card: Card, situation: Situation, checkpoint: Checkpoint) -> Trial:
    request = situation.request
    count = min(request.workers, MAX_GPUS)
    there = replace(situation, machine=card.machine(count))
    if card.available_gib:
        there = across_boards(there, card.most)
    return Trial(there, count * request.nodes, forecast_line(there, checkpoint))


def _gentlest(trial: Trial, checkpoint: Checkpoint) -> Quantized | None:
    if trial.forecast.fits is not False:
        return None
    tried = list(quantizations(trial.situation, checkpoint))
    helpful = [each for each in tried if each.found.fits]
    if not trial.forecast.max_context:
        helpful += [each for each in tried if each.found.max_context]
    return next(iter(helpful), None)


def offers_as_json(offers: Sequence[Offer], notes: Sequence[str]) -> dict[str, Any]:
    machines = [
        {
            **pick(offer.card, "name", "title", "total_gib", "source"),
            "gpus": offer.best.gpus,
            **pick(offer.best.forecast, "fits", "max_context"),
            "requests": offer.holding and offer.holding.requests,
            "held_bytes_per_gpu": offer.holding and offer.holding.total_bytes,
            "as_typed": {
                "gpus": offer.as_typed.gpus,
                **pick(offer.as_typed.forecast, "fits", "max_context"),
            },
            "quantized": offer.quantized
            and {
                **pick(offer.quantized.way, "setting", "value", "also"),
                **pick(offer.quantized.found, "fits", "max_context"),
            },
        }
        for offer in offers
    ]
    context = offers[-1].best.forecast.need.context
    return {"context": context, "machines": machines, "notes": list(notes)}


def offers_as_text(offers: Sequence[Offer], notes: Sequence[str]) -> str:
    typed = offers[-1].as_typed
    request, context = typed.situation.request, typed.forecast.need.context
    these = "1 GPU" if typed.gpus == 1 else f"{typed.gpus} GPUs"
    columns = {
        "machine": [offer.card.name for offer in offers],
        "GiB": [f"{offer.card.total_gib:.0f}" for offer in offers],
        f"context on {these}": [_longest(offer.as_typed.forecast) for offer in offers],
        "whole context on": [_fewest(offer.best) for offer in offers],
        "requests": [_requests(offer) for offer in offers],
        "GiB held": [_held(offer) for offer in offers] if request.options.requests else [],
        f"or on {these} with": [_describe(offer.quantized) for offer in offers],
    }
    shown = [[head, *cells] for head, cells in columns.items() if any(cells)]
    widths = [max(map(len, column)) for column in shown]
    is_text = [column[0].startswith(("machine", "or on")) for column in shown]
    lines = [
        "  ".join(
            cell.ljust(width) if left else cell.rjust(width)
            for cell, width, left in zip(row, widths, is_text, strict=True)
        ).rstrip()
        for row in zip(*shown, strict=True)
    ]
    model = f"{request.model}, with {context} tokens of context" if context else request.model
    legend = (
        "requests are those of the whole context that run at once on the GPUs beside them. "
        f"`--machine NAME` gives the flags. {_ESTIMATES}"
    )
    obstacles = [offers[0].as_typed.forecast.obstacle or ""]
    ending = table([("note", wrapped(*obstacles, *notes, legend))])
    return "\n\n".join([table([("model", [model or ""])]), "\n".join(lines), ending])


def _longest(found: Forecast) -> str:
    if found.fits is None:
        return "unknown"
    return str(min(found.max_context or 0, found.need.context or 0) or "-")


def _fewest(trial: Trial) -> str:
    if not trial.forecast.fits:
        return "-"
    noun = "board" if trial.situation.unified else "GPU"
    return f"1 {noun} " if trial.gpus == 1 else f"{trial.gpus} {noun}s"


def _requests(offer: Offer) -> str:
    return str((offer.best.forecast.fits and offer.holding and offer.holding.requests) or "-")


def _held(offer: Offer) -> str:
    held = offer.holding
    return f"{held.total_bytes / GIB:.0f}" if held and offer.best.forecast.fits else "-"


def _describe(quantized: Quantized | None) -> str:
    if quantized is None:
        return ""
    found = quantized.found
    return quantized.name if found.fits else f"{quantized.name} ({found.max_context} tokens)"

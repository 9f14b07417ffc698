"""`plan --machine all`: the forecast for each GPU of the catalogue, as text or JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vllm_up._commands.plan.preview import MAX_GPUS, forecast_first_attempt
from vllm_up._commands.table import table, wrapped
from vllm_up._machine.catalogue import CARDS, Card
from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._memory.forecast.forecast import Forecast
from vllm_up._request.grammar import TENSOR_PARALLEL
from vllm_up._situation import Situation
from vllm_up._store.stored import pick

# As machines are rented.
_GPU_COUNTS = (1, 2, 4, 8)
_HEAD = ("machine", "GiB each", "GPUs", "fits", "longest context", "requests at once")
_LEGEND = (
    "GPUs is the --tensor-parallel-size to pass. Requests are of the line's context, or of the "
    "longest where that does not fit. All are estimates, and say nothing of speed or of kernels"
)


@dataclass(frozen=True)
class Offer:
    """The fewest GPUs of one kind that hold the line's context. If none do, the most context."""

    card: Card
    gpus: int
    forecast: Forecast


def compare_machines(situation: Situation, checkpoint: Checkpoint) -> Iterator[Offer]:
    for card in CARDS:
        offers = []
        for ranks in (1,) if card.available_gib else _GPU_COUNTS:
            spread = situation.with_flags({TENSOR_PARALLEL: ranks})
            count = 1 if card.available_gib else min(spread.request.workers, MAX_GPUS)
            found = forecast_first_attempt(replace(spread, machine=card.machine(count)), checkpoint)
            offers.append(Offer(card, count, found))
            if found.fits:
                break
        yield max(offers, key=lambda it: (bool(it.forecast.fits), it.forecast.max_context or 0))


def offers_as_json(offers: Sequence[Offer], notes: Sequence[str]) -> dict[str, Any]:
    machines = [
        {
            **pick(offer.card, "name", "title", "total_gib", "source"),
            "gpus": offer.gpus,
            **pick(offer.forecast, "fits", "max_context", "requests"),
        }
        for offer in offers
    ]
    return {"context": offers[0].forecast.need.context, "machines": machines, "notes": list(notes)}


def offers_as_text(model: str, offers: Sequence[Offer], notes: Sequence[str]) -> str:
    rows = [_HEAD, *map(_cells, offers)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    ]
    context = offers[0].forecast.need.context
    head = table([("model", [f"{model}, with {context} tokens of context" if context else model])])
    return "\n\n".join([head, "\n".join(lines), table([("note", wrapped(*notes, _LEGEND))])])


def _cells(offer: Offer) -> tuple[str, ...]:
    found = offer.forecast
    fits = {True: "yes", None: "unknown", False: "shorter" if found.max_context else "no"}
    figures = (offer.gpus if found.max_context else None, found.max_context, found.requests)
    gpus, longest, requests = (str(figure or "-") for figure in figures)
    return offer.card.name, f"{offer.card.total_gib:.0f}", gpus, fits[found.fits], longest, requests

"""What `plan --machine all` shows, as text or JSON."""

from collections.abc import Sequence
from typing import Any

from vllm_up._commands.plan.preview import Offer
from vllm_up._commands.table import table, wrapped
from vllm_up._store.stored import pick

_HEAD = ("machine", "GiB each", "GPUs", "fits", "longest context", "requests at once")
_LEGEND = (
    "GPUs is the --tensor-parallel-size to pass. Requests are of the line's context, or of the "
    "longest where that does not fit. All are estimates, and say nothing of speed or of kernels"
)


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

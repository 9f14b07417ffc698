"""The table of `vllm-up status --all`."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm_up._process.identity import shown
from vllm_up._serve.status import DISABLED, HUNG
from vllm_up._units import show_bytes

_TITLES = ("MODEL", "STATE", "ADDRESS", "CONTEXT", "CACHE", "MEMORY", "WHERE", "LAUNCHER")


def describe_servers(statuses: Sequence[Mapping[str, Any]]) -> str:
    """A row for each status object. A container's may be of any release, and lack any field."""
    if not statuses:
        return "no server is running here"
    rows = [_TITLES, *map(_row, statuses)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _row(status: Mapping[str, Any]) -> tuple[str, ...]:
    state, phase, held = status.get("state"), status.get("phase"), status.get("held_bytes")
    if status.get("mode") == DISABLED:
        # Nothing follows plain vLLM's start, so its state is not known without a check.
        state = DISABLED
    tokens = (status.get(name) for name in ("context_tokens", "cache_tokens"))
    cells = (
        status.get("model"),
        f"{state} ({phase})" if state == "starting" or phase == HUNG else state,
        status.get("address"),
        *(f"{count:,}" if isinstance(count, int) else None for count in tokens),
        show_bytes(held) if isinstance(held, int) else None,
        f"container {status['container']}" if status["container"] else f"pid {status['pid']}",
        status.get("version"),
    )
    return tuple(shown(str(cell)) if cell else "-" for cell in cells)

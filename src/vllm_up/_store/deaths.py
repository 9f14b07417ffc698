"""The files in which the deaths of servers are remembered. docs/serving.md has their format."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import voluptuous as v

from vllm_up._files import write_atomically
from vllm_up._policy.lessons import MAX_DEATHS
from vllm_up._situation import Death, Failure
from vllm_up._store import records, stored

FORMAT = 1


def _make_death(*, at: float, **failure: Any) -> Death:
    return Death(Failure(**failure), at)


_DEATH = {"cause": records.CAUSE, "figures": records.FIGURES, "at": records.NUMBER}
_WHOLE = stored.fields(
    dict,
    {
        "gpus": str,
        "model": v.Maybe(str),
        "deaths": stored.items(stored.fields(_make_death, _DEATH), 0, MAX_DEATHS),
    },
)


def load(path: Path, gpus: str, model: str | None) -> tuple[Death, ...]:
    """Those of these very GPUs and this model's files."""
    found = records.read_versioned(path, _WHOLE, FORMAT)
    holds = found and found["gpus"] == gpus and found["model"] in (None, model or found["model"])
    return found["deaths"] if holds else ()


def save(path: Path, deaths: Sequence[Death], gpus: str, model: str | None) -> None:
    if not deaths:
        path.unlink(missing_ok=True)
        return
    listed = [{**stored.pick(each.failure, "cause", "figures"), "at": each.at} for each in deaths]
    data = {"format": FORMAT, "gpus": gpus, "model": model, "deaths": listed}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(data, indent=1), sync=True)

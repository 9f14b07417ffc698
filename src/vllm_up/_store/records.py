"""The files in which launches are remembered. docs/sharing.md has their format."""

import json
from pathlib import Path
from typing import Any

import voluptuous as v

from vllm_up._errors import StateError
from vllm_up._files import remove_old_scratch, write_atomically
from vllm_up._policy.recall import HOPELESS, MAX_STEPS, TRYING, WORKED, Record, Step
from vllm_up._situation import Cause, Detail, Failure
from vllm_up._store import stored

FORMAT = 1


class NewerFormatError(StateError):
    """A later release wrote this file, so it is not ours to replace."""


def _make_step(*, surest: bool, guessed: bool, **failure: Any) -> Step:
    return Step(Failure(**failure), surest, guessed)


_WORD = v.Match(r"[a-z0-9_-]{1,40}\Z")
# As large, and as small, as a figure in a log can be.
NUMBER = v.All(v.Any(int, float), v.truth(lambda n: n == 0 or 1e-18 <= abs(n) < 1e19))
CAUSE, FIGURES = v.Coerce(Cause), {_WORD: NUMBER}
_LINE = v.All(str, lambda line: line.replace("\n", " ")[:1000])
_STEP = {
    "cause": CAUSE,
    "evidence": v.All(stored.items(_LINE), lambda lines: lines[:8]),
    "figures": FIGURES,
    "details": v.All([_WORD], lambda words: frozenset(it for it in Detail if it in words)),
    "phase": _WORD,
    **dict.fromkeys(("core_began", "after_sizing", "surest", "guessed"), bool),
}
_RECORD = {
    "outcome": v.In((TRYING, WORKED, HOPELESS)),
    "steps": stored.items(stored.fields(_make_step, _STEP), 1, MAX_STEPS),
    "memory": stored.items(stored.items(v.All(NUMBER, v.Coerce(int)), 2, 2)),
    "place": str,
    "saved_at": NUMBER,
}


_WHOLE = stored.fields(Record, _RECORD, model=v.Maybe(str), shm_free_bytes=v.Maybe(int))


def load(path: Path) -> Record | None:
    record: Record | None = read_versioned(path, _WHOLE, FORMAT)
    return record


def read_versioned(path: Path, schema: Any, newest: int) -> Any:
    """None if there is no such file."""
    try:
        data = stored.read_json(path)
        version = stored.read_as({v.Required("format"): v.All(int, v.Range(1))}, data)["format"]
        if version > newest:
            raise NewerFormatError(f"{path} is of a newer format, {version}")
        return stored.read_as(schema, data)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise StateError(f"{path} cannot be read ({error.strerror})") from None
    except ValueError:
        raise StateError(f"{path} is damaged, or not vllm-up's") from None


def save(path: Path, record: Record, flags: list[str]) -> None:
    """`flags` are for a person who opens the file. They are never read back."""
    steps = [
        {
            **stored.pick(step.failure, "cause", "evidence", "figures"),
            "details": sorted(step.failure.details),
            **stored.pick(step.failure, "phase", "core_began", "after_sizing"),
            **stored.pick(step, "surest", "guessed"),
        }
        for step in record.steps
    ]
    head = {"format": FORMAT, "outcome": record.outcome, "flags": flags, "memory": record.memory}
    data = {
        **head,
        **stored.pick(record, "place", "saved_at", "model", "shm_free_bytes"),
        "steps": steps,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps(data, indent=1), sync=True)
    remove_old_scratch(path.parent)

"""The two files that hold a record: one for failed starts, and one for deaths.

docs/sharing.md has their formats.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TypeVar

from vllm_up._errors import StateError
from vllm_up._files import remove_old_scratch, write_atomically
from vllm_up._situation import Cause, Detail, Failure
from vllm_up._situation.failure import History, Incident, Memory, Outcome, Record, Seen
from vllm_up._store import stored

FORMAT = 1
_MAX_STEPS, _MAX_DEATHS = 100, 20


class NewerFormatError(StateError):
    """A later release wrote this file, so it is not ours to replace."""


@dataclass(frozen=True)
class _Step(Failure):
    # It got the last attempt's remedy, and it was only inferred from a start that never ended.
    surest: bool = False
    guessed: bool = False
    at: float | None = None


@dataclass(frozen=True)
class _Starts:
    outcome: Outcome
    steps: tuple[_Step, ...]
    memory: Memory
    place: str
    saved_at: float
    model: str | None = None
    shm_free_bytes: int | None = None


@dataclass(frozen=True)
class _Death:
    cause: Cause
    figures: Mapping[str, float]
    at: float
    memory: Memory = ()
    details: frozenset[Detail] = frozenset()
    component: str | None = None
    named_switch: str | None = None


@dataclass(frozen=True)
class _Deaths:
    gpus: str
    model: str | None
    deaths: tuple[_Death, ...]


# No remedy that is remembered goes by these.
_UNSTORED: stored.Omitted = {
    _Step: ("exception", "raised_in", "component", "message", "named_switch", "problems")
}
_OF_A_DEATH = ("cause", "figures", "details", "component", "named_switch")
_File = TypeVar("_File", _Starts, _Deaths)


def load_starts(path: Path) -> Record:
    """Raises StateError. Without such a file, the record is empty."""
    if (file := _load(path, _Starts)) is None:
        return Record()
    seen = Seen(file.saved_at, file.memory, file.shm_free_bytes, file.place, file.model)
    history = []
    for step in file.steps[:_MAX_STEPS]:
        failure = Failure(**stored.pick(step, *(each.name for each in fields(Failure))))
        evidence = tuple(line.replace("\n", " ") for line in failure.evidence)
        then = replace(seen, time=min(step.at or seen.time, seen.time))
        left = 1 if step.surest else 2
        history.append(Incident(replace(failure, evidence=evidence), then, attempts_left=left))
    return Record(tuple(history), file.outcome)


def save_starts(path: Path, record: Record, flags: list[str]) -> None:
    """`flags` are for a person who opens the file. They are never read back."""
    if not 0 < len(record.history) <= _MAX_STEPS:
        path.unlink(missing_ok=True)
        return
    steps = tuple(
        _Step(
            **vars(each.failure),
            surest=each.attempts_left == 1,
            guessed=Detail.UNFINISHED in each.failure.details,
            at=each.seen.time,
        )
        for each in record.history
    )
    first, last = record.history[0].seen, record.history[-1].seen
    file = _Starts(
        record.outcome, steps, first.memory, last.place, last.time, last.model, last.shm_free_bytes
    )
    _save(path, {"flags": flags, **stored.to_json(file, _UNSTORED)})


def load_deaths(path: Path, gpus: str) -> History:
    """Those on these very GPUs. Raises StateError."""
    if (file := _load(path, _Deaths)) is None or file.gpus != gpus:
        return ()
    return tuple(
        Incident(
            Failure(**stored.pick(each, *_OF_A_DEATH)),
            Seen(each.at, each.memory, model=file.model),
            is_death=True,
        )
        for each in file.deaths[-_MAX_DEATHS:]
    )


def save_deaths(path: Path, history: History, gpus: str) -> None:
    if not history:
        path.unlink(missing_ok=True)
        return
    deaths = tuple(
        _Death(
            **stored.pick(each.failure, *_OF_A_DEATH), at=each.seen.time, memory=each.seen.memory
        )
        for each in history[-_MAX_DEATHS:]
    )
    _save(path, stored.to_json(_Deaths(gpus, history[-1].seen.model, deaths)))


@dataclass(frozen=True)
class _Version:
    format: int


def _load(path: Path, kind: type[_File]) -> _File | None:
    try:
        data = stored.read_json(path)
        if (version := stored.from_json(_Version, data).format) > FORMAT:
            raise NewerFormatError(f"{path} is of a newer format, {version}")
        return stored.from_json(kind, data, _UNSTORED)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise StateError(f"{path} cannot be read ({error.strerror})") from None
    except ValueError:
        raise StateError(f"{path} is damaged, or not vllm-up's") from None


def _save(path: Path, data: Mapping[str, object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, json.dumps({"format": FORMAT, **data}, indent=1), sync=True)
    remove_old_scratch(path.parent)

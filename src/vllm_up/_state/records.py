"""The files in which launches are remembered. docs/sharing.md has their format."""

import contextlib
import json
import os
import re
import stat
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_up._errors import StateError
from vllm_up._policy.causes import BY_NAME
from vllm_up._policy.failure import Failure
from vllm_up._policy.recall import HOPELESS, TRYING, WORKED, Record, Step
from vllm_up._units import MIB

FORMAT = 1
MAX_STEPS = 100
_SCRATCH_LIFE_S = 3600
_WORD = re.compile(r"[a-z0-9_-]{1,40}")


class NewerFormatError(StateError):
    """A later release wrote this file, so it is not ours to replace."""


def load(path: Path) -> Record | None:
    try:
        data = json.loads(read_small(path))
        if _typed(data["format"], int) > FORMAT:
            raise NewerFormatError(f"{path} is of a newer format, {data['format']}")
        return _record(data)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise StateError(f"{path} cannot be read ({error.strerror})") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise StateError(f"{path} is damaged, or not ours") from None


def read_small(path: Path) -> bytes:
    """Others may write to the volume, so this follows no link and waits for no pipe."""
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise ValueError
        return file.read(MIB)


def save(path: Path, record: Record, flags: list[str]) -> None:
    """`flags` are for a person who opens the file. They are never read back."""
    steps = [
        {
            "cause": step.failure.cause,
            "evidence": step.failure.evidence,
            "figures": step.failure.figures,
            "details": sorted(step.failure.details),
            "phase": step.failure.phase,
            "core_began": step.failure.core_began,
            "after_sizing": step.failure.after_sizing,
            "surest": step.surest,
            "guessed": step.guessed,
        }
        for step in record.steps
    ]
    head = {"format": FORMAT, "outcome": record.outcome, "flags": flags, "memory": record.memory}
    data = {**head, "place": record.place, "saved_at": record.saved_at, "steps": steps}
    scratch = path.with_name(f".{os.urandom(6).hex()}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with scratch.open("x") as file:
            json.dump(data, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
    remove_older(path.parent, ".*.tmp", _SCRATCH_LIFE_S)


def remove_older(folder: Path, pattern: str, age_s: float) -> None:
    for path in folder.glob(pattern):
        with contextlib.suppress(OSError):
            if time.time() - path.lstat().st_mtime > age_s:
                path.unlink()


def _record(data: Mapping[str, Any]) -> Record:
    steps = _typed(data["steps"], list)
    if data["format"] < 1 or data["outcome"] not in (TRYING, WORKED, HOPELESS):
        raise ValueError
    if not 0 < len(steps) <= MAX_STEPS:
        raise ValueError
    memory = tuple((int(_number(free)), int(_number(spare))) for free, spare in data["memory"])
    place, saved_at = _typed(data["place"], str), _number(data["saved_at"])
    return Record(data["outcome"], tuple(map(_step, steps)), memory, place, saved_at)


def _step(data: Mapping[str, Any]) -> Step:
    failure = Failure(
        BY_NAME[data["cause"]].name,
        tuple(_typed(line, str).replace("\n", " ")[:1000] for line in data["evidence"][:8]),
        {_word(name): _number(value) for name, value in _typed(data["figures"], dict).items()},
        frozenset(map(_word, data["details"])),
        _word(data["phase"]),
        _typed(data["core_began"], bool),
        _typed(data["after_sizing"], bool),
    )
    return Step(failure, _typed(data["surest"], bool), _typed(data["guessed"], bool))


def _typed(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError
    return value


def _number(value: Any) -> float:
    # As large, and as small, as a figure in a log can be.
    number: float = _typed(value, int, float)
    if not (number == 0 or 1e-18 <= abs(number) < 1e19):
        raise ValueError
    return number


def _word(value: Any) -> str:
    if not _WORD.fullmatch(value):
        raise ValueError
    return str(value)

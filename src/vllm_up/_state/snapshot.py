"""A machine in a file: what `doctor --json` writes and `plan --machine` reads.

A snapshot has to open in every later release. So it is read by the fields of the dataclasses: one
that the file lacks takes its default, and one that only the file has is ignored. A new field needs
a default, and a field whose meaning changes needs a new name.
"""

import dataclasses
import enum
import json
import re
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_up._engine.release import Engine
from vllm_up._errors import UsageError
from vllm_up._machine.disk import Disk
from vllm_up._machine.readings import Machine
from vllm_up._units import MIB

FORMAT_VERSION = 1
MAX_SNAPSHOT_BYTES = MIB
# The variables that say what kind of machine it is. No other is stored, so no secret can be.
VARIABLES = ("VLLM_TARGET_DEVICE", "VLLM_USE_V1", "NCCL_CUMEM_ENABLE")
_MAX_NUMBER = 1 << 63
_MAX_ITEMS = 4096


@dataclass(frozen=True)
class Snapshot:
    machine: Machine
    # None where no vLLM was found.
    engine: Engine | None = None
    # The words that start its server.
    program: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    cache_disk: Disk | None = None
    state_disk: Disk | None = None


class _FieldError(Exception):
    """The message is the path of a field whose value cannot be right."""


def as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {item.name: as_json(getattr(value, item.name)) for item in dataclasses.fields(value)}
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list | frozenset):
        return [
            as_json(item) for item in (sorted(value) if isinstance(value, frozenset) else value)
        ]
    return value


def read_snapshot(name: str) -> Snapshot:
    def refusal(problem: str) -> UsageError:
        return UsageError(f"snapshot {name!r} {problem}")

    try:
        with Path(name).open("rb") as file:
            data = file.read(MAX_SNAPSHOT_BYTES + 1)
    except OSError as error:
        raise refusal(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_SNAPSHOT_BYTES:
        raise refusal("is larger than the limit of 1 MiB")
    remake = "make one with `vllm-up doctor --json > FILE`"
    try:
        stored = _object_in(data)
    except (ValueError, RecursionError):
        raise refusal(f"is not valid JSON; {remake}") from None
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int | float) or not 0 < version < _MAX_NUMBER:
        raise refusal(f"has no format_version; {remake}")
    if version > FORMAT_VERSION:
        raise refusal(
            f"has format {version}, and this release reads {FORMAT_VERSION}; upgrade vllm-up"
        )
    try:
        snapshot: Snapshot = _read(Snapshot, stored, "")
        _check(snapshot)
    except _FieldError as error:
        raise refusal(f"has no usable value for {str(error).lstrip('.')}") from None
    kept = {key: value for key, value in snapshot.env.items() if key in VARIABLES}
    return dataclasses.replace(snapshot, env=kept)


def _object_in(data: bytes) -> Any:
    """An image may print a banner before it, and a bug report puts a code fence around it."""
    text = data.decode(json.detect_encoding(data))
    start = re.search(r"^[ \t]*(\{)", text, re.MULTILINE)
    return json.JSONDecoder().raw_decode(text, start.start(1) if start else 0)[0]


def _read(kind: Any, value: Any, path: str) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None and type(None) in parts else _read(parts[0], value, path)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _read_record(kind, value, path)
    if origin in (tuple, frozenset) and isinstance(value, list) and len(value) <= _MAX_ITEMS:
        kinds = parts if origin is tuple and ... not in parts else parts[:1] * len(value)
        if len(kinds) == len(value):
            return origin(_read(kinds[at], item, f"{path}[{at}]") for at, item in enumerate(value))
    if origin in (Mapping, dict) and isinstance(value, dict):
        return {key: _read(parts[1], item, path) for key, item in value.items()}
    if origin is typing.Literal and value in parts:
        return value
    return _read_plain(kind, value, path)


def _read_plain(kind: Any, value: Any, path: str) -> Any:
    if isinstance(kind, enum.EnumMeta):
        members: list[enum.Enum] = list(kind)
        if found := [member for member in members if member.value == value]:
            return found[0]
    if kind in (int, float) and type(value) in (int, float):
        # Some editors write every number with a decimal point.
        if 0 <= value < _MAX_NUMBER and kind(value) == value:
            return kind(value)
    elif type(value) is kind and not (kind is str and len(value) > _MAX_ITEMS):
        return value
    raise _FieldError(path)


def _read_record(kind: Any, stored: Mapping[str, Any], path: str) -> Any:
    hints, values = typing.get_type_hints(kind), {}
    for item in dataclasses.fields(kind):
        where = f"{path}.{item.name}"
        if item.name in stored:
            values[item.name] = _read(hints[item.name], stored[item.name], where)
        elif item.default is dataclasses.MISSING and item.default_factory is dataclasses.MISSING:
            raise _FieldError(where)
    return kind(**values)


def _check(snapshot: Snapshot) -> None:
    """What the types do not say, and the policy relies on."""
    machine = snapshot.machine
    for index, gpu in enumerate(machine.gpus):
        if gpu.total_bytes is not None and (gpu.free_bytes or 0) > gpu.total_bytes:
            raise _FieldError(f"machine.gpus[{index}].free_bytes")
    for name, ram in (("ram", machine.ram), *(("nodes", node) for node in machine.nodes)):
        if ram and not ram.total_bytes:
            raise _FieldError(f"machine.{name}.total_bytes")
    if machine.cgroup and not machine.cgroup.limit_bytes:
        raise _FieldError("machine.cgroup.limit_bytes")
    if snapshot.engine and not snapshot.engine.release:
        raise _FieldError("engine.release")

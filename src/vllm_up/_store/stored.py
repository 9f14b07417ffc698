"""Writes a dataclass as JSON, and reads one from a file that anyone may have changed.

A format is a dataclass's own annotations. A field that a file lacks takes its default, and one that
only the file has is ignored, so that files of other releases open. Every file has the same bounds:
an `int` is a count, a `float` is of a size that a log could show, and a long text is cut.
"""

import dataclasses
import enum
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import dacite

from vllm_up._files import read_head
from vllm_up._units import MIB

_MAX_ITEMS = _MAX_CHARS = 4096
_MAX_COUNT = 1 << 63
_LEAST_FLOAT, _MAX_FLOAT = 1e-18, 1e19

_T = TypeVar("_T")
# For each class, the fields that are neither written nor read. They need defaults. A field whose
# metadata has a false `is_stored` is left out of every format.
Omitted = Mapping[type, Collection[str]]


class FieldError(dacite.DaciteFieldError, ValueError):
    """The message is the path of a field whose value cannot be right.

    A `__post_init__` may raise it with the field's name, and the rest of the path is added.
    """

    def __str__(self) -> str:
        return (self.field_path or "").replace(".[", "[")


def to_json(value: object, omit: Omitted | None = None) -> Any:
    """`value` as the dicts, lists and plain values that `json.dumps` takes."""
    if dataclasses.is_dataclass(value):
        omitted = _omitted(type(value), omit or {})
        names = [field.name for field in dataclasses.fields(value) if field.name not in omitted]
        return {name: to_json(getattr(value, name), omit) for name in names}
    if isinstance(value, Mapping):
        return {key: to_json(item, omit) for key, item in value.items()}
    if isinstance(value, frozenset):
        return sorted(to_json(item, omit) for item in value)
    if isinstance(value, tuple | list):
        return [to_json(item, omit) for item in value]
    return value.value if isinstance(value, enum.Enum) else value


def _omitted(kind: Any, omit: Omitted) -> set[str]:
    marked = (it.name for it in dataclasses.fields(kind) if not it.metadata.get("is_stored", True))
    return {*omit.get(kind, ()), *marked}


def from_json(kind: type[_T], data: object, omit: Omitted | None = None) -> _T:
    """The dataclass `kind`, from what `json.loads` gave. Raises FieldError."""
    checks = _Checks(omit or {})
    config = dacite.Config(type_hooks=checks, cast=[tuple, frozenset])
    if not isinstance(data, dict):
        raise FieldError
    try:
        return dacite.from_dict(kind, checks[kind](data), config)
    except dacite.DaciteFieldError as error:
        raise FieldError(error.field_path) from None


class _Checks(dict[Any, Callable[[Any], Any]]):
    """Gives dacite a hook for every annotation, which holds a value to the bounds."""

    def __init__(self, omit: Omitted) -> None:
        self._omit = omit

    def __contains__(self, kind: object) -> bool:
        return True

    def __missing__(self, kind: Any) -> Callable[[Any], Any]:
        return partial(self._check, kind)

    def _check(self, kind: Any, value: Any) -> Any:
        origin = get_origin(kind)
        if origin in (tuple, list, frozenset):
            _require(isinstance(value, list) and len(value) <= _MAX_ITEMS)
            return list(self._items(kind, value))
        if origin in (dict, Mapping):
            _require(isinstance(value, dict) and len(value) <= _MAX_ITEMS)
        elif dataclasses.is_dataclass(kind) and isinstance(value, dict):
            omitted = _omitted(kind, self._omit)
            return {name: value[name] for name in value if name not in omitted}
        return _check_scalar(kind, value)

    def _items(self, kind: Any, values: list[Any]) -> Iterator[Any]:
        """Reads the dataclasses among a list's items, since dacite's paths lack an index."""
        item_kind = get_args(kind)[0]
        if get_origin(kind) is frozenset and isinstance(item_kind, enum.EnumMeta):
            # A later release may know more members.
            known = to_json(list(item_kind))
            values = [value for value in values if value in known]
        for index, value in enumerate(values):
            if not (isinstance(item_kind, type) and dataclasses.is_dataclass(item_kind)):
                yield value
                continue
            try:
                yield from_json(item_kind, value, self._omit)
            except FieldError as error:
                error.update_path(f"[{index}]")
                raise


def _check_scalar(kind: Any, value: Any) -> Any:
    is_number = type(value) in (int, float)
    if kind is int:
        _require(is_number and 0 <= value < _MAX_COUNT and value == int(value))
        return int(value)
    if kind is float:
        _require(is_number and (value == 0 or _LEAST_FLOAT <= abs(value) < _MAX_FLOAT))
    elif kind is str:
        _require(isinstance(value, str))
        return value[:_MAX_CHARS]
    elif isinstance(kind, enum.EnumMeta):
        _require(value in to_json(list(kind)))
        return kind(value)
    return value


def _require(is_usable: bool) -> None:
    if not is_usable:
        raise FieldError


def read_json(path: Path) -> Any:
    """Parses a file of up to 1 MiB, and follows no link. Raises OSError or ValueError."""
    try:
        return json.loads(read_head(path, MIB, follow_links=False))
    except RecursionError:
        raise ValueError from None


def pick(value: object, *names: str) -> Any:
    """These attributes of `value`, for JSON that shows only a part of it, or its properties."""
    return value and {name: getattr(value, name) for name in names}

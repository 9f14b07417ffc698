"""The one way to read what the launcher has stored, which anyone may have changed since.

A format is a schema of voluptuous. A field that a file lacks takes its default, and one that only
the file has is ignored, so that files of other releases open.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import voluptuous
from voluptuous import All, Required

from vllm_up._files import read_head
from vllm_up._units import MIB


class FieldError(ValueError):
    """The message is the path of a field whose value cannot be right."""


def fields(make: Callable[..., Any], required: Mapping[str, Any], **optional: Any) -> All:
    """An object whose fields are the arguments of `make`."""
    schema: dict[Any, Any] = {Required(name): kind for name, kind in required.items()}
    return All(schema | optional, lambda values: make(**values))


def items(kind: Any, least: int = 0, most: int = 4096) -> All:
    return All([kind], voluptuous.Length(least, most), voluptuous.Coerce(tuple))


def read_as(schema: Any, data: Any) -> Any:
    try:
        return voluptuous.Schema(schema, extra=voluptuous.REMOVE_EXTRA)(data)
    except voluptuous.Invalid as error:
        parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in error.path)
        raise FieldError("".join(parts).lstrip(".")) from None


def read_json(path: Path) -> Any:
    """Raises OSError or ValueError. Others may write there, so no link is followed."""
    try:
        return json.loads(read_head(path, MIB, follow_links=False))
    except RecursionError:
        raise ValueError from None


def pick(value: object, *names: str) -> Any:
    """Public JSON is written name by name, so a new attribute is not published by accident."""
    return value and {name: getattr(value, name) for name in names}

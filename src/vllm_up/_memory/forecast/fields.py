"""Checked readings from a model's config, which anyone may have written."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm_up._machine.checkpoint import UnknownError

# Far beyond any model, and small enough that no arithmetic or loop on them is a burden.
MAX_LAYERS = 1024
MAX_HEADS = 4096
MAX_WIDTH = 1 << 18
MAX_TOKENS = 1 << 31


@dataclass(frozen=True)
class Fields:
    """One object of a config. Where several names are given, the first that is set counts."""

    values: Mapping[str, Any]

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def text(self, *names: str) -> str:
        return next((value for name in names if isinstance(value := self.get(name), str)), "")

    def part(self, *names: str) -> "Fields":
        found = (value for name in names if isinstance(value := self.get(name), dict))
        return Fields(next(found, {}))

    def optional(self, *names: str, most: int = MAX_WIDTH) -> int | None:
        """A count, or None for null and 0, which configs use alike where one does not apply."""
        for name in names:
            value = self.get(name)
            if value is None:
                continue
            if type(value) not in (int, float) or not 0 <= value <= most or value != int(value):
                raise UnknownError(f"config.json has no usable value for {name}")
            if value:
                return int(value)
        return None

    def count(self, *names: str, most: int = MAX_WIDTH) -> int:
        if (value := self.optional(*names, most=most)) is None:
            raise UnknownError(f"config.json does not give {names[0]}")
        return value

    def per_layer(self, name: str, layers: int) -> list[str] | None:
        """A list, or a string of letters, with an entry for each layer."""
        if not (value := self.get(name)):
            return None
        if not isinstance(value, list | str) or len(value) < layers:
            raise UnknownError(f"{name} in config.json does not cover every layer")
        return [item if isinstance(item, str) else repr(item) for item in value[:layers]]

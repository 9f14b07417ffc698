"""What is known of a model's files, and which of them vLLM loads. Pure, for a folder or the Hub."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_up._units import MIB

# Configs that list every layer's quantization reach some hundred KiB.
MAX_CONFIG_BYTES = 8 * MIB
MAX_INDEX_BYTES = 64 * MIB
_MAX_WEIGHTS_BYTES = 1 << 46
_MAX_SHARDS = 10_000
_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.\w+)")
# What a trainer leaves beside the weights.
_NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "scaler", "rng_state", "adapter_")
# The formats in the order in which vLLM tries them, each with the name of its index.
_FORMATS = {
    ".safetensors": "model.safetensors.index.json",
    ".bin": "pytorch_model.bin.index.json",
    ".pt": None,
}

# The files at the top of a model. One that cannot be opened has no size.
Sizes = Mapping[str, int | None]


class UnknownError(Exception):
    """A figure cannot be known. The message says why, and the forecast shows it as a note."""


@dataclass(frozen=True)
class Checkpoint:
    config: Mapping[str, Any] = field(repr=False)
    # Where the config came from, in words.
    source: str
    # None where the weights are absent, or only some of them are there.
    file_bytes: int | None = None
    # The commonest type among the stored numbers, as safetensors names it.
    stored_dtype: str | None = None
    # Some checkpoints store an output head although it is tied, and vLLM skips it.
    stores_head: bool = False

    @property
    def is_encoder(self) -> bool:
        kind = str(self.config.get("model_type"))
        return "bert" in kind or kind == "mpnet" or self.config.get("is_causal") is False


@dataclass(frozen=True)
class WeightFiles:
    # Those that vLLM would load, whether they are there or not.
    names: tuple[str, ...] = ()
    total_bytes: int | None = None
    # The index of their format, if it is there.
    index: str | None = None


def parse_object(data: bytes | str, name: str) -> dict[str, Any]:
    try:
        parsed = json.loads(data)
    except (ValueError, RecursionError):
        raise UnknownError(f"{name} is not valid JSON") from None
    if not isinstance(parsed, dict):
        raise UnknownError(f"{name} is not a JSON object")
    return parsed


def parse_config(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_CONFIG_BYTES:
        raise UnknownError(f"config.json is larger than the limit of {MAX_CONFIG_BYTES // MIB} MiB")
    return parse_object(data, "config.json")


def choose_weights(
    sizes: Sizes, read_index: Callable[[str], Mapping[str, Any]], *, thorough: bool = False
) -> WeightFiles:
    """The files that vLLM loads. `read_index` may raise UnknownError.

    An index can run to tens of MiB, so unless `thorough` it is read only if the names leave doubt.
    """
    for suffix, index_name in _FORMATS.items():
        here = [n for n in sizes if n.endswith(suffix) and not n.startswith(_NOT_WEIGHTS)]
        # Mistral publishes the same weights twice, once as `consolidated`.
        here = [name for name in here if not name.startswith("consolidated")] or here
        names = tuple(sorted([*here, *_missing_shards(here)]))
        index = index_name if index_name in sizes else None
        total = _total_bytes(names, sizes)
        is_one_set = len({_SHARD.sub(r"\1\3", name) for name in here}) == 1
        if index and (thorough or not (is_one_set and total)):
            try:
                listed, stated_bytes = _indexed(read_index(index))
            except UnknownError:
                return WeightFiles(names, None, index)
            # A quantizer may leave the index of its source beside weights of another name.
            if not here or any(name in sizes for name in listed):
                return WeightFiles(listed, _total_bytes(listed, sizes) or stated_bytes, index)
        if here:
            return WeightFiles(names, total, index)
    return WeightFiles()


def _missing_shards(names: Iterable[str]) -> list[str]:
    """The files that names such as `model-00001-of-00003.safetensors` imply, and are not there."""
    sets: dict[tuple[str, str, int], list[str]] = defaultdict(list)
    for shard in filter(None, map(_SHARD.fullmatch, names)):
        sets[shard[1], shard[3], int(shard[4])].append(shard[2])
    missing = []
    for (head, tail, count), numerals in sets.items():
        numbers, digits = set(map(int, numerals)), min(map(len, numerals))
        first = 0 if 0 in numbers else 1
        expected = range(first, first + min(count, _MAX_SHARDS))
        missing += [f"{head}{n:0{digits}}{tail}" for n in expected if n not in numbers]
    return missing


def _indexed(index: Mapping[str, Any]) -> tuple[tuple[str, ...], int | None]:
    """The files that an index names, and the size that it states for them all."""
    weight_map, metadata = index.get("weight_map"), index.get("metadata")
    listed = weight_map.values() if isinstance(weight_map, dict) else ()
    stated = metadata.get("total_size") if isinstance(metadata, dict) else None
    return tuple(sorted({name for name in listed if isinstance(name, str)})), _plausible(stated)


def _total_bytes(names: tuple[str, ...], sizes: Sizes) -> int | None:
    """None unless all are there."""
    known = [size for name in names if (size := sizes.get(name)) is not None]
    return _plausible(sum(known)) if len(known) == len(names) else None


def _plausible(total: Any) -> int | None:
    return int(total) if type(total) in (int, float) and 1 <= total <= _MAX_WEIGHTS_BYTES else None

"""What is known of a model's files, and which of them vLLM loads. Pure."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_up._memory.forecast.fields import Fields, UnknownError

_SHARD = re.compile(r"(.*)-\d{1,6}-of-(\d{1,6})\.\w+")
# What a trainer leaves beside the weights.
_NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "scaler", "rng_state", "adapter_")
_INDEXES = {".safetensors": "model.safetensors.index.json", ".bin": "pytorch_model.bin.index.json"}
_MAX_WEIGHTS_BYTES = 1 << 46
NUMBER_BYTES = {"F16": 2, "BF16": 2, "F32": 4}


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


def choose_weights(
    sizes: Mapping[str, int], read_index: Callable[[str], Mapping[str, Any]]
) -> tuple[list[str], int | None]:
    """The files that vLLM loads, from those at the top of a model, and the size of them all.

    An index can run to tens of MiB, so it is read only where the names leave a doubt.
    """
    for suffix in (".safetensors", ".bin", ".pt"):
        names = [
            name for name in sizes if name.endswith(suffix) and not name.startswith(_NOT_WEIGHTS)
        ]
        # Mistral publishes the same weights twice, once as `consolidated`.
        names = sorted([name for name in names if not name.startswith("consolidated")] or names)
        whole, sets = _survey(names)
        index = _INDEXES.get(suffix, "")
        if index in sizes and (sets != 1 or not whole):
            try:
                return _by_index(sizes, Fields(read_index(index)))
            except UnknownError:
                return [], None
        if names:
            return names, _plausible(sum(sizes[name] for name in names)) if whole else None
    return [], None


def _survey(names: list[str]) -> tuple[bool, int]:
    """Whether no numbered shard is missing, and how many sets of files there are."""
    counts: dict[tuple[str, int], int] = defaultdict(int)
    for name in names:
        shard = _SHARD.fullmatch(name)
        counts[(shard[1], int(shard[2])) if shard else (name, 1)] += 1
    return all(count >= stated for (_stem, stated), count in counts.items()), len(counts)


def _by_index(sizes: Mapping[str, int], index: Fields) -> tuple[list[str], int | None]:
    listed = index.part("weight_map").values.values()
    names = sorted({name for name in listed if isinstance(name, str)})
    if names and all(name in sizes for name in names):
        return names, _plausible(sum(sizes[name] for name in names))
    return [], index.part("metadata").optional("total_size", most=_MAX_WEIGHTS_BYTES)


def _plausible(total: int) -> int | None:
    return total if 0 < total <= _MAX_WEIGHTS_BYTES else None

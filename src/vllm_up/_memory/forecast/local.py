"""Reads a model's config and the sizes of its weights from a folder or the Hugging Face cache."""

import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from vllm_up._files import read_head
from vllm_up._memory.forecast.checkpoint import Checkpoint, choose_weights
from vllm_up._memory.forecast.fields import (
    MAX_CONFIG_BYTES,
    Fields,
    UnknownError,
    parse_config,
    parse_object,
)
from vllm_up._request.folders import cached_folder, config_folder, download_folder, names_repository
from vllm_up._request.request import Request
from vllm_up._units import KIB, MIB

MAX_INDEX_BYTES = 64 * MIB
# A shard's header lists its tensors. One that is longer is not worth the launch's time.
_MAX_HEADER_BYTES = 512 * KIB
_LFS_POINTER = b"version https://git-lfs"


def read_local(request: Request) -> Checkpoint | None:
    """None for a model of the Hub that is not in the cache."""
    model = request.model
    if not model:
        raise UnknownError("the line names no model")
    names_quantization = re.fullmatch(
        r"[\w.-]+/[\w.-]+:(?:UD-)?(?:[IT]?Q\d|B?F\d|MXFP)\w*", model, re.I
    )
    if (
        model.lower().endswith(".gguf")
        or names_quantization
        or request.text("--load-format") == "gguf"
    ):
        raise UnknownError("this is a GGUF model, which the launcher cannot size")
    if not names_repository(model):
        if not os.path.isdir(model):  # noqa: PTH112 (pathlib's raises where access is denied)
            raise UnknownError(f"{model!r} is neither a folder nor the name of a Hub repository")
        return _with_weights(_read_config(Path(model), "its folder"), Path(model))
    if request.env.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
        raise UnknownError("the launcher does not read ModelScope's cache")
    folder = config_folder(request)
    if folder is None or not os.path.lexists(folder / "config.json"):
        return None
    checkpoint = _read_config(folder, "the Hugging Face cache")
    # vLLM takes the config from the usual cache even where it keeps the weights elsewhere.
    elsewhere = download_folder(request)
    weights = cached_folder(elsewhere, request) if elsewhere else folder
    return _with_weights(checkpoint, weights) if weights else checkpoint


def _read_config(folder: Path, source: str) -> Checkpoint:
    try:
        return Checkpoint(
            parse_config(read_head(folder / "config.json", MAX_CONFIG_BYTES + 1)), source
        )
    except OSError as error:
        raise UnknownError(f"config.json cannot be read: {error.strerror}") from None


def _with_weights(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    try:
        with os.scandir(folder) as entries:
            sizes = {entry.name: entry.stat().st_size for entry in entries if entry.is_file()}
        names, total = choose_weights(
            sizes, lambda name: parse_object(read_head(folder / name, MAX_INDEX_BYTES), name)
        )
        # A clone without Git LFS has a few lines of text in place of each file.
        if names and read_head(folder / names[0], len(_LFS_POINTER)) == _LFS_POINTER:
            return checkpoint
        # Embeddings and the output head come first or last.
        ends = [folder / name for name in dict.fromkeys(names[:1] + names[-1:])]
        tensors = {name: entry for path in ends for name, entry in _header(path).items()}
    except OSError:
        return checkpoint
    dtypes = Counter(entry.text("dtype") for name, entry in tensors.items() if "norm" not in name)
    return replace(
        checkpoint,
        file_bytes=total,
        stored_dtype=dtypes.most_common(1)[0][0] if dtypes else None,
        stores_head=any(name.endswith("lm_head.weight") for name in tensors),
    )


def _header(path: Path) -> dict[str, Fields]:
    """A safetensors file begins with the length of a JSON object that describes its tensors."""
    length = int.from_bytes(read_head(path, 8), "little")
    if path.suffix != ".safetensors" or length > _MAX_HEADER_BYTES:
        return {}
    try:
        header = Fields(parse_object(read_head(path, 8 + length)[8:], path.name))
    except UnknownError:
        return {}
    return {name: header.part(name) for name in header.values if name != "__metadata__"}

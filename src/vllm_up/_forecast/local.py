"""Reads a model's config and the sizes of its weights from a folder or the Hugging Face cache."""

import os
import re
import stat
from collections import Counter
from dataclasses import replace
from pathlib import Path

from vllm_up._forecast.checkpoint import Checkpoint, choose_weights
from vllm_up._forecast.fields import (
    MAX_CONFIG_BYTES,
    Fields,
    UnknownError,
    parse_config,
    parse_object,
)
from vllm_up._request.request import Request
from vllm_up._state.folders import hub_cache
from vllm_up._units import KIB, MIB

MAX_INDEX_BYTES = 64 * MIB
# A shard's header lists its tensors. One that is longer is not worth the launch's time.
_MAX_HEADER_BYTES = 512 * KIB
_REPOSITORY = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_LFS_POINTER = b"version https://git-lfs"


def names_repository(model: str) -> bool:
    return _REPOSITORY.fullmatch(model) is not None and not os.path.lexists(model)


def read_local(request: Request) -> Checkpoint | None:
    """None for a model of the Hub that is not in the cache."""
    model = request.model
    if not model:
        raise UnknownError("the line names no model")
    if model.lower().endswith(".gguf") or request.text("--load-format") == "gguf":
        raise UnknownError("the launcher cannot size a GGUF file")
    if not names_repository(model):
        if not os.path.isdir(model):  # noqa: PTH112 (pathlib's raises where access is denied)
            raise UnknownError(f"{model!r} is neither a folder nor the name of a Hub repository")
        return _with_weights(_read_config(Path(model), "its folder"), Path(model))
    if request.env.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
        raise UnknownError("the launcher does not read ModelScope's cache")
    folder = _snapshot(hub_cache(request.env), request)
    if folder is None or not os.path.lexists(folder / "config.json"):
        return None
    checkpoint = _read_config(folder, "the Hugging Face cache")
    # vLLM takes the config from the usual cache even where it keeps the weights elsewhere.
    elsewhere = request.text("--download-dir")
    weights = _snapshot(Path(elsewhere), request) if elsewhere else folder
    return _with_weights(checkpoint, weights) if weights else checkpoint


def _snapshot(cache: Path, request: Request) -> Path | None:
    repository = cache / f"models--{(request.model or '').replace('/', '--')}"
    commit = request.text("--revision") or "main"
    if not re.fullmatch(r"[0-9a-f]{40}", commit):
        try:
            commit = _head(repository / "refs" / commit, 64).decode(errors="replace").strip()
        except (OSError, ValueError):
            return None
    return repository / "snapshots" / commit if commit.isalnum() else None


def _head(path: Path, most_bytes: int) -> bytes:
    # Opening a pipe would wait for a writer.
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(0, "not a regular file")
    with path.open("rb") as file:
        return file.read(most_bytes)


def _read_config(folder: Path, source: str) -> Checkpoint:
    try:
        return Checkpoint(parse_config(_head(folder / "config.json", MAX_CONFIG_BYTES + 1)), source)
    except OSError as error:
        raise UnknownError(f"config.json cannot be read: {error.strerror}") from None


def _with_weights(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    try:
        with os.scandir(folder) as entries:
            sizes = {entry.name: entry.stat().st_size for entry in entries if entry.is_file()}
        names, total = choose_weights(
            sizes, lambda name: parse_object(_head(folder / name, MAX_INDEX_BYTES), name)
        )
        # A clone without Git LFS has a few lines of text in place of each file.
        if names and _head(folder / names[0], len(_LFS_POINTER)) == _LFS_POINTER:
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
    length = int.from_bytes(_head(path, 8), "little")
    if path.suffix != ".safetensors" or length > _MAX_HEADER_BYTES:
        return {}
    try:
        header = Fields(parse_object(_head(path, 8 + length)[8:], path.name))
    except UnknownError:
        return {}
    return {name: header.part(name) for name in header.values if name != "__metadata__"}

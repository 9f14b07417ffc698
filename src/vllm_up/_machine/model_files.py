"""Reads a model in a folder or the Hugging Face cache: its config, its size and its damaged files.

Of the weights, only headers are read.
"""

import contextlib
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_up._files import read_head
from vllm_up._machine.checkpoint import (
    MAX_CONFIG_BYTES,
    MAX_INDEX_BYTES,
    Checkpoint,
    Sizes,
    UnknownError,
    WeightFiles,
    choose_weights,
    parse_config,
    parse_object,
)
from vllm_up._machine.file_faults import (
    IS_MISSING,
    IS_POINTER,
    LEADS_NOWHERE,
    QUICK_JSON_BYTES,
    file_fault,
    header_end,
    is_pointer,
    read_tensors,
)
from vllm_up._machine.readings import Problem
from vllm_up._request.folders import (
    cached_folder,
    config_folder,
    download_folder,
    modelscope_folder,
    names_repository,
)
from vllm_up._request.request import Request

_GGUF = r"(?is).*\.gguf|[\w.-]+/[\w.-]+:(?:UD-)?(?:[IT]?Q\d|B?F\d|MXFP)\w*"
_TEXTS = ("config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model")
# Their loaders read the files that the index names.
_USUAL_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")


def read_local(request: Request) -> Checkpoint | None:
    """The model's config and size, or None if the cache lacks it. Raises UnknownError."""
    model, folder = request.model, config_folder(request)
    if not model:
        raise UnknownError("the line names no model")
    if re.fullmatch(_GGUF, model) or request.text("--load-format") == "gguf":
        raise UnknownError("this is a GGUF model, which the launcher cannot size")
    if not names_repository(model):
        if not os.path.isdir(model):  # noqa: PTH112 (pathlib's raises where access is denied)
            raise UnknownError(f"{model!r} is neither a folder nor the name of a Hub repository")
        checkpoint = Checkpoint(parse_config(read_config(Path(model))), "its folder")
    elif uses_modelscope(request):
        raise UnknownError("the launcher does not read ModelScope's cache")
    elif folder and os.path.lexists(folder / "config.json"):
        checkpoint = Checkpoint(parse_config(read_config(folder)), "the Hugging Face cache")
    else:
        return None
    if weights := _weights_folder(request):
        with contextlib.suppress(OSError):
            return _with_weights(checkpoint, weights)
    return checkpoint


def read_config(folder: Path) -> bytes:
    """The folder's config.json, up to a byte more than its limit. Raises UnknownError."""
    try:
        return read_head(folder / "config.json", MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise UnknownError(f"config.json cannot be read: {error.strerror}") from None


def model_problems(request: Request, *, thorough: bool = True) -> list[Problem]:
    """Each file that is cut short, missing or a git-lfs pointer, with the way to mend it."""
    model, found = request.model or "", []
    is_cached = names_repository(model)
    for folder, name, fault in _faults(request, thorough=thorough):
        # vLLM downloads what the cache lacks.
        if is_cached and fault in (IS_MISSING, LEADS_NOWHERE) and not is_offline(request.env):
            continue
        fix = "copy or download it again"
        if is_cached and not uses_modelscope(request):
            fix = f"`{shlex.join(['hf', 'download', model, name, '--force-download'])}`"
        elif fault == IS_POINTER:
            fix = f"`{shlex.join(['git', '-C', str(folder), 'lfs', 'pull'])}`"
        found.append(Problem("model_file", f"{folder / name} {fault}", fix, name))
    return found


def is_whole_in_cache(request: Request) -> bool:
    """Whether vLLM could load this model of the Hub without asking the Hub."""
    folder, weights = _folders(request)
    if not (folder and weights and names_repository(request.model or "")):
        return False
    sizes = _sizes(folder)
    if "config.json" not in sizes or sizes.keys().isdisjoint(_TOKENIZERS):
        return False
    has_weights = bool(_weight_files(weights, thorough=True).names)
    return has_weights and not any(_faults(request, thorough=True))


def is_offline(env: Mapping[str, str], variable: str = "HF_HUB_OFFLINE") -> bool:
    return env.get(variable, "").lower() in ("1", "on", "true", "yes")


def uses_modelscope(request: Request) -> bool:
    return request.env.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true")


def weight_paths(request: Request, *, prefers_consolidated: bool) -> list[Path]:
    """The files that vLLM would load, as far as this machine knows of them. Some may be missing."""
    if (folder := _weights_folder(request)) is None:
        return []
    if prefers_consolidated and (found := _consolidated(folder)):
        return found
    return [folder / name for name in _weight_files(folder, thorough=False).names]


def downloaded_bytes(repository: Path | None) -> int:
    """What the Hub's cache has of one model, files that are still downloading included."""
    size = 0
    with contextlib.suppress(OSError, ValueError), os.scandir(f"{repository}/blobs") as blobs:
        for blob in blobs if repository else ():
            with contextlib.suppress(OSError):
                # Some downloaders make the whole file first, and then fill it.
                info = blob.stat()
                size += min(info.st_size, info.st_blocks * 512)
    return size


def _folders(request: Request) -> tuple[Path | None, Path | None]:
    """Those of the config and of the weights."""
    if uses_modelscope(request) and names_repository(request.model or ""):
        folder = modelscope_folder(request)
        return folder, None if download_folder(request) else folder
    return config_folder(request), _weights_folder(request)


def _weights_folder(request: Request) -> Path | None:
    """vLLM takes the config from the usual cache even where it keeps the weights elsewhere."""
    elsewhere = download_folder(request)
    if elsewhere and names_repository(request.model or ""):
        return cached_folder(elsewhere, request)
    return config_folder(request)


def _consolidated(folder: Path) -> list[Path]:
    """The weights in Mistral's format."""
    return sorted(folder.glob("consolidated*.safetensors"))


def _sizes(folder: Path) -> Sizes:
    try:
        with os.scandir(folder) as entries:
            return {entry.name: _size(entry) for entry in entries}
    except (OSError, ValueError):
        return {}


def _size(entry: os.DirEntry[str]) -> int | None:
    try:
        return entry.stat().st_size if entry.is_file() else None
    except OSError:
        return None


def _weight_files(folder: Path, *, thorough: bool) -> WeightFiles:
    def read_index(name: str) -> dict[str, Any]:
        try:
            return parse_object(read_head(folder / name, MAX_INDEX_BYTES), name)
        except OSError:
            raise UnknownError(f"{name} cannot be read") from None

    return choose_weights(_sizes(folder), read_index, thorough=thorough)


def _with_weights(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """Adds the size of the weights, and what their headers tell. Raises OSError."""
    files = _weight_files(folder, thorough=False)
    paths = [folder / name for name in files.names]
    if not all(map(os.path.isfile, paths)):
        return replace(checkpoint, file_bytes=files.total_bytes)
    if paths and is_pointer(paths[0]):
        return checkpoint
    tensors: dict[str, dict[str, Any]] = {}
    # Embeddings and the output head come first or last.
    for path in dict.fromkeys(paths[:1] + paths[-1:]):
        if path.suffix == ".safetensors" and header_end(path) <= QUICK_JSON_BYTES:
            with contextlib.suppress(UnknownError):
                tensors |= read_tensors(path)
    dtypes = Counter(str(it.get("dtype")) for name, it in tensors.items() if "norm" not in name)
    return replace(
        checkpoint,
        file_bytes=files.total_bytes,
        stored_dtype=dtypes.most_common(1)[0][0] if dtypes else None,
        stores_head=any(name.endswith("lm_head.weight") for name in tensors),
    )


def _loaded_files(request: Request, folder: Path, *, thorough: bool) -> list[str]:
    """The weights and their index, where it is known which vLLM reads."""
    load_format = (request.text("--load-format") or "auto").lower()
    consolidated = [path.name for path in _consolidated(folder)]
    # With `auto` it depends on the release, so only these are sure enough for a quick warning.
    if load_format == "mistral" or (load_format == "auto" and consolidated and not thorough):
        return consolidated
    if load_format not in _USUAL_FORMATS:
        return []
    weights = _weight_files(folder, thorough=thorough)
    return [name for name in (weights.index, *weights.names) if name]


def _faults(request: Request, *, thorough: bool) -> Iterator[tuple[Path, str, str]]:
    """The folder, the name and the fault of each file that vLLM would stumble over."""
    files: list[tuple[Path, str]] = []
    texts, folder = _folders(request)
    if texts:
        names = [name for name in _TEXTS if os.path.lexists(texts / name)]
        # A tokenizer is made from SentencePiece's file only where it lacks its own.
        unread = "tokenizer.model" if "tokenizer.json" in names else None
        files += [(texts, name) for name in names if name != unread]
    if folder:
        files += [(folder, name) for name in _loaded_files(request, folder, thorough=thorough)]
    for parent, name in files:
        if fault := file_fault(parent / name, thorough=thorough):
            yield parent, name, fault

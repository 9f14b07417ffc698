"""Which file of a model is cut short, missing or a git-lfs pointer. Only headers are read."""

import contextlib
import json
import os
import re
import shlex
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_up._files import read_head
from vllm_up._machine.readings import Problem
from vllm_up._request.folders import cached_folder, config_folder, download_folder, names_repository
from vllm_up._request.request import Request
from vllm_up._units import MIB

# safetensors' own limit for a header, which also holds any index or tokenizer.
_MAX_JSON_BYTES = 100 * MIB
_LFS_POINTER = b"version https://git-lfs"
_POINTER = "is a git-lfs pointer, not the file itself"
_SHARD = re.compile(r"(.+-)(\d{5})(-of-)(\d{5})(\.\w+)")
_TEXTS = ("config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model")
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")


def model_problems(request: Request) -> list[Problem]:
    model, found = request.model or "", []
    is_cached = names_repository(model)
    for folder, name, fault in _faults(request):
        # vLLM downloads what the cache lacks.
        if is_cached and fault.startswith("is missing") and not _is_offline(request):
            continue
        fix = "copy or download it again"
        if is_cached:
            fix = f"`{shlex.join(['hf', 'download', model, name, '--force-download'])}`"
        elif fault == _POINTER:
            fix = f"`{shlex.join(['git', '-C', str(folder), 'lfs', 'pull'])}`"
        found.append(Problem("model_file", f"{folder / name} {fault}", fix, name))
    return found


def is_whole_in_cache(request: Request) -> bool:
    folder, weights = config_folder(request), _weights_folder(request)
    if not (folder and weights and names_repository(request.model or "")):
        return False
    names = _names(folder)
    has_all = "config.json" in names and names.intersection(_TOKENIZERS) and _weights(weights)
    return bool(has_all) and not any(_faults(request))


def _is_offline(request: Request) -> bool:
    return request.env.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "true", "yes")


def _weights_folder(request: Request) -> Path | None:
    elsewhere = download_folder(request)
    if elsewhere and names_repository(request.model or ""):
        return cached_folder(elsewhere, request)
    return config_folder(request)


def _faults(request: Request) -> Iterator[tuple[Path, str, str]]:
    folder, weights = config_folder(request), _weights_folder(request)
    files = [(folder, name) for name in _TEXTS if folder and name in _names(folder)]
    if weights and request.text("--load-format") != "dummy":
        files += [(weights, name) for name in _weights(weights)]
    for parent, name in files:
        if parent and (fault := _fault(parent / name)):
            yield parent, name, fault


def _names(folder: Path) -> set[str]:
    try:
        return set(os.listdir(folder))  # noqa: PTH208
    except (OSError, ValueError):
        return set()


def _weights(folder: Path) -> list[str]:
    """Those that vLLM would load, and the index that names them, whether they are there or not."""
    names = _names(folder)
    for index, suffix in (
        ("model.safetensors.index.json", ".safetensors"),
        ("pytorch_model.bin.index.json", ".bin"),
    ):
        here = {name for name in names if name.endswith(suffix) and "training_args" not in name}
        if index in names:
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                listed = set(map(str, _json(folder / index)["weight_map"].values()))
                # A quantizer may leave the index of its source beside weights of another name.
                if listed & here or not here:
                    return [index, *sorted(listed)]
        for shard in filter(None, map(_SHARD.fullmatch, list(here))):
            first = 0 if f"{shard[1]}00000{''.join(shard.groups()[2:])}" in here else 1
            numbers = range(first, first + min(int(shard[4]), 10_000))
            here |= {f"{shard[1]}{n:05}{''.join(shard.groups()[2:])}" for n in numbers}
        if here:
            return [*[index] * (index in names), *sorted(here)]
    return []


def _json(path: Path) -> Any:
    try:
        return json.loads(read_head(path, min(path.stat().st_size, _MAX_JSON_BYTES)))
    except RecursionError:
        raise ValueError from None


def _fault(path: Path) -> str | None:
    try:
        size, head = path.stat().st_size, read_head(path, len(_LFS_POINTER))
        if head == _LFS_POINTER:
            return _POINTER
        if path.suffix == ".safetensors" and size < (whole := _stated_size(path, head, size)):
            return f"is cut short: it has {size} of {whole} bytes"
        if path.suffix == ".bin" and head.startswith(b"PK") and not zipfile.is_zipfile(path):
            return "is cut short"
        if path.suffix == ".json" and size < _MAX_JSON_BYTES:
            _json(path)
    except FileNotFoundError:
        return "is missing" + ": it is a link that leads nowhere" * path.is_symlink()
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return "is not valid JSON" if path.suffix == ".json" else "is not a safetensors file"
    return None


def _stated_size(path: Path, head: bytes, size: int) -> int:
    """A safetensors file is the length of its header, that header in JSON, and the tensors."""
    start = 8 + int.from_bytes(head[:8], "little")
    if start > _MAX_JSON_BYTES:
        raise ValueError
    if size < start:
        return start
    tensors = json.loads(read_head(path, start)[8:])
    ends = (entry["data_offsets"][1] for name, entry in tensors.items() if name != "__metadata__")
    return start + int(max(ends, default=0))

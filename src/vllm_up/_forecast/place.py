"""Where a model's files would be on this machine: a folder, or the Hugging Face cache."""

import os
import re
from pathlib import Path

from vllm_up._files import read_head
from vllm_up._request.folders import hub_cache
from vllm_up._request.request import Request

_REPOSITORY = r"(?a)(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}"


def names_repository(model: str) -> bool:
    return not os.path.lexists(model) and re.fullmatch(_REPOSITORY, model) is not None


def config_folder(request: Request) -> Path | None:
    if not request.model:
        return None
    if names_repository(request.model):
        return cached_folder(hub_cache(request.env), request)
    return Path(request.model)


def cached_folder(cache: Path, request: Request) -> Path | None:
    repository = cache / f"models--{(request.model or '').replace('/', '--')}"
    commit = request.text("--revision") or "main"
    if not (len(commit) == 40 and set(commit) <= set("0123456789abcdef")):
        try:
            commit = read_head(repository / "refs" / commit, 64).decode(errors="replace").strip()
        except (OSError, ValueError):
            return None
    return repository / "snapshots" / commit if commit.isalnum() else None

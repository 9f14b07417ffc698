"""Where the Hugging Face cache is, by the rules of huggingface_hub, which is not imported."""

import os
from collections.abc import Mapping
from pathlib import Path

from vllm_up._request.request import Request


def user_cache(env: Mapping[str, str]) -> Path:
    return _expanded(env.get("XDG_CACHE_HOME") or "~/.cache", env)


def hf_home(env: Mapping[str, str]) -> Path:
    given = env.get("HF_HOME")
    return _expanded(given, env) if given else user_cache(env) / "huggingface"


def hub_cache(env: Mapping[str, str]) -> Path:
    given = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE")
    return _expanded(given, env) if given else hf_home(env) / "hub"


def state_folder(request: Request) -> Path:
    given = request.options.state_dir
    return _expanded(given, request.env) if given else hf_home(request.env) / "vllm-up"


def model_folder(request: Request) -> Path | None:
    """Where the Hub's cache keeps this model, if it is one from the Hub."""
    given = request.text("--download-dir")
    cache = Path(given) if given else hub_cache(request.env)
    return cache / f"models--{request.model.replace('/', '--')}" if request.model else None


def _expanded(text: str, env: Mapping[str, str]) -> Path:
    if env.get("HOME") and text.partition("/")[0] == "~":
        return Path(env["HOME"] + text[1:])
    # Unlike pathlib's, this does not raise for a user with no passwd entry.
    return Path(os.path.expanduser(text))  # noqa: PTH111

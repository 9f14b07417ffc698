"""Where the caches and a model's files are, by the rules of huggingface_hub, not imported here."""

import contextlib
import glob
import os
import pwd
import re
import string
from collections.abc import Collection, Mapping
from pathlib import Path

from vllm_up._files import read_head_text
from vllm_up._request.request import Request

# Where `vllm-up docker run --rm` mounts a volume, if the line has none for its models.
SPARE_VOLUME = "/var/cache/vllm-up"
_REPOSITORY = r"(?a)(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}"
# A snap sets XDG_DATA_HOME to a folder of its revision, also for an editor's terminal.
_OF_A_SNAP = r"/snap/[^/]+/x?\d+(?:/|$)"
# Only the outside of a container knows who set a variable, and only the inside what is kept where.
# So this hands in the image's own values of the variables below, in order, with colons between.
IMAGE_CACHES = "VLLMUP_IMAGE_CACHES"
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE")


def home(env: Mapping[str, str]) -> Path:
    return _expanded("~", env)


def user_cache(env: Mapping[str, str]) -> Path:
    return _expanded(env.get("XDG_CACHE_HOME") or "~/.cache", env)


def user_data(env: Mapping[str, str]) -> Path | None:
    """Where this user's lasting files belong. None if there is no such place."""
    given = _expanded(env.get("XDG_DATA_HOME", ""), env)
    if given.is_absolute() and not re.search(_OF_A_SNAP, str(given)):
        folder = given
    else:
        folder = Path(env.get("SNAP_REAL_HOME") or home(env)) / ".local/share"
    if not folder.is_absolute():
        return None
    # Under `sudo -E`, a ~/.local that root makes would lock its user out of that.
    if os.geteuid() == 0 and _nearest_owner(folder) != 0:
        with contextlib.suppress(KeyError):
            return Path(pwd.getpwuid(0).pw_dir) / ".local/share"
        return None
    return folder


def _nearest_owner(path: Path) -> int | None:
    for each in (path, *path.parents):
        with contextlib.suppress(OSError):
            return each.stat().st_uid
    return None


def vllm_cache(env: Mapping[str, str]) -> Path:
    given = env.get("VLLM_CACHE_ROOT")
    return _with_home(given, env).absolute() if given else user_cache(env) / "vllm"


def hf_home(env: Mapping[str, str]) -> Path:
    given = env.get("HF_HOME")
    return _expanded(given, env) if given else user_cache(env) / "huggingface"


def hub_cache(env: Mapping[str, str]) -> Path:
    given = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE")
    return _expanded(given, env) if given else hf_home(env) / "hub"


def cache_folder(request: Request) -> Path | None:
    """The folder for compiled code, if the user named one."""
    given = request.options.cache_dir
    return _expanded(given, request.env).absolute() if given and given != "off" else None


def state_folder(request: Request) -> Path:
    given = request.options.state_dir
    return _expanded(given, request.env) if given else hf_home(request.env) / "vllm-up"


def download_folder(request: Request) -> Path | None:
    given = request.text("--download-dir")
    # huggingface_hub replaces no variable in this one.
    return _with_home(given, request.env) if given else None


def model_folder(request: Request) -> Path | None:
    """Where the Hub's cache keeps this model, if it is one from the Hub."""
    cache = download_folder(request) or hub_cache(request.env)
    return _repository(cache, request) if request.model else None


def cached_models(env: Mapping[str, str]) -> list[str]:
    folders = glob.glob("models--*", root_dir=hub_cache(env))  # noqa: PTH207 (it never raises)
    return sorted(name.removeprefix("models--").replace("--", "/") for name in folders)


def names_repository(model: str) -> bool:
    return not os.path.lexists(model) and re.fullmatch(_REPOSITORY, model) is not None


def config_folder(request: Request) -> Path | None:
    if not request.model:
        return None
    if names_repository(request.model):
        return cached_folder(hub_cache(request.env), request)
    return Path(request.model)


def modelscope_folder(request: Request) -> Path:
    """ModelScope keeps this path, as the model's folder or as a link to that."""
    root = _with_home(request.env.get("MODELSCOPE_CACHE") or "~/.cache/modelscope/hub", request.env)
    return root / "models" / (request.model or "")


def cached_folder(cache: Path, request: Request) -> Path | None:
    repository = _repository(cache, request)
    commit = request.text("--revision") or "main"
    if not (len(commit) == 40 and set(commit) <= set("0123456789abcdef")):
        commit = read_head_text(repository / "refs" / commit, 64).strip()
    return repository / "snapshots" / commit if commit.isalnum() else None


def _repository(cache: Path, request: Request) -> Path:
    return cache / f"models--{(request.model or '').replace('/', '--')}"


def _expanded(text: str, env: Mapping[str, str]) -> Path:
    """A path with `~` and `$VAR` replaced, as huggingface_hub does where no shell has."""
    return _with_home(string.Template(text).safe_substitute(env), env)


def _with_home(text: str, env: Mapping[str, str]) -> Path:
    if env.get("HOME") and text.partition("/")[0] == "~":
        return Path(env["HOME"] + text[1:])
    # Unlike pathlib's, this does not raise for a user with no passwd entry.
    return Path(os.path.expanduser(text))  # noqa: PTH111


def caches_of_image(image_env: Mapping[str, str], users: Collection[str]) -> str | None:
    """The value for IMAGE_CACHES, or None if the image sets none of these variables."""
    if not any(image_env.get(name) for name in _CACHE_VARIABLES):
        return None
    return ":".join("" if name in users else image_env.get(name, "") for name in _CACHE_VARIABLES)


def set_by_image(env: Mapping[str, str]) -> list[str]:
    """The variables for the place of models that still have the image's value."""
    values = env.get(IMAGE_CACHES, "").split(":")
    pairs = zip(_CACHE_VARIABLES, values, strict=False)
    return [name for name, value in pairs if value and env.get(name) == value]

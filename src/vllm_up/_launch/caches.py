"""Finds the caches that a container would lose, and the volume that can keep them."""

import contextlib
import os
import pwd
from collections.abc import Iterator
from pathlib import Path

from vllm_up._engine.release import Engine
from vllm_up._errors import StateError
from vllm_up._helper import ARCHIVE
from vllm_up._machine.volumes import is_in_container, is_on_volume
from vllm_up._report.reporter import Reporter
from vllm_up._request.folders import (
    SPARE_VOLUME,
    cache_folder,
    hf_home,
    home,
    hub_cache,
    user_cache,
)
from vllm_up._request.request import Request
from vllm_up._situation import Situation
from vllm_up._state.compiled import CompiledCode
from vllm_up._state.key import build_digest

BYTECODE = "PYTHONPYCACHEPREFIX"


def open_caches(
    situation: Situation, reporter: Reporter
) -> tuple[CompiledCode | None, dict[str, str]]:
    """The kept code, and the variables that lead vLLM and its libraries there."""
    request = situation.request
    if not (root := _root(request)) or not situation.engine.version:
        return None, {}
    lost = [name for name, usual in _usual_places(request) if _would_be_lost(name, usual, request)]
    may_write = not request.env.get("PYTHONDONTWRITEBYTECODE") and BYTECODE not in request.env
    if may_write and not image_bytecode(request) and _lacks_bytecode(situation.engine):
        lost.append(BYTECODE)
    try:
        kept = CompiledCode(root, build_digest(situation.engine)) if lost else None
    except StateError as error:
        reporter.warn(f"compiled code is not kept in {root}: {error}; see --up-cache-dir")
        return None, {}
    return kept, {name: str(kept.folder / name.lower()) for name in lost} if kept else {}


def image_bytecode(request: Request) -> dict[str, str]:
    """What the Dockerfile compiled for a base that ships none. It lies beside the launcher."""
    folder = Path(ARCHIVE).parents[1] / "bytecode" if ARCHIVE else None
    is_there = folder and folder.parent.name == "vllm-up" and os.path.lexists(folder)
    return {BYTECODE: str(folder)} if is_there and BYTECODE not in request.env else {}


def _root(request: Request) -> Path | None:
    env = request.env
    if request.options.cache_dir or not is_in_container(env):
        return cache_folder(request)
    volumes = (hf_home(env), hub_cache(env), request.text("--download-dir"), SPARE_VOLUME)
    found = next((Path(each) for each in volumes if each and is_on_volume(Path(each))), None)
    return found and found.absolute() / "vllm-up" / f"compiled-{os.geteuid()}"


def _usual_places(request: Request) -> Iterator[tuple[str, Path]]:
    env, user = request.env, "unknown"
    with contextlib.suppress(KeyError):
        user = env.get("LOGNAME") or env.get("USER") or pwd.getpwuid(os.geteuid()).pw_name
    yield "VLLM_CACHE_ROOT", user_cache(env) / "vllm"
    if "TRITON_HOME" not in env:
        yield "TRITON_CACHE_DIR", home(env) / ".triton/cache"
    yield "FLASHINFER_WORKSPACE_BASE", home(env) / ".cache/flashinfer"
    yield "TORCHINDUCTOR_CACHE_DIR", Path(env.get("TMPDIR") or "/tmp", f"torchinductor_{user}")
    yield "CUDA_CACHE_PATH", home(env) / ".nv/ComputeCache"


def _would_be_lost(name: str, usual: Path, request: Request) -> bool:
    """Not one that the user has set or mounted, nor one that the image comes with."""
    if name in request.env or (is_in_container(request.env) and is_on_volume(usual)):
        return False
    has_files = any(names for _parent, _folders, names in os.walk(usual))
    return bool(request.options.cache_dir) or not has_files


def _lacks_bytecode(engine: Engine) -> bool:
    """A prefix hides the bytecode that lies beside its source, so it is set only for none."""
    return engine.folder is not None and not os.path.lexists(f"{engine.folder}/__pycache__")

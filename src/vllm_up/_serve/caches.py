"""Finds the caches that a container would lose, and the volume that can keep them."""

import contextlib
import os
import pwd
from collections.abc import Callable, Iterator
from pathlib import Path

from vllm_up._engine.release import Engine
from vllm_up._errors import StateError
from vllm_up._helper import ARCHIVE
from vllm_up._machine.host import Volume, is_in_container, is_on_volume, volume_of
from vllm_up._process.shortcuts import Kept
from vllm_up._request.folders import (
    SPARE_VOLUME,
    cache_folder,
    download_folder,
    hf_home,
    home,
    hub_cache,
    user_cache,
)
from vllm_up._request.request import Request
from vllm_up._serve import events
from vllm_up._serve.reporter import Reporter
from vllm_up._situation import Cause, Detail, Failure, Situation
from vllm_up._store.compiled import CompiledCode, require_safe_parents
from vllm_up._store.key import build_digest

BYTECODE = "PYTHONPYCACHEPREFIX"
_CLEARED = "nothing"


class Caches:
    """The kept code of one launcher, over all its attempts and restarts."""

    def __init__(self, situation: Situation, reporter: Reporter) -> None:
        self._situation, self._reporter = situation, reporter
        self._lost = _lost_caches(situation)
        self._code: CompiledCode | None = None
        self._is_announced = False

    def open(self) -> Failure | None:
        """Looks at it anew, for a launch or a restart. Returns what it has been set aside for."""
        if self._code:
            self._code.close()
        self._code, self._is_announced = None, False
        try:
            self._code = _open_code(self._situation) if self._lost else None
        except StateError as error:
            self._reporter.warn(f"compiled code is not kept: {error}; see --up-cache-dir")
        if self._code is None or (mark := self._code.suspected_of) is None:
            return None
        if mark == _CLEARED:
            return Failure(Cause.KEPT_CODE, details=frozenset([Detail.CLEARED]))
        return Failure(Cause.KEPT_CODE, stands_for=next((it for it in Cause if it == mark), None))

    def for_attempt(self, *, is_wanted: bool) -> Kept:
        code, bytecode = self._code, _image_bytecode(self._situation.request)
        if code is None:
            return Kept(bytecode)
        if not is_wanted:
            # A start without it cannot work for as long as it fills the disk.
            if code.is_disk_full:
                code.evict(most_bytes=0)
                code.discard()
                self._code = None
            return Kept(bytecode)
        env = {name: str(code.folder / name.lower()) for name in self._lost}
        if not self._is_announced:
            self._is_announced = True
            self._reporter.emit(events.caches(str(code.folder), env, code.is_warm))
        if count := code.remove_unfinished():
            self._reporter.warn(
                f"{count} files of compiled code were unfinished, and are made anew"
            )
        return Kept(env | bytecode, str(code.folder), code.is_warm)

    def set_aside(self, cause: Cause | None) -> None:
        if self._code:
            self._code.set_aside(cause or _CLEARED)

    def tidying(self, *, was_at_fault: bool) -> Callable[[], None]:
        """The slow work that is due once a server is ready."""
        if (code := self._code) is None:
            return lambda: None
        if was_at_fault:
            self._code = None
            return code.discard
        return code.evict if code.suspected_of is None else code.restore


def _lost_caches(situation: Situation) -> list[str]:
    """The variables of those that would be lost."""
    request = situation.request
    # Unless it is asked for, it is used only where a retry could do without it.
    is_auto = not request.options.cache_dir and request.options.attempts > 1
    is_wanted = cache_folder(request) or (is_auto and _volumes(request))
    if not is_wanted or not situation.engine.version:
        return []
    lost = [name for name, usual in _usual_places(request) if _would_be_lost(name, usual, request)]
    may_write = not request.env.get("PYTHONDONTWRITEBYTECODE") and BYTECODE not in request.env
    if may_write and not _image_bytecode(request) and _lacks_bytecode(situation.engine):
        lost.append(BYTECODE)
    return lost


def _image_bytecode(request: Request) -> dict[str, str]:
    """What the Dockerfile compiled for a base that ships none. It lies beside the launcher."""
    folder = Path(ARCHIVE).parents[1] / "bytecode" if ARCHIVE else None
    is_there = folder and folder.parent.name == "vllm-up" and os.path.lexists(folder)
    return {BYTECODE: str(folder)} if is_there and BYTECODE not in request.env else {}


def _volumes(request: Request) -> dict[Volume, Path]:
    """The volumes of a container that could keep it, best first, each with the place on it."""
    env = request.env
    if not is_in_container(env):
        return {}
    given = (hf_home(env), hub_cache(env), download_folder(request), SPARE_VOLUME)
    places: dict[Volume, Path] = {}
    for place in (Path(each).absolute() for each in given if each):
        if volume := volume_of(place):
            places.setdefault(volume, place)
    return places


def _open_code(situation: Situation) -> CompiledCode:
    """In the folder that the user named, or in the first that is safe. Raises StateError."""
    request, build = situation.request, build_digest(situation.engine)
    # Kubernetes' fsGroup lets a group of the pod's own write everywhere on a volume.
    in_pod = "KUBERNETES_SERVICE_HOST" in request.env
    groups = frozenset([os.getegid(), *os.getgroups()] if in_pod else [])
    if given := cache_folder(request):
        return CompiledCode(given, build, groups)
    errors = []
    for volume, place in _volumes(request).items():
        root = place / "vllm-up" / f"compiled-{os.geteuid()}"
        try:
            # Between hosts `flock` may be local to each, and their compilers then race.
            if not volume.is_local:
                raise StateError(f"{place} is on {volume.kind}, which other hosts may share")
            require_safe_parents(root, volume.mount_point, groups)
            return CompiledCode(root, build, groups)
        except StateError as error:
            errors.append(error)
    raise errors[0] if errors else StateError("its volume is gone")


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

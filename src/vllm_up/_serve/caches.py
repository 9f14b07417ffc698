"""Keeps the caches that a container would lose, and the kernels that all starts can share."""

import contextlib
import os
import pwd
from collections.abc import Callable, Iterator
from pathlib import Path

from vllm_up._engine.release import Engine
from vllm_up._errors import StateError
from vllm_up._helper import ARCHIVE
from vllm_up._hook.vllm_up_plugin import kernels
from vllm_up._machine.host import Volume, is_in_container, is_local, is_on_volume, volume_of
from vllm_up._process.shortcuts import Kept
from vllm_up._request.folders import (
    SPARE_VOLUME,
    cache_folder,
    download_folder,
    hf_home,
    home,
    hub_cache,
    vllm_cache,
)
from vllm_up._request.request import Request
from vllm_up._serve import events
from vllm_up._serve.reporter import Reporter
from vllm_up._situation import Cause, Detail, Failure, Plan, Situation
from vllm_up._store.compiled import CompiledCode, require_safe_parents
from vllm_up._store.key import build_digest, compile_digest
from vllm_up._threads import start_thread

BYTECODE = "PYTHONPYCACHEPREFIX"
_TRITON = "TRITON_CACHE_DIR"
_CLEARED = "nothing"
# A search of many kernels goes on beside vLLM's imports, which use none of them.
_SEARCH_WAIT_S = 0.05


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
        situation = self._situation
        if _has_given_place(situation.request):
            try:
                is_needed = self._lost or _shares_kernels(situation)
                self._code = _open_code(situation) if is_needed else None
            except StateError as error:
                self._reporter.warn(f"compiled code is not kept: {error}; see --up-cache-dir")
        elif _shares_kernels(situation):
            # Nothing is lost without it, so its trouble is not worth a warning.
            with contextlib.suppress(StateError):
                self._code = _open_beside_vllms(situation)
        if self._code is None or (mark := self._code.suspected_of) is None:
            return None
        if mark == _CLEARED:
            return Failure(Cause.KEPT_CODE, details=frozenset([Detail.CLEARED]))
        return Failure(Cause.KEPT_CODE, stands_for=next((it for it in Cause if it == mark), None))

    def for_attempt(self, plan: Plan, *, is_wanted: bool) -> Kept:
        code, bytecode = self._code, _image_bytecode(self._situation.request)
        # The ordinary start that follows a forked one does without both, which saves an attempt.
        shares_kernels = plan.may_fork and _shares_kernels(self._situation)
        if code is None or not (self._lost or shares_kernels):
            return Kept(bytecode)
        if not is_wanted:
            # A start without it cannot work for as long as it fills the disk.
            if code.is_disk_full:
                code.evict(most_bytes=0)
                code.discard()
                self._code = None
            return Kept(bytecode)
        env = {name: str(code.folder / name.lower()) for name in self._lost}
        shared, plugin_env = (
            _kernel_places(self._situation, plan, code) if shares_kernels else ({}, {})
        )
        env |= shared
        if not self._is_announced:
            self._is_announced = True
            self._reporter.emit(events.caches(str(code.folder), env, code.is_warm))
        start_thread("checking kept code", lambda: self._check(code)).join(_SEARCH_WAIT_S)
        return Kept(env | bytecode, str(code.folder), plugin_env, code.is_warm, not self._lost)

    def _check(self, code: CompiledCode) -> None:
        if count := code.remove_unfinished():
            self._reporter.warn(
                f"{count} files of compiled code were unfinished, and are made anew"
            )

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


def _is_wanted(situation: Situation) -> bool:
    """Unless it is asked for, it is used only where a retry could do without it."""
    request = situation.request
    is_auto = not request.options.cache_dir and request.options.attempts > 1
    return bool(situation.engine.version) and (is_auto or cache_folder(request) is not None)


def _shares_kernels(situation: Situation) -> bool:
    wants_all_anew = situation.request.env.get("VLLM_DISABLE_COMPILE_CACHE", "").strip() == "1"
    is_on_gpu = bool(situation.gpus) and not situation.on_cpu
    return _is_wanted(situation) and is_on_gpu and not wants_all_anew


def _kernel_places(
    situation: Situation, plan: Plan, code: CompiledCode
) -> tuple[dict[str, str], dict[str, str]]:
    """The variables for Triton, which must not hide kernels that are there, and for the plugin."""
    request, triton = situation.request, str(code.folder / _TRITON.lower())
    plugin_env = {kernels.VARIABLE: str(code.folder / "inductor" / compile_digest(situation, plan))}
    if _TRITON not in request.env:
        plugin_env[kernels.TRITON_VARIABLE] = triton
    usual = dict(_usual_places(request)).get(_TRITON)
    is_empty = usual is not None and _would_be_lost(_TRITON, usual, request)
    return {_TRITON: triton} if is_empty else {}, plugin_env


def _has_given_place(request: Request) -> bool:
    return bool(cache_folder(request) or _volumes(request))


def _lost_caches(situation: Situation) -> list[str]:
    """The variables of those that would be lost."""
    request = situation.request
    if not (_is_wanted(situation) and _has_given_place(request)):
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
    groups = _own_groups(request)
    if given := cache_folder(request):
        return CompiledCode(given, build, groups)
    errors = []
    for volume, place in _volumes(request).items():
        root = _root_in(place)
        try:
            # Between hosts `flock` may be local to each, and their compilers then race.
            if not volume.is_local:
                raise StateError(f"{place} is on {volume.kind}, which other hosts may share")
            require_safe_parents(root, volume.mount_point, groups)
            return CompiledCode(root, build, groups)
        except StateError as error:
            errors.append(error)
    raise errors[0] if errors else StateError("its volume is gone")


def _open_beside_vllms(situation: Situation) -> CompiledCode | None:
    """In vLLM's own cache, so that it lasts as long as that and goes with it. Raises StateError."""
    request, groups = situation.request, _own_groups(situation.request)
    root = _root_in(vllm_cache(request.env))
    # Nodes have to match, and could not all do without it at once.
    if situation.one_of_several_nodes or not is_local(root):
        return None
    volume = volume_of(root)
    require_safe_parents(root, volume.mount_point if volume else Path("/"), groups)
    return CompiledCode(root, build_digest(situation.engine), groups)


def _root_in(place: Path) -> Path:
    return place / "vllm-up" / f"compiled-{os.geteuid()}"


def _own_groups(request: Request) -> frozenset[int]:
    """Kubernetes' fsGroup lets a group of the pod's own write everywhere on a volume."""
    in_pod = "KUBERNETES_SERVICE_HOST" in request.env
    return frozenset([os.getegid(), *os.getgroups()] if in_pod else [])


def _usual_places(request: Request) -> Iterator[tuple[str, Path]]:
    env, user = request.env, "unknown"
    with contextlib.suppress(KeyError):
        user = env.get("LOGNAME") or env.get("USER") or pwd.getpwuid(os.geteuid()).pw_name
    yield "VLLM_CACHE_ROOT", vllm_cache(env)
    if "TRITON_HOME" not in env:
        yield _TRITON, home(env) / ".triton/cache"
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

"""Brings the weights nearer while vLLM imports: from the Hub to the disk, or from there to RAM."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from vllm_up._engine import features
from vllm_up._machine.host import is_local, read_disk
from vllm_up._machine.model_files import downloaded_bytes, is_offline, uses_modelscope, weight_paths
from vllm_up._machine.readings import Problem
from vllm_up._memory.budget import pools
from vllm_up._process.download import Download
from vllm_up._request import grammar
from vllm_up._request.folders import download_folder, hub_cache, model_folder, names_repository
from vllm_up._situation import Situation
from vllm_up._threads import start_thread
from vllm_up._units import MIB, show_bytes

# vLLM's default loader reads these through the page cache. The others take the same files.
_MAPPED_FORMATS = ("auto", "hf", "safetensors", "mistral")
_FORMATS = (*_MAPPED_FORMATS, "fastsafetensors", "instanttensor")
# With any of these, vLLM takes other files or none.
_OTHER_FILES = ("--ignore-patterns", "--hf-config-path")
# With any of these, the GPUs may hold less than the files do.
_SHRINKING = ("--quantization", "--dtype", grammar.CPU_OFFLOAD, grammar.TEXT_ONLY, "--hf-overrides")
# Of the RAM that is available. vLLM's own processes and what they pin need the rest.
_READ_AHEAD_SHARE = 0.5
_PIECE_BYTES = 16 * MIB


class EarlyWeights:
    """Works beside one attempt, and changes nothing in it whatever becomes of that work."""

    def __init__(
        self, situation: Situation, warn: Callable[[str], None], note: Callable[[Problem], None]
    ) -> None:
        self._situation, self._warn, self._note = situation, warn, note
        self._download: Download | None = None
        self._is_loading = self._is_over = False
        self._lock = threading.Lock()

    def start(self, env: Mapping[str, str]) -> None:
        start_thread("fetching the weights early", lambda: self._fetch(env))

    @property
    def pids(self) -> set[int]:
        """The processes whose work vLLM may be waiting for."""
        return {self._download.pid} if self._download else set()

    def note_load(self) -> None:
        """vLLM reads for itself from now on."""
        self._is_loading = True

    def end(self) -> None:
        with self._lock:
            download, self._download = self._download, None
            self._is_loading = self._is_over = True
        if download:
            download.end()

    def _fetch(self, env: Mapping[str, str]) -> None:
        request = self._situation.request
        load_format = (request.text("--load-format") or "auto").lower()
        if load_format not in _FORMATS or any(map(request.has, _OTHER_FILES)):
            return
        if uses_modelscope(request) or env.get("VLLM_MODEL_REDIRECT_PATH"):
            return
        if load_format == "auto" and not self._situation.engine.has(features.PREFERS_CONSOLIDATED):
            load_format = "hf"
        paths = weight_paths(request, prefers_consolidated=load_format in ("auto", "mistral"))
        if paths and all(map(os.path.isfile, paths)):
            if load_format in _MAPPED_FORMATS and is_local(paths[0].resolve()):
                self._read_ahead(paths)
        elif names_repository(request.model or "") and not is_offline(env):
            with contextlib.suppress(OSError):
                self._begin_download(load_format, env)

    def _read_ahead(self, paths: Sequence[Path]) -> None:
        """One file after another, so that even a hard disk is no slower for it."""
        machine = self._situation.machine
        if machine.ram is None or not _may_fill_page_cache(self._situation):
            return
        left = machine.ram.available_bytes
        if cgroup := machine.cgroup:
            left = min(left, cgroup.headroom_bytes)
        left = int(left * _READ_AHEAD_SHARE)
        with contextlib.suppress(OSError), Path(os.devnull).open("wb") as null:
            for path in paths:
                with path.open("rb") as file:
                    while left > 0 and not self._is_loading:
                        size = os.sendfile(null.fileno(), file.fileno(), None, _PIECE_BYTES)
                        if not size:
                            break
                        left -= size

    def _begin_download(self, load_format: str, env: Mapping[str, str]) -> None:
        request, engine = self._situation.request, self._situation.engine
        folder = download_folder(request)
        job = {
            "model": request.model,
            "revision": request.text("--revision"),
            "token": request.text("--hf-token"),
            "folder": str(folder) if folder else None,
            "format": load_format,
        }
        with self._lock:
            if self._is_over or not engine.python:
                return
            self._download = download = Download(engine.python, env, job)
        answer = download.answer()
        total_bytes = answer.get("total_bytes")
        if answer.get("is_gated"):
            problem = f"{request.model} is gated, and the Hub gives no access to it"
            fix = "accept its licence on its page, and set HF_TOKEN to a token of that account"
            self._note(Problem("gated", problem, fix))
        elif total_bytes and (why := _why_no_room(self._situation, total_bytes)):
            self._warn(why)
        elif total_bytes is not None and _may_fill_page_cache(self._situation):
            download.go_on()
            return
        self.end()


def _may_fill_page_cache(situation: Situation) -> bool:
    """Not where it comes out of what vLLM is about to measure, or fails a driver's allocations."""
    return not (situation.unified or (situation.on_cpu and situation.machine.cgroup))


def _why_no_room(situation: Situation, total_bytes: int) -> str | None:
    request, weights = situation.request, f"the weights are {show_bytes(total_bytes)}"
    disk = read_disk(download_folder(request) or hub_cache(request.env))
    lacking_bytes = total_bytes - downloaded_bytes(model_folder(request))
    if disk and disk.free_bytes < lacking_bytes:
        return (
            f"{weights}, and {disk.path} has only {show_bytes(disk.free_bytes)} free; "
            "make room there, or name another disk with --download-dir"
        )
    memory_bytes = sum(pool.total_bytes // pool.sharers for pool in pools(situation))
    if memory_bytes and total_bytes > memory_bytes and not any(map(request.has, _SHRINKING)):
        return (
            f"{weights}, and the memory that this line uses is {show_bytes(memory_bytes)} in all, "
            "so they are unlikely to fit; `vllm-up plan` shows what would"
        )
    return None

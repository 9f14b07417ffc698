"""Imports vLLM, and knows when those imports are no longer what a new Python would make."""

import contextlib
import gc
import importlib
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

_READ_BY_NATIVE_CODE = re.compile(
    r"LD_|G?OMP_|KMP_|MKL_|OPENBLAS_|(?:TC)?MALLOC_|GLIBC_|PYTHON|PYTORCH_|TORCH_|LANG$|LC_|TZ$"
    r"|\w+_VISIBLE_DEVICES$|CUDA_DEVICE_ORDER$"
)
# vLLM reads the first anew each time, and the second is passed on to torch. The plugin reads its
# own only once vLLM runs.
_MAY_DIFFER = ("VLLM_WORKER_MULTIPROC_METHOD", "OMP_NUM_THREADS", "VLLMUP_")


class Imports:
    """The variables that this process's imports went by."""

    def __init__(self) -> None:
        self._read: set[str] = set()

    def add(self, names: Sequence[str]) -> None:
        """Imports those of these modules that exist."""
        # Nearly all that is made now lives on, so a collection would only walk over it.
        gc.disable()
        with self._noting_variables():
            for name in names:
                _import_if_there(name)
        gc.freeze()
        gc.enable()

    def objection_to(self, old: Mapping[str, str], new: Mapping[str, str]) -> str | None:
        """Why imports that began with the `old` variables cannot stand for ones with the `new`."""
        for name in sorted({name for name, _value in old.items() ^ new.items()}):
            if name.startswith(_MAY_DIFFER):
                continue
            if name == "LD_PRELOAD" and _are_loaded(new.get(name, "")):
                continue
            # The same import has set it in both processes.
            if name in new and new[name] == os.environ.get(name):
                continue
            if name in self._read or _READ_BY_NATIVE_CODE.match(name):
                return f"{name} has changed since the imports"
        return None

    @contextlib.contextmanager
    def _noting_variables(self) -> Iterator[None]:
        plain, read = type(os.environ), self._read

        def get(environ: Any, name: str) -> Any:
            read.add(name)
            return plain.__getitem__(environ, name)

        os.environ.__class__ = type(plain.__name__, (plain,), {"__getitem__": get})
        try:
            yield
        finally:
            os.environ.__class__ = plain


class Sources:
    """The files of all that is imported, and the folders where a new package would appear."""

    def __init__(self) -> None:
        # A lazy module would take any other way of asking for a wish to be imported.
        namespaces = (
            object.__getattribute__(module, "__dict__")
            for module in list(sys.modules.values())
            if issubclass(type(module), type(sys))
        )
        files = [file for each in namespaces if isinstance(file := each.get("__file__"), str)]
        folders = [each for each in sys.path if each.endswith("-packages")]
        self._stamps = {path: _stamp(path) for path in (*folders, *files)}

    def objection(self) -> str | None:
        changed = (path for path, stamp in self._stamps.items() if _stamp(path) != stamp)
        return next((f"{path} has changed since the imports" for path in changed), None)


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        info = os.stat(path)  # noqa: PTH116 (pathlib doubles the time, for thousands of files)
    except (OSError, ValueError):
        return None
    return info.st_mtime_ns, info.st_size


def _import_if_there(name: str) -> None:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise


def _are_loaded(libraries: str) -> bool:
    maps = Path("/proc/self/maps").read_text(errors="replace")
    return all(f"{Path(path).resolve()}\n" in maps for path in re.findall(r"[^: ]+", libraries))

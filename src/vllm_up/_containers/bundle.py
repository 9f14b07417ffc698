"""The launcher as one file: a zip of itself and its libraries, which any Python 3.10+ runs.

The libraries lie under `lib/`. The top holds only what runs inside vLLM, so that the file can stand
on vLLM's PYTHONPATH without shadowing any of the image's packages.
"""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import io
import marshal
import os
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from vllm_up._containers.line import TrialError
from vllm_up._containers.rewrite import FOLDER, PROFILE
from vllm_up._errors import LauncherError
from vllm_up._helper import ARCHIVE
from vllm_up._request.folders import home, user_cache, user_data

_T = TypeVar("_T")

# Each distribution, and the module that it provides. PyYAML works without its C extension.
_LIBRARIES = {
    "click": "click",
    "dacite": "dacite",
    "nvidia-ml-py": "pynvml",
    "packaging": "packaging",
    "PyYAML": "yaml",
    "structlog": "structlog",
    "tenacity": "tenacity",
    "typing_extensions": "typing_extensions",
    "webencodings": "webencodings",
}
# The second line is how the launcher knows a `vllm` on PATH for itself.
_HEADER = b"#!/usr/bin/env python3\n# from vllm_up.__main__ import entrypoint\n"
# An image's `python3` may be too old, with a newer one beside it, so this is old Python too.
_MAIN = b"""\
import os, shutil, sys
if sys.version_info < (3, 10):
    for minor in range(20, 9, -1):
        python = shutil.which("python3.%d" % minor)
        if python:
            os.execv(python, [python] + sys.argv)
    sys.stderr.write("vllm-up: error: it needs Python 3.10 or later, and PATH has none\\n")
    sys.exit(127)
sys.path[0] = os.path.join(os.path.realpath(sys.path[0]), "lib")
from vllm_up.__main__ import entrypoint
entrypoint()
"""
# Flags of a .pyc that is not compared with its source.
_UNCHECKED = (1).to_bytes(4, "little")


def write_folder(folder: Path) -> None:
    """Writes `vllm-up`, and the `vllm` shim, which is the same file under that name."""
    folder.mkdir(parents=True, exist_ok=True)
    launcher, shim = folder / "vllm-up", folder / "vllm"
    launcher.write_bytes(Path(ARCHIVE).read_bytes() if ARCHIVE else _archive(_files()))
    shim.unlink(missing_ok=True)
    shim.symlink_to(launcher.name)
    # The container's user is not ours.
    for path in (folder, launcher):
        path.chmod(0o755)


def cached_folder(env: Mapping[str, str]) -> Path:
    """A folder in the user's cache that holds this launcher, for what is never restarted."""
    return _folder_in(user_cache(env), "XDG_CACHE_HOME")


def with_lasting_folder(
    env: Mapping[str, str], use: Callable[[Path], _T], *, has_trial: bool
) -> tuple[_T, str | None]:
    """What `use` makes of a folder that holds this launcher, and a warning if that may not last.

    A container mounts it at each restart, and caches get cleared, so it lies with the user's data.
    The cache serves where that cannot be written, or where `use` finds that it cannot be mounted.
    """
    data, cache = user_data(env), user_cache(env)
    # A cache may have been moved since the daemon cannot see the home, which only a trial shows.
    is_doubtful = not (has_trial or env.get("XDG_DATA_HOME") or cache == home(env) / ".cache")
    if data and not is_doubtful:
        try:
            folder = _folder_in(data, "XDG_DATA_HOME")
        except LauncherError:
            pass
        else:
            with contextlib.suppress(TrialError):
                return use(folder), None
    folder = cached_folder(env)
    return use(folder), (
        f"the container cannot restart once the cache {folder.parent} is cleared; "
        "set XDG_DATA_HOME to a folder that you can write and the container can mount"
    )


def _folder_in(base: Path, variable: str) -> Path:
    """One for each build, written if need be. None is deleted, since a container may mount it."""
    content = [Path(ARCHIVE).read_bytes()] if ARCHIVE else _files().values()
    parent = base / "vllm-up"
    folder = parent / hashlib.sha256(b"\0".join(content)).hexdigest()[:16]
    try:
        if not (folder / "vllm-up").exists():
            parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as name:
                scratch = Path(name)
                write_folder(scratch)
                (scratch / PROFILE).write_text(f"PATH={FOLDER}:$PATH\n")
                (scratch / PROFILE).chmod(0o644)
                scratch.replace(folder)
    except OSError as error:
        # Unless another launcher has just made it.
        if not os.access(folder / "vllm-up", os.F_OK):
            raise LauncherError(
                f"the launcher cannot be written to {parent} ({error.strerror}); "
                f"set {variable} to a folder that you can write"
            ) from None
    return folder.absolute()


def _files() -> dict[str, bytes]:
    package = Path(__file__).parents[1]
    hook = package / "_hook"
    files = {"__main__.py": _MAIN}
    for path in sorted(hook.rglob("*")):
        if path.is_file() and path.suffix != ".pyc":
            files[str(path.relative_to(hook))] = path.read_bytes()
    for module in ("vllm_up", *_LIBRARIES.values()):
        files.update(_sources(module))
    for path in sorted(package.rglob("*.json")):
        files[f"lib/{path.relative_to(package.parent)}"] = path.read_bytes()
    for name in ("vllm-up", *_LIBRARIES):
        for file in importlib.metadata.files(name) or ():
            if file.name.startswith(("COPYING", "LICENSE", "NOTICE")):
                files[f"licenses/{name}/{file.name}"] = file.read_binary()
    return files


def _sources(module: str) -> Iterator[tuple[str, bytes]]:
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise LauncherError(f"the launcher's library {module} is not installed")
    origin = Path(spec.origin)
    is_package = origin.name == "__init__.py"
    top = origin.parents[1] if is_package else origin.parent
    for path in sorted(origin.parent.rglob("*.py")) if is_package else [origin]:
        yield f"lib/{path.relative_to(top)}", path.read_bytes()


def _archive(files: Mapping[str, bytes]) -> bytes:
    output = io.BytesIO()
    output.write(_HEADER)
    with zipfile.ZipFile(output, "w") as archive:
        for name, data in files.items():
            # ZipInfo's fixed date keeps the file the same from build to build.
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
            # Only this Python release can use these. Any other compiles the source.
            if name.startswith("lib/") and name.endswith(".py"):
                head = importlib.util.MAGIC_NUMBER + _UNCHECKED + importlib.util.source_hash(data)
                code = marshal.dumps(compile(data, name, "exec", dont_inherit=True))
                archive.writestr(zipfile.ZipInfo(f"{name}c"), head + code, zipfile.ZIP_DEFLATED)
    return output.getvalue()


if __name__ == "__main__":
    write_folder(Path(sys.argv[1]))

"""Fetches a wheel of vLLM and reads its Python files as text. Nothing in it is ever run."""

import ast
import re
import subprocess
import sys
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from vllm_up._engine.features import OLDEST_RELEASE, Release, parse_release

_DOWNLOAD_TIMEOUT_S = 1800
# Old releases have a wheel for each Python up to 3.11, and new ones may come to need a later one.
_PYTHONS = ("3.13", "3.11")
_VERSION = re.compile(r"\d+\.\d+[\w.+]*")


class CheckError(Exception):
    """The check could not be made, which says nothing about the release."""


@dataclass(frozen=True)
class Wheel:
    version: str
    # By their paths in the vllm package.
    files: Mapping[str, str] = field(repr=False)

    @property
    def release(self) -> Release:
        """Empty for a build that is not numbered as vLLM's releases are."""
        stated = parse_release(self.version) or ()
        return () if stated >= (20,) or self.version.startswith("0.1.dev") else stated

    def text(self, path: str) -> str:
        return self.files.get(path, "")

    def paths(self, pattern: str, holding: str = "") -> list[str]:
        return [
            path
            for path, text in self.files.items()
            if re.fullmatch(pattern, path) and holding in text
        ]

    def tree(self, path: str) -> ast.Module:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                return ast.parse(self.text(path))
            except (SyntaxError, ValueError, RecursionError) as error:
                raise CheckError(f"this Python cannot parse vllm/{path}: {error}") from None

    def nodes(self, pattern: str, holding: str = "") -> Iterator[ast.AST]:
        for path in self.paths(pattern, holding):
            yield from ast.walk(self.tree(path))


def open_wheel(name: str) -> Wheel:
    """`name` is a version, `latest`, or the path of a wheel."""
    if name.endswith(".whl"):
        return _read(Path(name))
    if name != "latest" and not _VERSION.fullmatch(name):
        raise CheckError("give a version such as 0.19.0, `latest`, or the path of a .whl file")
    with tempfile.TemporaryDirectory(prefix="vllm-wheel-") as folder:
        return _read(_download("vllm" if name == "latest" else f"vllm=={name}", Path(folder)))


def _download(requirement: str, folder: Path) -> Path:
    # A source archive would have its setup.py run. The wheels are too large for pip's cache.
    command = [sys.executable, "-m", "pip", "download", requirement, f"--dest={folder}"]
    command += ["--quiet", "--no-deps", "--only-binary=:all:", "--no-cache-dir"]
    for python in _PYTHONS:
        try:
            done = subprocess.run(
                [*command, f"--python-version={python}", "--disable-pip-version-check"],
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_DOWNLOAD_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise CheckError(f"pip did not finish in {_DOWNLOAD_TIMEOUT_S} s") from None
        if done.returncode == 0 and (path := next(folder.glob("*.whl"), None)):
            return path
    reason = done.stderr.strip().rpartition("\n")[2].removeprefix("ERROR: ")
    raise CheckError(f"pip could not download it: {reason}")


def _read(path: Path) -> Wheel:
    try:
        with zipfile.ZipFile(path) as archive:
            texts = {
                name: archive.read(name).decode(errors="replace").removeprefix("\ufeff")
                for name in sorted(archive.namelist())
                if re.fullmatch(r"vllm/.*\.py|vllm[^/]*\.dist-info/METADATA", name)
            }
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        raise CheckError(f"cannot read it as a wheel: {error}") from None
    files = {name[5:]: text for name, text in texts.items() if name.startswith("vllm/")}
    metadata = "".join(text for name, text in texts.items() if name.endswith("/METADATA"))
    version = re.search(r"^Version: (\S+)", metadata, re.MULTILINE)
    if not files or not version:
        raise CheckError("it is not a wheel of vLLM")
    wheel = Wheel(version[1], files)
    if () < wheel.release < OLDEST_RELEASE:
        oldest = ".".join(map(str, OLDEST_RELEASE))
        raise CheckError(f"{wheel.version} is before {oldest}, the oldest that the launcher knows")
    return wheel

"""Keeps compiled code from one container to the next: a folder for each build, oldest out first."""

import contextlib
import fcntl
import os
import shutil
import stat
from pathlib import Path

from vllm_up._errors import StateError
from vllm_up._units import GIB, show_bytes

MAX_BYTES = 10 * GIB
# With less free, a start's own compiling could fill the disk.
_LEAST_FREE_BYTES = 2 * GIB
_LOCK, _DISCARDED = "in-use", "discarded"


class CompiledCode:
    """A shared lock on a build's folder, held for the launcher's life, keeps it from eviction."""

    def __init__(self, root: Path, build: str) -> None:
        """Raises StateError, with the reason, where it may not or cannot be used."""
        self._root, self.folder = root, root / f"build-{build}"
        try:
            root.parent.mkdir(parents=True, exist_ok=True)
            _make_private(root)
            if os.path.lexists(self.folder / _DISCARDED) and not _remove(self.folder):
                raise StateError("another server still uses what was found damaged there")
            self._require_room()
            _make_private(self.folder)
            self.is_warm = any(path.name != _LOCK for path in self.folder.iterdir())
            self._fd = os.open(self.folder / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            fcntl.flock(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.utime(self._fd)
        except OSError as error:
            raise StateError(str(error.strerror).lower()) from None

    def discard(self) -> None:
        """The next start removes it, once no server uses it."""
        with contextlib.suppress(OSError):
            (self.folder / _DISCARDED).touch()
            fcntl.flock(self._fd, fcntl.LOCK_UN)
        _remove(self.folder)

    def evict(self, most_bytes: int = MAX_BYTES) -> None:
        sizes = {folder: _size_bytes(folder) for folder in self._builds()}
        for folder in [each for each in sizes if each != self.folder]:
            if sum(sizes.values()) > most_bytes and _remove(folder):
                del sizes[folder]
        if sizes.get(self.folder, 0) > most_bytes:
            with contextlib.suppress(OSError):
                (self.folder / _DISCARDED).touch()

    def _builds(self) -> list[Path]:
        """The one that was used longest ago comes first."""
        used = {}
        for lock in self._root.glob(f"build-*/{_LOCK}"):
            with contextlib.suppress(OSError):
                used[lock.parent] = lock.lstat().st_mtime
        return sorted(used, key=used.__getitem__)

    def _require_room(self) -> None:
        disk = os.statvfs(self._root)
        if disk.f_flag & os.ST_NOEXEC:
            raise StateError("its volume is mounted noexec")
        if (free := disk.f_bavail * disk.f_frsize) < _LEAST_FREE_BYTES:
            raise StateError(f"its disk has only {show_bytes(free)} free")


def _make_private(folder: Path) -> None:
    """These files are code that will run, so nobody else may have written them."""
    folder.mkdir(mode=0o700, exist_ok=True)
    info = folder.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid():
        raise StateError("it is a link, or another user's")
    if info.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise StateError("other users can write there")


def _remove(folder: Path) -> bool:
    """Unless a server uses it."""
    try:
        with (folder / _LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
    except OSError:
        return False
    return True


def _size_bytes(folder: Path) -> int:
    size = 0
    for parent, _folders, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                size += os.lstat(f"{parent}/{name}").st_blocks * 512
    return size

"""Keeps compiled code from one container to the next: a folder for each build, oldest out first."""

import contextlib
import fcntl
import os
import shutil
import stat
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from vllm_up._errors import StateError
from vllm_up._files import read_head
from vllm_up._units import GIB, show_bytes

MAX_BYTES = 10 * GIB
# With less free, a start's own compiling could fill the disk.
_LEAST_FREE_BYTES = 2 * GIB
_LOCK, _SET_ASIDE, _DISCARDED = "in-use", "set-aside", "discarded"
_BUILD, _DELETED = "build-" + "[0-9a-f]" * 16, ".deleted"
# Beside another server, a file that has not grown for this long is no longer being written.
_LONGEST_LINK_S = 600
_ELF = (".so", ".cubin", ".hsaco")
_NEVER_EMPTY = (*_ELF, ".o", ".json", ".ptx", ".pkl", ".best_config")
# Of a 64-bit header: the magic number, and the offset, size and count of the section headers.
_HEADER = struct.Struct("<5s35xQ10xHH2x")


class CompiledCode:
    """A shared lock on a build's folder, held for the launcher's life, keeps it from eviction."""

    def __init__(self, root: Path, build: str, groups: frozenset[int] = frozenset()) -> None:
        """Raises StateError, with the reason, where it may not or cannot be used."""
        self._root, self.folder = root, root / f"build-{build}"
        try:
            root.parent.mkdir(parents=True, exist_ok=True)
            make_private(root, groups)
            if os.path.lexists(self.folder / _DISCARDED) and not _remove(self.folder):
                raise StateError(f"another server still uses what was discarded in {root}")
            self._require_room()
            make_private(self.folder, groups)
            self.is_warm = any(path.name != _LOCK for path in self.folder.iterdir())
            # The cause for which it has been set aside, if it has.
            self.suspected_of: str | None = None
            with contextlib.suppress(FileNotFoundError):
                self.suspected_of = read_head(self.folder / _SET_ASIDE, 64).decode(errors="replace")
            self._fd = os.open(self.folder / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            fcntl.flock(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            os.utime(self._fd)
        except OSError as error:
            raise StateError(f"{root}: {str(error.strerror).lower()}") from None

    def close(self) -> None:
        os.close(self._fd)

    def remove_unfinished(self) -> int:
        """Returns how many files there were. Call it while no engine of this launcher's runs."""
        before, count = time.time(), 0
        with contextlib.suppress(OSError):
            if not self._is_only_user():
                before -= _LONGEST_LINK_S
            for path in find_unfinished(self.folder, before):
                path.unlink(missing_ok=True)
                count += 1
        return count

    @property
    def is_disk_full(self) -> bool:
        with contextlib.suppress(OSError):
            return shutil.disk_usage(self._root).free < _LEAST_FREE_BYTES
        return False

    def set_aside(self, cause: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / _SET_ASIDE).write_text(cause)

    def restore(self) -> None:
        with contextlib.suppress(OSError):
            (self.folder / _SET_ASIDE).unlink()

    def discard(self) -> None:
        """Removes it, or has the first start do so at which no server uses it."""
        with contextlib.suppress(OSError):
            (self.folder / _DISCARDED).touch()
        self.close()
        _remove(self.folder)

    def evict(self, most_bytes: int = MAX_BYTES) -> None:
        for doomed in self._root.glob(f"{_BUILD}.*{_DELETED}"):
            shutil.rmtree(doomed, ignore_errors=True)
        sizes = {folder: _size_bytes(folder) for folder in self._builds()}
        for folder in [each for each in sizes if each != self.folder]:
            if sum(sizes.values()) > most_bytes and _remove(folder):
                del sizes[folder]
        if sizes.get(self.folder, 0) > most_bytes:
            with contextlib.suppress(OSError):
                (self.folder / _DISCARDED).touch()

    def _is_only_user(self) -> bool:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        finally:
            # Even a change that fails gives up the lock that was held.
            fcntl.flock(self._fd, fcntl.LOCK_SH)
        return True

    def _builds(self) -> list[Path]:
        """The one that was used longest ago comes first."""
        used = {}
        for lock in self._root.glob(f"{_BUILD}/{_LOCK}"):
            with contextlib.suppress(OSError):
                used[lock.parent] = lock.lstat().st_mtime
        return sorted(used, key=used.__getitem__)

    def _require_room(self) -> None:
        """Without the launcher, the room that old code takes would be there for the models."""
        if os.statvfs(self._root).f_flag & os.ST_NOEXEC:
            raise StateError(f"{self._root} is mounted noexec")
        for folder in self._builds():
            if self.is_disk_full:
                _remove(folder)
        if self.is_disk_full:
            free = shutil.disk_usage(self._root).free
            raise StateError(f"{self._root} has only {show_bytes(free)} free")


def _remove(folder: Path) -> bool:
    """Unless a server uses it."""
    try:
        with (folder / _LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Half of a cache is worse than none, and the launcher may end at any moment.
            doomed = folder.rename(f"{folder}.{os.urandom(4).hex()}{_DELETED}")
    except OSError:
        return False
    shutil.rmtree(doomed, ignore_errors=True)
    return True


def _size_bytes(folder: Path) -> int:
    size = 0
    for parent, _folders, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                size += os.lstat(f"{parent}/{name}").st_blocks * 512
    return size


def find_unfinished(folder: Path, before: float) -> Iterator[Path]:
    """The empty or cut files under `folder` that were last written before this Unix time.

    They are written in place, and their caches take any file that is there for a finished one.
    """
    for parent, _folders, names in os.walk(folder):
        for path in (Path(parent, name) for name in names if name.endswith(_NEVER_EMPTY)):
            with contextlib.suppress(OSError):
                info = path.lstat()
                if info.st_mtime < before and _is_unfinished(path, info.st_size):
                    yield path


def _is_unfinished(path: Path, size_bytes: int) -> bool:
    if size_bytes == 0 or path.suffix not in _ELF:
        return size_bytes == 0
    head = read_head(path, _HEADER.size, follow_links=False)
    # A linker may write the header last.
    if len(head) < _HEADER.size or not any(head):
        return True
    magic, offset, entry_bytes, entries = _HEADER.unpack(head)
    return bool(magic == b"\x7fELF\x02" and offset + entry_bytes * entries > size_bytes)


def make_private(folder: Path, groups: frozenset[int]) -> None:
    """Makes a folder for this user alone. Raises StateError if one is there that is not so.

    It is for code that will run. `groups` are those that stand for this user alone, as a pod's do.
    """
    folder.mkdir(mode=0o700, exist_ok=True)
    info = folder.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid():
        raise StateError(f"{folder} is a link, or another user's")
    if _others_can_write(info, groups):
        raise StateError(f"other users can write in {folder}")
    if info.st_mode & stat.S_IWGRP:
        folder.chmod(0o700)


def require_safe_parents(folder: Path, mount_point: Path, groups: frozenset[int]) -> None:
    """Raises StateError if others could put a folder of theirs in its place.

    The volume's owner is trusted, who supplies the models too. A mount point cannot be replaced.
    """
    try:
        owners = (0, os.geteuid(), mount_point.stat().st_uid)
        for parent in Path(os.path.realpath(folder.parent), folder.name).parents:
            if parent.exists():
                info = parent.stat()
                # Many systems give each user a group of the same number, and let it write.
                own_group = frozenset([info.st_uid] if info.st_uid else [])
                is_open = _others_can_write(info, groups | own_group)
                if info.st_uid not in owners or (is_open and not info.st_mode & stat.S_ISVTX):
                    raise StateError(f"other users can write in {parent}")
            if parent == mount_point:
                return
    except OSError as error:
        raise StateError(f"{folder}: {error.strerror}") from None


def _others_can_write(info: os.stat_result, groups: frozenset[int]) -> bool:
    by_group = info.st_mode & stat.S_IWGRP and info.st_gid not in groups
    return bool(by_group or info.st_mode & stat.S_IWOTH)

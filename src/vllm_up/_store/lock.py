"""Locks that are held during a start: its turn on each GPU, and the mark that it is under way.

One launcher at a time starts on a GPU, so that each measures a steady figure.
The kernel releases a dead holder's lock. A holder that lives but gets nowhere loses its lock file,
and those who wait compete for a new one.
"""

import contextlib
import fcntl
import json
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_up._files import remove_older
from vllm_up._store.stored import from_json, read_json, to_json

# A holder writes every second, so one that has not for this long is suspended or frozen.
_SILENT_S = 10.0
# Its engine has printed, read, written and started nothing for this long.
_STUCK_S = 60.0
_LONGEST_HOLD_S = 900.0
# Names differ with each boot.
_FILE_LIFE_S = 7 * 24 * 3600
_NAME, _CONTENT = r"[0-9a-f]{32}\.lock", rb'\{"name": .*"idle_s": .*'
# A container that was killed is started again within minutes.
_MARK_LIFE_S = 24 * 3600
_MARK_NAME = r"[0-9a-f]{32}\.[0-9a-f]{0,8}\.starting"


@dataclass(frozen=True)
class _Progress:
    """What a holder writes into its lock file."""

    name: str = ""
    idle_s: float = 0.0
    downloading: bool = False
    # The Unix time, which makes each writing differ from the last.
    at: float = 0.0


@dataclass(frozen=True)
class LockHolder:
    name: str
    # Why it need not be waited for any longer, if so.
    skip_reason: str | None


class StartLock:
    def __init__(self, folder: Path, places: Sequence[str], name: str) -> None:
        self._folder, self._name = folder, name
        self._paths = [folder / f"{place}.lock" for place in sorted(set(places))]
        self._held: dict[Path, int] = {}
        self._mutex = threading.Lock()
        # For each file that another holds: what it says, since when, and since when it is held.
        self._seen: dict[Path, tuple[_Progress, float, float]] = {}
        # When a holder last wrote to any of the files, by the wall clock.
        self.last_used = 0.0

    def try_acquire(self) -> LockHolder | None:
        """Takes the lock and returns None, or else returns who holds it.

        It takes all the GPUs or none, so that two launchers cannot wait for each other.
        """
        with self._mutex:
            if self._held and all(map(_is_current, self._held, self._held.values())):
                return None
        self.release()
        self._folder.mkdir(parents=True, exist_ok=True)
        for path in self._paths:
            fd = _open(path)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_ours = _is_current(path, fd)
            except BlockingIOError:
                is_ours = False
            except OSError:
                os.close(fd)
                raise
            if not is_ours:
                try:
                    return self._holder_of(path, fd)
                finally:
                    os.close(fd)
                    self.release()
            info = os.fstat(fd)
            self.last_used = max(self.last_used, info.st_mtime if info.st_size else 0)
            self._held[path] = fd
        self.tell(idle_s=0, downloading=False)
        remove_older(self._folder, _NAME, _CONTENT, _FILE_LIFE_S)
        return None

    def tell(self, *, idle_s: float, downloading: bool) -> None:
        """Writes how the start is getting on, for those who wait."""
        progress = _Progress(self._name, idle_s, downloading, time.time())
        text = json.dumps(to_json(progress)).encode()
        with self._mutex, contextlib.suppress(OSError):
            for fd in self._held.values():
                os.pwrite(fd, text, 0)
                os.ftruncate(fd, len(text))

    def release(self) -> None:
        with self._mutex:
            while self._held:
                fd = self._held.popitem()[1]
                with contextlib.suppress(OSError):
                    os.utime(fd)
                os.close(fd)

    def _holder_of(self, path: Path, fd: int) -> LockHolder:
        """Who holds this file. One that need not be waited for loses it."""
        now, progress = time.monotonic(), _Progress()
        with contextlib.suppress(OSError, ValueError):
            progress = from_json(_Progress, read_json(path))
        before, wrote, began = self._seen.get(path, (progress, now, now))
        if progress != before:
            wrote = now
        if progress.name != before.name:
            began = now
        self._seen[path] = (progress, wrote, began)
        skip_reason = _skip_reason(progress, silent_s=now - wrote, held_s=now - began)
        if skip_reason and _is_current(path, fd):
            path.unlink(missing_ok=True)
            del self._seen[path]
        name = progress.name[:200].replace("\n", " ") or "another launcher"
        return LockHolder(name, skip_reason)


def _skip_reason(progress: _Progress, *, silent_s: float, held_s: float) -> str | None:
    if progress.downloading:
        return "is only downloading"
    if silent_s > _SILENT_S:
        return "does not respond"
    if progress.idle_s > _STUCK_S:
        return "makes no progress"
    if held_s > _LONGEST_HOLD_S:
        return "has been starting for too long"
    return None


def _open(path: Path) -> int:
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        fd = os.open(path, flags | os.O_RDWR | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, flags | os.O_RDWR | os.O_CREAT, 0o644)
    # Another container may run as another user.
    with contextlib.suppress(OSError):
        os.fchmod(fd, 0o666)
    return fd


def _is_current(path: Path, fd: int) -> bool:
    """Whether `fd` is still the file of that name, which a waiting launcher may have replaced."""
    try:
        return os.path.samestat(path.lstat(), os.fstat(fd))
    except FileNotFoundError:
        return False


class StartMark:
    """A file that only a killed start leaves behind. One that still goes on holds its lock."""

    def __init__(self, path: Path) -> None:
        self._path, self._fd = path, -1

    def set(self) -> bool:
        """Whether a killed launcher had left it. Where it cannot be set, nothing is noticed."""
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            remove_older(self._path.parent, _MARK_NAME, rb"1*", _MARK_LIFE_S)
            fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644)
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._fd, was_left = fd, os.fstat(fd).st_size > 0
            os.write(fd, b"1")
            return was_left
        return False

    def clear(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            with contextlib.suppress(OSError):
                self._path.unlink()
            os.close(fd)

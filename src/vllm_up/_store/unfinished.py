"""A file that is there for as long as a start is, so the next can tell if it never ended."""

import contextlib
import fcntl
import os
from pathlib import Path

from vllm_up._files import remove_older

# A container that was killed is started again within minutes.
_LIFE_S = 24 * 3600
_NAME = r"[0-9a-f]{32}\.[0-9a-f]{0,8}\.starting"


class StartMark:
    """A lock on it tells a launcher that is still starting from one that was killed."""

    def __init__(self, path: Path) -> None:
        self._path, self._fd = path, -1

    def set(self) -> bool:
        """Whether a killed launcher had left it. Where it cannot be set, nothing is noticed."""
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            remove_older(self._path.parent, _NAME, rb"1*", _LIFE_S)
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

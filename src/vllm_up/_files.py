"""Small files in places where others may write too."""

import contextlib
import os
import stat
import time
from pathlib import Path


def read_head(path: Path, most_bytes: int, *, follow_links: bool = True) -> bytes:
    """The start of a regular file. Opening a pipe in the usual way would wait for a writer."""
    extra = os.O_NONBLOCK | (0 if follow_links else os.O_NOFOLLOW)
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | extra)) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError(0, "not a regular file")
        return file.read(most_bytes)


def write_atomically(path: Path, text: str, *, sync: bool = False) -> None:
    scratch = path.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        with scratch.open("x") as file:
            print(text, end="", file=file, flush=True)
            if sync:
                os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_older(folder: Path, pattern: str, age_s: float) -> None:
    for path in folder.glob(pattern):
        with contextlib.suppress(OSError):
            if time.time() - path.lstat().st_mtime > age_s:
                path.unlink()

"""Small files in places where others may write too."""

import contextlib
import os
import re
import stat
import time
from pathlib import Path

_SCRATCH_LIFE_S = 3600
_HEAD_BYTES = 4096


def read_head(path: Path, most_bytes: int, *, follow_links: bool = True) -> bytes:
    """The start of a regular file. Opening a pipe in the usual way would wait for a writer."""
    extra = os.O_NONBLOCK | (0 if follow_links else os.O_NOFOLLOW)
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | extra)) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError(0, "not a regular file")
        return file.read(most_bytes)


def read_head_text(path: str | Path, most_bytes: int = _HEAD_BYTES) -> str:
    """The same as text, or nothing if it cannot be read."""
    try:
        return os.fsdecode(read_head(Path(path), most_bytes))
    except (OSError, ValueError):
        return ""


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


def remove_old_scratch(folder: Path) -> None:
    """Removes what a launcher that was killed in `write_atomically` has left."""
    remove_older(folder, r"\.[0-9a-f]{12}\.tmp", rb'(?s)(?:\{\s*"format".*)?', _SCRATCH_LIFE_S)


def remove_older(folder: Path, name: str, content: bytes, age_s: float) -> None:
    """Removes old files whose name and content match these patterns. Others' may lie there too."""
    for path in folder.glob("*"):
        with contextlib.suppress(OSError):
            is_old = re.fullmatch(name, path.name) and time.time() - path.lstat().st_mtime > age_s
            if is_old and re.fullmatch(content, read_head(path, _HEAD_BYTES, follow_links=False)):
                path.unlink()

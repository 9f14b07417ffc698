"""Finds the files that a compiler or linker was killed in the middle of.

They are written in place, and their caches take any file that is there for a finished one.
"""

import contextlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from vllm_up._files import read_head

_ELF = (".so", ".cubin", ".hsaco")
_NEVER_EMPTY = (*_ELF, ".o", ".json", ".ptx", ".pkl", ".best_config")
# Of a 64-bit header: the magic number, and the offset, size and count of the section headers.
_HEADER = struct.Struct("<5s35xQ10xHH2x")


def find_unfinished(folder: Path, before: float) -> Iterator[Path]:
    """The empty or cut files under `folder` that were last written before this Unix time."""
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

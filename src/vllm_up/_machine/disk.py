"""The disk under a folder, which need not exist yet."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Disk:
    path: str
    total_bytes: int
    free_bytes: int
    writable: bool = True


def read_disk(folder: Path) -> Disk | None:
    try:
        folder = folder.absolute()
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        usage = shutil.disk_usage(nearest)
    except OSError:
        return None
    writable = nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
    return Disk(str(folder), usage.total, usage.free, writable)

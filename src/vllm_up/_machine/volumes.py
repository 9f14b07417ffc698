"""The disk under a folder, and whether it outlasts the container that this runs in."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_up._machine.host import read_text

_IN_MEMORY = ("tmpfs", "ramfs")
_LOCAL = ("bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "xfs", "zfs")


@dataclass(frozen=True)
class Volume:
    mount_point: Path
    # The type of its file system.
    kind: str

    @property
    def is_local(self) -> bool:
        return self.kind in _LOCAL


@dataclass(frozen=True)
class Disk:
    path: str
    total_bytes: int
    free_bytes: int
    writable: bool = True


def read_disk(folder: Path) -> Disk | None:
    """The disk under a folder, which need not exist yet."""
    try:
        folder = folder.absolute()
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        usage = shutil.disk_usage(nearest)
    except OSError:
        return None
    writable = nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
    return Disk(str(folder), usage.total, usage.free, writable)


def is_in_container(env: Mapping[str, str]) -> bool:
    by_files = any(map(os.path.lexists, ("/.dockerenv", "/run/.containerenv")))
    return by_files or "KUBERNETES_SERVICE_HOST" in env


def is_on_volume(path: Path) -> bool:
    return volume_of(path) is not None


def volume_of(path: Path) -> Volume | None:
    """The volume that holds a path. None on the container's own file system, and in memory."""
    real, kinds = Path(os.path.realpath(path)), {}
    # "1432 1371 254:1 /volumes/a/_data /root/.cache/huggingface rw,relatime - ext4 /dev/vda1 rw"
    for line in read_text(Path("/proc/self/mountinfo")).splitlines():
        if found := re.match(r"(?:\S+ ){4}(\S+) .*? - (\S+)", line):
            kinds[Path(found[1].replace(r"\040", " "))] = found[2]
    mount = next((each for each in (real, *real.parents[:-1]) if each in kinds), None)
    if mount is None or mount == mount.parent or kinds[mount] in _IN_MEMORY:
        return None
    return Volume(mount, kinds[mount])

"""Folders for code that will run, which nobody else may have written or be able to replace.

`groups` are those that stand for this user alone, as a pod's do.
"""

import os
import stat
from pathlib import Path

from vllm_up._errors import StateError


def make_private(folder: Path, groups: frozenset[int]) -> None:
    """Makes a folder for this user alone. Raises StateError if one is there that is not so."""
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

"""Keeps models on the container's volume, where its image points their cache somewhere else.

Jetson's images point it at /data/models, while model cards mount /root/.cache/huggingface.
"""

import glob
from collections.abc import Mapping
from pathlib import Path

from vllm_up._machine.host import is_on_volume, read_disk
from vllm_up._request.folders import IMAGE_CACHES, hf_home, hub_cache, set_by_image
from vllm_up._serve.reporter import Reporter
from vllm_up._situation import Change

# What huggingface_hub would no longer find: a repository, or a login.
_WORTH_KEEPING = ("*--*", "hub/*--*", "token")


def drop_lost_caches(env: Mapping[str, str], reporter: Reporter | None) -> dict[str, str]:
    """`env` without the image's cache variables, if that moves an empty cache onto a volume."""
    dropped = set_by_image(env)
    without = {name: value for name, value in env.items() if name not in (*dropped, IMAGE_CACHES)}
    if not dropped or not _is_kept(hub_cache(without)):
        return dict(env)
    left = {hub_cache(env), *(Path(env[name]) for name in dropped)}
    if any(is_on_volume(folder) or _holds_anything(folder) for folder in left):
        return dict(env)
    if hf_home(without) != hf_home(env) and not _can_write(hf_home(without)):
        return dict(env)
    if reporter:
        # Not at the top: it brings in the whole policy.
        from vllm_up._serve import events

        reason = f"it is the image's, and on no volume; models are kept in {hub_cache(without)}"
        for name in dropped:
            reporter.emit(events.changed(Change(name, env[name], None, reason)))
    return without


def _is_kept(folder: Path) -> bool:
    return is_on_volume(folder) and _can_write(folder)


def _can_write(folder: Path) -> bool:
    disk = read_disk(folder)
    return disk is not None and disk.writable


def _holds_anything(folder: Path) -> bool:
    # Unlike pathlib's, this glob never raises.
    return any(glob.glob(pattern, root_dir=folder) for pattern in _WORTH_KEEPING)  # noqa: PTH207

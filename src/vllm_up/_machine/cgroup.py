"""The memory limit of this process's cgroup or of any above it, under v1 or v2."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from vllm_up._machine.host import read_text
from vllm_up._machine.readings import Cgroup

# v1 spells "no limit" as a number near 2**63.
_NO_LIMIT = 1 << 62


@dataclass(frozen=True)
class _Layout:
    membership: str
    mount: str
    limit: str
    usage: str
    reclaimable: str
    events: str


_LAYOUTS = (
    _Layout(
        r"^0::(.*)$",
        "sys/fs/cgroup",
        "memory.max",
        "memory.current",
        "inactive_file",
        "memory.events",
    ),
    _Layout(
        r"^\d+:[^:]*\bmemory\b[^:]*:(.*)$",
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
        "memory.oom_control",
    ),
)


def read_cgroup(root: Path) -> Cgroup | None:
    limits = [limit for layout in _LAYOUTS for limit in _limits(root, layout)]
    return min(limits, key=lambda limit: limit.headroom_bytes, default=None)


def read_oom_kills(root: Path) -> int | None:
    """How many processes of this cgroup the kernel has killed for memory."""
    for layout in _LAYOUTS:
        for level in _levels(root, layout):
            events = read_text(root / layout.mount / level / layout.events)
            if count := re.search(r"^oom_kill (\d+)", events, re.MULTILINE):
                return int(count[1])
    return None


def kills_whole_group(root: Path) -> bool:
    """Whether one process's lack of RAM ends them all, as Kubernetes has it under cgroup v2."""
    v2 = _LAYOUTS[0]
    files = (root / v2.mount / level / "memory.oom.group" for level in _levels(root, v2))
    return any(read_text(file).strip() == "1" for file in files)


def _levels(root: Path, layout: _Layout) -> tuple[PurePosixPath, ...]:
    """This process's cgroup, and those above it.

    Without a cgroup namespace the path is the host's, and only the top exists in a container.
    """
    member = re.search(layout.membership, read_text(root / "proc/self/cgroup"), re.MULTILINE)
    own = PurePosixPath(member[1].lstrip("/") if member else "")
    return (own, *own.parents)


def _limits(root: Path, layout: _Layout) -> Iterator[Cgroup]:
    for level in _levels(root, layout):
        folder = root / layout.mount / level
        limit = read_text(folder / layout.limit).strip()
        usage = read_text(folder / layout.usage).strip()
        if limit.isdecimal() and usage.isdecimal() and 0 < int(limit) < _NO_LIMIT:
            stats = read_text(folder / "memory.stat")
            cache = re.search(rf"^{layout.reclaimable} (\d+)", stats, re.MULTILINE)
            yield Cgroup(int(limit), int(usage), int(cache[1]) if cache else 0, not level.parts)

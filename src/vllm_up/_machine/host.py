"""Host memory, /dev/shm and the kind of host, from /proc, /sys and /dev under `root`."""

import os
import pwd
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from vllm_up._machine.readings import Ram, Shm
from vllm_up._units import KIB

DROP_CACHES = "`sudo sysctl -w vm.drop_caches=3` on the host"
# What an engine makes in /dev/shm: Python's shared memory and semaphores, and NCCL's buffers.
SEGMENT_PREFIXES = ("psm_", "sem.mp-", "nccl-")
# The lines of /proc/meminfo for memory that is in use and has an owner. The last is Orin's.
_LISTED = (
    "AnonPages",
    "Shmem",
    "SUnreclaim",
    "KernelStack",
    "PageTables",
    "Hugetlb",
    "NvMapMemUsed",
)


def read_text(path: Path) -> str:
    """A kernel file's text, or nothing where it is absent or masked."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def read_ram(root: Path) -> Ram | None:
    info = _meminfo(root / "proc/meminfo")
    try:
        listed = sum(info.get(part, 0) for part in _LISTED) if "AnonPages" in info else None
        return Ram(info["MemTotal"], info["MemFree"], info["MemAvailable"], listed)
    except KeyError:
        return None


def read_nodes(root: Path, visible: str) -> tuple[Ram, ...]:
    """The allowed NUMA nodes, summed as in vLLM's `utils/cpu_resource_utils.py`."""
    allowed = re.search(r"Mems_allowed_list:\s*(\S+)", read_text(root / "proc/self/status"))
    ids = _id_list(allowed[1]) if allowed else [0]
    nodes = []
    for node in [node for node in _id_list(visible) if node in ids] or ids:
        info = _meminfo(root / f"sys/devices/system/node/node{node}/meminfo")
        if info.get("MemTotal"):
            parts = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
            available = sum(info.get(part, 0) for part in parts)
            nodes.append(Ram(info["MemTotal"], info.get("MemFree", 0), available))
    return tuple(nodes)


def read_shm(root: Path) -> Shm | None:
    try:
        stats = os.statvfs(root / "dev/shm")
    except OSError:
        return None
    # A tmpfs without a size limit reports no blocks at all.
    if not stats.f_blocks:
        return None
    return Shm(stats.f_blocks * stats.f_frsize, stats.f_bavail * stats.f_frsize)


def is_wsl(root: Path) -> bool:
    release = read_text(root / "proc/sys/kernel/osrelease")
    return "microsoft" in release.lower() or os.access(root / "dev/dxg", os.F_OK)


def is_jetson(root: Path) -> bool:
    # /proc/device-tree would say more, but containers mask it.
    marks = ("etc/nv_tegra_release", "sys/class/tegra-firmware", "dev/nvmap")
    return (
        any(os.access(root / mark, os.F_OK) for mark in marks)
        or "tegra" in read_text(root / "sys/devices/soc0/family").lower()
        or "NvMapMemUsed" in _meminfo(root / "proc/meminfo")
    )


def find_ptxas(env: Mapping[str, str]) -> str | None:
    homes = filter(None, (env.get("CUDA_HOME"), env.get("CUDA_PATH"), "/usr/local/cuda"))
    folders = [*(f"{home}/bin" for home in homes), *os.get_exec_path(env)]
    return shutil.which("ptxas", path=os.pathsep.join(folders))


def nameless_uid() -> int | None:
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        return os.getuid()
    return None


def _meminfo(path: Path) -> dict[str, int]:
    # "MemTotal:  7802016 kB", or for a node "Node 0 MemTotal:  7802016 kB"
    return {key: int(kib) * KIB for key, kib in re.findall(r"(\S+):\s+(\d+) kB", read_text(path))}


def _id_list(text: str) -> list[int]:
    # "0-1,3"
    spans = re.findall(r"(\d{1,4})(?:-(\d{1,4}))?", text)
    return [node for first, last in spans for node in range(int(first), int(last or first) + 1)]

"""Host memory, /dev/shm, disks and the kind of host, from /proc, /sys and /dev under `root`."""

import os
import pwd
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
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
_IN_MEMORY = ("tmpfs", "ramfs")
_LOCAL = ("bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "xfs", "zfs")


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


def is_local(path: Path) -> bool:
    """Whether it is on a file system that no other host shares, as the root is taken to be."""
    volume = volume_of(path)
    return volume is None or volume.is_local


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

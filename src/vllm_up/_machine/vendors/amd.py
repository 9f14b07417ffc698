"""AMD GPUs, from sysfs, which needs no library."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from vllm_up._machine.host import read_text
from vllm_up._machine.readings import Gpu, Machine, Vendor
from vllm_up._units import GIB

_TOPOLOGY = "sys/class/kfd/kfd/topology/nodes"
# sysfs gives the whole card's figures for a partition of it. KFD has the partition's size.
_SAME_SIZE_SHARE = 0.9
# An APU's own memory is a small carve-out, and HIP's total may be that or the host's share.
_APU_VRAM_BYTES, _APU_GTT_BYTES = 4 * GIB, 8 * GIB
# The firmware can carve out far more, so APUs are also known by KFD's number for their GPU: gfx902,
# gfx909, gfx90c, gfx1033, gfx1035 to 1037, gfx1103, and gfx1150 to 1153 (Strix Halo is 1151).
_APUS = (90002, 90009, 90012, 100303, *range(100305, 100308), 110003, *range(110500, 110504))


def _read(env: Mapping[str, str], device_ids: str | None, root: Path) -> Machine | None:
    """The GPUs that HIP will show, in its order."""
    # sysfs lists all of the host's. A container has the nodes of those that it was given.
    gpus = [
        _gpu(root, minor, node)
        for minor, node in _nodes(root)
        if os.access(root / f"dev/dri/renderD{minor}", os.R_OK | os.W_OK)
    ]
    if not gpus:
        return None
    # vLLM takes an empty list for none given.
    inner = env.get("HIP_VISIBLE_DEVICES") or env.get("CUDA_VISIBLE_DEVICES") or None
    seen = tuple(gpus)
    for listed in (env.get("ROCR_VISIBLE_DEVICES"), inner, device_ids):
        seen = tuple(_listed(seen, listed))
    if any(gpu.free_bytes is None for gpu in seen):
        warning = "sysfs does not tell the free memory of an APU or a partition"
        return Machine(seen, warnings=(warning,))
    return Machine(seen)


def _nodes(root: Path) -> Iterator[tuple[int, Path | None]]:
    """Each GPU's render minor, and its KFD node where the topology can be read."""
    nodes = [root / _TOPOLOGY / str(number) for number in _numbered(root / _TOPOLOGY, "")]
    for node in nodes:
        properties = _properties(node)
        if properties.get("simd_count"):
            yield properties.get("drm_render_minor", 0), node
    if not nodes:
        for minor in _numbered(root / "sys/class/drm", "renderD"):
            if _size(root, minor, "vram_total"):
                yield minor, None


def _gpu(root: Path, minor: int, node: Path | None) -> Gpu:
    name = read_text(root / f"sys/class/drm/renderD{minor}/device/product_name").strip()
    properties = _properties(node) if node else {}
    serial = properties.get("unique_id")
    gpu = Gpu(name or "AMD GPU", uuid=f"GPU-{serial:016x}" if serial else None, vendor="amd")
    total, used = _size(root, minor, "vram_total"), _size(root, minor, "vram_used")
    if not total or used is None:
        return gpu
    own = _properties(node / "mem_banks/0").get("size_in_bytes") if node else None
    shared = _size(root, minor, "gtt_total") or 0
    is_apu = (
        (total <= _APU_VRAM_BYTES and shared >= max(_APU_GTT_BYTES, 4 * total))
        or properties.get("gfx_target_version") in _APUS
        or properties.get("cpu_cores_count")
    )
    if is_apu or (own and own < total * _SAME_SIZE_SHARE):
        return gpu
    return replace(gpu, total_bytes=total, free_bytes=max(0, total - used))


def _listed(gpus: Sequence[Gpu], listed: str | None) -> Sequence[Gpu]:
    """The GPUs that a list of visible devices names. It ends at its first invalid entry."""
    if listed is None:
        return gpus
    known = {str(index): gpu for index, gpu in enumerate(gpus)}
    known |= {gpu.uuid.lower(): gpu for gpu in gpus if gpu.uuid}
    entries = (entry.strip().lower() for entry in listed.split(","))
    return [known[entry] for entry in itertools.takewhile(known.__contains__, entries)]


def _numbered(folder: Path, prefix: str) -> list[int]:
    try:
        names = [path.name.removeprefix(prefix) for path in folder.iterdir()]
    except OSError:
        return []
    return sorted(int(name) for name in names if name.isdecimal())


def _properties(folder: Path) -> dict[str, int]:
    # "simd_count 1216"
    found = re.findall(r"^(\w+) (\d{1,20})$", read_text(folder / "properties"), re.MULTILINE)
    return {name: int(value) for name, value in found}


def _size(root: Path, minor: int, name: str) -> int | None:
    text = read_text(root / f"sys/class/drm/renderD{minor}/device/mem_info_{name}").strip()
    return int(text) if text.isdecimal() else None


AMD = Vendor(
    name="amd",
    build_tag="rocm",
    read=_read,
    tool="rocm-smi",
    advice="HIP_VISIBLE_DEVICES; give a container "
    "`--device /dev/kfd --device /dev/dri --group-add video`",
    devices="/dev/(?:kfd|dri)",
    docker_options=lambda _gpus, _info: ("--device=/dev/kfd", "--device=/dev/dri"),
)

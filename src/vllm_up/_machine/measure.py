"""Runs every probe. A probe that fails becomes a warning."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from vllm_up._machine import host
from vllm_up._machine.cgroup import read_cgroup
from vllm_up._machine.readings import Gpu, Machine, Vendor
from vllm_up._machine.vendors import amd, nvidia

# The makers of GPUs, in the order in which they are asked.
VENDORS = (nvidia.NVIDIA, amd.AMD)


def measure(
    env: Mapping[str, str],
    *,
    gpus: bool,
    device_ids: str | None = None,
    build: str = "",
    root: Path = Path("/"),
) -> Machine:
    """Reads the machine. `build` is vLLM's version, which may say whose GPUs it is for."""
    visible = _read_gpus(env, device_ids, build, root) if gpus else Machine()
    ram = host.read_ram(root)
    warnings = visible.warnings
    if ram is None and (not gpus or any(gpu.integrated for gpu in visible.gpus)):
        warnings += ("/proc/meminfo cannot be read, so no memory is measured",)
    return replace(
        visible,
        ram=ram,
        nodes=host.read_nodes(root, env.get("CPU_VISIBLE_MEMORY_NODES", "")),
        cgroup=read_cgroup(root),
        shm=host.read_shm(root),
        cpus=len(os.sched_getaffinity(0)),
        wsl=host.is_wsl(root),
        warnings=warnings,
        ptxas=host.find_ptxas(env) if visible.gpus else None,
        nameless_uid=host.nameless_uid(),
    )


def _read_gpus(env: Mapping[str, str], device_ids: str | None, build: str, root: Path) -> Machine:
    """The GPUs of the build's vendor, or else of the first vendor that has any."""
    only = built_for(build)
    visible = Machine()
    for vendor in [only] if only else VENDORS:
        found = vendor.read(env, device_ids, root)
        if found and found.gpus:
            return found
        if found and found.warnings:
            visible = found
        elif found or only:
            warning = f"no {vendor.name.upper()} GPU is visible, so no memory is measured"
            visible = Machine(warnings=(warning,))
    return visible


def built_for(build: str) -> Vendor | None:
    return next((each for each in VENDORS if each.build_tag and each.build_tag in build), None)


def vendor_of(gpus: Sequence[Gpu], build: str = "") -> Vendor:
    present = (each for each in VENDORS if any(gpu.vendor == each.name for gpu in gpus))
    return built_for(build) or next(present, VENDORS[0])

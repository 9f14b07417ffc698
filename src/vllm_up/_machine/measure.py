"""Runs every probe. A probe that fails becomes a warning."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from vllm_up._errors import ProbeError
from vllm_up._helper import ask, module_command
from vllm_up._machine import host
from vllm_up._machine.cgroup import read_cgroup
from vllm_up._machine.gpus import Visible, visible_gpus
from vllm_up._machine.private_shm import is_replaceable
from vllm_up._machine.readings import Machine
from vllm_up._machine.rocm import read_amd_gpus

# Without persistence mode the driver sets up each GPU anew, which can take a second or two apiece.
DRIVER_TIMEOUT_S = 20.0


def measure(
    env: Mapping[str, str],
    *,
    gpus: bool,
    device_ids: str | None = None,
    rocm: bool = False,
    root: Path = Path("/"),
) -> Machine:
    """`rocm` says that the engine is built for AMD's GPUs, on a machine that may have both."""
    wsl = host.is_wsl(root)
    visible = _read_gpus(env, device_ids, root, wsl=wsl) if gpus and not rocm else Visible(())
    if gpus and not visible.gpus:
        visible = _read_amd(root, env, visible, expected=rocm)
    ram = host.read_ram(root)
    warnings = visible.warnings
    if ram is None and (not gpus or any(gpu.integrated for gpu in visible.gpus)):
        warnings += ("/proc/meminfo cannot be read, so no memory is measured",)
    shm = host.read_shm(root)
    if shm and root == Path("/"):
        shm = replace(shm, replaceable=is_replaceable())
    return Machine(
        gpus=visible.gpus,
        ram=ram,
        nodes=host.read_nodes(root, env.get("CPU_VISIBLE_MEMORY_NODES", "")),
        cgroup=read_cgroup(root),
        shm=shm,
        cpus=len(os.sched_getaffinity(0)),
        wsl=wsl,
        peer_access=visible.peer_access,
        warnings=warnings,
    )


def _read_amd(root: Path, env: Mapping[str, str], otherwise: Visible, *, expected: bool) -> Visible:
    if (found := read_amd_gpus(root, env)) is None and not expected:
        return otherwise
    if not found:
        return Visible((), warnings=("no AMD GPU is visible, so no memory is measured",))
    if any(gpu.free_bytes is None for gpu in found):
        return Visible(
            found, warnings=("sysfs does not tell the free memory of an APU or a partition",)
        )
    return Visible(found)


def _read_gpus(env: Mapping[str, str], device_ids: str | None, root: Path, *, wsl: bool) -> Visible:
    try:
        answer = ask(module_command("vllm_up._machine.driver"), timeout_s=DRIVER_TIMEOUT_S)
    except ProbeError as error:
        answer = {"nvml": [], "cuda": None, "problem": f"the driver probe {error}"}
    return visible_gpus(answer, env, device_ids, jetson=host.is_jetson(root), wsl=wsl)

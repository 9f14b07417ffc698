"""What is wrong with a machine before any model is named, and the fix for each thing."""

from collections.abc import Iterator

from vllm_up._machine.disk import Disk
from vllm_up._machine.host import DROP_CACHES
from vllm_up._machine.readings import Problem
from vllm_up._memory.budget import read_budget
from vllm_up._memory.floor import unowned_bytes
from vllm_up._memory.shm_need import advised_gib, nccl_fits
from vllm_up._policy.advice import describe_holders, shm_settings
from vllm_up._situation import Plan, Situation
from vllm_up._units import GIB, show_bytes

# vLLM's default fraction has been 0.9 or more, so a GPU with less than that free is refused.
_BUSY_SHARE = 0.9
# The server, the engine core and a worker each import torch: 3 GiB together on the CPU backend.
_LEAST_HEADROOM_BYTES = 4 * GIB
# A model of 8 billion parameters is a download of 15 GiB.
_LEAST_DISK_BYTES = 20 * GIB


def find_problems(
    situation: Situation, cache: Disk | None, state: Disk | None, *, has_vllm: bool
) -> list[Problem]:
    return [
        *_engine(situation, has_vllm=has_vllm),
        *_gpus(situation),
        *_memory(situation),
        *_shm(situation),
        *_disks(cache, state),
    ]


def _engine(situation: Situation, *, has_vllm: bool) -> Iterator[Problem]:
    if not has_vllm:
        fix = "activate vLLM's environment, or run this inside vLLM's image"
        yield Problem("no_vllm", "vLLM was not found", fix)
    elif situation.engine.version is None:
        problem = "vLLM's version could not be read, so only flags that all releases have are used"
        yield Problem("vllm_version", problem, "put the `bin` of vLLM's environment first on PATH")
    if (situation.engine.torch or "").endswith("+cpu") and not situation.on_cpu:
        fix = "install the torch that vLLM requires, or set VLLM_TARGET_DEVICE=cpu if that is meant"
        yield Problem("cpu_torch", "this build of torch cannot use a GPU", fix)


def _gpus(situation: Situation) -> Iterator[Problem]:
    machine, tool = situation.machine, situation.vendor.tool
    for warning in machine.warnings:
        if situation.on_cpu or machine.gpus:
            yield Problem("probe", warning, f"compare with `{tool}` and `free` on the host")
    if not situation.on_cpu and not machine.gpus:
        fix = f"check `{tool}` and {situation.vendor.advice}"
        yield Problem("no_gpu", "; ".join(machine.warnings) or "no GPU was found", fix)
    for index, gpu in enumerate(machine.gpus):
        total, free = gpu.total_bytes, gpu.free_bytes
        if total and free is not None and free < total * _BUSY_SHARE:
            who = describe_holders(gpu) or f"what holds it (see `{tool}` on the host)"
            problem = f"GPU {index} has {show_bytes(total - free)} in use by others"
            fix = f"stop {who}, or accept a smaller cache: the launcher fits vLLM into the rest"
            yield Problem("gpu_busy", problem, fix)
    if any(gpu.capability and gpu.capability < (8, 0) for gpu in machine.gpus):
        fix = "pass `--dtype float16`, or permit it with `--up-allow float16`"
        yield Problem("no_bfloat16", "a GPU is too old for bfloat16, which most models use", fix)
    if machine.peer_access is False:
        problem = "GPUs 0 and 1 cannot read each other's memory, so tensor parallelism is slower"
        fix = "use GPUs that `nvidia-smi topo -p2p r` shows as OK, or --pipeline-parallel-size"
        yield Problem("no_p2p", problem, fix)


def _memory(situation: Situation) -> Iterator[Problem]:
    cgroup, ram = situation.machine.cgroup, situation.machine.ram
    if cgroup and cgroup.headroom_bytes < _LEAST_HEADROOM_BYTES:
        problem = (
            f"the cgroup's limit leaves {show_bytes(cgroup.headroom_bytes)} for vLLM's processes"
        )
        fix = "raise `--memory` of `docker run`, or `resources.limits.memory` under Kubernetes"
        yield Problem("cgroup_limit", problem, fix)
    if ram and ram.available_bytes < _LEAST_HEADROOM_BYTES:
        problem = f"only {show_bytes(ram.available_bytes)} of RAM is available"
        yield Problem("low_ram", problem, "stop what holds it (see `top -o %MEM` on the host)")
    if unowned := unowned_bytes(situation):
        problem = (
            f"{show_bytes(unowned)} of unified memory is in use, but by no process that can be "
            "seen from here"
        )
        fix = f"unless another container uses the GPU, free it by {DROP_CACHES}"
        yield Problem("unowned_memory", problem, fix)
    budget = read_budget(situation)
    if situation.unified and budget and not budget.plain_fits:
        problem = (
            f"the GPU shares the host's RAM, and vLLM's default of {situation.asked_fraction:g} "
            "of it would be refused or would starve the host"
        )
        fix = f"start through vllm-up, or pass `--gpu-memory-utilization {budget.start:g}`"
        yield Problem("unified_memory", problem, fix)


def _shm(situation: Situation) -> Iterator[Problem]:
    shm, ranks = situation.machine.shm, max(1, len(situation.machine.gpus))
    # With one GPU the worker lives inside the engine core, and needs no queue.
    if shm is None or (ranks == 1 and not situation.on_cpu) or nccl_fits(situation, Plan(), ranks):
        return
    size = advised_gib(situation, ranks)
    workers = "vLLM's queues" if ranks == 1 else f"{ranks} GPUs together"
    problem = f"/dev/shm has {show_bytes(shm.free_bytes)} free, too little for {workers}"
    fix = shm_settings(size).replace("\n", "; ") + ". Until then the launcher works around it"
    yield Problem("shm", problem, fix)


def _disks(cache: Disk | None, state: Disk | None) -> Iterator[Problem]:
    if cache and not cache.writable:
        problem = "the model cache is not writable, so no model can be downloaded"
        fix = "set HF_HOME to a folder that this user may write"
        yield Problem("cache_read_only", problem, fix)
    elif cache and cache.free_bytes < _LEAST_DISK_BYTES:
        problem = f"the model cache's disk has {show_bytes(cache.free_bytes)} free"
        yield Problem("cache_disk", problem, "free some space, or set HF_HOME to a larger disk")
    if state and not state.writable:
        problem = (
            f"{state.path} is not writable, so no start is remembered, and servers on one GPU do "
            "not take turns"
        )
        fix = "set VLLMUP_STATE_DIR to a folder that this user may write"
        yield Problem("state_read_only", problem, fix)

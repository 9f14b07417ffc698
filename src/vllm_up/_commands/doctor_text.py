"""What `doctor` shows a person."""

from collections.abc import Sequence

from vllm_up._commands.table import Row, table, wrapped
from vllm_up._machine.readings import Gpu, Problem
from vllm_up._machine.vendors.nvidia import NVIDIA
from vllm_up._policy.advice import describe_holders
from vllm_up._situation import Situation
from vllm_up._store.snapshot import Snapshot
from vllm_up._units import show_bytes


def describe_machine(snapshot: Snapshot, problems: Sequence[Problem], situation: Situation) -> str:
    machine, disk = snapshot.machine, snapshot.cache_disk
    ram, cgroup, shm = machine.ram, machine.cgroup, machine.shm
    gpus = [(f"GPU {index}", _gpu(gpu)) for index, gpu in enumerate(machine.gpus)]
    no_gpu = "not used: this vLLM runs on the CPU" if situation.on_cpu else "none found"
    limit = "no memory limit"
    if cgroup:
        limit = _free(cgroup.headroom_bytes, cgroup.limit_bytes) + " under its limit"
    cache = f"{_free(disk.free_bytes, disk.total_bytes)} at {disk.path}" if disk else "unknown"
    rows: list[Row] = [
        *_versions(snapshot, situation),
        *(gpus or [("GPU", [no_gpu])]),
        ("RAM", [_free(ram.available_bytes, ram.total_bytes) if ram else "unknown"]),
        ("cgroup", [limit]),
        ("/dev/shm", [_free(shm.free_bytes, shm.total_bytes) if shm else "no known limit"]),
        ("cache", [cache]),
    ]
    findings = [
        table([("problem", wrapped(found.problem)), ("fix", wrapped(found.fix))])
        for found in problems
    ]
    return "\n\n".join([table(rows), *(findings or ["No problems found."])])


def _versions(snapshot: Snapshot, situation: Situation) -> list[Row]:
    if (engine := snapshot.engine) is None:
        return [("vLLM", ["not found"])]
    nccl = [".".join(map(str, engine.nccl)) if engine.nccl else "not found"]
    return [
        ("vLLM", [f"{engine.version or 'unknown version'} ({' '.join(snapshot.program)})"]),
        ("torch", [engine.torch or "not found"]),
        # Other vendors' counterparts come with their toolkits, not as packages.
        ("NCCL", nccl if situation.vendor is NVIDIA else []),
    ]


def _gpu(gpu: Gpu) -> list[str]:
    memory = "memory unknown"
    if gpu.integrated:
        memory = "unified memory: it shares the RAM below"
    elif gpu.total_bytes and gpu.free_bytes is not None:
        memory = _free(gpu.free_bytes, gpu.total_bytes)
    capability = " (compute capability {}.{})".format(*gpu.capability) if gpu.capability else ""
    holders = wrapped(f"held by {describe_holders(gpu)}") if gpu.holders else []
    return [f"{gpu.name}{capability}, {memory}", *holders]


def _free(free_bytes: int, total_bytes: int) -> str:
    return f"{show_bytes(free_bytes)} of {show_bytes(total_bytes)} free"

"""What `doctor` shows a person."""

from collections.abc import Sequence

from vllm_up._machine.readings import Gpu
from vllm_up._policy.checkup import Problem, on_rocm, who_holds
from vllm_up._report.table import Row, table, wrapped
from vllm_up._state.snapshot import Snapshot
from vllm_up._units import show_bytes


def describe_machine(snapshot: Snapshot, problems: Sequence[Problem], *, on_cpu: bool) -> str:
    machine, disk = snapshot.machine, snapshot.cache_disk
    ram, cgroup, shm = machine.ram, machine.cgroup, machine.shm
    gpus = [(f"GPU {index}", _gpu(gpu)) for index, gpu in enumerate(machine.gpus)]
    no_gpu = "not used: this vLLM runs on the CPU" if on_cpu else "none found"
    limit = "no memory limit"
    if cgroup:
        limit = (
            f"{show_bytes(cgroup.headroom_bytes)} left of a {show_bytes(cgroup.limit_bytes)} limit"
        )
    rows: list[Row] = [
        *_versions(snapshot),
        *(gpus or [("GPU", [no_gpu])]),
        ("RAM", [_free(ram.available_bytes, ram.total_bytes) if ram else "unknown"]),
        ("cgroup", [limit]),
        ("/dev/shm", [_free(shm.free_bytes, shm.total_bytes) if shm else "no known limit"]),
        (
            "cache",
            [f"{_free(disk.free_bytes, disk.total_bytes)} at {disk.path}" if disk else "unknown"],
        ),
    ]
    findings = [
        table([("problem", wrapped(found.problem)), ("fix", wrapped(found.fix))])
        for found in problems
    ]
    return "\n\n".join([table(rows), *(findings or ["No problems found."])])


def _versions(snapshot: Snapshot) -> list[Row]:
    if (engine := snapshot.engine) is None:
        return [("vLLM", ["not found"])]
    nccl = [".".join(map(str, engine.nccl)) if engine.nccl else "not found"]
    return [
        ("vLLM", [f"{engine.version or 'unknown version'} ({' '.join(snapshot.program)})"]),
        ("torch", [engine.torch or "not found"]),
        # AMD's counterpart comes with ROCm, not as a package.
        ("NCCL", [] if on_rocm(snapshot.machine, engine) else nccl),
    ]


def _gpu(gpu: Gpu) -> list[str]:
    memory = "memory unknown"
    if gpu.integrated:
        memory = "unified memory: it shares the RAM below"
    elif gpu.total_bytes and gpu.free_bytes is not None:
        memory = _free(gpu.free_bytes, gpu.total_bytes)
    capability = " (compute capability {}.{})".format(*gpu.capability) if gpu.capability else ""
    holders = wrapped(f"held by {who_holds(gpu)}") if gpu.holders else []
    return [f"{gpu.name}{capability}, {memory}", *holders]


def _free(free_bytes: int, total_bytes: int) -> str:
    return f"{show_bytes(free_bytes)} of {show_bytes(total_bytes)} free"

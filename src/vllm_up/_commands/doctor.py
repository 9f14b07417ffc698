"""`vllm-up doctor`: this machine as the launcher sees it, and what to fix."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

import click

from vllm_up import __version__
from vllm_up._commands.launcher import Context
from vllm_up._commands.table import Row, table, wrapped
from vllm_up._engine.locate import find_program, read_engine
from vllm_up._engine.release import Engine
from vllm_up._errors import EngineMissingError, UsageError
from vllm_up._machine.host import DROP_CACHES, Disk, read_disk
from vllm_up._machine.model_files import model_problems
from vllm_up._machine.packages import package_problems
from vllm_up._machine.readings import Gpu, Machine, Problem
from vllm_up._machine.vendors.nvidia import NVIDIA
from vllm_up._memory.budget import read_budget
from vllm_up._memory.floor import unowned_bytes
from vllm_up._memory.placement import emptier_gpus
from vllm_up._memory.shm_need import advised_gib, nccl_fits
from vllm_up._policy.advice.memory import describe_holders, shrink_servers
from vllm_up._policy.advice.ranks import shm_settings
from vllm_up._request.folders import cached_models, config_folder, hub_cache, state_folder
from vllm_up._request.options import Options, read_options
from vllm_up._request.request import Request
from vllm_up._serve.observe import observe
from vllm_up._situation import Plan, Situation
from vllm_up._store.snapshot import VARIABLES, Snapshot, snapshot_as_json
from vllm_up._store.stored import from_json, pick, to_json
from vllm_up._units import GIB, show_bytes

# vLLM's default fraction has been 0.9 or more, so a GPU with less than that free is refused.
_BUSY_SHARE = 0.9
# The server, the engine core and a worker each import torch: 3 GiB together on the CPU backend.
_LEAST_HEADROOM_BYTES = 4 * GIB
# A model of 8 billion parameters is a download of 15 GiB.
_LEAST_DISK_BYTES = 20 * GIB


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a snapshot for plan --machine.")
@click.argument("model", required=False)
@click.pass_obj
def command(context: Context, as_json: bool, model: str | None) -> None:
    """Show the GPUs, memory, /dev/shm, packages and cache disk, and the fix for each problem.

    The files of MODEL are checked too, or else those of the models in the cache.
    """
    env, reporter = context.env, context.reporter
    options = Options(state_dir=read_options(context.given, env).state_dir)
    if sys.platform != "linux":
        raise UsageError("only Linux can be measured; run doctor on the machine that has vLLM")
    request = Request(options, env, model=model)
    folder = config_folder(request)
    if model and not (folder and os.path.lexists(folder)):
        raise UsageError(f"{model!r} is neither a folder nor a model in the cache")
    try:
        program = find_program(env)
    except EngineMissingError:
        program = ()
    engine = read_engine(program, env) if program else None
    situation = observe(request, engine or Engine())
    if as_json:
        # A snapshot is passed around, so its problems too name no user and no command.
        situation = replace(situation, machine=_as_stored(situation.machine))
    variables = {name: env[name] for name in VARIABLES if name in env}
    cache, state = read_disk(hub_cache(env)), read_disk(state_folder(request))
    seen = Snapshot(situation.machine, engine, program, variables, cache, state)
    problems = find_problems(situation, cache, state, has_vllm=engine is not None)
    problems += package_problems(situation.engine, situation.machine)
    for each in [model] if model else cached_models(env):
        problems += model_problems(replace(request, model=each))
    if as_json:
        listed = [pick(problem, "name", "problem", "fix") for problem in problems]
        reporter.show({**snapshot_as_json(seen), "problems": listed}, indent=2)
    else:
        reporter.show(_describe_machine(seen, problems, situation))


def _as_stored(machine: Machine) -> Machine:
    return replace(machine, gpus=tuple(from_json(Gpu, to_json(gpu)) for gpu in machine.gpus))


def find_problems(
    situation: Situation, cache: Disk | None, state: Disk | None, *, has_vllm: bool
) -> list[Problem]:
    """What is wrong with a machine before any model is named, each thing with its fix."""
    return [
        *_engine_problems(situation, has_vllm=has_vllm),
        *_gpu_problems(situation),
        *_memory_problems(situation),
        *_shm_problems(situation),
        *_disk_problems(cache, state),
    ]


def _engine_problems(situation: Situation, *, has_vllm: bool) -> Iterator[Problem]:
    if not has_vllm:
        fix = "activate vLLM's environment, or run this inside vLLM's image"
        yield Problem("no_vllm", "vLLM was not found", fix)
    elif situation.engine.version is None:
        problem = "vLLM's version could not be read, so only flags that all releases have are used"
        yield Problem("vllm_version", problem, "put the `bin` of vLLM's environment first on PATH")
    if (situation.engine.torch or "").endswith("+cpu") and not situation.on_cpu:
        fix = "install the torch that vLLM requires, or set VLLM_TARGET_DEVICE=cpu if that is meant"
        yield Problem("cpu_torch", "this build of torch cannot use a GPU", fix)


def _gpu_problems(situation: Situation) -> Iterator[Problem]:
    machine, tool = situation.machine, situation.vendor.tool
    for warning in machine.warnings:
        if situation.on_cpu or machine.gpus:
            yield Problem("probe", warning, f"compare with `{tool}` and `free` on the host")
    if not situation.on_cpu and not machine.gpus:
        fix = f"check `{tool}` and {situation.vendor.advice}"
        yield Problem("no_gpu", "; ".join(machine.warnings) or "no GPU was found", fix)
    for index, gpu in enumerate(machine.gpus):
        if used := _busy_bytes(gpu):
            problem = f"GPU {index} has {show_bytes(used)} in use by others"
            yield Problem("gpu_busy", problem, _ways_past_neighbours(situation, index))
    if any(gpu.capability and gpu.capability < (8, 0) for gpu in machine.gpus):
        fix = "pass `--dtype float16`, or permit it with `--up-allow float16`"
        yield Problem("no_bfloat16", "a GPU is too old for bfloat16, which most models use", fix)
    if machine.peer_access is False:
        problem = "GPUs 0 and 1 cannot read each other's memory, so tensor parallelism is slower"
        fix = "use GPUs that `nvidia-smi topo -p2p r` shows as OK, or --pipeline-parallel-size"
        yield Problem("no_p2p", problem, fix)


def _busy_bytes(gpu: Gpu) -> int:
    """What others hold of a GPU, if that is enough to matter."""
    total, free = gpu.total_bytes, gpu.free_bytes
    return total - free if total and free is not None and free < total * _BUSY_SHARE else 0


def _ways_past_neighbours(situation: Situation, index: int) -> str:
    """What to do about a busy GPU. Another GPU comes first, since that costs nobody anything."""
    gpu, ways = situation.machine.gpus[index], []
    other = emptier_gpus(situation)
    if not _busy_bytes(situation.machine.gpus[0]):
        ways.append("leave it: a server on one GPU takes GPU 0, which is idle")
    elif other and (index == 0 or not _busy_bytes(other.situation.gpus[0])):
        ways.append(other.advice)
    ways += shrink_servers(gpu)
    who = describe_holders(gpu) or f"what holds it (see `{situation.vendor.tool}` on the host)"
    ways.append(f"stop {who}, or accept a smaller cache: the launcher fits vLLM into the rest")
    return ". Or ".join(ways)


def _memory_problems(situation: Situation) -> Iterator[Problem]:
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


def _shm_problems(situation: Situation) -> Iterator[Problem]:
    shm, ranks = situation.machine.shm, max(1, len(situation.machine.gpus))
    # With one GPU the worker lives inside the engine core, and needs no queue.
    if shm is None or (ranks == 1 and not situation.on_cpu) or nccl_fits(situation, Plan(), ranks):
        return
    size = advised_gib(situation, ranks)
    workers = "vLLM's queues" if ranks == 1 else f"{ranks} GPUs together"
    problem = f"/dev/shm has {show_bytes(shm.free_bytes)} free, too little for {workers}"
    fix = shm_settings(size).replace("\n", "; ") + ". Until then the launcher works around it"
    yield Problem("shm", problem, fix)


def _disk_problems(cache: Disk | None, state: Disk | None) -> Iterator[Problem]:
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


def _describe_machine(snapshot: Snapshot, problems: Sequence[Problem], situation: Situation) -> str:
    machine, disk = snapshot.machine, snapshot.cache_disk
    ram, cgroup, shm = machine.ram, machine.cgroup, machine.shm
    gpus = [(f"GPU {index}", _describe_gpu(gpu)) for index, gpu in enumerate(machine.gpus)]
    no_gpu = "not used: this vLLM runs on the CPU" if situation.on_cpu else "none found"
    limit = "no memory limit"
    if cgroup:
        limit = _free(cgroup.headroom_bytes, cgroup.limit_bytes) + " under its limit"
    cache = f"{_free(disk.free_bytes, disk.total_bytes)} at {disk.path}" if disk else "unknown"
    rows: list[Row] = [
        ("vllm-up", [__version__]),
        *_version_rows(snapshot, situation),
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


def _version_rows(snapshot: Snapshot, situation: Situation) -> list[Row]:
    if (engine := snapshot.engine) is None:
        return [("vLLM", ["not found"])]
    nccl = [".".join(map(str, engine.nccl)) if engine.nccl else "not found"]
    return [
        ("vLLM", [f"{engine.version or 'unknown version'} ({' '.join(snapshot.program)})"]),
        ("torch", [engine.torch or "not found"]),
        # Other vendors' counterparts come with their toolkits, not as packages.
        ("NCCL", nccl if situation.vendor is NVIDIA else []),
    ]


def _describe_gpu(gpu: Gpu) -> list[str]:
    memory = "memory unknown"
    if gpu.integrated:
        memory = "unified memory: it shares the RAM below"
    elif gpu.total_bytes and gpu.free_bytes is not None:
        memory = _free(gpu.free_bytes, gpu.total_bytes)
    capability = " (compute capability {}.{})".format(*gpu.capability) if gpu.capability else ""
    holders = wrapped(f"held by {who}") if (who := describe_holders(gpu)) else []
    return [f"{gpu.name}{capability}, {memory}", *holders]


def _free(free_bytes: int, total_bytes: int) -> str:
    return f"{show_bytes(free_bytes)} of {show_bytes(total_bytes)} free"

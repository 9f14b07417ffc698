"""Reads all that a launch rests on: the line, vLLM's installation, the machine and the model."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from vllm_up._engine.locate import find_program, read_engine
from vllm_up._engine.release import Engine
from vllm_up._machine.checkpoint import Checkpoint, UnknownError
from vllm_up._machine.measure import measure
from vllm_up._machine.model_files import is_whole_in_cache, model_problems, read_local
from vllm_up._machine.readings import Machine, Problem
from vllm_up._memory.budget import pools
from vllm_up._policy.actions import Inspected
from vllm_up._policy.warnings import start_warnings
from vllm_up._process.private_shm import is_replaceable
from vllm_up._request.folders import config_folder
from vllm_up._request.invocation import Invocation
from vllm_up._request.options import Options
from vllm_up._request.request import Request, read_request
from vllm_up._serve import events
from vllm_up._serve.neighbours import with_names
from vllm_up._serve.reporter import Reporter
from vllm_up._situation.situation import Situation, runs_on_cpu
from vllm_up._store.key import gpu_places, model_digest


def read_line(
    line: Invocation, options: Options, env: Mapping[str, str], reporter: Reporter
) -> Request:
    if any(word.startswith("--config=") for word in line.args):
        reporter.warn("vLLM ignores --config=FILE; write it as --config FILE")
    request = read_request(line.args, options, env)
    return replace(request, program=line.program or request.program)


def observe_line(program: Sequence[str], request: Request, reporter: Reporter) -> Situation:
    request = replace(request, program=tuple(program) or find_program(request.env))
    engine = read_engine(request.program, request.env)
    if engine.version is None:
        reporter.warn("vLLM's version could not be read, so only flags that all have are used")
    return observe(request, engine)


def observe(request: Request, engine: Engine) -> Situation:
    on_gpus, ids = not runs_on_cpu(request, engine), request.text("--device-ids")
    machine = measure(request.env, gpus=on_gpus, device_ids=ids, build=engine.version or "")
    shm = machine.shm and replace(machine.shm, replaceable=is_replaceable())
    gpus = with_names(machine.gpus, request)
    return Situation(request, replace(machine, gpus=gpus, shm=shm), engine)


def local_checkpoint(situation: Situation) -> Checkpoint | None:
    """Without a config on this machine, this costs nothing."""
    folder = config_folder(situation.request)
    if not (folder and os.path.lexists(folder / "config.json") and pools(situation)):
        return None
    try:
        return read_local(situation.request)
    except (UnknownError, ValueError):
        return None


class HostProbes:
    """The probes of the machine that the launcher runs on."""

    observe = staticmethod(observe)
    places = staticmethod(gpu_places)
    model_digest = staticmethod(model_digest)
    checkpoint = staticmethod(local_checkpoint)

    def measure(self, situation: Situation) -> Machine:
        """The memory alone. /dev/shm may hold the engine's own queues by now."""
        old, request = situation.machine, situation.request
        # Unified memory is read without the driver, whose start there takes time and memory.
        on_gpus, ids = not situation.on_cpu and not situation.unified, request.text("--device-ids")
        new = measure(
            request.env, gpus=on_gpus, device_ids=ids, build=situation.engine.version or ""
        )
        gpus = with_names(new.gpus if len(new.gpus) == len(old.gpus) else old.gpus, request)
        return replace(old, gpus=gpus, ram=new.ram, nodes=new.nodes, cgroup=new.cgroup)

    def inspect(self, situation: Situation) -> Inspected:
        from vllm_up._machine.packages import package_problems

        request = situation.request
        problems = (
            *model_problems(request),
            *package_problems(situation.engine, situation.machine),
        )
        return Inspected(problems, is_whole_in_cache(request))

    def find_problems(self, situation: Situation) -> Iterator[Problem]:
        # Only now, so that vLLM's start does not wait for these imports.
        from vllm_up._serve.line_check import find_problems

        return find_problems(situation)


def report_situation(situation: Situation, reporter: Reporter) -> None:
    for warning in situation.machine.warnings:
        reporter.warn(warning)
    reporter.emit(events.measured(situation))
    for warning in start_warnings(situation):
        reporter.warn(warning)

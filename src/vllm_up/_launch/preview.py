"""`vllm-up plan`: the first attempt of a line and a forecast, with nothing started."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace

from vllm_up._engine.features import SERVE_TAKES_MODEL_FLAG
from vllm_up._engine.locate import past_shim
from vllm_up._engine.release import Engine
from vllm_up._errors import EngineMissingError, UsageError
from vllm_up._forecast.fields import UnknownError
from vllm_up._forecast.forecast import Forecast, Need
from vllm_up._forecast.hub import find_checkpoint
from vllm_up._launch.observe import local_checkpoint, observe, observe_line
from vllm_up._launch.record_file import RecordFile
from vllm_up._machine.readings import Machine
from vllm_up._policy.events import Began
from vllm_up._policy.launch import Launch, step
from vllm_up._policy.preview import Preview, preview_of
from vllm_up._policy.recall import Recalled
from vllm_up._report.preview import preview_as_json, preview_as_text
from vllm_up._report.reporter import Reporter, printable
from vllm_up._request.invocation import Invocation
from vllm_up._request.levers import KEEPABLE
from vllm_up._request.options import Options, is_disabled
from vllm_up._request.request import Request
from vllm_up._situation.plan import Plan
from vllm_up._situation.situation import Situation
from vllm_up._state.snapshot import read_snapshot

_PLAIN_PROGRAM = ("vllm", "serve")


def show_preview(
    line: Invocation, request: Request, snapshot: str | None, reporter: Reporter, *, as_json: bool
) -> None:
    preview = _preview(line, request, snapshot, reporter)
    if as_json:
        reporter.print(json.dumps(reporter.masked(preview_as_json(preview))))
    else:
        reporter.print(printable(reporter.masked(preview_as_text(preview))))


def _preview(
    line: Invocation, request: Request, snapshot: str | None, reporter: Reporter
) -> Preview:
    if disabled := is_disabled(request.env):
        request = replace(request, options=Options(keep=frozenset(KEEPABLE), reserve_bytes=0))
    if snapshot is None:
        line, situation = _here(line, request, reporter)
    else:
        line, situation = _elsewhere(snapshot, line, request, reporter)
    for warning in situation.machine.warnings:
        reporter.warn(warning)
    plan, recalled = Plan(), None
    if not disabled:
        # What this machine remembers says nothing of another.
        if snapshot:
            began = Began(checkpoint=local_checkpoint(situation))
        else:
            began = RecordFile(line.args, situation, reporter).began()
        # Its warnings are for a start. Here the forecast says the same in full.
        launch, actions = step(Launch(situation), began)
        plan, recalled = launch.plan, next((a for a in actions if isinstance(a, Recalled)), None)
    argv = reporter.masked(line.command(plan.flags))
    shown = Preview(situation, argv, plan, recalled, Forecast(Need()))
    try:
        return preview_of(shown, find_checkpoint(request))
    except UnknownError as error:
        return replace(shown, forecast=Forecast(Need(notes=(f"no forecast: {error}",))))


def _here(line: Invocation, request: Request, reporter: Reporter) -> tuple[Invocation, Situation]:
    if sys.platform != "linux":
        reporter.warn("only Linux can be measured; plan for another machine with --machine FILE")
        return _run_by(line, (), Situation(request, Machine(), Engine()))
    try:
        found = replace(line, program=past_shim(line.program, request.env))
        return observe_line(found, request, reporter)
    except EngineMissingError:
        reporter.warn("vLLM was not found, so the plan is for a vLLM of unknown version")
        return _run_by(line, (), observe(request, Engine()))


def _elsewhere(
    name: str, line: Invocation, request: Request, reporter: Reporter
) -> tuple[Invocation, Situation]:
    snapshot = read_snapshot(name)
    if snapshot.engine is None or snapshot.engine.version is None:
        reporter.warn("the snapshot names no vLLM, so the plan is for one of unknown version")
    # A laptop's own vLLM may be for the CPU.
    env = {key: value for key, value in request.env.items() if key != "VLLM_TARGET_DEVICE"}
    request = replace(request, env={**snapshot.env, **env})
    machine = snapshot.machine
    if chosen := request.text("--device-ids"):
        known = {str(index): gpu for index, gpu in enumerate(machine.gpus)}
        known |= {gpu.uuid: gpu for gpu in machine.gpus if gpu.uuid}
        names = [part.strip() for part in chosen.split(",")]
        if not all(part in known for part in names):
            raise UsageError(f"--device-ids names a GPU that snapshot {name!r} does not have")
        machine = replace(machine, gpus=tuple(known[part] for part in names))
    situation = Situation(request, machine, snapshot.engine or Engine())
    return _run_by(line, snapshot.program, situation)


def _run_by(
    line: Invocation, usual: Sequence[str], there: Situation
) -> tuple[Invocation, Situation]:
    program = line.program or usual or _PLAIN_PROGRAM
    return line.run_by(program, takes_model_flag=there.engine.has(SERVE_TAKES_MODEL_FLAG)), there

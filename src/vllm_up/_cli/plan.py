"""`vllm-up plan`: the first attempt of a line and a forecast, with nothing started."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from vllm_up._cli.observe import observe
from vllm_up._cli.prepare import Line, observe_line, read_words
from vllm_up._cli.remember import Memory
from vllm_up._engine.locate import past_shim
from vllm_up._engine.release import Engine
from vllm_up._errors import EngineMissingError, UsageError
from vllm_up._forecast.advise import advise
from vllm_up._forecast.alternatives import alternatives
from vllm_up._forecast.checkpoint import Checkpoint
from vllm_up._forecast.fields import UnknownError
from vllm_up._forecast.forecast import Forecast, Need, forecast, read_need
from vllm_up._forecast.hub import read_hub
from vllm_up._forecast.local import read_local
from vllm_up._forecast.place import names_repository
from vllm_up._machine.readings import Machine
from vllm_up._policy.first import first_plan
from vllm_up._policy.plan import Plan
from vllm_up._policy.recall import Recalled
from vllm_up._policy.situation import Situation
from vllm_up._report.outlook import Outlook, outlook_as_json, outlook_as_text
from vllm_up._report.output import Outputs
from vllm_up._report.reporter import Reporter, printable
from vllm_up._request.command import flag_words, place_model
from vllm_up._request.grammar import UTILIZATION, scan
from vllm_up._request.invocation import Invocation, read_invocation
from vllm_up._request.options import (
    LEVERS,
    GivenOptions,
    Options,
    is_disabled,
    read_options,
    split_options,
)
from vllm_up._request.request import Request
from vllm_up._state.snapshot import read_snapshot

HELP = """\
Usage: vllm-up plan [--json] [--machine FILE] [serve] MODEL [vLLM's flags] [--up-... options]

  Show the first attempt for a line, and forecast whether the model fits. Nothing is started, and
  no weights are downloaded. The line may be written in any way that vllm-up takes it.

    vllm-up plan Qwen/Qwen3-8B --max-model-len 32k
    vllm-up plan --machine server.json vllm serve Qwen/Qwen3-32B -tp 2

Options:
  --json          Print one JSON object.
  --machine FILE  Plan for the machine on which `vllm-up doctor --json > FILE` was run.
  -h, --help      Show this message and exit."""
_PLAIN_PROGRAM = ("vllm", "serve")


@dataclass(frozen=True)
class _Words:
    line: tuple[str, ...]
    as_json: bool
    machine_file: str | None


def show_plan(
    words: Sequence[str],
    leading: GivenOptions,
    env: Mapping[str, str],
    outputs: Outputs,
    reporter: Reporter,
) -> int:
    among, rest = split_options(words)
    own = _take_own(rest)
    if any(use.flag == "--help" for use in scan(own.line)):
        outputs.distinct[0].write_lines(HELP)
        return 0
    options = read_options(leading + among, env)
    reporter.log_format = options.log_format
    invocation = read_invocation(own.line[1:] if own.line[:1] == ("--",) else own.line)
    if invocation is None or not own.line:
        raise UsageError("plan needs a line that serves a model. See `vllm-up plan --help`.")
    if disabled := is_disabled(env):
        options = Options(keep=frozenset(LEVERS), reserve_bytes=0)
    request = read_words(invocation.args, options, env, reporter)
    if own.machine_file is None:
        line = _here(invocation, request, reporter)
    else:
        line = _elsewhere(own.machine_file, invocation, request, reporter)
    for warning in line.situation.machine.warnings:
        reporter.warn(warning)
    plan, recalled = Plan(), None
    if not disabled:
        # What this machine remembers says nothing of another.
        recalled = None if own.machine_file else Memory(line, reporter).recall()
        # Its warnings are for a start. Here the forecast says the same in full.
        plan = recalled.plan if recalled else advise(line.situation, first_plan(line.situation))[0]
    outlook = _outlook(line.situation, plan, reporter.masked(line.command(plan)), recalled)
    if own.as_json:
        text = json.dumps(reporter.masked(outlook_as_json(outlook)))
    else:
        text = printable(reporter.masked(outlook_as_text(outlook)))
    reporter.flush()
    outputs.distinct[0].write_lines(text)
    return 0


def _take_own(words: Sequence[str]) -> _Words:
    """vLLM has no flags of these names, so they may stand anywhere in the line."""
    line, as_json, machine_file = [], False, None
    rest = iter(words)
    for word in rest:
        flag, equals, attached = word.partition("=")
        if word == "--json":
            as_json = True
        elif flag == "--machine":
            machine_file = attached if equals else next(rest, "")
            if not machine_file or machine_file.startswith("--"):
                raise UsageError("--machine needs the file that `vllm-up doctor --json` printed")
        else:
            line.append(word)
    return _Words(tuple(line), as_json, machine_file)


def _here(invocation: Invocation, request: Request, reporter: Reporter) -> Line:
    if sys.platform != "linux":
        reporter.warn("only Linux can be measured; plan for another machine with --machine FILE")
        return _line(invocation, _PLAIN_PROGRAM, Situation(request, Machine(), Engine()))
    try:
        program = past_shim(invocation.program, request.env)
        return observe_line(program, invocation.args, request, reporter)
    except EngineMissingError:
        reporter.warn("vLLM was not found, so the plan is for a vLLM of unknown version")
        return _line(invocation, _PLAIN_PROGRAM, observe(request, Engine()))


def _elsewhere(name: str, invocation: Invocation, request: Request, reporter: Reporter) -> Line:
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
    return _line(invocation, snapshot.program or _PLAIN_PROGRAM, situation)


def _line(invocation: Invocation, usual_program: Sequence[str], situation: Situation) -> Line:
    program = invocation.program or usual_program
    takes_flag = situation.engine.release > (0, 11, 0)
    args = place_model(program, invocation.args, serve_takes_model_flag=takes_flag)
    return Line(program, args, situation)


def _outlook(
    situation: Situation, plan: Plan, argv: Sequence[str], recalled: Recalled | None
) -> Outlook:
    if recalled:
        situation = _as_remembered(situation, plan)
    try:
        checkpoint = _find_checkpoint(situation.request)
    except UnknownError as error:
        nothing = Forecast(Need(notes=(f"no forecast: {error}",)))
        return Outlook(situation, argv, plan, recalled, nothing)
    need = read_need(situation, checkpoint)
    found = forecast(situation, plan, need)
    first = float(plan.flags.get(UTILIZATION, situation.asked_fraction))
    return Outlook(
        situation,
        argv,
        plan,
        recalled,
        found,
        checkpoint.source,
        alternatives(situation, checkpoint, found),
        needs_retry=not forecast(situation, plan, need, first).fits,
    )


def _as_remembered(situation: Situation, plan: Plan) -> Situation:
    """The forecast is for the command shown. It reads the fraction and `auto` from the plan."""
    cures = {
        flag: value for flag, value in plan.flags.items() if flag != UTILIZATION and value != "auto"
    }
    uses = (*situation.request.uses, *scan(flag_words(cures)))
    return replace(situation, request=replace(situation.request, uses=uses))


def _find_checkpoint(request: Request) -> Checkpoint:
    local = read_local(request)
    if local and (local.file_bytes or not names_repository(request.model or "")):
        return local
    try:
        return read_hub(request)
    except UnknownError:
        # A download that was cut short has at least left the config.
        if local is None:
            raise
        return local

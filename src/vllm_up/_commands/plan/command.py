"""Reads the line, the machine and the model that `plan` is asked about."""

import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import click

from vllm_up._commands.container import container_env
from vllm_up._commands.launcher import JSON_OPTION, Context
from vllm_up._commands.plan.output import (
    offers_as_json,
    offers_as_text,
    preview_as_json,
    preview_as_text,
)
from vllm_up._commands.plan.preview import Preview, compare_machines, with_forecast
from vllm_up._containers.line import read_run_line
from vllm_up._engine.features import NEWEST_RELEASE
from vllm_up._engine.flags import describe_flag, refused_flags
from vllm_up._engine.locate import past_shim
from vllm_up._engine.release import Engine, describe_engine
from vllm_up._errors import EngineMissingError, UsageError
from vllm_up._machine.catalogue import CARDS, find_machine
from vllm_up._machine.checkpoint import Checkpoint, UnknownError
from vllm_up._machine.readings import Machine
from vllm_up._memory.forecast.forecast import Forecast, Need
from vllm_up._memory.forecast.hub import find_checkpoint
from vllm_up._memory.forecast.weights import ESTIMATE_NOTE, with_estimated_weights
from vllm_up._memory.placement import on_permitted_gpus
from vllm_up._policy.actions import Began, Recalled
from vllm_up._policy.launch import begin
from vllm_up._policy.state import Launch
from vllm_up._request.grammar import asks_for_help, end_of_flags
from vllm_up._request.invocation import Invocation, find_server, read_invocation, split_variables
from vllm_up._request.levers import KEEPABLE
from vllm_up._request.options import Options, is_disabled, read_options
from vllm_up._request.request import Request
from vllm_up._serve.observe import HostProbes, local_checkpoint, observe, observe_line, read_line
from vllm_up._serve.record_file import RecordFile
from vllm_up._serve.reporter import Reporter
from vllm_up._situation import Plan, Situation
from vllm_up._store.snapshot import Snapshot, read_snapshot


class _TakesALine(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Doubles the first `--`: click drops one, and vLLM's line has to keep it."""
        end = end_of_flags(args)
        return super().parse_args(ctx, [*args[:end], "--", *args[end:]])


@click.command(
    cls=_TakesALine,
    context_settings={"ignore_unknown_options": True, "help_option_names": []},
)
@JSON_OPTION
@click.option(
    "--machine",
    metavar="NAME|all|FILE",
    help="A GPU such as h100 or 2xl4, all of them, or the output of `vllm-up doctor --json`.",
)
@click.argument("words", metavar="[serve] MODEL [vLLM's flags]", nargs=-1, type=click.UNPROCESSED)
@click.pass_obj
def command(context: Context, as_json: bool, machine: str | None, words: tuple[str, ...]) -> None:
    """Show the first attempt for a line, and forecast whether the model fits. Nothing is started,
    and no weights are downloaded. The line may be written in any way that vllm-up takes it.

    \b
      vllm-up plan Qwen/Qwen3-8B --max-model-len 32k
      vllm-up plan --machine all Qwen/Qwen3-32B
      vllm-up plan --machine server.json vllm serve Qwen/Qwen3-32B -tp 2
    """
    if asks_for_help(words):
        click.echo(click.get_current_context().get_help())
        return
    options = read_options(context.given, context.env)
    line, env = _read_any_line(words[1:] if words[:1] == ("--",) else words, context.env)
    if line is None or not words:
        raise click.UsageError("plan needs a line that serves a model.")
    request = read_line(line, options, env, context.reporter)
    _show_preview(line, request, machine, context.reporter.hiding(request.secrets), as_json=as_json)


def _read_any_line(
    words: Sequence[str], env: Mapping[str, str]
) -> tuple[Invocation | None, Mapping[str, str]]:
    """vLLM's own part of a line, behind variables, a wrapper or a container's words."""
    variables, words = split_variables(words)
    if run := read_run_line(words):
        variables, words = variables | container_env(run, env), run.args
        # The image's entrypoint is taken to be vLLM's server.
        words = words if find_server(words) is not None else ("serve", *words)
    if at := find_server(words):
        variables |= dict(word.split("=", 1) for word in words[:at] if re.match(r"\w+=", word))
    # The probes go by this process's own.
    os.environ.update({name: variables[name] for name in variables if "VISIBLE_DEVICES" in name})
    line = read_invocation(words[at:])
    return replace(line, program=()) if run and line else line, {**env, **variables}


def _show_preview(
    line: Invocation, request: Request, snapshot: str | None, reporter: Reporter, *, as_json: bool
) -> None:
    if disabled := is_disabled(request.env):
        request = replace(request, options=Options(keep=frozenset(KEEPABLE), reserve_bytes=0))
    if snapshot and snapshot.strip().lower() == "all" and not os.path.lexists(snapshot):
        _show_all(request, reporter, as_json=as_json)
        return
    if snapshot is None:
        situation = _situation_here(line.program, request, reporter)
    else:
        situation = _situation_elsewhere(snapshot, line.program, request, reporter)
    situation = on_permitted_gpus(situation)
    for warning in situation.machine.warnings:
        reporter.warn(warning)
    plan, recalled = Plan(), None
    if not disabled:
        plan, recalled = _first_attempt(situation, reporter, is_here=not snapshot)
    argv = reporter.masked(situation.command(plan))
    shown = Preview(situation, argv, plan, recalled, Forecast(Need()))
    try:
        checkpoint, notes = _checkpoint(request)
        shown = with_forecast(shown, checkpoint)
        need = replace(shown.forecast.need, notes=(*shown.forecast.need.notes, *notes))
        shown = replace(shown, forecast=replace(shown.forecast, need=need))
    except UnknownError as error:
        shown = replace(shown, forecast=Forecast(Need(notes=(f"no forecast: {error}",))))
    flags = refused_flags(situation.args, situation.engine)
    refusals = [describe_flag(flag, situation.engine) for flag in flags]
    shown = replace(shown, refusals=refusals)
    reporter.show(preview_as_json(shown) if as_json else preview_as_text(shown))


def _first_attempt(
    situation: Situation, reporter: Reporter, *, is_here: bool
) -> tuple[Plan, Recalled | None]:
    """The plan that a launch would begin with, and the earlier launch that it comes from."""
    # What this machine remembers says nothing of another.
    if is_here:
        began = RecordFile(situation, HostProbes(), time.time, reporter).began()
    else:
        began = Began(checkpoint=local_checkpoint(situation))
    # Its warnings are for a start. Here the forecast says the same in full.
    launch, actions = begin(Launch(situation, began=began))
    return launch.plan, next((action for action in actions if isinstance(action, Recalled)), None)


def _show_all(request: Request, reporter: Reporter, *, as_json: bool) -> None:
    try:
        checkpoint, notes = _checkpoint(request)
    except UnknownError as error:
        raise UsageError(f"the machines cannot be compared: {error}") from None
    situation = _situation_elsewhere(CARDS[0].name, (), request, reporter)
    offers = list(compare_machines(situation, checkpoint))
    notes = (*offers[-1].forecast.need.notes, *notes)
    model = request.model or ""
    reporter.show(
        offers_as_json(offers, notes) if as_json else offers_as_text(model, offers, notes)
    )


def _checkpoint(request: Request) -> tuple[Checkpoint, tuple[str, ...]]:
    """The model, and a note if the size of its weights had to be estimated."""
    found = find_checkpoint(request)
    estimated = with_estimated_weights(found) if found.file_bytes is None else None
    return (estimated, (ESTIMATE_NOTE,)) if estimated else (found, ())


def _read_machine(name: str) -> Snapshot:
    """The snapshot of that name, or else an idle GPU of the catalogue with the newest vLLM."""
    if os.path.lexists(name) or not re.fullmatch(r"[\w -]{2,}", name):
        return read_snapshot(name)
    if (machine := find_machine(name)) is None:
        names = ", ".join(card.name for card in CARDS)
        raise UsageError(
            f"--machine {name!r} is no file, and none of: all, {names}, or such as 2xl4"
        )
    newest = describe_engine(".".join(map(str, NEWEST_RELEASE)), None, lambda _name: None)
    return Snapshot(machine, newest)


def _situation_here(program: Sequence[str], request: Request, reporter: Reporter) -> Situation:
    if sys.platform != "linux":
        reporter.warn("only Linux can be measured; plan for another machine with --machine FILE")
        return Situation(request, Machine(), Engine())
    try:
        return observe_line(past_shim(program, request.env), request, reporter)
    except EngineMissingError:
        reporter.warn("vLLM was not found, so the plan is for a vLLM of unknown version")
        return observe(request, Engine())


def _situation_elsewhere(
    name: str, program: Sequence[str], request: Request, reporter: Reporter
) -> Situation:
    snapshot = _read_machine(name)
    if snapshot.engine is None or snapshot.engine.version is None:
        reporter.warn("the snapshot names no vLLM, so the plan is for one of unknown version")
    # A laptop's own vLLM may be for the CPU.
    env = {key: value for key, value in request.env.items() if key != "VLLM_TARGET_DEVICE"}
    program = tuple(program) or snapshot.program or request.program
    request = replace(request, env={**snapshot.env, **env}, program=program)
    machine = snapshot.machine
    if chosen := request.text("--device-ids"):
        known = {str(index): gpu for index, gpu in enumerate(machine.gpus)}
        known |= {gpu.uuid: gpu for gpu in machine.gpus if gpu.uuid}
        names = [part.strip() for part in chosen.split(",")]
        if not all(part in known for part in names):
            raise UsageError(f"--device-ids names a GPU that snapshot {name!r} does not have")
        machine = replace(machine, gpus=tuple(known[part] for part in names))
    return Situation(request, machine, snapshot.engine or Engine())

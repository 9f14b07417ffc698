"""The command's options, its two kinds of answer, and its exit code."""

import time
from dataclasses import replace

import click

from vllm_up._commands.launcher import JSON_OPTION, Context
from vllm_up._commands.plan import image
from vllm_up._commands.plan.alternatives import NODES, across_boards
from vllm_up._commands.plan.comparison import compare_machines, offers_as_json, offers_as_text
from vllm_up._commands.plan.output import preview_as_json, preview_as_text
from vllm_up._commands.plan.preview import Preview, with_forecast
from vllm_up._commands.plan.subject import (
    Subject,
    find_place,
    names_file,
    read_model,
    read_subject,
    wants_help,
)
from vllm_up._engine.flags import describe_flag, refused_flags
from vllm_up._errors import EXIT_FAILURE, EXIT_NO_FIT, EXIT_NO_RETRY, LauncherError
from vllm_up._machine.catalogue import CARDS
from vllm_up._machine.checkpoint import UnknownError
from vllm_up._memory.forecast.forecast import Forecast, Need
from vllm_up._memory.placement import on_permitted_gpus
from vllm_up._policy.actions import Began, Recalled
from vllm_up._policy.launch import begin
from vllm_up._policy.state import Launch
from vllm_up._request.grammar import end_of_flags
from vllm_up._serve.observe import HostProbes, local_checkpoint
from vllm_up._serve.record_file import RecordFile
from vllm_up._serve.reporter import Reporter
from vllm_up._situation import Plan, Situation

# By whether the line fits.
_EXIT_CODES = {True: 0, False: EXIT_NO_FIT, None: EXIT_FAILURE}


class _NoComparisonError(LauncherError):
    """The model cannot be read, which is no mistake in the options."""

    exit_code = EXIT_FAILURE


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
    help="A GPU such as h100, 2xl4 or 24G, all of them, or the output of `vllm-up doctor --json`.",
)
@click.option(
    "--check",
    is_flag=True,
    help="Exit with 75 if the line does not fit, 78 if vLLM refuses it, 1 if that is unknown.",
)
@click.option(image.OPTION, "in_image", is_flag=True, hidden=True)
@click.argument("words", metavar="[serve] MODEL [vLLM's flags]", nargs=-1, type=click.UNPROCESSED)
@click.pass_obj
def command(
    context: Context,
    as_json: bool,
    machine: str | None,
    check: bool,
    in_image: bool,
    words: tuple[str, ...],
) -> int:
    """Show the first attempt for a line, and forecast whether the model fits. No server is started,
    and no weights are downloaded. The line may be written in any way that vllm-up takes it.

    \b
      vllm-up plan Qwen/Qwen3-8B --max-model-len 32k --up-requests 4
      vllm-up plan --machine all Qwen/Qwen3-32B
      vllm-up plan --check --machine server.json vllm serve Qwen/Qwen3-32B -tp 2
      vllm-up plan docker run --gpus all -v /srv/models:/models vllm/vllm-openai /models/qwen
    """
    words = words[1:] if words[:1] == ("--",) else words
    if wants_help(words):
        click.echo(click.get_current_context().get_help())
        return 0
    if in_image:
        click.echo(image.answer(context.env))
        return 0
    subject = read_subject(words, context)
    if subject is None:
        raise click.UsageError("plan needs a line that serves a model.")
    if machine and machine.strip().lower() == "all" and not names_file(machine):
        code = _show_all(subject, as_json=as_json)
    else:
        # What is remembered may have cut the context, and the check is of the line as typed.
        shown = _preview(subject, machine, may_recall=not check)
        subject.reporter.show(preview_as_json(shown) if as_json else preview_as_text(shown))
        code = EXIT_NO_RETRY if shown.refusals else _EXIT_CODES[shown.forecast.fits]
    return code if check else 0


def _preview(subject: Subject, machine: str | None, *, may_recall: bool) -> Preview:
    place, reporter = find_place(subject, machine), subject.reporter
    typed = on_permitted_gpus(place.situation)
    situation = across_boards(typed, place.boards)
    for warning in situation.machine.warnings:
        reporter.warn(warning)
    plan, recalled = Plan(), None
    if not subject.untouched_by:
        recalls = place.is_here and may_recall
        plan, recalled = _first_attempt(situation, reporter, recalls=recalls)
    flags = refused_flags(situation.args, situation.engine)
    shown = Preview(
        situation,
        reporter.masked(situation.command(plan)),
        replace(plan, changes=(*place.changes, *plan.changes)),
        recalled,
        Forecast(Need()),
        refusals=[describe_flag(flag, situation.engine) for flag in flags],
        image=subject.container.line.image if subject.container else None,
    )
    try:
        checkpoint, notes = read_model(subject)
        shown = with_forecast(shown, checkpoint, place.boards).noting(*notes, _untouched(subject))
    except UnknownError as error:
        return shown.noting(f"no forecast: {error}", _untouched(subject))
    if (nodes := situation.request.nodes) != typed.request.nodes:
        how = f"{NODES} {nodes}, --node-rank and --master-addr"
        return shown.noting(f"this is each of {nodes} machines; the line needs {how}, or Ray")
    return shown


def _untouched(subject: Subject) -> str | None:
    """A note on a line that the launcher is told to leave as it is."""
    if not subject.untouched_by:
        return None
    has_no_gpu = subject.container and subject.container.gets_no_gpu
    lack = ", and gives its container no GPU" if has_no_gpu else ""
    return f"with {subject.untouched_by} the line runs untouched{lack}"


def _first_attempt(
    situation: Situation, reporter: Reporter, *, recalls: bool
) -> tuple[Plan, Recalled | None]:
    """The plan that a launch would begin with, and the earlier launch that it comes from."""
    if recalls:
        began = RecordFile(situation, HostProbes(), time.time, reporter).began()
    else:
        began = Began(checkpoint=local_checkpoint(situation))
    # Its warnings are for a start. Here the forecast says the same in full.
    launch, actions = begin(Launch(situation, began=began))
    return launch.plan, next((action for action in actions if isinstance(action, Recalled)), None)


def _show_all(subject: Subject, *, as_json: bool) -> int:
    """Returns the code for `--check`, which any machine that fits passes."""
    try:
        checkpoint, notes = read_model(subject)
    except UnknownError as error:
        raise _NoComparisonError(f"the machines cannot be compared: {error}") from None
    situation = find_place(subject, f"64x{CARDS[0].name}").situation
    offers = compare_machines(situation, checkpoint)
    flags = refused_flags(situation.args, situation.engine)
    refusals = [describe_flag(flag, situation.engine) for flag in flags]
    notes = (*refusals, *offers[-1].best.forecast.need.notes, *notes)
    subject.reporter.show((offers_as_json if as_json else offers_as_text)(offers, notes))
    verdicts = {offer.best.forecast.fits for offer in offers}
    best = next(fits for fits in (True, None, False) if fits in verdicts)
    return EXIT_NO_RETRY if refusals else _EXIT_CODES[best]

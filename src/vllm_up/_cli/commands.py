"""The launcher's own commands. The main job bypasses click, which would not keep its bytes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from vllm_up import __version__
from vllm_up._cli.handover import hand_over
from vllm_up._errors import EXIT_FAILURE, UsageError
from vllm_up._machine.host import read_text
from vllm_up._policy.plan import Change
from vllm_up._report.events import describe_change
from vllm_up._report.output import Outputs
from vllm_up._report.reporter import Reporter, printable
from vllm_up._request.options import OPTIONS, GivenOptions, is_disabled, read_options, split_options
from vllm_up._state.status import HANDED_OVER, Status, read_status
from vllm_up._units import show_bytes


@dataclass(frozen=True)
class Context:
    # Our options that stood before the command's name.
    leading: GivenOptions
    env: Mapping[str, str]
    outputs: Outputs
    reporter: Reporter


class _Launcher(click.Group):
    def format_usage(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_usage("vllm-up", "[serve] MODEL [vLLM's flags] [--up-... options]")

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = [(f"{o.flag} {o.metavar}".strip(), f"{o.help} [{o.variable}]") for o in OPTIONS]
        with formatter.section("Launcher options, anywhere among vLLM's flags"):
            formatter.write_dl([*rows, ("VLLMUP_DISABLE=1", "Run plain vLLM instead.")])


@click.group(cls=_Launcher, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="vllm-up %(version)s")
def launcher() -> None:
    """Start vLLM with settings that fit this machine, and retry by cause if it fails.

    \b
    Put it in place of `vllm serve`, or in front of a whole line:
      vllm-up MODEL --port 8000
      vllm-up vllm serve MODEL
      vllm-up python3 -m vllm.entrypoints.openai.api_server --model MODEL
      vllm-up [--up-print] [sudo] docker run ... IMAGE ...

    Any other program, as in `vllm-up bash`, is run untouched. `vllm-up serve --help` shows vLLM's
    own flags.
    """


@launcher.command(short_help="Run a program that calls LLM(...) itself.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.pass_obj
def run(context: Context, command: tuple[str, ...]) -> int:
    """Prepare /dev/shm and NCCL, run COMMAND once, and on a failure name the argument to change.

    \b
      vllm-up run -- python3 batch.py
    """
    from vllm_up._cli.run import run_program

    if is_disabled(context.env):
        hand_over(command, context.env)
    options = read_options(context.leading, context.env)
    context.reporter.log_format = options.log_format
    return run_program(command, options, context.env, context.outputs, context.reporter)


@launcher.command(short_help="Name the cause in a vLLM log, and the fix.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.argument("log")
@click.pass_obj
def explain(context: Context, as_json: bool, log: str) -> int:
    """Name the cause of the last failure in LOG, with its evidence and the fix.

    \b
      vllm-up explain vllm.log
      docker logs NAME 2>&1 | vllm-up explain -
    """
    from vllm_up._cli.explain import explain_log

    context.outputs.distinct[0].write_lines(explain_log(log, context.reporter, as_json=as_json))
    return 0


@launcher.command(short_help="Show the first attempt and a forecast, and start nothing.")
def plan() -> None:
    """Only listed here: like the main job, it takes vLLM's words as they are."""


@launcher.command(short_help="Show this machine as the launcher sees it, and what to fix.")
@click.option(
    "--json", "as_json", is_flag=True, help="Print the snapshot that plan --machine reads."
)
@click.pass_obj
def doctor(context: Context, as_json: bool) -> int:
    """Show the GPUs, memory, /dev/shm, versions and cache disk, and the fix for each problem."""
    from vllm_up._cli.doctor import show_doctor

    options = read_options(context.leading, context.env)
    return show_doctor(options, context.env, context.outputs, context.reporter, as_json=as_json)


@launcher.command(short_help="Show the state of this container's launcher.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--check", is_flag=True, help="Exit 0 only if the server answers now.")
@click.option("--allow-absent", is_flag=True, help="Exit 0 also where no launcher is running.")
@click.pass_obj
def status(context: Context, as_json: bool, check: bool, allow_absent: bool) -> int:
    """Show the state, phase, attempt and changes of this container's launcher."""
    found = read_status(context.env)
    shown = found or Status(state="stopped", phase="none")
    if as_json:
        click.echo(json.dumps(shown.as_json()))
    elif found is None:
        click.echo("no launcher has run here")
    else:
        click.echo(_describe(found))
    if allow_absent and not (found and found.alive) and not _is_entrypoint():
        return 0
    if found is None:
        return EXIT_FAILURE
    if check and not found.is_well():
        if found.state == "ready" and not as_json:
            click.echo("the server does not answer")
        return EXIT_FAILURE
    return 0


def invoke(words: Sequence[str], context: Context) -> int:
    if words[0] == "run":
        # The program's words are its own, with or without a `--` before them.
        given, rest = split_options(words[1:], leading_only=True)
        context = Context(context.leading + given, context.env, context.outputs, context.reporter)
        words = ("run", *rest) if rest[:1] and rest[0].startswith("-") else ("run", "--", *rest)
    try:
        return int(launcher.main(list(words), "vllm-up", obj=context, standalone_mode=False))
    except click.UsageError as error:
        raise UsageError(f"{error.format_message()} See `vllm-up {words[0]} --help`.") from None
    except click.Abort:
        raise KeyboardInterrupt from None


def _describe(found: Status) -> str:
    if found.phase == HANDED_OVER:
        return f"{found.state}: handed over to another command"
    changes = [
        Change(
            item.get("setting", ""), item.get("from"), item.get("to", ""), item.get("reason", "")
        )
        for item in found.changes
        if isinstance(item, dict)
    ]
    head = f"{found.state}: phase {found.phase}, attempt {found.attempt}"
    times = found.as_json()
    if times["elapsed_s"] is not None:
        head += (
            f", {times['phase_elapsed_s']:.0f} s in this phase, {times['elapsed_s']:.0f} s in all"
        )
    if found.waiting_for:
        head += f", waiting for {printable(str(found.waiting_for))}"
    if isinstance(found.downloaded_bytes, int):
        head += f", {show_bytes(found.downloaded_bytes)} downloaded"
    return "\n".join([head, *(f"  {describe_change(change)}" for change in changes)])


def _is_entrypoint() -> bool:
    """It may be on its way, behind NGC's script, or have nowhere to write its status."""
    words = read_text(Path("/proc/1/cmdline")).split("\0")[:3]
    return any(word.endswith(("/vllm-up", "/vllm-up/entrypoint")) for word in words)

"""The launcher's own commands. A line to serve bypasses click, and is started sooner."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import click

from vllm_up import __version__
from vllm_up._commands import explain as explanation
from vllm_up._commands.explain_output import describe_log
from vllm_up._commands.serve import hand_over
from vllm_up._commands.status import Question, show_status
from vllm_up._errors import UsageError
from vllm_up._logs.causes import RULES
from vllm_up._logs.saved import read_log
from vllm_up._request.grammar import asks_for_help
from vllm_up._request.options import (
    OPTIONS,
    GivenOptions,
    Options,
    is_disabled,
    read_options,
)
from vllm_up._request.request import Request
from vllm_up._serve.observe import read_line
from vllm_up._serve.reporter import Reporter


@dataclass(frozen=True)
class Context:
    given: GivenOptions
    env: Mapping[str, str]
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
      vllm-up [--up-print] [sudo] docker run ... IMAGE ...   (or compose, podman, apptainer)

    Any other program, as in `vllm-up bash`, is run untouched. `vllm-up serve --help` shows vLLM's
    own flags.
    """


class _TakesALine(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click drops the first `--`, which vLLM's line has to keep."""
        end = args.index("--") if "--" in args else len(args)
        return super().parse_args(ctx, [*args[:end], "--", *args[end:]])


_JSON = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


@launcher.command(
    short_help="Run a program or a script that starts vLLM itself.",
    context_settings={"allow_interspersed_args": False},
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.pass_obj
def run(context: Context, command: tuple[str, ...]) -> int:
    """Run COMMAND once. Its LLM(...) is capped and guarded, and its `vllm serve` is supervised.

    \b
      vllm-up run -- python3 batch.py
      vllm-up run -- ./serve.sh
    """
    from vllm_up._commands.run import run_program

    if is_disabled(env := context.env):
        hand_over(command, env)
    options = read_options(context.given, env)
    request = Request(options, env, program=command, is_server=False)
    return run_program(request, context.given, context.reporter)


@launcher.command(short_help="Name the cause in a vLLM log, and the fix.")
@_JSON
@click.argument("log")
@click.pass_obj
def explain(context: Context, as_json: bool, log: str) -> None:
    """Name the cause of the last failure in LOG, with its evidence and the fix.

    \b
      vllm-up explain vllm.log
      docker logs NAME 2>&1 | vllm-up explain -
    """
    found = explanation.explain(read_log(log, RULES), context.reporter.secrets)
    context.reporter.show(describe_log(found, as_json=as_json))


@launcher.command(
    cls=_TakesALine,
    short_help="Show the first attempt and a forecast, and start nothing.",
    context_settings={"ignore_unknown_options": True, "help_option_names": []},
)
@_JSON
@click.option(
    "--machine",
    metavar="NAME|all|FILE",
    help="A GPU such as h100 or 2xl4, all of them, or the output of `vllm-up doctor --json`.",
)
@click.argument("words", metavar="[serve] MODEL [vLLM's flags]", nargs=-1, type=click.UNPROCESSED)
@click.pass_obj
def plan(context: Context, as_json: bool, machine: str | None, words: tuple[str, ...]) -> None:
    """Show the first attempt for a line, and forecast whether the model fits. Nothing is started,
    and no weights are downloaded. The line may be written in any way that vllm-up takes it.

    \b
      vllm-up plan Qwen/Qwen3-8B --max-model-len 32k
      vllm-up plan --machine all Qwen/Qwen3-32B
      vllm-up plan --machine server.json vllm serve Qwen/Qwen3-32B -tp 2
    """
    from vllm_up._commands.plan import read_any_line, show_preview

    if asks_for_help(words):
        click.echo(click.get_current_context().get_help())
        return
    options = read_options(context.given, context.env)
    line, env = read_any_line(words[1:] if words[:1] == ("--",) else words, context.env)
    if line is None or not words:
        raise click.UsageError("plan needs a line that serves a model.")
    request = read_line(line, options, env, context.reporter)
    show_preview(line, request, machine, context.reporter.hiding(request.secrets), as_json=as_json)


@launcher.command(short_help="Show this machine as the launcher sees it, and what to fix.")
@click.option("--json", "as_json", is_flag=True, help="Print a snapshot for plan --machine.")
@click.argument("model", required=False)
@click.pass_obj
def doctor(context: Context, as_json: bool, model: str | None) -> None:
    """Show the GPUs, memory, /dev/shm, packages and cache disk, and the fix for each problem.

    The files of MODEL are checked too, or else those of the models in the cache.
    """
    from vllm_up._commands.doctor import show_doctor

    options = Options(state_dir=read_options(context.given, context.env).state_dir)
    show_doctor(Request(options, context.env, model=model), context.reporter, as_json=as_json)


@launcher.command(short_help="Show the state of this container's launcher.")
@_JSON
@click.option("--check", is_flag=True, help="Exit 0 only if the server answers now.")
@click.option("--allow-absent", is_flag=True, help="Exit 0 also where no launcher is running.")
@click.option(
    "--wait",
    "wait_s",
    type=click.FloatRange(0),
    is_flag=False,
    flag_value=math.inf,
    metavar="[SECONDS]",
    help="Return when the server is ready (0), or has failed or is late (1).",
)
@click.option("--port", type=int, help="Of several servers, the one on this port.")
@click.option("--model", help="Of several servers, the one with this model.")
@click.option("--pid", type=int, help="Of several servers, the one with this launcher.")
@click.pass_obj
def status(context: Context, /, **given: Any) -> int:
    """Show the state, phase, changes and last failure of this container's launcher."""
    return show_status(Question(**given), context.env, context.reporter)


def invoke(words: Sequence[str], context: Context) -> int:
    try:
        return int(launcher.main(list(words), "vllm-up", obj=context, standalone_mode=False) or 0)
    except click.UsageError as error:
        raise UsageError(f"{error.format_message()} See `vllm-up {words[0]} --help`.") from None
    except click.Abort:
        raise KeyboardInterrupt from None

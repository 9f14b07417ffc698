"""The launcher's own commands and its help. A line to serve bypasses click, and starts sooner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import click

from vllm_up import __version__
from vllm_up._commands.slips import meant_by
from vllm_up._errors import UsageError
from vllm_up._request.options import DISABLE, OPTIONS, GivenOptions
from vllm_up._serve.reporter import Reporter

JSON_OPTION = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
# These stand here so that `--help` need not import every command.
SUMMARIES = {
    "completion": "Print the script that completes lines in bash, zsh or fish.",
    "doctor": "Show this machine as the launcher sees it, and what to fix.",
    "explain": "Name the cause in a vLLM log, and the fix.",
    "help": "Show this help, or that of a command.",
    "plan": "Show the first attempt and a forecast, and start nothing.",
    "run": "Run a program or a script that starts vLLM itself.",
    "serve": "Start the server. This word may be left out.",
    "status": "Show the state of this container's launcher.",
}


@dataclass(frozen=True)
class Context:
    """What `main` has read before a command begins."""

    given: GivenOptions
    env: Mapping[str, str]
    reporter: Reporter


def find_command(name: str) -> click.Command | None:
    """Imports only the command that is asked for."""
    match name:
        case "completion":
            from vllm_up._commands.completion import command
        case "doctor":
            from vllm_up._commands.doctor import command
        case "explain":
            from vllm_up._commands.explain import command
        case "plan":
            from vllm_up._commands.plan.command import command
        case "run":
            from vllm_up._commands.run import command
        case "status":
            from vllm_up._commands.status import command
        case _:
            return None
    return command


class _Launcher(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return find_command(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(SUMMARIES.items()))

    def format_usage(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_usage("vllm-up", "[serve] MODEL [vLLM's flags] [--up-... options]")

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = [(f"{o.flag} {o.metavar}".strip(), f"{o.help} [{o.variable}]") for o in OPTIONS]
        with formatter.section("Launcher options, anywhere among vLLM's flags"):
            formatter.write_dl([*rows, (f"{DISABLE}=1", "Run plain vLLM instead.")])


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


def _help_line(topics: Sequence[str]) -> tuple[str, ...]:
    """The line that shows what `help` is asked for."""
    topic = topics[0] if topics else "help"
    if topic in ("help", "serve") or topic.startswith("-"):
        return ("--help",)
    if topic in SUMMARIES:
        return (topic, "--help")
    meant = meant_by(topic)
    hint = f"did you mean `vllm-up help {meant}`?" if meant in SUMMARIES else "see `vllm-up help`"
    raise UsageError(f"no command {topic!r}; {hint}")


def invoke(words: Sequence[str], context: Context) -> int:
    if words[0] == "help":
        words = _help_line(words[1:])
    try:
        return int(launcher.main(list(words), "vllm-up", obj=context, standalone_mode=False) or 0)
    except click.UsageError as error:
        raise UsageError(f"{error.format_message()} See `vllm-up {words[0]} --help`.") from None
    except click.Abort:
        raise KeyboardInterrupt from None

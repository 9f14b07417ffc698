"""Decides what a command line is, and turns every expected failure into one line and a code."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from vllm_up._cli.handover import hand_over, replace_by
from vllm_up._engine.locate import find_program, likeliest_question, past_shim
from vllm_up._errors import LauncherError, StoppedError
from vllm_up._helper import ask_early, module_command
from vllm_up._report.output import Outputs
from vllm_up._report.reporter import Reporter
from vllm_up._report.secrets import find_secrets
from vllm_up._request.command import place_model
from vllm_up._request.grammar import scan
from vllm_up._request.invocation import read_invocation
from vllm_up._request.options import PRINT, GivenOptions, is_disabled, read_options, split_options
from vllm_up._state.status import is_supervised


def main(args: Sequence[str]) -> int:
    env, outputs = _own_environment(), Outputs()
    reporter = Reporter(outputs.stderr, env)
    reporter.secrets = find_secrets(scan(args), env)
    try:
        return _dispatch(args, env, outputs, reporter)
    except LauncherError as error:
        # Not at the top: it brings in the whole policy, which a hand-over does not need.
        from vllm_up._report import events

        stopped = isinstance(error, StoppedError)
        reporter.emit(events.stopped(error.exit_code) if stopped else events.error(error))
        return error.exit_code
    finally:
        reporter.flush()


def _dispatch(
    args: Sequence[str], env: Mapping[str, str], outputs: Outputs, reporter: Reporter
) -> int:
    leading, words = split_options(args, leading_only=True)
    reporter.log_format = _log_format(leading, env)
    # tini's habit: `vllm-up -- CMD`.
    words = words[1:] if words[:1] == ("--",) else words
    first = words[0] if words else ""
    if first == "plan":
        from vllm_up._cli.plan import show_plan

        return show_plan(words[1:], leading, env, outputs, reporter)
    if first in ("status", "run", "explain", "doctor") or words in (
        ("--help",),
        ("-h",),
        ("--version",),
    ):
        from vllm_up._cli.commands import Context, invoke

        return invoke(words, Context(leading, env, outputs, reporter))
    if (
        PurePath(first).name in ("docker", "sudo")
        and (code := _docker(words, leading, env, outputs, reporter)) is not None
    ):
        return code
    if (invocation := read_invocation(words)) is None:
        hand_over(past_shim(words, env), env)
    invocation = replace(invocation, program=past_shim(invocation.program, env))
    reporter.keeps_last_words = True
    among, vllm_args = split_options(invocation.args)
    reporter.log_format = _log_format(leading + among, env)
    wants_help = any(use.flag == "--help" for use in scan(vllm_args))
    supervised = is_supervised(env)
    if supervised or is_disabled(env) or wants_help or sys.platform != "linux":
        program = invocation.program or find_program(env)
        command = (*program, *place_model(program, vllm_args, serve_takes_model_flag=True))
        (replace_by if supervised else hand_over)(command, env)
    options = read_options(leading + among, env)
    ask_early(likeliest_question(invocation.program, env))
    if env.get("VLLM_TARGET_DEVICE", "").lower() != "cpu":
        ask_early(module_command("vllm_up._machine.driver"))
    from vllm_up._cli.serve import serve

    return serve(invocation.program, vllm_args, options, env, outputs, reporter)


def _docker(
    words: Sequence[str],
    leading: GivenOptions,
    env: Mapping[str, str],
    outputs: Outputs,
    reporter: Reporter,
) -> int | None:
    """None for any command of Docker's or sudo's but `docker run`."""
    from vllm_up._containers.line import read_run_line

    printing: GivenOptions = ((PRINT, "1"),) if PRINT in words else ()
    if (line := read_run_line([word for word in words if word != PRINT])) is None:
        return None
    from vllm_up._cli.docker import run_in_docker

    return run_in_docker(line, leading + printing, env, outputs, reporter)


def _log_format(given: GivenOptions, env: Mapping[str, str]) -> str:
    """Known before the other options are checked, so that their mistakes are reported in it."""
    chosen = [value for flag, value in given if flag == "--up-log-format"]
    value = chosen[-1] if chosen else env.get("VLLMUP_LOG_FORMAT")
    return "json" if (value or "").strip().lower() == "json" else "text"


def _own_environment() -> dict[str, str]:
    """The environment that we were given: in the C locale, Python adds LC_CTYPE of its own."""
    env = dict(os.environ)
    try:
        given = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return env
    if not any(entry.startswith(b"LC_CTYPE=") for entry in given):
        env.pop("LC_CTYPE", None)
    return env

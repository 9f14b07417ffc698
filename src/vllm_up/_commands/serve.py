"""`vllm-up [serve]`: supervises vLLM's server, or is replaced by any other program.

Such a program may yet start the server: as a wrapper, or as a script.
"""

import os
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import NoReturn

from vllm_up._commands.plain import names_status_port, step_aside
from vllm_up._engine.locate import find_program, has_shim, likeliest_question, past_shim
from vllm_up._errors import SpawnError, UnobservedError
from vllm_up._files import read_head_text
from vllm_up._helper import ask_early, drop_early, module_command, own_command, without_hooks
from vllm_up._machine.vendors.nvidia import DRIVER_PROBE
from vllm_up._request.grammar import asks_for_help
from vllm_up._request.invocation import Invocation, find_server, place_model
from vllm_up._request.options import GivenOptions, is_disabled, read_options, split_options
from vllm_up._request.wrappers import (
    DISTANT,
    WRAPPERS,
    starts_server,
    why_shim_is_passed,
    why_shim_would_break,
)
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.status import HANDED_OVER, StatusFile, is_supervised
from vllm_up._threads import contained
from vllm_up._units import KIB

_MAX_SCRIPT_BYTES = 256 * KIB
_SHELLS = ("sh", "bash", "dash", "zsh", "sbatch")
# Its arguments are the launcher's two words, and then its options up to a `--`.
_IF_THERE = (
    'if [ -x "$1" ] && [ -r "$2" ]; then exec "$@"; fi; '
    'echo "vllm-up: warning: the launcher cannot be reached from here, so vLLM runs without it; '
    'install it where vLLM is" >&2; while [ "$1" != -- ]; do shift; done; shift; exec "$@"'
)


def serve_or_hand_over(
    line: Invocation, given: GivenOptions, env: Mapping[str, str], reporter: Reporter
) -> int:
    line = replace(line, program=past_shim(line.program, env))
    supervised = False
    with contained("the status"):
        supervised = is_supervised(env)
    if supervised:
        replace_by(plain_command(line, env), env)
    if asks_for_help(line.args) or sys.platform != "linux":
        hand_over(plain_command(line, env), env)
    if is_disabled(env):
        _run_plainly(line, given, env, reporter)
    options = read_options(given, env)
    # Under `run`, this launcher does the capping now.
    if "VLLMUP_PLANNER" in env:
        env = {name: value for name, value in env.items() if name != "VLLMUP_PLANNER"}
        env = env if "VLLMUP_QUEUE_CHUNK_BYTES" in env else without_hooks(env)
    # The probes run while the rest of the launcher is imported.
    ask_early(likeliest_question(line.program, env))
    if env.get("VLLM_TARGET_DEVICE", "").lower() != "cpu":
        ask_early(module_command(DRIVER_PROBE))
    from vllm_up._serve.server import serve

    try:
        return serve(line, options, env, reporter, lambda: plain_command(line, env))
    except UnobservedError as error:
        drop_early()
        reporter.warn(f"{error}; vLLM runs all the same, and is not observed")
        _run_plainly(line, given, env, reporter)


def plain_command(line: Invocation, env: Mapping[str, str]) -> tuple[str, ...]:
    program = line.program or find_program(env)
    return (*program, *place_model(program, line.args, serve_takes_model_flag=True))


def _run_plainly(
    line: Invocation, given: GivenOptions, env: Mapping[str, str], reporter: Reporter
) -> NoReturn:
    command = plain_command(line, env)
    step_aside(line, given, env, reporter)
    replace_by(command, env)


def run_other(
    words: Sequence[str], given: GivenOptions, env: Mapping[str, str], reporter: Reporter
) -> NoReturn:
    """Is replaced by a line that is not vLLM's server, with the launcher behind any wrapper."""
    if command := _with_launcher_inside(words, given, env):
        replace_by(command, env)
    warn_if_unsupervised(words, env, reporter)
    reporter.outputs.stderr.flush()
    hand_over(past_shim(words, env), env)


def hand_over(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Says so in the status, and is replaced by `command`."""
    StatusFile(env).update(state="ready", phase=HANDED_OVER)
    replace_by(command, env)


def replace_by(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    # Python ignores these, and a program inherits what is ignored.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), env)
    except OSError as error:
        raise SpawnError(command[0], error) from None


def _with_launcher_inside(
    words: Sequence[str], given: GivenOptions, env: Mapping[str, str]
) -> tuple[str, ...] | None:
    """The line with the launcher behind its wrapper, or None if it has no such wrapper.

    There the launcher sees the GPUs and limits that vLLM will.
    """
    at = find_server(words)
    names = [PurePath(word).name for word in words[:at]]
    if not at or names[0] not in WRAPPERS or "vllm-up" in names:
        return None
    among, server = split_options(words[at:])
    if is_disabled(env) and not names_status_port((*given, *among), env):
        return (*words[:at], *server)
    options = [flag if text is None else f"{flag}={text}" for flag, text in (*given, *among)]
    guard = ("sh", "-c", _IF_THERE, "sh") if DISTANT.intersection(names) else ()
    return (*words[:at], *guard, *own_command(), *options, "--", *server)


def shell_text(words: Sequence[str]) -> str:
    """The line, and the scripts that it runs."""
    texts = [" ".join(words)]
    program = read_head_text(shutil.which(words[0]) or words[0], _MAX_SCRIPT_BYTES)
    if program.partition("\n")[0].rstrip().endswith("sh"):
        texts.append(program)
    arguments = [word for word in words[1:] if not word.startswith("-")]
    if PurePath(words[0]).name in _SHELLS and arguments:
        texts.append(read_head_text(arguments[0], _MAX_SCRIPT_BYTES))
    return "\n".join(filter(None, texts))


def warn_if_unsupervised(words: Sequence[str], env: Mapping[str, str], reporter: Reporter) -> None:
    if is_disabled(env) or not starts_server(text := shell_text(words)):
        return
    if why := why_shim_is_passed(text) or (not has_shim(env) and why_shim_would_break(text)):
        edit = "write `vllm-up` directly before that command"
    elif not has_shim(env):
        why = f"{PurePath(words[0]).name} is what starts it"
        edit = "write `vllm-up` directly before `vllm serve`, or run a script by `vllm-up run --`"
    else:
        return
    reporter.warn(f"this seems to start vLLM without the launcher, because {why}; {edit}")

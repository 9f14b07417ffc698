"""`vllm-up [serve]`: supervises vLLM's server, or is replaced by any other program."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from vllm_up._engine.locate import find_program, likeliest_question, past_shim
from vllm_up._errors import SpawnError
from vllm_up._helper import ask_early, module_command, without_hooks
from vllm_up._machine.vendors.nvidia import DRIVER_PROBE
from vllm_up._request.grammar import asks_for_help
from vllm_up._request.invocation import Invocation, place_model
from vllm_up._request.options import GivenOptions, is_disabled, read_options
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.status import HANDED_OVER, StatusFile, is_supervised


def serve_or_hand_over(
    line: Invocation, given: GivenOptions, env: Mapping[str, str], reporter: Reporter
) -> int:
    line = replace(line, program=past_shim(line.program, env))
    supervised = is_supervised(env)
    if supervised or is_disabled(env) or asks_for_help(line.args) or sys.platform != "linux":
        program = line.program or find_program(env)
        command = (*program, *place_model(program, line.args, serve_takes_model_flag=True))
        if supervised:
            replace_by(command, env)
        hand_over(command, env)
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

    return serve(line, options, env, reporter)


def run_other(
    words: Sequence[str], given: GivenOptions, env: Mapping[str, str], reporter: Reporter
) -> NoReturn:
    """Is replaced by a line that is not vLLM's server, with the launcher behind any wrapper."""
    from vllm_up._commands.wrapped import warn_if_unsupervised, with_launcher_inside

    if command := with_launcher_inside(words, given, env):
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

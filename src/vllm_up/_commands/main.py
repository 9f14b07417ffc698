"""Finds the command in a line, and turns every expected failure into one line and a code."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from vllm_up._commands.serve import run_other, serve_or_hand_over
from vllm_up._commands.slips import COMMANDS, answer_slip, asks_launcher_for_help, warn_of_variables
from vllm_up._containers.client import find_client
from vllm_up._errors import LauncherError, UsageError
from vllm_up._output import Outputs
from vllm_up._request.folders import IMAGE_CACHES
from vllm_up._request.grammar import scan
from vllm_up._request.invocation import read_invocation, split_variables
from vllm_up._request.options import PRINT, GivenOptions, is_disabled, read_options, split_options
from vllm_up._request.secrets import find_secrets
from vllm_up._serve.reporter import Reporter

# The scripts of `vllm-up completion` put the line that is being typed here.
_TO_COMPLETE = "_VLLM_UP_COMPLETE"


def main(args: Sequence[str]) -> int:
    env = _own_environment()
    if _TO_COMPLETE in env and list(args) == ["--version"]:
        from vllm_up._commands.completion import answer

        answer(env[_TO_COMPLETE], env)
        return 0
    return _dispatch(args, env)


def _dispatch(args: Sequence[str], env: dict[str, str]) -> int:
    outputs = Outputs()
    given, words = split_options(args, leading_only=True)
    # tini's habit: `vllm-up -- CMD`.
    words = words[1:] if words[:1] == ("--",) else words
    variables, words = split_variables(words)
    # The probes go by this process's own.
    os.environ.update(variables)
    env |= variables
    first = words[0] if words else ""
    is_ours = first in COMMANDS or words in (("--help",), ("-h",), ("--version",))
    is_container = find_client(words) is not None
    line = None if is_ours or is_container else read_invocation(words)
    if line and asks_launcher_for_help(words, env):
        is_ours, line = True, None
    # The words of a program under `run` are its own.
    among, rest = split_options(line.args if line else words[1:], leading_only=first == "run")
    options = given + among if line or first in ("plan", "run") else given
    reporter = Reporter(
        outputs,
        find_secrets(scan(args), env),
        as_json=_log_format(options, env) == "json",
        colour=not env.get("NO_COLOR") and bool(env.get("FORCE_COLOR") or os.isatty(2)),
        termination_log=bool(line) or first == "run",
    )
    try:
        env = _with_models_kept(options, env, reporter if line else None)
        if line and line.args == tuple(words) and _may_interfere(options, env):
            answer_slip(rest, env, reporter)
        if line or is_container or first in ("plan", "run", "doctor"):
            env = warn_of_variables(env, reporter)
        if (is_ours or line) and PRINT in dict(options):
            other = "; for this line see `vllm-up plan`" if line else f", not for `{first}`"
            raise UsageError(f"{PRINT} is for a container's line{other}")
        if is_ours:
            # Only now: click takes longer to import than a server's launch may wait.
            from vllm_up._commands.launcher import Context, invoke

            words = (first, *rest) if first in ("plan", "run") else words
            return invoke(words, Context(options, env, reporter))
        if PRINT in dict(options) or (is_container and PRINT in words):
            from vllm_up._commands.container import print_line

            others = tuple(option for option in given if option[0] != PRINT)
            print_line([word for word in words if word != PRINT], others, env, reporter, variables)
            return 0
        if is_container:
            from vllm_up._commands.container import hand_over_to_container

            hand_over_to_container(words, given, env, reporter)
        if line is None:
            run_other(words, given, env, reporter)
        return serve_or_hand_over(replace(line, args=rest), options, env, reporter)
    except LauncherError as error:
        # Not at the top: it brings in the whole policy, which a hand-over does not need.
        from vllm_up._serve import events

        reporter.emit(events.error(error, error.exit_code))
        return error.exit_code
    finally:
        outputs.stderr.flush()


def _may_interfere(given: GivenOptions, env: Mapping[str, str]) -> bool:
    """Whether the user has not asked for the line to run as it is."""
    with contextlib.suppress(UsageError):
        return not (is_disabled(env) or read_options(given, env).observe)
    # A mistake in the options is reported where they are used.
    return True


def _with_models_kept(
    given: GivenOptions, env: Mapping[str, str], reporter: Reporter | None
) -> dict[str, str]:
    """`env`, with the models' cache on a volume.

    It is for every command, so that `plan` or a download sees the cache that the server will.
    """
    if not (env.get(IMAGE_CACHES) and _may_interfere(given, env)):
        return dict(env)
    from vllm_up._commands.model_cache import drop_lost_caches

    try:
        kept = drop_lost_caches(env, reporter)
    except Exception:  # noqa: BLE001 (then the image's own settings hold, as without us)
        return dict(env)
    for name in env.keys() - kept.keys():
        os.environ.pop(name, None)
    return kept


def _log_format(given: GivenOptions, env: Mapping[str, str]) -> str:
    """Reads this one option before the others, so that their mistakes are reported in it."""
    chosen = dict(given).get("--up-log-format", env.get("VLLMUP_LOG_FORMAT"))
    return (chosen or "").strip().lower()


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

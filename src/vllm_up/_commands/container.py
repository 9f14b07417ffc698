"""A pasted line of Docker, compose, Podman or Apptainer, with the launcher put into its image.

Whatever keeps the launcher out, a fault of our own included, ends in one place here: the line runs
as it was typed, less the launcher's options, with one warning. If it was to run untouched, it also
gets the variable for which any launcher in the container steps aside.
"""

import contextlib
import functools
import itertools
import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from vllm_up._commands.serve import replace_by
from vllm_up._containers.apptainer import find_verb, rewrite_apptainer
from vllm_up._containers.bundle import cached_folder, with_lasting_folder
from vllm_up._containers.client import ask_switches, find_client
from vllm_up._containers.compose import rewrite_compose
from vllm_up._containers.daemon import DockerDaemon
from vllm_up._containers.jetson import read_jetson_line
from vllm_up._containers.line import (
    RunLine,
    UncertainError,
    client_start,
    find_run,
    has_unusual_option,
    read_exec_line,
    read_run_line,
    split_own_options,
)
from vllm_up._containers.project import read_project
from vllm_up._containers.rewrite import (
    Host,
    Image,
    Rewritten,
    additions_for,
    has_launcher,
    is_observed,
    is_untouched,
    lacks_gpus,
    rewrite,
)
from vllm_up._containers.running import rewrite_exec
from vllm_up._errors import LauncherError
from vllm_up._machine.measure import measure, vendor_of
from vllm_up._policy.would import Would
from vllm_up._request.options import DISABLE, GivenOptions, as_variables
from vllm_up._request.secrets import find_secrets, secrets_in_words
from vllm_up._request.wrappers import starts_server
from vllm_up._serve import events
from vllm_up._serve.reporter import Reporter
from vllm_up._threads import describe_fault

# Commands that make containers, and into which the launcher is not put.
_OTHER_MAKERS = (
    ("instance", "run"),
    ("instance", "start"),
    ("kube", "play"),
    ("play", "kube"),
    ("service", "create"),
    ("stack", "deploy"),
)


def print_line(
    words: Sequence[str],
    given: GivenOptions,
    env: Mapping[str, str],
    reporter: Reporter,
    variables: Mapping[str, str],
) -> None:
    """`--up-print`: what would be run. It starts and pulls nothing."""
    reporter = _hiding_secrets_of(words, env, reporter)
    rewritten = _rewritten_or_unchanged(words, given, env, may_run=False)
    if rewritten.warning or not rewritten.changes:
        reporter.warn(
            rewritten.warning or "nothing is added to this line, so it would run as it is"
        )
    words = rewritten.words
    if variables:
        words = ("env", *map("=".join, variables.items()), *words)
    shown = reporter.hiding(secrets_in_words(words)).masked(words)
    reporter.outputs.stderr.flush()
    reporter.outputs.distinct[0].write_lines(shlex.join(shown))


def hand_over_to_container(
    words: Sequence[str], given: GivenOptions, env: Mapping[str, str], reporter: Reporter
) -> NoReturn:
    if not shutil.which(words[0], path=env.get("PATH")):
        # This fails, with the one error that the line deserves.
        replace_by(words, env)
    reporter = _hiding_secrets_of(words, env, reporter)
    rewritten = _rewritten_or_unchanged(words, given, env, may_run=True)
    if rewritten.warning:
        reporter.warn(rewritten.warning)
    for change in rewritten.changes:
        reporter.emit(events.changed(change))
    if rewritten.not_done:
        would = Would("change", "added to the container's line", rewritten.not_done)
        reporter.emit(events.not_done(would))
    reporter.outputs.stderr.flush()
    replace_by(rewritten.words, env)


def _hiding_secrets_of(
    words: Sequence[str], env: Mapping[str, str], reporter: Reporter
) -> Reporter:
    reporter = reporter.hiding(secrets_in_words(words))
    with contextlib.suppress(LauncherError):
        if line := read_run_line(words) or read_exec_line(words):
            return reporter.hiding(find_secrets((), container_env(line, env)))
    return reporter


def _rewritten_or_unchanged(
    words: Sequence[str], given: GivenOptions, env: Mapping[str, str], *, may_run: bool
) -> Rewritten:
    if find_client(words) is None:
        return Rewritten(tuple(words))
    among, plain = split_own_options(words)
    given += among
    # A mistake in our own options is an error, as on any other line.
    as_variables(given, env)
    try:
        return _rewritten(plain, given, env, may_run=may_run)
    except LauncherError as error:
        why = str(error)
    except OSError as error:
        why = f"{error.filename or 'a call'}: {error.strerror}"
    except Exception as error:  # noqa: BLE001 (a fault of ours must not cost the server)
        why = f"a fault in the launcher ({describe_fault(error)}); please report it"
    lost = "".join(f" or {flag}" for flag in dict(given))
    warning = f"this line runs unchanged, without the launcher{lost}: {why}"
    with contextlib.suppress(LauncherError):
        if at := _place_to_disable(plain, given, env):
            plain = (*plain[:at], f"--env={DISABLE}=1", *plain[at:])
            warning += f"; it gets {DISABLE}=1, so that no launcher in the container acts"
    return Rewritten(plain, (), warning)


def _place_to_disable(
    words: Sequence[str], given: GivenOptions, env: Mapping[str, str]
) -> int | None:
    """Where VLLMUP_DISABLE goes in a line that was to run untouched. None for any other.

    That is behind the verb, since the options may have been misread, or behind their own value.
    """
    jetson = read_jetson_line(words)
    line = jetson[1] if jetson else read_run_line(words) or read_exec_line(words)
    if line is None:
        verb = find_verb(words)
        return verb + 1 if verb and is_untouched(as_variables(given, env)) else None
    if not _asks_for_untouched(line, given, env):
        return None
    start = len(jetson[0] if jetson else line.client)
    after_verb = 2 if line.run[0] == "container" else 1
    named = (at + 1 for at, word in enumerate(line.run) if DISABLE in word)
    return start + max(named, default=after_verb)


def _asks_for_untouched(line: RunLine, given: GivenOptions, env: Mapping[str, str]) -> bool:
    """Whether an option or this shell asks for that, of which the container knows only by us."""
    return is_untouched(_options_inside(given, env, container_env(line, env)))


def _is_complete(line: RunLine, given: GivenOptions, env: Mapping[str, str]) -> bool:
    """Whether the line mounts a launcher already, and there is nothing that it has to be told."""
    return has_launcher(line) and not given and not _asks_for_untouched(line, given, env)


def _rewritten(
    words: Sequence[str], given: GivenOptions, env: Mapping[str, str], *, may_run: bool
) -> Rewritten:
    start, client = client_start(words), find_client(words) or 0
    if start < client:
        raise UncertainError(
            f"{words[start]} stands before {words[client]}; write `vllm-up` directly before that"
        )
    ours = functools.partial(_options_inside, given, env)
    if at := find_run(words):
        switches = ask_switches(words[:at], env) if has_unusual_option(words, at) else ()
        line = read_run_line(words, switches)
        if line and not _is_complete(line, given, env):
            return _rewritten_run(line, given, env, may_run=may_run)
    elif jetson := read_jetson_line(words):
        script, line = jetson
        if not _is_complete(line, given, env):
            done = _rewritten_run(line, given, env, may_run=may_run)
            return replace(done, words=(*script, *done.words[len(line.client) :]))
    elif line := read_exec_line(words):
        cached = functools.partial(cached_folder, env)
        return rewrite_exec(line, cached, _known_env(line, env), ours, env, may_run=may_run)
    elif verb := find_verb(words):
        folder = str(cached_folder(env))
        return rewrite_apptainer(words, verb, folder, ours({}), env, may_run=may_run)
    elif project := read_project(words, env):
        return rewrite_compose(project, ours, may_run=may_run)
    elif _may_start_server(words):
        raise UncertainError(
            "it is put only into a container that `run`, `create` or compose makes, "
            "or by `docker exec`"
        )
    return Rewritten(tuple(words))


def _may_start_server(words: Sequence[str]) -> bool:
    """Whether a line that we do not rewrite seems to start vLLM all the same."""
    if any(pair in _OTHER_MAKERS for pair in itertools.pairwise(words)):
        return True
    text = " ".join(words)
    return starts_server(text) or ("run" in words and "vllm" in text and "--help" not in words)


def _options_inside(
    given: GivenOptions, env: Mapping[str, str], inside: Mapping[str, str]
) -> dict[str, str]:
    """The launcher's options as variables for the container.

    An option on this line beats the container's variable, and that one this shell's.
    """
    return as_variables(given, {name: env[name] for name in env.keys() - inside.keys()})


def _known_env(line: RunLine, env: Mapping[str, str]) -> dict[str, str]:
    """The variables that the line gives its container. Raises if they may hide its PATH."""
    for name in line.values("--env-file"):
        if not can_read_again(name):
            raise UncertainError(
                f"{name} cannot be read first, and it may set the container's PATH"
            )
    if line.has_prefix and "PATH" in line.values("-e", "--env"):
        raise UncertainError("the line names PATH without a value")
    return container_env(line, env)


def _rewritten_run(
    line: RunLine, given: GivenOptions, env: Mapping[str, str], *, may_run: bool
) -> Rewritten:
    inside = _known_env(line, env)
    ours = _options_inside(given, env, inside)
    daemon, gpus = DockerDaemon(line, env), measure({}, gpus=True).gpus
    options = vendor_of(gpus).docker_options(gpus, daemon.info) if gpus else ()
    image = daemon.image(line, may_pull=may_run)

    def mounting(folder: Path) -> Rewritten:
        host = Host(str(folder), options, daemon.is_podman)
        if not may_run:
            return rewrite(line, image, host, inside, ours)
        return _tried(line, image, host, inside, ours, daemon=daemon)

    done, warning = with_lasting_folder(env, mounting, has_trial=may_run)
    if warning is None or line.last("--restart") in (None, "no"):
        return done
    return replace(done, warning="; ".join(filter(None, [done.warning, warning])))


def _tried(
    line: RunLine,
    image: Image,
    host: Host,
    inside: Mapping[str, str],
    ours: Mapping[str, str],
    *,
    daemon: DockerDaemon,
) -> Rewritten:
    """The new line, with those of our additions that work in a trial run."""
    additions, warning = additions_for(line, image, host, inside, ours), None
    variables = {**image.env, **inside, **ours}
    if is_observed(variables):
        daemon.try_launcher(line, inside, additions, host)
        return rewrite(line, image, host, inside, ours)
    if (options := host.gpu_options) and lacks_gpus(line, variables):
        try:
            daemon.try_launcher(line, inside, additions, host, options)
            return rewrite(line, image, host, inside, ours)
        except UncertainError as error:
            warning = f"the container gets no GPU, since with {options[0]} {error}"
    daemon.try_launcher(line, inside, additions, host)
    rewritten = rewrite(line, image, replace(host, gpu_options=()), inside, ours)
    return replace(rewritten, warning=warning)


def can_read_again(name: str) -> bool:
    """Whether we may read this file before Docker does. A pipe can be read only once."""
    return name == os.devnull or (os.access(name, os.R_OK) and Path(name).is_file())


def container_env(line: RunLine, env: Mapping[str, str]) -> dict[str, str]:
    """The variables that the line gives its container, as far as they can be known."""
    entries = []
    for name in filter(can_read_again, line.values("--env-file")):
        with contextlib.suppress(OSError):
            entries += Path(name).read_text("utf-8-sig", "replace").splitlines()
    pairs = (entry.lstrip().partition("=") for entry in (*entries, *line.values("-e", "--env")))
    return {
        name: value if given else env[name] for name, given, value in pairs if given or name in env
    }

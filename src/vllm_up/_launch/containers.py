"""A pasted line of Docker, compose, Podman or Apptainer, with the launcher put into its image."""

import contextlib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from vllm_up._containers.apptainer import find_verb, rewrite_apptainer
from vllm_up._containers.bundle import cached_folder
from vllm_up._containers.compose import (
    Project,
    override_for,
    read_project,
    services_of_vllm,
    write_override,
)
from vllm_up._containers.daemon import DockerDaemon
from vllm_up._containers.line import RunLine, read_run_line
from vllm_up._containers.rewrite import Host, Rewritten, rewrite
from vllm_up._errors import UsageError
from vllm_up._launch.handover import replace_by
from vllm_up._machine.measure import measure
from vllm_up._machine.vendors.known import vendor_of
from vllm_up._report import events
from vllm_up._report.reporter import Reporter
from vllm_up._request.options import GivenOptions, as_variables
from vllm_up._request.secrets import find_secrets, secrets_in_words
from vllm_up._situation import Change


def print_line(
    words: Sequence[str],
    given: GivenOptions,
    env: Mapping[str, str],
    reporter: Reporter,
    variables: Mapping[str, str],
) -> None:
    """`--up-print`: what would be run. It starts and pulls nothing."""
    line = read_run_line(words)
    reporter = reporter.hiding(find_secrets((), container_env(line, env) if line else {}))
    if rewritten := _rewritten(words, given, env, reporter, only_printed=True):
        words = rewritten.words
    else:
        reporter.warn("this line makes no container of vLLM's, so it would be run as it is")
    words = (*(["env"] * bool(variables)), *map("=".join, variables.items()), *words)
    shown = reporter.hiding(secrets_in_words(words)).masked(words)
    reporter.outputs.distinct[0].write_lines(shlex.join(shown))


def hand_over_to_container(
    words: Sequence[str], given: GivenOptions, env: Mapping[str, str], reporter: Reporter
) -> None:
    """Returns only if the line makes no container."""
    line = read_run_line(words)
    reporter = reporter.hiding(find_secrets((), container_env(line, env) if line else {}))
    if rewritten := _rewritten(words, given, env, reporter, only_printed=False):
        for change in rewritten.changes:
            reporter.emit(events.changed(change))
        reporter.outputs.stderr.flush()
        replace_by(rewritten.words, env)


def _rewritten(
    words: Sequence[str],
    given: GivenOptions,
    env: Mapping[str, str],
    reporter: Reporter,
    *,
    only_printed: bool,
) -> Rewritten | None:
    rewritten = None
    if line := read_run_line(words):
        rewritten = _rewritten_run(line, given, env, reporter, only_printed=only_printed)
    elif verb := find_verb(words):
        folder = str(cached_folder(env))
        rewritten = rewrite_apptainer(words, verb, folder, as_variables(given, env))
    elif project := read_project(words, env):
        rewritten = _with_override(project, given, env, reporter, only_printed=only_printed)
    if rewritten and rewritten.warning:
        reporter.warn(rewritten.warning)
    return rewritten


def _with_override(
    project: Project,
    given: GivenOptions,
    env: Mapping[str, str],
    reporter: Reporter,
    *,
    only_printed: bool,
) -> Rewritten | None:
    services = {}
    for name, service, image in services_of_vllm(project, env, may_pull=not only_printed):
        ours = _options_inside(given, env, service.get("environment") or {})
        services[name], warning = override_for(service, image, str(cached_folder(env)), ours)
        if warning:
            reporter.warn(f"service {name}: {warning}")
    if not services:
        return None
    write_override(project, services)
    reason = f"it puts the launcher into {', '.join(services)}"
    return Rewritten(
        project.words, (Change("--file", None, str(project.override), reason),), (), ()
    )


def _options_inside(
    given: GivenOptions, env: Mapping[str, str], inside: Mapping[str, str]
) -> dict[str, str]:
    """An option on this line beats the container's variable, and that one this shell's."""
    return as_variables(given, {name: env[name] for name in env.keys() - inside.keys()})


def _rewritten_run(
    line: RunLine,
    given: GivenOptions,
    env: Mapping[str, str],
    reporter: Reporter,
    *,
    only_printed: bool,
) -> Rewritten:
    if misplaced := [name for name, _value in line.options if name.startswith("--up-")]:
        raise UsageError(
            f"{misplaced[0]} is no option of Docker's; put it before `docker`, or after the image"
        )
    inside = container_env(line, env)
    ours = _options_inside(given, env, inside)
    daemon, gpus = DockerDaemon(line, env), measure({}, gpus=True).gpus
    options = vendor_of(gpus).docker_options(gpus, daemon.info) if gpus else ()
    host = Host(str(cached_folder(env)), options, daemon.is_podman)
    image = daemon.image(may_pull=not only_printed)
    rewritten = rewrite(line, image, host, inside, ours)
    if only_printed:
        return rewritten
    if rewritten.gpu_options:
        if not (why := daemon.refusal_of((*rewritten.essentials, *rewritten.gpu_options))):
            return rewritten
        rewritten = rewrite(line, image, replace(host, gpu_options=()), inside, ours)
        reporter.warn(f"the container gets no GPU, since Docker refuses {options[0]}: {why}")
    daemon.require_launcher_runs(rewritten.essentials)
    return rewritten


def container_env(line: RunLine, env: Mapping[str, str]) -> dict[str, str]:
    entries = []
    for name in line.values("--env-file"):
        # Docker reports a file that is missing. A pipe can be read only once, and that is for it.
        with contextlib.suppress(OSError):
            if Path(name).is_file():
                entries += Path(name).read_text("utf-8-sig", "replace").splitlines()
    pairs = (entry.lstrip().partition("=") for entry in (*entries, *line.values("-e", "--env")))
    return {
        name: value if given else env[name] for name, given, value in pairs if given or name in env
    }

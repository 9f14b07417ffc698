"""`vllm-up docker run`: a pasted line, with the launcher put into its image."""

import contextlib
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from vllm_up._containers.bundle import cached_folder
from vllm_up._containers.daemon import DockerDaemon
from vllm_up._containers.line import RunLine, read_run_line
from vllm_up._containers.rewrite import Host, Rewritten, rewrite
from vllm_up._errors import UsageError
from vllm_up._launch.handover import replace_by
from vllm_up._machine.measure import measure
from vllm_up._machine.vendors import vendor_of
from vllm_up._report import events
from vllm_up._report.reporter import Reporter
from vllm_up._request.options import GivenOptions, as_variables
from vllm_up._request.secrets import find_secrets, secrets_in_words


def print_line(
    words: Sequence[str], given: GivenOptions, env: Mapping[str, str], reporter: Reporter
) -> None:
    """`--up-print`: what would be run. It starts and pulls nothing."""
    if line := read_run_line(words):
        words = _rewritten(line, given, env, reporter, only_printed=True).words
    else:
        reporter.warn("this is no `docker run` line, so it would be run as it is")
    inside = find_secrets((), _container_env(line, env)) if line else frozenset()
    shown = reporter.hiding(inside | secrets_in_words(words)).masked(words)
    reporter.outputs.distinct[0].write_lines(shlex.join(shown))


def hand_over_to_docker(
    words: Sequence[str], given: GivenOptions, env: Mapping[str, str], reporter: Reporter
) -> None:
    """Returns only if the line is no `docker run`."""
    if line := read_run_line(words):
        reporter = reporter.hiding(find_secrets((), _container_env(line, env)))
        rewritten = _rewritten(line, given, env, reporter, only_printed=False)
        for change in rewritten.changes:
            reporter.emit(events.changed(change))
        reporter.outputs.stderr.flush()
        replace_by(rewritten.words, env)


def _rewritten(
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
    inside = _container_env(line, env)
    # An option on this line beats the container's variable, and that one this shell's.
    ours = as_variables(given, {name: env[name] for name in env.keys() - inside.keys()})
    daemon, gpus = DockerDaemon(line, env), measure({}, gpus=True).gpus
    options = vendor_of(gpus).docker_options(gpus, daemon.info) if gpus else ()
    host, image = Host(str(cached_folder(env)), options), daemon.image(may_pull=not only_printed)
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


def _container_env(line: RunLine, env: Mapping[str, str]) -> dict[str, str]:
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

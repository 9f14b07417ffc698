"""`vllm-up docker run`: a pasted line, with the launcher put into its image."""

import contextlib
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from vllm_up._containers.bundle import cached_folder
from vllm_up._containers.daemon import DockerDaemon
from vllm_up._containers.line import RunLine, read_run_line
from vllm_up._containers.rewrite import Host, rewrite
from vllm_up._errors import UsageError
from vllm_up._launch.handover import replace_by
from vllm_up._machine.measure import measure
from vllm_up._machine.vendors import vendor_of
from vllm_up._report import events
from vllm_up._report.reporter import Reporter
from vllm_up._request.options import PRINT, GivenOptions, as_variables
from vllm_up._request.secrets import find_secrets


def hand_over_to_docker(
    words: Sequence[str], given: GivenOptions, env: Mapping[str, str], reporter: Reporter
) -> bool:
    """Returns only if the line is no `docker run`, with False, or has just been printed."""
    if (line := read_run_line([word for word in words if word != PRINT])) is None:
        return False
    if misplaced := [name for name, _value in line.options if name.startswith("--up-")]:
        raise UsageError(
            f"{misplaced[0]} is no option of Docker's; put it before `docker`, or after the image"
        )
    inside = _container_env(line, env)
    reporter = reporter.hiding(find_secrets((), inside))
    ours = as_variables(tuple(option for option in given if option[0] != PRINT), env)
    daemon, gpus = DockerDaemon(line, env), measure({}, gpus=True).gpus
    options = vendor_of(gpus).docker_options(gpus, daemon.info) if gpus else ()
    host = Host(str(cached_folder(env)), options)
    ours = {name: value for name, value in ours.items() if name not in inside}
    rewritten = rewrite(line, daemon.image(), host, inside, ours)
    if PRINT in (*words, *dict(given)):
        reporter.outputs.distinct[0].write_lines(shlex.join(reporter.masked(rewritten.words)))
        return True
    daemon.require_launcher_runs(rewritten.essentials)
    for change in rewritten.changes:
        reporter.emit(events.changed(change))
    reporter.outputs.stderr.flush()
    return replace_by(rewritten.words, env)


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

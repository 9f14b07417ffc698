"""`vllm-up docker run`: a pasted line, with the launcher put into its image."""

import contextlib
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_up._cli.handover import replace_by
from vllm_up._containers.bundle import cached_folder
from vllm_up._containers.engine import DockerEngine
from vllm_up._containers.line import RunLine
from vllm_up._containers.rewrite import Host, rewrite
from vllm_up._errors import UsageError
from vllm_up._machine.host import is_jetson
from vllm_up._machine.measure import measure
from vllm_up._report import events
from vllm_up._report.output import Outputs
from vllm_up._report.reporter import Reporter
from vllm_up._report.secrets import find_secrets
from vllm_up._request.options import PRINT, GivenOptions, as_variables


def run_in_docker(
    line: RunLine, given: GivenOptions, env: Mapping[str, str], outputs: Outputs, reporter: Reporter
) -> int:
    if misplaced := [name for name, _value in line.options if name.startswith("--up-")]:
        raise UsageError(
            f"{misplaced[0]} is no option of Docker's; put it before `docker`, or after the image"
        )
    inside = _container_env(line, env)
    reporter.secrets |= find_secrets((), inside)
    ours = as_variables(tuple(option for option in given if option[0] != PRINT), env)
    engine = DockerEngine(line, env)
    host = Host(str(cached_folder(env)), _gpu_kind(engine.info))
    ours = {name: value for name, value in ours.items() if name not in inside}
    rewritten = rewrite(line, engine.image(), host, inside, ours)
    if PRINT in dict(given):
        outputs.distinct[0].write_lines(shlex.join(reporter.masked(rewritten.words)))
        return 0
    engine.require_launcher_runs(rewritten.essentials)
    for change in rewritten.changes:
        reporter.emit(events.changed(change))
    reporter.flush()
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


def _gpu_kind(info: Mapping[str, Any]) -> str | None:
    if info.get("DefaultRuntime") == "nvidia":
        return None
    gpus = measure({}, gpus=True).gpus
    if is_jetson(Path("/")) or any("Orin" in gpu.name or "Thor" in gpu.name for gpu in gpus):
        return "jetson"
    if not gpus:
        return None
    if gpus[0].vendor == "amd":
        return "amd"
    listed = {device.get("ID") for device in info.get("DiscoveredDevices") or ()}
    only_cdi = "nvidia.com/gpu=all" in listed and "nvidia" not in (info.get("Runtimes") or ())
    return "cdi" if only_cdi else "nvidia"

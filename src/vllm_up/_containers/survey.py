"""Asks the launchers in this machine's containers for their status."""

import os
import shutil
import subprocess
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from vllm_up._containers.client import Done, ask, json_objects, last_words
from vllm_up._containers.daemon import is_local_address
from vllm_up._containers.rewrite import FOLDER, LAUNCHER, variables_of
from vllm_up._errors import EXIT_USAGE

_CLIENTS = ("docker", "podman")
_LIST_S = 3.0
# A launcher may have to compile itself first, and gives a server 8 s to answer a check.
_STATUS_S, _CHECK_S = 8.0, 15.0
_AT_ONCE = 8

IsServer = Callable[[Mapping[str, Any]], bool]


@dataclass
class Survey:
    # As `status --json` gives them, with the container's name and the published address.
    statuses: list[dict[str, Any]] = field(default_factory=list)
    # The containers that failed a check, or gave no answer.
    unwell: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def survey(env: Mapping[str, str], is_server: IsServer, *, check: bool) -> Survey:
    """`is_server` picks the status objects that count."""
    result = Survey()
    clients = [name for name in _CLIENTS if shutil.which(name, path=env.get("PATH", os.defpath))]
    if not is_local_address(env.get("DOCKER_HOST") or "unix:"):
        clients = [name for name in clients if name != "docker"]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        lists = pool.map(lambda client: _containers(client, env, result), clients)
        # Podman may be installed as `docker` too.
        found = {
            each["Id"]: (client, each)
            for client, containers in zip(clients, lists, strict=True)
            for each in containers
        }
        asked = partial(_ask_launcher, is_server=is_server, check=check, env=env, result=result)
        for work in [pool.submit(asked, *it) for it in found.values()]:
            work.result()
    result.statuses.sort(key=lambda status: status["container"])
    return result


def _containers(client: str, env: Mapping[str, str], result: Survey) -> list[dict[str, Any]]:
    """The running containers."""
    try:
        done = ask((client, "ps", "--quiet", "--filter=status=running"), env, timeout_s=_LIST_S)
        # Any other failure is of an engine that is not running, and so runs no server.
        if done.returncode and "permission denied" in done.stderr.lower():
            result.warnings.append(f"{client} refuses this user, so its containers are not listed")
        if done.returncode or not (ids := done.stdout.split()):
            return []
        done = ask((client, "container", "inspect", *ids), env, timeout_s=_LIST_S)
    except (OSError, subprocess.TimeoutExpired):
        result.warnings.append(f"{client} does not answer, so its containers are not listed")
        return []
    return json_objects(done)


def _may_run_vllm(client: str, container: Mapping[str, Any], env: Mapping[str, str]) -> bool:
    """Whether its processes may include vLLM. To list them runs nothing in the container.

    `vllm-up docker exec` leaves no mark on it, and a server may outlive the exec.
    """
    # Docker's engine runs `ps`, which cuts each line at the COLUMNS that the engine was given.
    whole_lines = ("-efww",) if client == "docker" else ()
    try:
        done = ask((client, "top", container["Id"], *whole_lines), env, timeout_s=_LIST_S)
    except (OSError, subprocess.TimeoutExpired):
        return True
    return done.returncode != 0 or "vllm" in done.stdout.lower()


def _has_launcher(container: Mapping[str, Any]) -> bool:
    return FOLDER in variables_of(container).get("PATH", "").split(":")


def _ask_launcher(
    client: str,
    container: Mapping[str, Any],
    *,
    is_server: IsServer,
    check: bool,
    env: Mapping[str, str],
    result: Survey,
) -> None:
    if not (_has_launcher(container) or _may_run_vllm(client, container, env)):
        return
    name = str(container.get("Name") or container["Id"]).removeprefix("/")
    options, timeout_s = (["--check"], _CHECK_S) if check else ([], _STATUS_S)

    def status(*more: str) -> Done:
        words = (client, "exec", container["Id"], LAUNCHER, "status", "--json", *options, *more)
        return ask(words, env, timeout_s=timeout_s)

    try:
        # A container may have the engine's socket, and would then ask itself.
        if (done := status("--all", "--no-containers")).returncode == EXIT_USAGE:
            # Its launcher is from before `--all`.
            done = status()
    except (OSError, subprocess.TimeoutExpired):
        why = f"no answer in {timeout_s:g} s"
    else:
        if (answers := json_objects(done)) or done.stdout.strip() == "[]":
            servers = [each for each in answers if is_server(each)]
            result.statuses += [_from_outside(each, name, container) for each in servers]
            result.unwell += [name] if servers and done.returncode else []
            return
        why = last_words(done)
    if _has_launcher(container):
        result.unwell.append(name)
        result.warnings.append(f"the launcher in container {name} could not be asked: {why}")


def _from_outside(
    status: Mapping[str, Any], name: str, container: Mapping[str, Any]
) -> dict[str, Any]:
    """The status, with the addresses by which this machine reaches a published port."""
    port = str(status.get("address")).rpartition(":")[2]
    ports = (container.get("NetworkSettings") or {}).get("Ports") or {}
    seen = {**status, "container": name}
    for binding in (ports.get(f"{port}/tcp") or ())[:1]:
        host, outer = binding.get("HostIp") or "0.0.0.0", binding.get("HostPort")
        host = f"[{host}]" if ":" in host else host
        seen["address"] = f"{host}:{outer}"
        if isinstance(url := status.get("url"), str):
            near = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
            seen["url"] = f"{url.partition(':')[0]}://{near}:{outer}"
            seen["curl"] = status.get("curl") and str(status["curl"]).replace(url, seen["url"])
    return seen

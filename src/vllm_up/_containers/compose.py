"""An override file that puts the launcher into the services of a compose project that run vLLM."""

import json
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from vllm_up._containers.daemon import DockerDaemon
from vllm_up._containers.line import RunLine, read_client, read_options
from vllm_up._containers.rewrite import (
    FOLDER,
    LAUNCHER,
    PROFILE,
    PROFILE_PATH,
    SHM_SIZE,
    Image,
    is_login_shell,
    launchers_place,
    path_with_shim,
)
from vllm_up._errors import LauncherError, SpawnError
from vllm_up._request.secrets import secrets_in_words
from vllm_up._request.wrappers import starts_server, unsupervised, why_shim_is_passed

OVERRIDE = "compose.vllm-up.yaml"
_SWITCHES = ("--all-resources", "--compatibility", "--dry-run")
_USUAL_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_HEAD = "# Written by `vllm-up docker compose`, anew each time. Its paths are this machine's.\n"


@dataclass(frozen=True)
class Project:
    # `docker` and its options, `compose` and its own, and then `up` and the rest.
    client: RunLine
    head: tuple[str, ...]
    rest: tuple[str, ...]
    files: tuple[Path, ...]
    names_files: bool

    @property
    def override(self) -> Path:
        return self.files[0].absolute().with_name(OVERRIDE)

    @property
    def words(self) -> tuple[str, ...]:
        """One `--file` ends compose's own search, so then all have to be named."""
        files = (*(() if self.names_files else self.files), self.override)
        return (*self.head, *(f"--file={file}" for file in files), *self.rest)


def read_project(words: Sequence[str], env: Mapping[str, str]) -> Project | None:
    """None unless the line makes containers from files that can be found."""
    client_options, at = read_client(words, ("docker",))
    if not at or tuple(words[at : at + 1]) != ("compose",):
        return None
    options, verb = read_options(words, at + 1, _SWITCHES)
    named = [value for name, value in options if name in ("-f", "--file")]
    listed = named or list(filter(None, env.get("COMPOSE_FILE", "").split(":")))
    files = tuple(map(Path, listed)) or _usual_files(dict(options).get("--project-directory", "."))
    makes = tuple(words[verb : verb + 1]) in (("up",), ("create",), ("run",))
    if not makes or not files or "-" in listed or any(file.name == OVERRIDE for file in files):
        return None
    client = RunLine(tuple(words[:at]), client_options, (), (), "", ())
    return Project(client, tuple(words[:verb]), tuple(words[verb:]), files, bool(named))


def _usual_files(start: str) -> tuple[Path, ...]:
    here = Path(start).absolute()
    found = (folder / name for folder in (here, *here.parents) for name in _USUAL_FILES)
    if (first := next(filter(Path.is_file, found), None)) is None:
        return ()
    overrides = (first.with_name(name.replace(".y", ".override.y")) for name in _USUAL_FILES)
    return (first, *list(filter(Path.is_file, overrides))[:1])


def services_of_vllm(
    project: Project, env: Mapping[str, str], *, may_pull: bool
) -> Iterator[tuple[str, Mapping[str, Any], Image]]:
    """Those whose image or command names vLLM. No other image is pulled or looked at."""
    try:
        ask = [*project.head, "config", "--format=json"]
        done = subprocess.run(ask, env=env, stdin=subprocess.DEVNULL, capture_output=True)
        # If the project is at fault, compose says so itself in a moment.
        services = {} if done.returncode else json.loads(done.stdout).get("services", {})
    except OSError as error:
        raise SpawnError(project.head[0], error) from None
    for name, service in services.items():
        words = " ".join([*(service.get("entrypoint") or ()), *(service.get("command") or ())])
        if "build" in service or not ("vllm" in service.get("image", "") or starts_server(words)):
            continue
        line = RunLine(
            project.client.client, project.client.client_options, (), (), service["image"], ()
        )
        yield name, service, DockerDaemon(line, env).image(may_pull=may_pull)


def override_for(
    service: Mapping[str, Any], image: Image, folder: str, ours: Mapping[str, str]
) -> tuple[dict[str, Any], str | None]:
    """Also a warning. The service's own command is never copied, since it may hold a key."""
    own = service.get("entrypoint")
    entrypoint = tuple(image.entrypoint if own is None else own)
    default = image.command if own is None else ()
    command = (*entrypoint, *(service.get("command") or default))
    given = {name: value for name, value in (service.get("environment") or {}).items() if value}
    mounts = {FOLDER: folder} | (
        {PROFILE_PATH: f"{folder}/{PROFILE}"} if is_login_shell(command) else {}
    )
    added: dict[str, Any] = {
        "environment": {"PATH": path_with_shim({**image.env, **given}), **ours},
        "volumes": [
            {
                "type": "bind",
                "source": source.replace("$", "$$"),
                "target": target,
                "read_only": True,
            }
            for target, source in mounts.items()
        ],
    }
    if not {"shm_size", "ipc"} & service.keys() and "/dev/shm" not in json.dumps(service):
        added["shm_size"] = SHM_SIZE
    why, at = why_shim_is_passed(" ".join(command)), launchers_place(command, len(entrypoint))
    if why and at is not None and at <= len(entrypoint) and not secrets_in_words(entrypoint):
        added["entrypoint"], why = [*entrypoint[:at], LAUNCHER, *entrypoint[at:]], None
        # A new entrypoint drops the image's command.
        added |= {} if service.get("command") or not default else {"command": list(default)}
    return added, why and unsupervised(why)


def write_override(project: Project, services: Mapping[str, Any]) -> None:
    try:
        project.override.write_text(_HEAD + yaml.safe_dump({"services": dict(services)}))
    except OSError as error:
        raise LauncherError(f"{project.override} cannot be written: {error.strerror}") from None

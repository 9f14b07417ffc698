"""A service of a resolved compose project, as the `docker run` line that it amounts to. Pure."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from vllm_up._containers.line import Option, RunLine
from vllm_up._containers.project import Config, Project
from vllm_up._containers.rewrite import Image, command_of
from vllm_up._request.wrappers import starts_server

# A service's keys, and the options that mean the same.
_OPTIONS = {
    "cap_add": "--cap-add",
    "cap_drop": "--cap-drop",
    "cgroup": "--cgroupns",
    "cgroup_parent": "--cgroup-parent",
    "group_add": "--group-add",
    "ipc": "--ipc",
    "platform": "--platform",
    "privileged": "--privileged",
    "read_only": "--read-only",
    "runtime": "--runtime",
    "security_opt": "--security-opt",
    "shm_size": "--shm-size",
    "tmpfs": "--tmpfs",
    "user": "--user",
    "userns_mode": "--userns",
    "working_dir": "--workdir",
}
# Those of `compose run` that `docker run` has too, and that bear on the launcher.
_OF_RUN = ("-u", "--user", "-v", "--volume", "-w", "--workdir", "--cap-add", "--cap-drop")


@dataclass(frozen=True)
class Service:
    name: str
    config: Mapping[str, Any]
    line: RunLine
    env: Mapping[str, str]
    # `compose run --entrypoint`, which beats that of an override.
    has_entrypoint_option: bool
    # Why it cannot be known what the container will be.
    unknown: str | None

    @property
    def is_built(self) -> bool:
        return "build" in self.config

    @property
    def is_cached(self) -> bool:
        """Whether it is built, and a second build gives the same image at no cost."""
        return self.is_built and not _has_no_cache(self.config)

    @property
    def mentions_vllm(self) -> bool:
        args = (self.config.get("build") or {}).get("args")
        named = [self.name, self.config.get("image"), args, self.line.last("--entrypoint")]
        return "vllm" in json.dumps([*named, self.line.args, list(self.env)]).lower()

    def runs_vllm(self, image: Image) -> bool:
        """Whether it starts vLLM, by its command or, where a script hides that, by its names."""
        _entrypoint, command = command_of(self.line, image)
        by_name = self.name == "vllm" or "vllm" in self.config.get("image", "").rpartition("/")[2]
        return by_name or starts_server(" ".join(command))


def read_service(project: Project, config: Config, name: str) -> Service:
    # Compose doubles each `$` in the JSON that it prints.
    service = json.loads(json.dumps(config["services"][name]).replace("$$", "$"))
    env = {
        key: text for key, text in (service.get("environment") or {}).items() if text is not None
    }
    options = [("--pull", _pull_policy(project, service)), *_options(service)]
    args = tuple(service.get("command") or ())
    one_off = replace(project.engine, options=())
    if project.rest[0] == "run" and name in project.services:
        one_off, args = replace(one_off, options=project.options), project.run_command or args
    options += [option for option in one_off.options if option[0] in _OF_RUN]
    env |= dict(entry.partition("=")[::2] for entry in one_off.values("-e", "--env"))
    chosen = one_off.last("--entrypoint")
    entrypoint = service.get("entrypoint") if chosen is None else chosen.split()
    if entrypoint is not None:
        options.append(("--entrypoint", json.dumps(entrypoint) if entrypoint else ""))
    unknown = None
    if "PATH" in one_off.named_variables or one_off.values("--env-from-file"):
        unknown = "the line may set its PATH, past the launcher's shim"
    # Left out only of the lines that build, it would have the next line replace the server.
    if _has_no_cache(service):
        unknown = "its image is built with no cache, so the launcher cannot be tried in it"
    image = service.get("image") or f"{config.get('name')}-{name}"
    line = replace(project.engine, options=tuple(options), image=image, args=args)
    return Service(name, service, line, env, chosen is not None, unknown)


def _has_no_cache(service: Mapping[str, Any]) -> bool:
    return bool((service.get("build") or {}).get("no_cache"))


def _options(service: Mapping[str, Any]) -> list[Option]:
    options = []
    for key, option in _OPTIONS.items():
        given = service.get(key) or []
        options += [(option, str(each)) for each in (given if isinstance(given, list) else [given])]
    for volume in service.get("volumes") or ():
        source = volume.get("source", "") if volume.get("type") == "bind" else ""
        options.append(("--volume", f"{source}:{volume['target']}:ro"))
    return options


def _pull_policy(project: Project, service: Mapping[str, Any]) -> str:
    policy = project.pull_policy(service)
    if policy in ("never", "build"):
        return "never"
    # An image that has a name is built only if it cannot be pulled.
    if "build" in service:
        return "missing" if "image" in service and not project.has("--build") else "never"
    return "always" if policy == "always" else "missing"

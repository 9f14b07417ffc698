"""Has compose build a service's image ahead of its line, so that the launcher can be tried in it.

The line's own build then comes from the cache. Otherwise the launcher would come and go with
`--build`, and each time compose would replace a healthy server.
"""

import contextlib
from pathlib import Path

from vllm_up._containers.client import ask
from vllm_up._containers.daemon import DockerDaemon
from vllm_up._containers.line import UncertainError
from vllm_up._containers.project import Project
from vllm_up._containers.service import Service, read_service
from vllm_up._files import read_head

_DOCKERFILE_BYTES = 1 << 16


def will_build(project: Project, service: Service, *, has_image: bool) -> bool:
    verb = project.rest[0]
    if not service.is_built or project.has("--no-build") or verb == "scale":
        return False
    # `up` and `run` rebuild what the named services depend on, and `create` does not.
    if verb == "create" and service.name not in (project.services or [service.name]):
        return not has_image
    return not has_image or project.has("--build") or project.pull_policy(service.config) == "build"


def dockerfile_mentions_vllm(service: Service) -> bool:
    if not (build := service.config.get("build")):
        return False
    with contextlib.suppress(OSError):
        path = Path(build.get("context", "."), build.get("dockerfile") or "Dockerfile")
        return b"vllm" in read_head(path, _DOCKERFILE_BYTES).lower()
    return "vllm" in build.get("dockerfile_inline", "").lower()


def build_first(project: Project, service: Service, daemon: DockerDaemon) -> None:
    """Builds a service's image, and those that it depends on, from which it may be built."""
    names = [service.name]
    config = {} if project.has("--no-deps") else project.resolve((), "config", service.name) or {}
    for name in sorted(config.get("services", {}).keys() - {service.name}):
        other = read_service(project, config, name)
        if other.is_cached and will_build(project, other, has_image=_has_image(other, daemon)):
            names.append(name)
    # Its progress goes where that of the line's own build does.
    if ask((*project.head, "build", *names), project.env, shown=True).returncode:
        raise UncertainError("its image could not be built")


def _has_image(service: Service, daemon: DockerDaemon) -> bool:
    with contextlib.suppress(UncertainError):
        return bool(daemon.image(service.line, may_pull=True))
    return False

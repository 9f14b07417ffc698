"""Has compose build a service's image ahead of its line, so that the launcher can be tried in it.

The line's own build then comes from the cache. Otherwise the launcher would come and go with
`--build`, and each time compose would replace a healthy server.
"""

import contextlib
from pathlib import Path

from vllm_up._containers.client import ask
from vllm_up._containers.line import UncertainError
from vllm_up._containers.project import Project
from vllm_up._containers.service import Service
from vllm_up._files import read_head

_DOCKERFILE_BYTES = 1 << 16


def will_build(project: Project, service: Service, *, has_image: bool) -> bool:
    if not service.is_built or project.has("--no-build"):
        return False
    # `up` and `run` rebuild what the named services depend on, and `create` does not.
    if project.rest[0] == "create" and service.name not in (project.services or [service.name]):
        return not has_image
    return not has_image or project.has("--build") or service.config.get("pull_policy") == "build"


def dockerfile_mentions_vllm(service: Service) -> bool:
    if service.context is None:
        return False
    with contextlib.suppress(OSError):
        path = Path(service.context, service.config["build"].get("dockerfile") or "Dockerfile")
        return b"vllm" in read_head(path, _DOCKERFILE_BYTES).lower()
    return "vllm" in service.config["build"].get("dockerfile_inline", "").lower()


def build_first(project: Project, service: Service) -> None:
    if service.config["build"].get("no_cache"):
        raise UncertainError("its image is about to be built with no cache, so it cannot be tried")
    # Its progress goes where that of the line's own build does.
    if ask((*project.head, "build", service.name), project.env, shown=True).returncode:
        raise UncertainError("its image could not be built")

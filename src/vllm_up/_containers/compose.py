"""An override file that puts the launcher into the services of a compose project that run vLLM."""

import copy
import functools
import re
import shlex
from collections.abc import Callable, Mapping, Sequence

from vllm_up._containers.builds import build_first, dockerfile_mentions_vllm, will_build
from vllm_up._containers.bundle import cached_folder
from vllm_up._containers.daemon import DockerDaemon
from vllm_up._containers.line import UncertainError
from vllm_up._containers.override import write_override
from vllm_up._containers.project import Config, Project
from vllm_up._containers.rewrite import (
    LAUNCHER,
    SHM_SIZE,
    Additions,
    Host,
    Image,
    Rewritten,
    additions_for,
    has_launcher,
    require_shim_catches,
)
from vllm_up._containers.service import Service, read_service
from vllm_up._request.secrets import mask, secrets_in_words
from vllm_up._request.wrappers import why_shim_is_passed
from vllm_up._situation import Change

# The launcher's options, as variables for a container that has these already.
Ours = Callable[[Mapping[str, str]], Mapping[str, str]]


def rewrite_compose(project: Project, ours: Ours, *, may_run: bool) -> Rewritten:
    """The line with the override, once compose has shown that nothing else changes by it."""
    if (before := project.started()) is None:
        raise UncertainError("compose does not give this project by `config --format json`")
    daemon = functools.cache(lambda: DockerDaemon(project.engine, project.env))
    may_run = may_run and not project.has("--dry-run")
    names = project.services if project.has("--no-deps") else ()
    added, left = {}, []
    for name in names or before.get("services") or ():
        service = read_service(project, before, name)
        try:
            if additions := _additions(project, service, daemon, ours, may_run=may_run):
                added[name] = _as_override(project, service, additions)
        except UncertainError as error:
            left.append(f"service {name}: {error}")
    if not added:
        if left:
            raise UncertainError("; ".join(left))
        return Rewritten(project.words(()))
    whole = project.whole()
    files = project.files_to_name(whole)
    override = str(
        write_override(added, [*project.named_files, *files], whole or before, project.env)
    )
    _require_only_additions(before, project.started([*files, override]), added)
    _require_only_additions(whole, project.whole([*files, override]), added)
    change = Change("--file", None, override, f"it puts the launcher into {', '.join(added)}")
    warning = f"left unchanged, without the launcher: {'; '.join(left)}" if left else None
    return Rewritten(project.words([*files, override]), (change,), warning)


def _additions(
    project: Project,
    service: Service,
    daemon: Callable[[], DockerDaemon],
    ours: Ours,
    *,
    may_run: bool,
) -> Additions | None:
    """What a service needs. None if it does not start vLLM, or has the launcher already."""
    line = service.line
    if has_launcher(line):
        return None
    image = _image(project, service, daemon, may_run=may_run)
    if image is None or not service.runs_vllm(image):
        return None
    if service.unknown:
        raise UncertainError(service.unknown)
    host = Host(str(cached_folder(project.env)), is_podman=daemon().is_podman)
    additions = additions_for(line, image, host, service.env, ours(service.env))
    if may_run:
        daemon().try_launcher(line, service.env, additions, host)
    return additions


def _image(
    project: Project, service: Service, daemon: Callable[[], DockerDaemon], *, may_run: bool
) -> Image | None:
    """A service's image, as the line will find it.

    One that nothing connects with vLLM is neither pulled nor built.
    """
    is_linked = service.mentions_vllm or dockerfile_mentions_vllm(service)
    try:
        image = daemon().image(service.line, may_pull=may_run and is_linked)
    except UncertainError:
        if not is_linked:
            return None
        if not service.is_built:
            raise
        image = None
    is_linked = is_linked or bool(image and service.runs_vllm(image))
    may_build = may_run and is_linked and not service.unknown
    if may_build and will_build(project, service, has_image=image is not None):
        build_first(project, service, daemon())
        return daemon().image(service.line, may_pull=False)
    if image is None:
        raise UncertainError(service.unknown or "it is not built yet; run `compose build` first")
    return image


def _as_override(project: Project, service: Service, additions: Additions) -> Config:
    """A service's part of the override.

    The service's own command is never copied, since it may hold a key.
    """
    added: Config = {
        "environment": {name: _escaped(value) for name, value in additions.env.items()},
        "volumes": [
            {"type": "bind", "source": _escaped(source), "target": target, "read_only": True}
            for target, source in additions.mounts.items()
        ],
    }
    if additions.needs_shm:
        added["shm_size"] = SHM_SIZE
    at, text = additions.place, " ".join(additions.command)
    if at is None or not why_shim_is_passed(text):
        return added
    if at > len(additions.entrypoint) or service.has_entrypoint_option:
        require_shim_catches(text)
    words = _entrypoint_as_written(project, service, additions.entrypoint)
    added["entrypoint"] = [*words[:at], LAUNCHER, *words[at:]]
    # A new entrypoint drops the image's command.
    if not service.line.args and (default := additions.command[len(additions.entrypoint) :]):
        added["command"] = list(map(_escaped, default))
    return added


def _entrypoint_as_written(project: Project, service: Service, words: Sequence[str]) -> list[str]:
    """The entrypoint with its `${VARIABLES}` still in it, so that no value of theirs is stored."""
    if service.config.get("entrypoint") is None:
        return list(map(_escaped, words))
    raw = project.resolve((), "config", "--no-interpolate", *project.services) or {}
    written = raw.get("services", {}).get(service.name, {}).get("entrypoint") or []
    written = shlex.split(written) if isinstance(written, str) else written
    secrets = secrets_in_words(words)
    literal = [word for word in written if not re.search(r"\$\{?\w+\}?$", word)]
    if len(written) != len(words) or any(mask(word, secrets) != word for word in literal):
        raise UncertainError(
            "its entrypoint would have to be copied, and may hold a secret; move its flags to "
            "`command`"
        )
    return list(written)


def _escaped(text: str) -> str:
    return text.replace("$", "$$")


def _require_only_additions(
    before: Config | None, after: Config | None, added: Mapping[str, Config]
) -> None:
    """Raises unless `after` is `before` with all that was added, and with nothing else."""
    if before is None or after is None:
        raise UncertainError("compose refuses the project with the launcher's override")
    expected = copy.deepcopy(before)
    for name in added.keys() & expected.get("services", {}).keys():
        _apply(added[name], expected["services"][name], after.get("services", {}).get(name, {}))
    if expected != after:
        raise UncertainError("with the launcher's override, compose would change more than that")


def _apply(added: Config, service: Config, got: Config) -> None:
    """Adds to `service` what we asked for. Compose's own spelling of it is taken from `got`."""
    service["environment"] = {**(service.get("environment") or {}), **added["environment"]}
    targets = [volume["target"] for volume in added["volumes"]]
    theirs = {volume.get("target"): volume for volume in got.get("volumes") or ()}
    service["volumes"] = [*(service.get("volumes") or ()), *map(theirs.get, targets)]
    if "shm_size" in added:
        service["shm_size"] = got.get("shm_size")
    if "entrypoint" in added:
        at, own = added["entrypoint"].index(LAUNCHER), service.get("entrypoint")
        service["entrypoint"] = [*own[:at], LAUNCHER, *own[at:]] if own else added["entrypoint"]
    if "command" in added:
        service["command"] = added["command"]

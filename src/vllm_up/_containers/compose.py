"""An override file that puts the launcher into the services of a compose project that run vLLM."""

import contextlib
import copy
import fcntl
import functools
import hashlib
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import yaml

from vllm_up._containers.bundle import with_lasting_folder
from vllm_up._containers.client import ask
from vllm_up._containers.daemon import DockerDaemon
from vllm_up._containers.line import UncertainError
from vllm_up._containers.project import Config, Project
from vllm_up._containers.rewrite import (
    LAUNCHER,
    SHM_SIZE,
    Additions,
    Host,
    Image,
    Ours,
    Rewritten,
    additions_for,
    has_launcher,
    is_untouched,
    require_shim_catches,
)
from vllm_up._containers.service import Service, read_service
from vllm_up._files import read_head, write_atomically
from vllm_up._request.folders import user_cache
from vllm_up._request.secrets import mask, secrets_in_words
from vllm_up._request.wrappers import why_shim_is_passed
from vllm_up._situation import Change

_DOCKERFILE_BYTES = 1 << 16
OVERRIDE = "compose.vllm-up.yaml"
_HEAD = "# Written by `vllm-up docker compose`, anew each time. Its paths are this machine's.\n"


def rewrite_compose(project: Project, ours: Ours, *, may_run: bool) -> Rewritten:
    """The line with the override, once compose has shown that nothing else changes by it."""
    if (before := project.started()) is None:
        raise UncertainError("compose does not give this project by `config --format json`")
    daemon = functools.cache(lambda: DockerDaemon(project.engine, project.env))
    may_run = may_run and not project.has("--dry-run")
    names = project.services if project.has("--no-deps") else ()
    added, left, warnings = {}, [], []
    for name in names or before.get("services") or ():
        service = read_service(project, before, name)
        try:
            additions, warning = _additions(project, service, daemon, ours, may_run=may_run)
            if additions:
                added[name] = _as_override(project, service, additions)
            if warning and service.config.get("restart") not in (None, "no"):
                warnings.append(f"service {name}: {warning}")
        except UncertainError as error:
            left.append(f"service {name}: {error}")
    if not added:
        if left:
            raise UncertainError("; ".join(left))
        return Rewritten(project.words(()))
    whole = project.whole()
    files = project.files_to_name(whole)
    override = str(
        _write_override(added, [*project.named_files, *files], whole or before, project.env)
    )
    _require_only_additions(before, project.started([*files, override]), added)
    _require_only_additions(whole, project.whole([*files, override]), added)
    change = Change("--file", None, override, f"it puts the launcher into {', '.join(added)}")
    if left:
        warnings.append(f"left unchanged, without the launcher: {'; '.join(left)}")
    return Rewritten(project.words([*files, override]), (change,), "; ".join(warnings) or None)


def _additions(
    project: Project,
    service: Service,
    daemon: Callable[[], DockerDaemon],
    ours: Ours,
    *,
    may_run: bool,
) -> tuple[Additions | None, str | None]:
    """What a service needs, and a warning if its launcher may not last.

    It needs nothing if it does not start vLLM, or has the launcher already.
    """
    line = service.line
    if has_launcher(line):
        if is_untouched(ours(service.env)) and not is_untouched(service.env):
            raise UncertainError(
                "it mounts a launcher itself, which will act unless the service's `environment` "
                "has VLLMUP_OBSERVE or VLLMUP_DISABLE"
            )
        return None, None
    image = _image(project, service, daemon, may_run=may_run)
    if image is None or not service.runs_vllm(image):
        return None, None
    if service.unknown:
        raise UncertainError(service.unknown)

    def mounting(folder: Path) -> Additions:
        host = Host(str(folder), is_podman=daemon().is_podman)
        additions = additions_for(line, image, host, service.env, ours(service.env))
        if may_run:
            daemon().try_launcher(line, service.env, additions, host)
        return additions

    return with_lasting_folder(project.env, mounting, has_trial=may_run)


def _image(
    project: Project, service: Service, daemon: Callable[[], DockerDaemon], *, may_run: bool
) -> Image | None:
    """A service's image, as the line will find it.

    One that nothing connects with vLLM is neither pulled nor built.
    """
    is_linked = service.mentions_vllm or _dockerfile_mentions_vllm(service)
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
    if may_build and _will_build(project, service, has_image=image is not None):
        _build_first(project, service, daemon())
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


def _will_build(project: Project, service: Service, *, has_image: bool) -> bool:
    verb = project.rest[0]
    if not service.is_built or project.has("--no-build") or verb == "scale":
        return False
    # `up` and `run` rebuild what the named services depend on, and `create` does not.
    if verb == "create" and service.name not in (project.services or [service.name]):
        return not has_image
    return not has_image or project.has("--build") or project.pull_policy(service.config) == "build"


def _dockerfile_mentions_vllm(service: Service) -> bool:
    if not (build := service.config.get("build")):
        return False
    with contextlib.suppress(OSError):
        path = Path(build.get("context", "."), build.get("dockerfile") or "Dockerfile")
        return b"vllm" in read_head(path, _DOCKERFILE_BYTES).lower()
    return "vllm" in build.get("dockerfile_inline", "").lower()


def _build_first(project: Project, service: Service, daemon: DockerDaemon) -> None:
    """Builds a service's image, and those that it depends on, from which it may be built.

    The launcher can then be tried in it, and the line's own build comes from the cache. Otherwise
    the launcher would come and go with `--build`, and compose would replace a healthy server.
    """
    names = [service.name]
    config = {} if project.has("--no-deps") else project.resolve((), "config", service.name) or {}
    for name in sorted(config.get("services", {}).keys() - {service.name}):
        other = read_service(project, config, name)
        if other.is_cached and _will_build(project, other, has_image=_has_image(other, daemon)):
            names.append(name)
    # Its progress goes where that of the line's own build does.
    if ask((*project.head, "build", *names), project.env, shown=True).returncode:
        raise UncertainError("its image could not be built")


def _has_image(service: Service, daemon: DockerDaemon) -> bool:
    with contextlib.suppress(UncertainError):
        return bool(daemon.image(service.line, may_pull=True))
    return False


def _write_override(
    added: Mapping[str, Config],
    files: Sequence[str],
    project: Config,
    env: Mapping[str, str],
) -> Path:
    """Writes the override beside the first of `files`, or in our cache if that place is not ours.

    In a build context it would change the image, and so have its container made anew.
    """
    text = _HEAD + yaml.safe_dump({"services": dict(added)})
    beside = Path(files[0]).absolute().with_name(OVERRIDE)
    is_named = any(Path(file).name == OVERRIDE for file in files)
    builds = (service.get("build") for service in project.get("services", {}).values())
    contexts = [Path(build.get("context", ".")) for build in builds if build]
    with contextlib.suppress(OSError):
        is_built_in = any(beside.resolve().is_relative_to(each.resolve()) for each in contexts)
        if not (is_named or is_built_in) and _write_and_hold(beside, text):
            return beside
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    cached = user_cache(env).absolute() / "vllm-up" / f"compose.{digest}.yaml"
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(cached, text)
    except OSError as error:
        raise UncertainError(f"{cached} cannot be written: {error.strerror}") from None
    return cached


def _write_and_hold(path: Path, text: str) -> bool:
    """Writes the file unless it is someone else's, and says whether it did.

    Compose inherits a lock on the file, so that another line in this folder leaves it alone.
    """
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    with os.fdopen(os.open(path, flags, 0o666), "w", encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if read_head(path, len(_HEAD)) not in (b"", _HEAD.encode()):
            return False
        file.write(text)
        file.truncate()
        os.set_inheritable(os.dup(file.fileno()), True)
    return True

"""Adds the launcher to a `docker run` line, with what only the outside can set. Pure."""

import contextlib
import csv
import hashlib
import io
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

from vllm_up._containers.line import RunLine, UncertainError
from vllm_up._errors import UsageError
from vllm_up._machine.measure import VENDORS
from vllm_up._request.folders import IMAGE_CACHES, SPARE_VOLUME, caches_of_image
from vllm_up._request.grammar import scan
from vllm_up._request.invocation import find_server
from vllm_up._request.options import is_disabled, read_options
from vllm_up._request.wrappers import WRAPPERS, why_shim_is_passed
from vllm_up._situation import Change

# The launcher's options, as variables for a container that has these already.
Ours = Callable[[Mapping[str, str]], Mapping[str, str]]
OBSERVE = "VLLMUP_OBSERVE"
FOLDER = "/opt/vllm-up/bin"
LAUNCHER = f"{FOLDER}/vllm-up"
# It has to be read after those of the image.
PROFILE, PROFILE_PATH = "profile.sh", "/etc/profile.d/zz-vllm-up.sh"
# Every queue and buffer of eight GPUs fits in half of this. A tmpfs takes RAM only as it is used.
SHM_SIZE = "8g"
_DOCKERS_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# With these of Podman's, the image does not say what the container's PATH is.
_HIDE_PATH = ("--env-host", "--env-merge", "--rootfs", "--unsetenv", "--unsetenv-all")
_GPU_DEVICE = re.compile("|".join([r"[\w.]+/gpu=", *(vendor.devices for vendor in VENDORS)]))


@dataclass(frozen=True)
class Image:
    entrypoint: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    user: str = ""


@dataclass(frozen=True)
class Host:
    # The folder that holds the launcher and its shim.
    folder: str
    # What gives a container its GPUs. None is needed where every container gets them anyway.
    gpu_options: tuple[str, ...] = ()
    is_podman: bool = False


@dataclass(frozen=True)
class Additions:
    """What puts the launcher into a container, whether by options or by compose's override."""

    # The host's path for each of the container's.
    mounts: Mapping[str, str]
    env: Mapping[str, str]
    needs_shm: bool
    # The entrypoint, the whole command, and the launcher's place in it. None leaves it to the shim.
    entrypoint: tuple[str, ...]
    command: tuple[str, ...]
    place: int | None

    def as_options(self, host: Host) -> tuple[str, ...]:
        options = [_mount(host, source, target) for target, source in self.mounts.items()]
        options += [f"--env={name}={value}" for name, value in self.env.items()]
        if self.needs_shm:
            options.append(f"--shm-size={SHM_SIZE}")
        return tuple(options)


@dataclass(frozen=True)
class Rewritten:
    words: tuple[str, ...]
    changes: tuple[Change, ...] = ()
    # What the user does not get, although the launcher is in.
    warning: str | None = None
    # What would have been added, but for `--up-observe`.
    not_done: tuple[Change, ...] = ()


def is_observed(env: Mapping[str, str]) -> bool:
    """Whether a container has `--up-observe`. A bad value is for its own launcher to report."""
    with contextlib.suppress(UsageError):
        return bool(read_options((), {OBSERVE: env.get(OBSERVE, "")}).observe)
    return False


def is_plain(env: Mapping[str, str]) -> bool:
    """The same for VLLMUP_DISABLE."""
    with contextlib.suppress(UsageError):
        return is_disabled(env)
    return False


def is_untouched(env: Mapping[str, str]) -> bool:
    """Whether these variables ask for vLLM to run as typed."""
    return is_observed(env) or is_plain(env)


def has_launcher(line: RunLine) -> bool:
    """Whether the line mounts the launcher already, as one from --up-print does."""
    return any(mount.target == PurePath(FOLDER) for mount in line.mounts)


def command_of(line: RunLine, image: Image) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The container's entrypoint, and its whole command."""
    if (chosen := line.last("--entrypoint")) is None:
        return image.entrypoint, (*image.entrypoint, *(line.args or image.command))
    # Podman takes a list too.
    entrypoint = tuple(json.loads(chosen) if chosen.startswith('["') else filter(None, [chosen]))
    # Docker drops the image's command together with its entrypoint.
    return entrypoint, (*entrypoint, *line.args)


def additions_for(
    line: RunLine, image: Image, host: Host, env: Mapping[str, str], ours: Mapping[str, str]
) -> Additions:
    """What puts the launcher into the line's container.

    `env` is what the line gives the container, and `ours` the launcher's options to pass on.
    """
    if hiding := [name for name, _value in line.options if name in _HIDE_PATH]:
        raise UncertainError(f"with {hiding[0]} the container's PATH cannot be known")
    if "PATH" in line.named_variables - env.keys():
        raise UncertainError("the line names PATH without a value")
    entrypoint, command = command_of(line, image)
    place = launchers_place(command, len(entrypoint))
    if place is None:
        require_shim_catches(" ".join(command))
    mounts = {FOLDER: host.folder}
    if is_login_shell(command):
        mounts[PROFILE_PATH] = f"{host.folder}/{PROFILE}"
    if covered := next((target for target in mounts if _is_mounted(target, line)), None):
        raise UncertainError(f"a mount of its own covers {covered}, where the launcher would go")
    added = {"PATH": path_with_shim(env, image.env)}
    may_change = not is_observed({**image.env, **env, **ours})
    if may_change and (caches := caches_of_image(image.env, {*env, *line.named_variables})):
        added[IMAGE_CACHES] = caches
    needs_shm = may_change and not _chooses_shm(line)
    return Additions(mounts, {**added, **ours}, needs_shm, entrypoint, command, place)


def variables_of(inspected: Mapping[str, Any]) -> dict[str, str]:
    """Those of an image or a container, from what `inspect` says of it."""
    entries = (inspected.get("Config") or {}).get("Env") or ()
    return dict(entry.partition("=")[::2] for entry in entries)


def path_with_shim(given: Mapping[str, str], inherited: Mapping[str, str]) -> str:
    return f"{FOLDER}:{given.get('PATH') or inherited.get('PATH') or _DOCKERS_PATH}"


def require_shim_catches(text: str) -> None:
    """Raises if this shell text starts the server past the shim."""
    if why := why_shim_is_passed(text):
        raise UncertainError(
            f"the shim would miss vLLM, since {why}; write `vllm-up` directly before that command"
        )


def rewrite(
    line: RunLine, image: Image, host: Host, env: Mapping[str, str], ours: Mapping[str, str]
) -> Rewritten:
    """The line with the launcher, and with what it lacks unless it is observed.

    A disabled one gets that too: it is the way back for a server that has come to depend on it.
    """
    additions = additions_for(line, image, host, env, ours)
    env = {**image.env, **env, **ours}
    added = list(replace(additions, needs_shm=False).as_options(host))
    changes = [Change("--mount", None, FOLDER, "the launcher and a `vllm` shim, first on PATH")]
    lacking = _lacking(line, image, host, env)
    if not is_observed(env):
        added += lacking
        changes += lacking.values()
    not_done = tuple(lacking.values()) if is_observed(env) else ()
    args, command, at = line.args, additions.command, additions.place
    if at is not None and at >= len(additions.entrypoint):
        args = (*command[len(additions.entrypoint) : at], LAUNCHER, *command[at:])
    elif at is not None:
        command = (*command[:at], LAUNCHER, *command[at:])
        added, args = [*added, f"--entrypoint={command[0]}"], command[1:]
    words = (*line.client, *line.run, *added, line.image, *args)
    return Rewritten(words, tuple(changes), not_done=not_done)


def _lacking(line: RunLine, image: Image, host: Host, env: Mapping[str, str]) -> dict[str, Change]:
    """The options that would help vLLM, and which the launcher itself does not need."""
    found = {}
    if not _chooses_shm(line):
        why = "several workers need over 64 MiB"
        found[f"--shm-size={SHM_SIZE}"] = Change("--shm-size", None, SHM_SIZE, why)
    if _loses_compiled_code(line, image, env):
        # One for each image, so that none runs what another has written.
        volume = f"vllm-up-{hashlib.sha256(os.fsencode(line.image)).hexdigest()[:12]}"
        change = Change("--mount", None, volume, "compiled code outlasts --rm in this volume")
        found[f"--mount=type=volume,src={volume},dst={SPARE_VOLUME}"] = change
    for word in host.gpu_options if lacks_gpus(line, env) else ():
        flag, _, value = word.partition("=")
        found[word] = Change(flag, None, value, "the line gives the container no GPU")
    return found


def lacks_gpus(line: RunLine, env: Mapping[str, str]) -> bool:
    return not (_is_for_cpu(line, env) or _chooses_gpus(line))


def launchers_place(command: Sequence[str], entrypoint_words: int) -> int | None:
    """Where the launcher goes in a container's command. None leaves it to the shim.

    Whatever leads up to the server, such as NGC's script, tini or `env`, stays in front.
    """
    at = find_server(command)
    before = command[: max(1, at or 0, entrypoint_words)]
    if at is None or any("vllm-up" in PurePath(word).parts for word in before):
        return None
    is_run = at <= entrypoint_words or PurePath(command[entrypoint_words]).name in WRAPPERS
    return at if is_run or PurePath(command[0]).name in WRAPPERS else None


def is_login_shell(command: Sequence[str]) -> bool:
    """Whether the command is a login shell, which may reset PATH and then reads /etc/profile.d."""
    return re.search(r"sh(?: -[\w-]+)* (?:-[a-z]*l[a-z]*|--login) ", " ".join(command)) is not None


def _is_mounted(path: str | PurePath, line: RunLine) -> bool:
    return any(PurePath(path).is_relative_to(mount.target) for mount in line.mounts)


def _mount(host: Host, source: str, target: str) -> str:
    """The option that mounts a path read-only. Its value is a row of CSV."""
    fields = ["type=bind", f"src={source}", f"dst={target}", "readonly"]
    if host.is_podman:
        fields.append("relabel=shared")
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(fields)
    return f"--mount={row.getvalue()}"


def _chooses_shm(line: RunLine) -> bool:
    return (
        line.last("--shm-size", "--pod", "--pod-id-file") is not None
        or line.last("--ipc") not in (None, "private", "shareable")
        or _is_mounted("/dev/shm", line)
    )


def _loses_compiled_code(line: RunLine, image: Image, env: Mapping[str, str]) -> bool:
    """Whether the container needs a volume of ours to keep its compiled code.

    Where the models are on a volume, the launcher inside uses that. A new volume is root's.
    """
    is_root = (line.last("-u", "--user") or image.user).partition(":")[0] in ("", "0", "root")
    is_chosen = env.get("VLLMUP_CACHE_DIR") or line.last("--volume-driver")
    models = PurePath(
        env.get("HF_HUB_CACHE") or f"{env.get('HF_HOME', '/root/.cache/huggingface')}/hub"
    )
    has_volume = _is_mounted(models, line) or _is_mounted(SPARE_VOLUME, line)
    return line.last("--rm") in ("", "true") and is_root and not is_chosen and not has_volume


def _is_for_cpu(line: RunLine, env: Mapping[str, str]) -> bool:
    devices = [env.get("VLLM_TARGET_DEVICE", "").lower()]
    devices += [value for use in scan(line.args) if use.flag == "--device" for value in use.values]
    by_name = re.search(r"(?<![a-z])cpu(?![a-z])", line.image.lower())
    return "cpu" in devices or bool(by_name) or any(name.startswith("VLLM_CPU_") for name in env)


def _chooses_gpus(line: RunLine) -> bool:
    devices = line.values("--device")
    return bool(line.values("--gpus", "--runtime")) or any(map(_GPU_DEVICE.match, devices))

"""Adds the launcher to a `docker run` line, with what only the outside can set. Pure."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from vllm_up._containers.line import RunLine
from vllm_up._machine.vendors.known import VENDORS
from vllm_up._request.folders import SPARE_VOLUME
from vllm_up._request.grammar import scan
from vllm_up._request.invocation import find_server
from vllm_up._request.wrappers import WRAPPERS, unsupervised, why_shim_is_passed
from vllm_up._situation import Change

FOLDER = "/opt/vllm-up/bin"
LAUNCHER = f"{FOLDER}/vllm-up"
# It has to be read after those of the image.
PROFILE, PROFILE_PATH = "profile.sh", "/etc/profile.d/zz-vllm-up.sh"
# Every queue and buffer of eight GPUs fits in half of this. A tmpfs takes RAM only as it is used.
SHM_SIZE = "8g"
_DOCKERS_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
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
class Rewritten:
    words: tuple[str, ...]
    changes: tuple[Change, ...]
    # The options with which the image can run the launcher at all.
    essentials: tuple[str, ...]
    gpu_options: tuple[str, ...]
    # Why the launcher will not be in front of vLLM, if it seems so.
    warning: str | None = None


def rewrite(
    line: RunLine, image: Image, host: Host, env: Mapping[str, str], ours: Mapping[str, str]
) -> Rewritten:
    """`env` is what the line gives the container, and `ours` the launcher's options to pass on."""
    env = {**image.env, **env}
    essentials = (_mount(host, host.folder, FOLDER), f"--env=PATH={path_with_shim(env)}")
    added = [*essentials, *(f"--env={name}={value}" for name, value in ours.items())]
    changes = [Change("--mount", None, FOLDER, "the launcher and a `vllm` shim, first on PATH")]
    chosen = line.last("--entrypoint")
    entrypoint = image.entrypoint if chosen is None else tuple(filter(None, [chosen]))
    # Docker drops the image's command together with its entrypoint.
    command = (*entrypoint, *(line.args or (image.command if chosen is None else ())))
    if is_login_shell(command):
        added.append(_mount(host, f"{host.folder}/{PROFILE}", PROFILE_PATH))
    if not _chooses_shm(line):
        added.append(f"--shm-size={SHM_SIZE}")
        changes.append(Change("--shm-size", None, SHM_SIZE, "several workers need over 64 MiB"))
    if _loses_compiled_code(line, image, {**env, **ours}):
        # One for each image, so that none runs what another has written.
        volume = f"vllm-up-{hashlib.sha256(os.fsencode(line.image)).hexdigest()[:12]}"
        added.append(f"--mount=type=volume,src={volume},dst={SPARE_VOLUME}")
        changes.append(
            Change("--mount", None, volume, "compiled code outlasts --rm in this volume")
        )
    gpu_options = () if _is_for_cpu(line, env) or _chooses_gpus(line) else host.gpu_options
    if gpu_options:
        added += gpu_options
        for flag, _, value in (word.partition("=") for word in gpu_options):
            changes.append(Change(flag, None, value, "the line gives the container no GPU"))
    args, at = line.args, launchers_place(command, len(entrypoint))
    if at == len(entrypoint):
        args = (LAUNCHER, *command[at:])
    elif at is not None:
        command = (*command[:at], LAUNCHER, *command[at:])
        added, args = [*added, f"--entrypoint={command[0]}"], command[1:]
    why = why_shim_is_passed(" ".join(command)) if at is None else None
    words = (*line.client, *line.run, *added, line.image, *args)
    return Rewritten(words, tuple(changes), essentials, gpu_options, why and unsupervised(why))


def launchers_place(command: Sequence[str], entrypoint_words: int) -> int | None:
    """Whatever leads up to the server, such as NGC's script, tini or `env`, stays in front.

    Shell text is left to the shim.
    """
    at = find_server(command)
    before = command[: max(1, at or 0, entrypoint_words)]
    if at is None or any("vllm-up" in PurePath(word).parts for word in before):
        return None
    is_run = at <= entrypoint_words or PurePath(command[entrypoint_words]).name in WRAPPERS
    return at if is_run or PurePath(command[0]).name in WRAPPERS else None


def is_login_shell(command: Sequence[str]) -> bool:
    """One may reset PATH, and then reads /etc/profile.d."""
    return re.search(r"sh(?: -[\w-]+)* (?:-[a-z]*l[a-z]*|--login) ", " ".join(command)) is not None


def path_with_shim(env: Mapping[str, str]) -> str:
    return f"{FOLDER}:{env.get('PATH') or _DOCKERS_PATH}"


def _mount(host: Host, source: str, target: str) -> str:
    # A field of --mount is CSV.
    source = f"src={source}"
    source = '"{}"'.format(source.replace('"', '""')) if re.search('[,"]', source) else source
    return f"--mount=type=bind,{source},dst={target},readonly{',relabel=shared' * host.is_podman}"


def _chooses_shm(line: RunLine) -> bool:
    mounts = line.values("-v", "--volume", "--mount", "--tmpfs")
    return (
        line.last("--shm-size", "--pod") is not None
        or line.last("--ipc") not in (None, "private", "shareable")
        or any(re.search(r"(?:^|[:=])/dev/shm/?(?:$|[:,])", mount) for mount in mounts)
    )


def _loses_compiled_code(line: RunLine, image: Image, env: Mapping[str, str]) -> bool:
    """Where the models are on a volume, the launcher inside uses that. A new volume is root's."""
    is_root = (line.last("-u", "--user") or image.user).partition(":")[0] in ("", "0", "root")
    is_chosen = env.get("VLLMUP_CACHE_DIR") or any(
        w.startswith("--up-cache-dir") for w in line.args
    )
    mounts = " ".join(line.values("-v", "--volume", "--mount"))
    targets = re.findall(r"(?::|(?:dst|destination|target)=)(/[^:, ]*)", mounts)
    models = PurePath(
        env.get("HF_HUB_CACHE") or f"{env.get('HF_HOME', '/root/.cache/huggingface')}/hub"
    )
    has_volume = any(map(models.is_relative_to, targets))
    return line.last("--rm") in ("", "true") and is_root and not is_chosen and not has_volume


def _is_for_cpu(line: RunLine, env: Mapping[str, str]) -> bool:
    devices = [env.get("VLLM_TARGET_DEVICE", "").lower()]
    devices += [value for use in scan(line.args) if use.flag == "--device" for value in use.values]
    by_name = re.search(r"(?<![a-z])cpu(?![a-z])", line.image.lower())
    return "cpu" in devices or bool(by_name) or any(name.startswith("VLLM_CPU_") for name in env)


def _chooses_gpus(line: RunLine) -> bool:
    devices = line.values("--device")
    return bool(line.values("--gpus", "--runtime")) or any(map(_GPU_DEVICE.match, devices))

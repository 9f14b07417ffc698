"""Reads a `docker run` line for `plan`: its command, variables, mounts, GPUs and limits."""

import contextlib
import csv
import os
import re
import shlex
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path, PurePath

from vllm_up._commands.container import can_read_again, container_env
from vllm_up._commands.plan.image import Inside, ask_image
from vllm_up._containers.daemon import DockerDaemon
from vllm_up._containers.jetson import read_jetson_line
from vllm_up._containers.line import RunLine, UncertainError, read_run_line
from vllm_up._containers.rewrite import SHM_SIZE, Image, command_of, lacks_gpus
from vllm_up._errors import UsageError
from vllm_up._machine.checkpoint import Checkpoint, UnknownError
from vllm_up._machine.model_files import is_offline, read_local
from vllm_up._machine.readings import Cgroup, Machine, Shm
from vllm_up._memory.forecast.hub import OFFLINE_VARIABLES, find_endpoint, find_token
from vllm_up._request.folders import hf_home, hub_cache, names_repository
from vllm_up._request.grammar import flag_words, scan
from vllm_up._request.invocation import find_server
from vllm_up._request.request import Request
from vllm_up._request.wrappers import starts_server
from vllm_up._situation import Change

_SHELL_OPERATORS = "();<>|&\n"
_DOCKERS_SHM_SIZE = "64m"
_TOKEN_FLAG = "--hf-token"
# vLLM's own images set no HF_ENDPOINT.
_OWN_IMAGE = r"(?:docker\.io/)?vllm/vllm-openai"


@dataclass(frozen=True)
class Container:
    line: RunLine
    # This shell's variables, and those that the line gives its container.
    host_env: Mapping[str, str]
    variables: Mapping[str, str]
    image: Image | None = None
    inside: Inside | None = None
    # Why the image could not be asked.
    problem: str | None = None
    # Whether its engine gives GPUs to a container that asks for none.
    gets_gpus_unasked: bool = False
    # Whether the launcher adds nothing to the line but itself.
    is_observed: bool = False

    @property
    def env(self) -> dict[str, str]:
        """The container's variables, with the launcher's options that this shell passes on."""
        ours = {name: text for name, text in self.host_env.items() if name.startswith("VLLMUP_")}
        return {"HOME": "/root", **(self.image.env if self.image else {}), **ours, **self.variables}

    @property
    def command(self) -> tuple[str, ...]:
        """The container's command. Unless it names vLLM's server, the entrypoint is taken to."""
        line, image = self.line, self.image or Image()
        try:
            _entrypoint, command = command_of(line, image)
        except ValueError:
            raise UsageError("the line's --entrypoint is not a valid JSON list") from None
        if find_server(command) is not None:
            return command
        if script := next(filter(starts_server, command), None):
            return _server_in(script, self.env)
        args = line.args or image.command
        return args if args[:1] == ("serve",) else ("serve", *args)

    @property
    def tagged_version(self) -> str | None:
        """The release in the tag of one of vLLM's own images."""
        found = re.search(r"(?:^|/)vllm-openai[\w-]*:v(0\.\d+\.\d+)", self.line.image)
        return found[1] if found else None

    def on_host(self, path: str | PurePath) -> Path | None:
        """The host's path for one of the container's, if a folder or a file is mounted there."""
        whole = PurePath(os.path.normpath(PurePath(self.line.last("-w", "--workdir") or "/", path)))
        above = [mount for mount in self.line.mounts if whole.is_relative_to(mount.target)]
        mount = max(above, key=lambda each: len(each.target.parts), default=None)
        if mount is None or not mount.source.startswith(("/", ".", "~")):
            return None
        source = Path(os.path.expanduser(mount.source))  # noqa: PTH111 (it never raises)
        return source.absolute() / whole.relative_to(mount.target)

    def with_config_on_host(self, args: Sequence[str]) -> tuple[str, ...]:
        """vLLM's arguments, with `--config` naming its file as the host does."""
        if "--config" not in args[:-1]:
            return tuple(args)
        at = args.index("--config") + 1
        if (path := self.on_host(args[at])) is None:
            raise UsageError(f"plan reads --config {args[at]} only from a mount of a host's path")
        return (*args[:at], str(path), *args[at + 1 :])

    def asked(self, request: Request) -> "Container":
        """The container, with what its image answers."""
        if self.image is None:
            return self
        # By the image's variables, the launcher may move its cache of models.
        image = replace(self.image, env={}) if self.is_observed else self.image
        try:
            inside = ask_image(self.line, image, request, self.variables, self.host_env)
        except (UncertainError, OSError) as error:
            return replace(self, problem=_why(error))
        return replace(self, inside=inside)

    def read_model(self, request: Request) -> Checkpoint | None:
        """The model as the container will find it, or None if it has to be downloaded.

        Raises UnknownError.
        """
        if self.inside and self.inside.problem:
            raise UnknownError(f"in the container, {self.inside.problem}")
        if self.inside and self.inside.checkpoint:
            return self.inside.checkpoint
        model = request.model or ""
        folder = self.on_host(model) if model else None
        if folder and (os.path.lexists(folder) or not names_repository(model)):
            return read_local(replace(request, model=str(folder)))
        if model.startswith("/") or (self.inside and os.path.lexists(model)):
            raise UnknownError(f"the line mounts no folder of this host at {model}")
        # What the container will download, the host's own cache may describe.
        cache = self.on_host(hub_cache(self.env)) or hub_cache(self.host_env)
        uses = request.uses
        if (given := request.text("--download-dir")) and (mounted := self.on_host(given)):
            uses += tuple(scan(flag_words({"--download-dir": str(mounted)})))
        env = {**request.env, "HF_HUB_CACHE": str(cache)}
        return read_local(replace(request, env=env, uses=uses))

    def for_hub(self, request: Request) -> Request:
        """The request with which this host asks the Hub in the container's place.

        A token stays with its Hub: the container's pair is used, or else the host's.
        """
        host, env = self.host_env, dict(request.env)
        token_file = self.on_host(env.get("HF_TOKEN_PATH") or hf_home(env) / "token")
        env["HF_TOKEN_PATH"] = str(token_file or os.devnull)
        offline = {name: "1" for name in OFFLINE_VARIABLES if is_offline(host, name)}
        offline |= {name: "1" for name in OFFLINE_VARIABLES if is_offline(env, name)}
        has_token = request.text(_TOKEN_FLAG) or find_token(env)
        names_other_hub = env.get("HF_ENDPOINT") and find_endpoint(env) != find_endpoint(host)
        if (has_token or names_other_hub) and self._knows_hub(env):
            return replace(request, env={**env, **offline})
        uses = tuple(use for use in request.uses if use.flag != _TOKEN_FLAG)
        return replace(request, env={**host, **offline}, uses=uses)

    def _knows_hub(self, env: Mapping[str, str]) -> bool:
        """Whether `env` tells which Hub the container asks. An unseen image may name its own."""
        line = self.line
        # Behind sudo or env, a variable that is passed on may have another value than here.
        if line.has_prefix and "HF_ENDPOINT" in line.values("-e", "--env"):
            return False
        if not all(map(can_read_again, line.values("--env-file"))):
            return False
        return bool(self.image or "HF_ENDPOINT" in env or re.match(_OWN_IMAGE, line.image))

    def visible_gpus(self, env: Mapping[str, str]) -> str | None:
        """CUDA_VISIBLE_DEVICES for the host, to see what vLLM will under `env`. None for all."""
        given, inner = self._given_gpus(), env.get("CUDA_VISIBLE_DEVICES")
        if given is None or inner is None:
            return inner if given is None else ",".join(given)
        # The container numbers its GPUs from 0.
        known = {str(at): name for at, name in enumerate(given)}
        names = (name.strip() for name in inner.split(","))
        return ",".join(known.get(name, "-1") if name.isdecimal() else name for name in names)

    @property
    def gets_no_gpu(self) -> bool:
        return self.is_observed and not self.gets_gpus_unasked and lacks_gpus(self.line, self.env)

    def _given_gpus(self) -> list[str] | None:
        """The GPUs that the line gives. None for all, which the launcher adds where it has none."""
        devices = (value.partition("nvidia.com/gpu=") for value in self.line.values("--device"))
        names = [name for _, is_gpu, name in devices if is_gpu]
        for value in self.line.values("--gpus"):
            names += _gpu_names(value)
        if not names:
            names = self.variables.get("NVIDIA_VISIBLE_DEVICES", "all").split(",")
        if "all" in names:
            return None
        return sorted((name.strip() for name in names), key=lambda name: (len(name), name))

    def limited(self, machine: Machine, *, is_host: bool) -> tuple[Machine, tuple[Change, ...]]:
        """The machine as the container sees it, and what the launcher adds to the line for that."""
        line, changes = self.line, []
        mount = next((each for each in line.mounts if each.target == PurePath("/dev/shm")), None)
        shm = machine.shm and replace(machine.shm, replaceable=False)
        if line.last("--ipc") == "host" or (mount and mount.source == "/dev/shm"):
            shm = shm if is_host else None
        elif mount or line.last("--ipc", "--pod") not in (None, "private", "shareable"):
            shm = None
        else:
            size = line.last("--shm-size")
            if size is None and self.is_observed:
                size = _DOCKERS_SHM_SIZE
            elif size is None:
                size, reason = SHM_SIZE, "`vllm-up docker run` adds it to the line"
                changes.append(Change("--shm-size", None, size, reason))
            shm_bytes = _size("--shm-size", size)
            shm = Shm(shm_bytes, shm_bytes) if shm_bytes else None
        limit = _size("--memory", line.last("-m", "--memory") or "0")
        cgroup = Cgroup(limit, 0, 0, at_top=True) if limit else None
        machine = replace(machine, shm=shm, cgroup=cgroup, ptxas=None, nameless_uid=None)
        # Another machine's engine may give it GPUs unasked.
        if is_host and self.gets_no_gpu:
            machine = replace(machine, gpus=())
        return machine, tuple(changes)


def find_run_line(words: Sequence[str]) -> RunLine | None:
    """The `docker run` line that these words amount to, if they do."""
    jetson = read_jetson_line(words)
    return jetson[1] if jetson else read_run_line(words)


def read_container(line: RunLine, env: Mapping[str, str]) -> Container:
    """The line with its image's description, if that is here. Nothing is pulled."""
    container = Container(line, env, container_env(line, env))
    try:
        daemon = DockerDaemon(line, env)
        unasked = daemon.info.get("DefaultRuntime") == "nvidia"
        container = replace(container, gets_gpus_unasked=unasked)
        return replace(container, image=daemon.image(line, may_pull=False))
    except (UncertainError, OSError, ValueError) as error:
        return replace(container, problem=_why(error))


def _why(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{error.filename or 'a call'}: {error.strerror}"
    return str(error)


def _server_in(script: str, env: Mapping[str, str]) -> tuple[str, ...]:
    """The command of a shell's text that starts the server, and the variables set before it."""
    text = string.Template(script.replace("\\\n", " ")).safe_substitute(env)
    # The 2 of `2>&1` is no argument.
    text = re.sub(r"(?<=\s)\d>", ">", text)
    lexer = shlex.shlex(text, posix=True, punctuation_chars=_SHELL_OPERATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    words: list[str] = []
    with contextlib.suppress(ValueError):
        words = list(lexer)
    if (at := find_server(words)) is None:
        raise UsageError("plan cannot read vLLM's line in this shell text; give it that line alone")
    server = takewhile(lambda word: not word or word.strip(_SHELL_OPERATORS), words[at:])
    return (*words[:at], *server)


def _gpu_names(value: str) -> list[str]:
    """The GPUs that a value of `--gpus` names. It is a row of CSV, such as `"device=0,1"`."""
    for field in next(csv.reader([value.strip("'")]), []):
        key, _, text = field.rpartition("=")
        if key == "device":
            return text.split(",")
        if key in ("", "count") and re.fullmatch(r"\d{1,3}", text):
            return [str(at) for at in range(int(text))] or ["-1"]
    return ["all"]


def _size(option: str, text: str) -> int:
    """A size as Docker reads it: `64m`, `2GB`, `1.5GiB`, or bytes."""
    if not (found := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([kmgt]?)i?b?", text.lower())):
        raise UsageError(f"{option} {text!r} is not a size, such as 8g")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))

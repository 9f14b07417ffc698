"""Asks the Docker daemon about itself and an image. Pulling and running are left to `docker`."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm_up._containers.client import Done, ask, json_object, last_words
from vllm_up._containers.line import RunLine, TrialError, UncertainError
from vllm_up._containers.rewrite import (
    LAUNCHER,
    Additions,
    Host,
    Image,
    require_shim_catches,
    variables_of,
)

_DEFAULT_ADDRESS = "unix:///var/run/docker.sock"
_LOCAL = re.compile(r"unix:|(?:tcp://)?(?:localhost|127\.0\.0\.1|\[::1\])(?::|$)")
_TIMEOUT_S = 20
# The line's options that choose an image, and those that a pull needs besides.
_CHOOSE_IMAGE = ("--platform", "--arch", "--os", "--variant")
_FOR_PULL = (
    *_CHOOSE_IMAGE,
    "--authfile",
    "--cert-dir",
    "--creds",
    "--decryption-key",
    "--disable-content-trust",
    "--retry",
    "--retry-delay",
    "--tls-verify",
    "--quiet",
    "-q",
)
# Those that decide whether a container starts at all. None of them leaves anything behind.
_FOR_TRIAL = (
    *_CHOOSE_IMAGE,
    "--cap-add",
    "--cap-drop",
    "--cgroup-parent",
    "--cgroupns",
    "--cgroups",
    "--disable-content-trust",
    "--gidmap",
    "--group-add",
    "--privileged",
    "--read-only",
    "--runtime",
    "--security-opt",
    "--uidmap",
    "--ulimit",
    "--user",
    "--userns",
    "--workdir",
    "-u",
    "-w",
)
# The same for variables. No other goes on a command line of ours, since it may be a secret.
_TRIAL_VARIABLES = re.compile(
    r"NVIDIA_(?:DISABLE_REQUIRE|REQUIRE_\w+|VISIBLE_DEVICES|DRIVER_CAPABILITIES)"
    r"|LD_LIBRARY_PATH|LD_PRELOAD|PYTHONHOME|PYTHONPATH"
)
_ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64"}


class DockerDaemon:
    info: Mapping[str, Any]
    _sdk: Any

    def __init__(self, line: RunLine, env: Mapping[str, str]) -> None:
        """Reaches the daemon that the line's client would. The rest of `line` does not count."""
        self._line, self._env = line, env
        # Distributions install Podman as `docker` too. It has no daemon, and names its own faults.
        self.is_podman = "podman" in self._docker("--version").stdout.lower()
        if self.is_podman:
            self._sdk, self.info = None, _podmans_devices()
            return
        self._address = self._find_address()
        if not is_local_address(self._address):
            raise UncertainError(
                f"the Docker daemon at {self._address} is on another machine, which cannot mount "
                "the launcher from here; run this line there, or build the image"
            )
        # Behind sudo only `docker` can reach the daemon, and the single file has no SDK.
        by_sdk = self._address.startswith("unix:") and not line.has_prefix
        self._sdk = _connect(self._address) if by_sdk else None
        self.info = self._ask_info()

    def image(self, line: RunLine, *, may_pull: bool) -> Image:
        """The line's image. It is pulled first, where the line's --pull says so."""
        policy = (line.last("--pull") or "missing").lower() if may_pull else "never"
        found = self._inspect(line)
        if policy in ("always", "newer") or (policy == "missing" and found is None):
            # Its progress goes where that of `docker run` does.
            done = self._docker("pull", *line.as_words(*_FOR_PULL), line.image, shown=True)
            if done.returncode and (policy == "always" or found is None):
                raise UncertainError(f"the image {line.image} could not be pulled")
            found = self._inspect(line)
        if found is None:
            why = "the line does not pull it" if may_pull else "none is pulled now; pull it first"
            raise UncertainError(f"there is no image {line.image} here, and {why}")
        config = found.get("Config") or {}
        entrypoint, command = (tuple(config.get(name) or ()) for name in ("Entrypoint", "Cmd"))
        return Image(entrypoint, command, variables_of(found), config.get("User") or "")

    def try_launcher(
        self,
        line: RunLine,
        env: Mapping[str, str],
        additions: Additions,
        host: Host,
        gpu_options: Sequence[str] = (),
    ) -> None:
        """Raises unless the launcher runs in a container like the line's, and will see vLLM."""
        options = ["--rm", "--network=none", *line.as_words(*_FOR_TRIAL)]
        if line.last("--pull") == "never":
            options.append("--pull=never")
        # One of them may hold the container's Python.
        options += [each.word for each in line.mounts if _is_there(each.source)]
        options += trial_variables(env)
        options += [*additions.as_options(host), *gpu_options]
        done = self._docker("run", *options, f"--entrypoint={LAUNCHER}", line.image, "--version")
        if done.returncode and "python" in done.stderr.lower():
            raise UncertainError(
                f"the image {line.image} has no Python 3.10 or later as `python3` on its PATH"
            )
        if done.returncode:
            raise TrialError(f"a trial run in {line.image} failed: {last_words(done)}")
        scripts = [word for word in additions.command if re.fullmatch(r"[\w/.][\w/.-]*\.sh", word)]
        if scripts and additions.place is None:
            done = self._docker("run", *options, "--entrypoint=cat", line.image, *scripts)
            require_shim_catches(done.stdout)

    def _find_address(self) -> str:
        line, options = self._line, dict(self._line.client_options)
        if given := options.get("-H") or options.get("--host"):
            return given
        by_context = line.has_prefix or options.keys() & {"-c", "--context"}
        if not by_context and (given := self._env.get("DOCKER_HOST")):
            return given
        done = self._docker("context", "inspect", "--format={{.Endpoints.docker.Host}}")
        return done.stdout.strip() if "://" in done.stdout else _DEFAULT_ADDRESS

    def _ask_info(self) -> Mapping[str, Any]:
        if self._sdk:
            try:
                return dict(self._sdk.info())
            except OSError:
                # `docker` says better why.
                self._sdk = None
        done = self._docker("info", "--format={{json .}}")
        info = json_object(done)
        if info and info.get("ServerVersion"):
            return info
        said = f"{done.stderr} {info and info.get('ServerErrors')}".lower()
        denied = "permission denied" in said
        fix = "put sudo in front of docker" if denied else "start it, or check DOCKER_HOST"
        why = "refuses this user" if denied else "does not answer"
        raise UncertainError(f"the Docker daemon at {self._address} {why}; {fix}")

    def _inspect(self, line: RunLine) -> Mapping[str, Any] | None:
        """The image's description. None if it is not here, or is here for another platform."""
        if self._sdk is None:
            # Only the default format is the same in Podman: a list.
            done = self._docker("image", "inspect", line.image)
            found = None if done.returncode else dict(json.loads(done.stdout)[0])
        else:
            try:
                found = dict(self._sdk.inspect_image(line.image))
            except OSError:
                found = None
        platform = line.last("--platform") or self._env.get("DOCKER_DEFAULT_PLATFORM", "")
        wanted = line.last("--arch") or "".join(platform.lower().split("/")[1:2])
        wanted = _ARCHITECTURES.get(wanted, wanted)
        if found and wanted and found.get("Architecture", wanted) != wanted:
            return None
        return found

    def _docker(self, *words: str, shown: bool = False) -> Done:
        return ask((*self._line.client, *words), self._env, shown=shown)


def is_local_address(address: str) -> bool:
    return _LOCAL.match(address) is not None


def trial_variables(env: Mapping[str, str]) -> list[str]:
    return [f"--env={name}={env[name]}" for name in filter(_TRIAL_VARIABLES.fullmatch, env)]


def _is_there(source: str) -> bool:
    """Whether a mount's source is a path that exists, so that a trial run makes nothing."""
    return source.startswith(("/", ".")) and os.path.exists(source)  # noqa: PTH110 (never raises)


def _podmans_devices() -> Mapping[str, Any]:
    """Podman's GPUs, as `docker info` would list them."""
    specs = (
        path for folder in ("/etc/cdi", "/var/run/cdi") for path in Path(folder).glob("nvidia*")
    )
    return {"DiscoveredDevices": [{"ID": "nvidia.com/gpu=all"} for _spec in specs]}


def _connect(address: str) -> Any:
    """The SDK's client, or None. Its errors of HTTP and of sockets are all OSErrors."""
    try:
        from docker.errors import DockerException

        from docker import APIClient
    except ImportError:
        return None
    try:
        return APIClient(address, version="auto", timeout=_TIMEOUT_S)
    except DockerException:
        return None

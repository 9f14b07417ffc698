"""Asks the Docker daemon about itself and an image. Pulling and running are left to `docker`."""

import contextlib
import json
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm_up._containers.line import RunLine
from vllm_up._containers.rewrite import LAUNCHER, Image
from vllm_up._errors import LauncherError, SpawnError

_DEFAULT_ADDRESS = "unix:///var/run/docker.sock"
_LOCAL = re.compile(r"unix:|(?:tcp://)?(?:localhost|127\.0\.0\.1|\[::1\])(?::|$)")
_TIMEOUT_S = 20
_STDERR = 2
# On some hosts no container starts without these, so a trial run has the line's own.
_NEEDED = (("-u", "--user"), ("--runtime",), ("--cgroups",), ("--userns",), ("--security-opt",))


class DockerDaemon:
    info: Mapping[str, Any]
    _sdk: Any

    def __init__(self, line: RunLine, env: Mapping[str, str]) -> None:
        self._line, self._env = line, env
        # Distributions install Podman as `docker` too. It has no daemon, and names its own faults.
        self.is_podman = "podman" in self._docker("--version").stdout.lower()
        if self.is_podman:
            self._sdk, self.info = None, _podmans_devices()
            return
        self._address = self._find_address()
        if not _LOCAL.match(self._address):
            raise LauncherError(
                f"the Docker daemon at {self._address} is on another machine, which cannot mount "
                "the launcher from here; run this line there, or build the image"
            )
        # Behind sudo only `docker` can reach the daemon, and the single file has no SDK.
        by_sdk = self._address.startswith("unix:") and not line.has_sudo
        self._sdk = _connect(self._address) if by_sdk else None
        self.info = self._ask_info()

    def image(self, *, may_pull: bool) -> Image:
        """Pulls it first, where the line's --pull says so."""
        line = self._line
        policy = (line.last("--pull") or "missing") if may_pull else "never"
        found = None if policy == "always" else self._inspect()
        if found is None and policy != "never":
            quiet = ["--quiet"] if line.values("-q", "--quiet") else []
            # Its progress goes where that of `docker run` does.
            if self._docker("pull", *quiet, *self._platform, line.image, shown=True).returncode:
                raise LauncherError(
                    f"the image {line.image} could not be pulled; see Docker's reason above"
                )
            found = self._inspect()
        if found is None:
            why = (
                "the line does not pull it" if may_pull else "--up-print pulls none; pull it first"
            )
            raise LauncherError(f"there is no image {line.image} here, and {why}")
        config = found.get("Config") or {}
        env = dict(entry.partition("=")[::2] for entry in config.get("Env") or ())
        entrypoint, command = (tuple(config.get(name) or ()) for name in ("Entrypoint", "Cmd"))
        return Image(entrypoint, command, env, config.get("User") or "")

    def refusal_of(self, options: Sequence[str]) -> str | None:
        """Why no container can be started with these options, if none can."""
        done = self._try_launcher(options)
        return _reason(done) if done.returncode else None

    def require_launcher_runs(self, essentials: Sequence[str]) -> None:
        line, done = self._line, self._try_launcher(essentials)
        if done.returncode and "python" in done.stderr.lower():
            raise LauncherError(
                f"the image {line.image} has no Python 3.10 or later as `python3` on its PATH, "
                "which the launcher needs; is it an image of vLLM?"
            )
        if done.returncode:
            raise LauncherError(f"the launcher cannot run in {line.image}: {_reason(done)}")

    def _try_launcher(self, options: Sequence[str]) -> "subprocess.CompletedProcess[str]":
        line = self._line
        own = [f"{names[-1]}={value}" for names in _NEEDED for value in line.values(*names)]
        how = ("--rm", "--network=none", *self._platform, *own, *options)
        return self._docker("run", *how, f"--entrypoint={LAUNCHER}", line.image, "--version")

    @property
    def _platform(self) -> list[str]:
        return [f"--platform={name}" for name in self._line.values("--platform")[-1:]]

    def _find_address(self) -> str:
        line, options = self._line, dict(self._line.client_options)
        if given := options.get("-H") or options.get("--host"):
            return given
        by_context = line.has_sudo or options.keys() & {"-c", "--context"}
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
        info = _parsed(done.stdout)
        if info and info.get("ServerVersion"):
            return info
        said = f"{done.stderr} {info and info.get('ServerErrors')}".lower()
        denied = "permission denied" in said
        fix = "put sudo in front of docker" if denied else "start it, or check DOCKER_HOST"
        why = "refuses this user" if denied else "does not answer"
        raise LauncherError(f"the Docker daemon at {self._address} {why}; {fix}")

    def _inspect(self) -> Mapping[str, Any] | None:
        if self._sdk is None:
            # Only the default format is the same in Podman: a list.
            done = self._docker("image", "inspect", self._line.image)
            return None if done.returncode else dict(json.loads(done.stdout)[0])
        try:
            return dict(self._sdk.inspect_image(self._line.image))
        except OSError:
            return None

    def _docker(self, *words: str, shown: bool = False) -> "subprocess.CompletedProcess[str]":
        try:
            return subprocess.run(
                [*self._line.client, *words],
                env=self._env,
                # What is piped in is meant for the container. sudo asks at the terminal.
                stdin=subprocess.DEVNULL,
                stdout=_STDERR if shown else subprocess.PIPE,
                stderr=None if shown else subprocess.PIPE,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise SpawnError(self._line.client[0], error) from None


def _podmans_devices() -> Mapping[str, Any]:
    """As `docker info` would list them."""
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


def _reason(done: "subprocess.CompletedProcess[str]") -> str:
    lines = [line for line in done.stderr.splitlines() if line.strip() and "--help" not in line]
    return lines[-1] if lines else f"it ended with status {done.returncode}"


def _parsed(text: str) -> Mapping[str, Any] | None:
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(text))
    return None

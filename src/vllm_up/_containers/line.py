"""Reads a pasted `docker run` or `podman run` line. Pure."""

import csv
import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from vllm_up._errors import LauncherError, UsageError
from vllm_up._request.options import OPTIONS, GivenOptions, split_options

# Docker's and sudo's options that take no value, or that do: in each case the shorter list.
_RUN_SWITCHES = frozenset(
    [
        "-d",
        "-i",
        "-t",
        "-P",
        "-q",
        "--detach",
        "--disable-content-trust",
        "--help",
        "--init",
        "--interactive",
        "--no-healthcheck",
        "--oom-kill-disable",
        "--privileged",
        "--publish-all",
        "--quiet",
        "--read-only",
        "--rm",
        "--sig-proxy",
        "--tty",
        "--use-api-socket",
        # Podman's own.
        "--env-host",
        "--http-proxy",
        "--no-hostname",
        "--no-hosts",
        "--passwd",
        "--read-only-tmpfs",
        "--replace",
        "--rmi",
        "--rootfs",
        "--tls-verify",
        "--unsetenv-all",
    ]
)
# Some that do take one. About any other option the client is asked.
_RUN_VALUED = frozenset(
    [
        *("-e", "-p", "-u", "-v", "-w", "--device", "--entrypoint", "--env", "--env-file"),
        *("--gpus", "--ipc", "--name", "--network", "--pull", "--runtime", "--shm-size"),
    ]
)
_DOCKER_SWITCHES = frozenset(
    [
        "-D",
        "-r",
        "-v",
        "--debug",
        "--help",
        "--noout",
        "--remote",
        "--syslog",
        "--tls",
        "--tlsverify",
        "--transient-store",
        "--version",
    ]
)
# Those of `env` are among them.
_SUDO_VALUED = frozenset(
    [
        "-C",
        "-D",
        "-g",
        "-h",
        "-p",
        "-R",
        "-r",
        "-T",
        "-t",
        "-U",
        "-u",
        "--chdir",
        "--group",
        "--host",
        "--prompt",
        "--unset",
        "--user",
    ]
)

_TAKE_A_NAME = frozenset(
    ["--hostname", "--name", "--network", "--project-directory", "--project-name", "-p", "-w"]
)
_LONG = {"-q": "--quiet", "-u": "--user", "-v": "--volume", "-w": "--workdir"}

_MAKE = ("run", "create")

Option = tuple[str, str]


class UncertainError(LauncherError):
    """The launcher cannot be put into a line with certainty, so the line is to run unchanged."""


class TrialError(UncertainError):
    """The launcher did not run in a trial, perhaps because its folder cannot be mounted."""


@dataclass(frozen=True)
class Mount:
    # A path of the host's, a volume's name, or nothing.
    source: str
    target: PurePath
    # The option that makes it.
    word: str


@dataclass(frozen=True)
class RunLine:
    # `sudo` or `env` and their words, if any, then `docker` and its own options.
    client: tuple[str, ...]
    client_options: tuple[Option, ...]
    # `run` and its options as they were typed, and as pairs.
    run: tuple[str, ...]
    options: tuple[Option, ...]
    image: str
    args: tuple[str, ...]

    @property
    def has_prefix(self) -> bool:
        """Whether `docker` has another user or environment than we do."""
        return client_start(self.client) > 0

    @property
    def mounts(self) -> list[Mount]:
        kinds = ("-v", "--volume", "--mount", "--tmpfs")
        return [_read_mount(name, value) for name, value in self.options if name in kinds]

    @property
    def named_variables(self) -> set[str]:
        """The variables that `-e` names, with a value or without."""
        return {entry.partition("=")[0] for entry in self.values("-e", "--env")}

    def as_words(self, *names: str) -> list[str]:
        """These options again, for another command."""
        return [_as_word(name, value) for name, value in self.options if name in names]

    def values(self, *names: str) -> list[str]:
        return [value for name, value in self.options if name in names]

    def last(self, *names: str) -> str | None:
        return next(reversed(self.values(*names)), None)


def split_own_options(words: Sequence[str]) -> tuple[GivenOptions, tuple[str, ...]]:
    """The launcher's options in a container's line, and the line without them.

    Words that only look like them are another program's. So is all that follows a launcher which
    the line names itself, as a command or an image.
    """
    end = next((at for at in range(1, len(words)) if _names_launcher(words, at)), len(words))
    given: GivenOptions = ()
    rest: list[str] = []
    for is_foreign, stretch in itertools.groupby(words[:end], _is_foreign):
        part = tuple(stretch)
        ours, others = ((), part) if is_foreign else split_options(part)
        given += ours
        rest += others
    return given, (*rest, *words[end:])


def _is_foreign(word: str) -> bool:
    flag = word.partition("=")[0].replace("_", "-")
    return flag.startswith("--up-") and all(flag != option.flag for option in OPTIONS)


def _names_launcher(words: Sequence[str], at: int) -> bool:
    pattern = r"(?:--entrypoint=|[^=\s]*/)?vllm-up(?:[:@][^/\s]+)?"
    return words[at - 1] not in _TAKE_A_NAME and re.fullmatch(pattern, words[at]) is not None


def _as_word(name: str, value: str) -> str:
    name = _LONG.get(name, name)
    return name if name in _RUN_SWITCHES and not value else f"{name}={value}"


def _read_mount(name: str, value: str) -> Mount:
    if name == "--mount":
        pairs = (field.partition("=") for field in next(csv.reader([value]), []))
        fields = {key.lower(): text for key, _, text in pairs}
        source = fields.get("source") or fields.get("src", "")
        target = fields.get("target") or fields.get("dst") or fields.get("destination", "")
    elif name != "--tmpfs" and ":" in value:
        source, target = value.split(":")[:2]
    else:
        source, target = "", value.partition(":")[0]
    return Mount(source, PurePath(target), _as_word(name, value))


def word_at(words: Sequence[str], at: int) -> str:
    """The word in this place, or nothing beyond the end."""
    return words[at] if at < len(words) else ""


def skip(words: Sequence[str], at: int, optional: str) -> int:
    """The place after an optional word, if that stands at `at`."""
    return at + 1 if word_at(words, at) == optional else at


def find_run(words: Sequence[str], verbs: Collection[str] = _MAKE) -> int | None:
    """Where the options of a `run` or `create` of Docker's or Podman's begin, or of other verbs."""
    _options, verb = read_client(words, ("docker", "podman"))
    at = skip(words, verb, "container")
    return at + 1 if verb and word_at(words, at) in verbs else None


def has_unusual_option(words: Sequence[str], at: int) -> bool:
    """Whether, of the options from `at` on, one might be a switch that is new to us."""
    options, _end = read_options(words, at, _RUN_SWITCHES)
    return any(name not in _RUN_SWITCHES | _RUN_VALUED for name, _value in options)


def read_run_line(words: Sequence[str], switches: Collection[str] = ()) -> RunLine | None:
    """Reads a `run` line, or gives None for any other.

    A newer client may have more `switches` than we know.
    """
    line = _read_line(words, find_run(words), switches)
    if line and not line.image.strip():
        raise UsageError(
            "this `docker run` line names no image; is a backslash missing, or a space after one?"
        )
    return line


def read_exec_line(words: Sequence[str]) -> RunLine | None:
    """Reads an `exec` line that has a command. Its container stands in the place of the image."""
    line = _read_line(words, find_run(words, ("exec",)), ("-l", "--latest", "--no-session"))
    return line if line and line.args else None


def _read_line(words: Sequence[str], at: int | None, switches: Collection[str]) -> RunLine | None:
    if at is None:
        return None
    client_options, verb = read_client(words, ("docker", "podman"))
    options, end = read_options(words, at, _RUN_SWITCHES.union(switches))
    if ("--help", "") in options:
        return None
    image = skip(words, end, "--")
    return RunLine(
        tuple(words[:verb]),
        client_options,
        tuple(words[verb:end]),
        options,
        word_at(words, image),
        tuple(words[image + 1 :]),
    )


def read_client(
    words: Sequence[str], names: Collection[str], switches: Collection[str] = _DOCKER_SWITCHES
) -> tuple[tuple[Option, ...], int]:
    """The options of one of these programs, and where its command stands. 0 for any other."""
    at = client_start(words)
    if PurePath(word_at(words, at)).name not in names:
        return (), 0
    return read_options(words, at + 1, switches)


def client_start(words: Sequence[str]) -> int:
    """Where the program stands, behind any `sudo` and `env`."""
    at = 0
    while PurePath(word_at(words, at)).name in ("sudo", "env"):
        at += 1
        while at < len(words) and (words[at].startswith("-") or "=" in words[at]):
            at += 2 if words[at] in _SUDO_VALUED else 1
    return at


def read_options(
    words: Sequence[str], at: int, switches: Collection[str]
) -> tuple[tuple[Option, ...], int]:
    """The options from `at` on, and where they end. Docker's parser is Go's pflag."""
    found = []
    while at < len(words) and words[at].startswith("-") and words[at] not in ("-", "--"):
        word = words[at]
        at += 1
        # `-itv a:b`, `-p80:80` and `-e=A` are all valid.
        while word[1] != "-" and word[:2] in switches and word[2:3] not in ("", "="):
            found.append((word[:2], ""))
            word = f"-{word[2:]}"
        if word[1] == "-":
            name, attached, value = word.partition("=")
        else:
            name, attached, value = word[:2], word[2:], word[2:].removeprefix("=")
        if not attached and name not in switches:
            value, at = word_at(words, at), at + 1
        found.append((name, value))
    return tuple(found), at

"""Reads a pasted `docker run` or `podman run` line. Pure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from vllm_up._errors import UsageError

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
        "--version",
    ]
)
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
        "--user",
    ]
)

Option = tuple[str, str]


@dataclass(frozen=True)
class RunLine:
    # `sudo` and its words, if any, then `docker` and its own options.
    client: tuple[str, ...]
    client_options: tuple[Option, ...]
    # `run` and its options as they were typed, and as pairs.
    run: tuple[str, ...]
    options: tuple[Option, ...]
    image: str
    args: tuple[str, ...]

    @property
    def has_sudo(self) -> bool:
        return PurePath(self.client[0]).name == "sudo"

    def values(self, *names: str) -> list[str]:
        return [value for name, value in self.options if name in names]

    def last(self, *names: str) -> str | None:
        return next(reversed(self.values(*names)), None)


def read_run_line(words: Sequence[str]) -> RunLine | None:
    """None if `words` are not a `run` or `create` of Docker's or Podman's."""
    client_options, verb = read_client(words, ("docker", "podman"))
    at = verb + (tuple(words[verb : verb + 1]) == ("container",))
    if not verb or tuple(words[at : at + 1]) not in (("run",), ("create",)):
        return None
    options, end = read_options(words, at + 1, _RUN_SWITCHES)
    if ("--help", "") in options:
        return None
    image = end + (tuple(words[end : end + 1]) == ("--",))
    if image >= len(words) or not words[image].strip():
        raise UsageError(
            "this `docker run` line names no image; is a backslash missing, or a space after one?"
        )
    return RunLine(
        tuple(words[:verb]),
        client_options,
        tuple(words[verb:end]),
        options,
        words[image],
        tuple(words[image + 1 :]),
    )


def read_client(
    words: Sequence[str], names: Collection[str], switches: Collection[str] = _DOCKER_SWITCHES
) -> tuple[tuple[Option, ...], int]:
    """The options of one of these programs, and where its command stands. 0 for any other."""
    at = _after_sudo(words) if words and PurePath(words[0]).name == "sudo" else 0
    if at >= len(words) or PurePath(words[at]).name not in names:
        return (), 0
    return read_options(words, at + 1, switches)


def _after_sudo(words: Sequence[str]) -> int:
    at = 1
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
            value, at = "".join(words[at : at + 1]), at + 1
        found.append((name, value))
    return tuple(found), at

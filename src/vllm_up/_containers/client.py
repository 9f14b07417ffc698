"""Finds a container runtime's client in a line, and asks it questions."""

import json
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, TypeAlias

from vllm_up._request.invocation import find_server
from vllm_up._request.wrappers import WRAPPERS

Done: TypeAlias = "subprocess.CompletedProcess[str]"

_CLIENTS = (
    "apptainer",
    "docker",
    "docker-compose",
    "jetson-containers",
    "nerdctl",
    "podman",
    "podman-compose",
    "singularity",
)
_VERBS = frozenset(["compose", "create", "exec", "instance", "run", "scale", "up", "watch"])
_NAME_A_USER = ("-g", "-u", "--group", "--user")
_STDERR = 2


def find_client(words: Sequence[str]) -> int | None:
    """Where such a client stands: first, or behind a wrapper such as sudo."""
    names = [PurePath(word).name for word in words[: find_server(words)]]
    if not names or names[0] not in WRAPPERS:
        return 0 if names and names[0] in _CLIENTS else None
    # A user, a group or an environment may be called `docker` too.
    last_verb = max((at for at, word in enumerate(names) if word in _VERBS), default=0)
    places = (at for at in range(1, last_verb) if names[at - 1] not in _NAME_A_USER)
    return next((at for at in places if names[at] in _CLIENTS), None)


def ask(
    command: Sequence[str],
    env: Mapping[str, str],
    *,
    text: str = "",
    shown: bool = False,
    timeout_s: float | None = None,
) -> Done:
    """Runs a client on `text`. What is piped to us is for the container; sudo asks the terminal."""
    return subprocess.run(
        command,
        env=env,
        input=text,
        stdout=_STDERR if shown else subprocess.PIPE,
        stderr=None if shown else subprocess.PIPE,
        encoding="utf-8",
        errors="surrogateescape",
        timeout=timeout_s,
    )


def ask_switches(command: Sequence[str], env: Mapping[str, str]) -> frozenset[str]:
    """The options that this command's `--help` lists without a value."""
    text = ask((*command, "--help"), env).stdout
    rows = re.findall(r"(?m)^ {2}(?:(-\w), | {4})(--[\w.-]+)(?: {2}|$)", text)
    return frozenset(name for row in rows for name in row if name)


def json_object(done: Done) -> dict[str, Any] | None:
    try:
        return dict(json.loads(done.stdout))
    except (ValueError, TypeError):
        return None


def json_objects(done: Done) -> list[dict[str, Any]]:
    """The objects of a list, or the one object, that it has printed."""
    try:
        found = json.loads(done.stdout)
    except (ValueError, RecursionError):
        return []
    return [it for it in (found if isinstance(found, list) else [found]) if isinstance(it, dict)]


def last_words(done: Done) -> str:
    lines = [line for line in done.stderr.splitlines() if line.strip() and "--help" not in line]
    return lines[-1] if lines else f"it ended with status {done.returncode}"

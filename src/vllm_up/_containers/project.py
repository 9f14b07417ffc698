"""A compose line, and its project as compose itself resolves it.

None of compose's rules is relied on here. Whatever is guessed is put to compose, and counts only
if the project comes out the same. What compose answers holds secrets, and stays in memory.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from vllm_up._containers.client import ask, ask_switches, json_object
from vllm_up._containers.line import (
    Option,
    RunLine,
    UncertainError,
    client_start,
    read_client,
    read_options,
    skip,
    word_at,
)

Config = dict[str, Any]

_SWITCHES = (
    "--all-resources",
    "--compatibility",
    "--dry-run",
    "--help",
    "--no-ansi",
    "--no-cleanup",
    "--verbose",
)
_MAKE_CONTAINERS = ("create", "run", "scale", "up", "watch")
_ENGINES = {"docker-compose": "docker", "podman-compose": "podman"}
_USUAL_NAMES = [
    f"{stem}.{end}" for stem in ("compose", "docker-compose") for end in ("yaml", "yml")
]
# A project in which compose fills in these two variables, from wherever it reads them.
_QUESTION = json.dumps(
    {
        "services": {
            "x": {"image": "x", "command": ["${COMPOSE_FILE:-}", "${COMPOSE_PATH_SEPARATOR:-:}"]}
        }
    }
)


@dataclass(frozen=True)
class Project:
    # The client of the engine that compose talks to.
    engine: RunLine
    # Compose and its own options, as typed and as pairs.
    head: tuple[str, ...]
    head_options: tuple[Option, ...]
    # `up` or its like and all that follows, as typed and in parts.
    rest: tuple[str, ...]
    options: tuple[Option, ...]
    services: tuple[str, ...]
    run_command: tuple[str, ...]
    env: Mapping[str, str]

    @property
    def named_files(self) -> list[str]:
        return [value for name, value in self.head_options if name in ("-f", "--file")]

    def has(self, switch: str) -> bool:
        return dict((*self.head_options, *self.options)).get(switch) in ("", "true")

    def pull_policy(self, service: Mapping[str, Any]) -> str:
        given = dict(self.options).get("--pull", "policy")
        return str(service.get("pull_policy", "missing")) if given == "policy" else given

    def words(self, files: Sequence[str]) -> tuple[str, ...]:
        return (*self.head, *(f"--file={file}" for file in files), *self.rest)

    def resolve(self, files: Sequence[str] = (), *more: str, text: str = "") -> Config | None:
        """The project with these files added to the line. None if compose refuses it."""
        head = (*self.head, *(f"--file={file}" for file in files))
        done = ask((*head, *(more or ("config",)), "--format=json"), self.env, text=text)
        return None if done.returncode else json_object(done)

    def started(self, files: Sequence[str] = ()) -> Config | None:
        """The part of the project that this line starts."""
        return self.resolve(files, "config", *self.services)

    def whole(self, files: Sequence[str] = ()) -> Config | None:
        """The whole project: to compose, a service that we lost would be an orphan to remove."""
        return self.resolve(files, "--profile=*", "config") or self.resolve(files)

    def files_to_name(self, whole: Config | None) -> list[str]:
        """The files from which compose gets `whole` by itself. One `--file` ends its search."""
        if self.named_files:
            return []
        for files in self._guesses():
            if whole is not None and self.whole(files) == whole:
                return files
        raise UncertainError("it is not known which files compose reads; name them with -f")

    def _guesses(self) -> Iterator[list[str]]:
        answer = self.resolve(["-"], text=_QUESTION)
        listed, separator = answer["services"]["x"]["command"] if answer else ("", "")
        if listed:
            yield listed.replace("$$", "$").split(separator or os.pathsep)
        start = Path(dict(self.head_options).get("--project-directory", ".")).absolute()
        for folder in (start, *start.parents):
            overrides = _present(
                folder, [name.replace(".y", ".override.y") for name in _USUAL_NAMES]
            )
            for first in _present(folder, _USUAL_NAMES):
                yield from ([first, override] for override in overrides)
                yield [first]


def _present(folder: Path, names: Sequence[str]) -> list[str]:
    return [str(folder / name) for name in names if os.path.lexists(folder / name)]


def read_project(words: Sequence[str], env: Mapping[str, str]) -> Project | None:
    """Reads a line of compose's that makes containers, or gives None for any other."""
    client_options, at = read_client(words, ("docker", "podman"))
    start = client_start(words)
    if at and word_at(words, at) == "compose":
        client = tuple(words[:at])
    elif name := _ENGINES.get(PurePath(word_at(words, start)).name):
        at, client = start, (*words[:start], name)
    else:
        return None
    head_options, verb = read_options(words, at + 1, _SWITCHES)
    if "--help" in words or not set(words[at:]).intersection(_MAKE_CONTAINERS):
        return None
    head, rest = tuple(words[:verb]), tuple(words[verb:])
    if not rest or rest[0] not in _MAKE_CONTAINERS:
        known = ask_switches(words[: at + 1], env)
        if read_options(words, at + 1, known.union(_SWITCHES))[1] == verb:
            return None
        raise UncertainError("compose has an option here that the launcher does not know")
    _require_plain_files(head_options)
    if {"-H", "--host", "-c", "--context"} & dict(head_options).keys():
        raise UncertainError("compose is given a daemon of its own; choose it by DOCKER_HOST")
    has_options = any(word.startswith("-") for word in rest)
    switches = ask_switches((*head, rest[0]), env) if has_options else frozenset()
    options, services, command = _read_verb(rest, switches)
    engine = RunLine(client, client_options, (), (), "", ())
    return Project(engine, head, head_options, rest, options, services, command, env)


def _read_verb(
    words: Sequence[str], switches: frozenset[str]
) -> tuple[tuple[Option, ...], tuple[str, ...], tuple[str, ...]]:
    """A verb's options, the services that it names, and the command after that of `run`."""
    options: list[Option] = []
    services, at = [], 1
    while at < len(words):
        more, at = read_options(words, at, switches)
        options += more
        at = skip(words, at, "--")
        # `scale` takes SERVICE=COUNT.
        if at < len(words):
            services.append(words[at].partition("=")[0])
        at += 1
        if words[0] == "run":
            break
    return tuple(options), tuple(services), tuple(words[at:])


def _require_plain_files(options: Sequence[Option]) -> None:
    for name, value in options:
        is_pipe = value in ("-", "/dev/stdin") or Path(value).is_fifo()
        if name in ("-f", "--file", "--env-file") and (is_pipe or "/fd/" in value):
            raise UncertainError(
                f"what {name} reads can be read only once, and that is for compose"
            )

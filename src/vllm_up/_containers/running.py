"""Adds the launcher to a `docker exec` line, whose container runs already and takes no mount."""

import io
import tarfile
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from vllm_up._containers.client import Done, ask, json_objects, last_words
from vllm_up._containers.daemon import trial_variables
from vllm_up._containers.line import RunLine, UncertainError
from vllm_up._containers.rewrite import (
    FOLDER,
    LAUNCHER,
    Rewritten,
    is_login_shell,
    launchers_place,
    path_with_shim,
    require_shim_catches,
    variables_of,
)
from vllm_up._request.wrappers import starts_server
from vllm_up._situation import Change


def rewrite_exec(
    line: RunLine,
    folder: Path,
    inside: Mapping[str, str],
    ours: Mapping[str, str],
    env: Mapping[str, str],
    *,
    may_run: bool,
) -> Rewritten:
    """The line with the launcher, which is copied from `folder` if the container has none.

    `inside` is what the line gives its command, and `ours` the launcher's options to pass on.
    """
    command = list(line.args)
    if (place := launchers_place(command, 0)) is None:
        _require_shim(command)
    else:
        command.insert(place, LAUNCHER)
    container = _inspect(line, env)
    path = path_with_shim(inside, variables_of(container))
    added = [f"--env={name}={value}" for name, value in {"PATH": path, **ours}.items()]
    words = (*line.client, *line.run, *added, line.image, *command)
    changes = [Change("PATH", None, FOLDER, "the launcher and a `vllm` shim come first")]
    if not may_run:
        is_there = FOLDER in mount_points(container)
        why = f"this line needs {LAUNCHER}, which is copied there only without --up-print"
        return Rewritten(words, tuple(changes), None if is_there else why)

    def run(*words: str) -> Done:
        options = [*line.as_words("-u", "--user", "-w", "--workdir"), *trial_variables(inside)]
        return ask((*line.client, "exec", *options, f"--env=PATH={path}", line.image, *words), env)

    # One that is there is never replaced: a server may be running from it.
    if run("sh", "-c", f"[ -e {LAUNCHER} ] || echo absent").stdout.strip() == "absent":
        _copy(line, container, folder, env)
        changes.insert(0, Change(LAUNCHER, None, "copied", f"{line.image} had no launcher"))
    if (done := run(LAUNCHER, "--version")).returncode:
        raise UncertainError(f"a trial run in {line.image} failed: {last_words(done)}")
    return Rewritten(words, tuple(changes))


def mount_points(container: Mapping[str, Any]) -> list[str]:
    return [mount.get("Destination", "") for mount in container.get("Mounts") or ()]


def _require_shim(command: list[str]) -> None:
    require_shim_catches(text := " ".join(command))
    if is_login_shell(command) and starts_server(text):
        raise UncertainError(
            f"a login shell may reset PATH; write `{LAUNCHER}` directly before `vllm serve`"
        )


def _inspect(line: RunLine, env: Mapping[str, str]) -> Mapping[str, Any]:
    done = ask((*line.client, "container", "inspect", line.image), env)
    if not (found := json_objects(done)):
        raise UncertainError(f"{line.image} could not be inspected: {last_words(done)}")
    if not (found[0].get("State") or {}).get("Running"):
        raise UncertainError(f"{line.image} is not running")
    return found[0]


def _copy(
    line: RunLine, container: Mapping[str, Any], folder: Path, env: Mapping[str, str]
) -> None:
    # The copy would land in somebody's volume, or on the host.
    for point in mount_points(container):
        if PurePath(FOLDER).is_relative_to(point):
            raise UncertainError(f"a mount of its own covers {FOLDER}, where the launcher would go")
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name in ("vllm", "vllm-up"):
            tar.add(folder / name, f"{FOLDER[1:]}/{name}", filter=_as_roots)
    text = archive.getvalue().decode(errors="surrogateescape")
    if (done := ask((*line.client, "cp", "-", f"{line.image}:/"), env, text=text)).returncode:
        raise UncertainError(f"it could not be copied into {line.image}: {last_words(done)}")


def _as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member

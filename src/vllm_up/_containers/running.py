"""Adds the launcher to a `docker exec` line, whose container runs already and takes no mount."""

import io
import re
import tarfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from vllm_up._containers.client import Done, ask, json_objects, last_words
from vllm_up._containers.daemon import trial_variables
from vllm_up._containers.line import RunLine, UncertainError
from vllm_up._containers.rewrite import (
    FOLDER,
    LAUNCHER,
    OBSERVE,
    Ours,
    Rewritten,
    is_login_shell,
    is_observed,
    is_plain,
    launchers_place,
    path_with_shim,
    require_shim_catches,
    variables_of,
)
from vllm_up._request.options import DISABLE, OPTIONS
from vllm_up._request.wrappers import starts_server
from vllm_up._situation import Change


def rewrite_exec(
    line: RunLine,
    folder: Callable[[], Path],
    inside: Mapping[str, str],
    options: Ours,
    env: Mapping[str, str],
    *,
    may_run: bool,
) -> Rewritten:
    """The line with the launcher, which is copied from `folder` if the container has none.

    `inside` is what the line gives its command, and `options` gives those to pass on.
    """
    container = _inspect(line, env)
    variables = {**variables_of(container), **inside}
    ours = options(variables)
    variables |= ours
    if is_plain(variables) and not _needs_launcher(line, variables):
        if DISABLE not in ours:
            return Rewritten(_with(line, {}, line.args))
        change = Change(DISABLE, None, "1", "the container may have a launcher")
        return Rewritten(_with(line, {DISABLE: "1"}, line.args), (change,))
    command = list(line.args)
    if (place := launchers_place(command, 0)) is None:
        _require_shim(command)
    else:
        command.insert(place, LAUNCHER)
    path = path_with_shim(inside, variables_of(container))
    words = _with(line, {"PATH": path, **ours}, command)
    changes = [Change("PATH", None, FOLDER, "the launcher and a `vllm` shim come first")]
    if not may_run:
        return Rewritten(words, tuple(changes), _doubt_without_trial(container, variables))

    def run(*words: str) -> Done:
        same = [*line.as_words("-u", "--user", "-w", "--workdir"), *trial_variables(inside)]
        return ask((*line.client, "exec", *same, f"--env=PATH={path}", line.image, *words), env)

    # One that is there is never replaced: a server may be running from it.
    if run("sh", "-c", f"[ -e {LAUNCHER} ] || echo absent").stdout.strip() == "absent":
        _copy(line, container, folder(), env)
        changes.insert(0, Change(LAUNCHER, None, "copied", f"{line.image} had no launcher"))
    if (done := run(LAUNCHER, "--help")).returncode:
        raise UncertainError(f"a trial run in {line.image} failed: {last_words(done)}")
    if not (lost := _unknown_options(variables, done.stdout)):
        return Rewritten(words, tuple(changes))
    why = f"the launcher in {line.image} is too old for {' and '.join(lost.values())}"
    if OBSERVE in lost and is_observed(variables):
        words = _with(line, {"PATH": path, **ours, DISABLE: "1"}, command)
        why += f", so {DISABLE}=1 has vLLM run plain and unobserved"
    return Rewritten(words, tuple(changes), f"{why}; a new container gets this launcher")


def _with(line: RunLine, variables: Mapping[str, str], command: Sequence[str]) -> tuple[str, ...]:
    added = [f"--env={name}={value}" for name, value in variables.items()]
    return (*line.client, *line.run, *added, line.image, *command)


def _needs_launcher(line: RunLine, variables: Mapping[str, str]) -> bool:
    """Whether a disabled launcher is still needed: for its status port, or by a script or shell.

    Those may name it, or hold options of its own that vLLM would refuse.
    """
    if variables.get("VLLMUP_STATUS_PORT") or "vllm-up" in " ".join(line.args):
        return True
    return launchers_place(line.args, 0) is None


def _unknown_options(variables: Mapping[str, str], help_text: str) -> dict[str, str]:
    """The variable and the flag of each option that is set, and not in a launcher's help.

    Its version would not tell: a clone has one number for many builds.
    """
    # "  --up-requests N        Take only the cache that …"
    listed = re.findall(r"(?m)^  (--up-[\w-]+)", help_text)
    given = (option for option in OPTIONS if variables.get(option.variable, "").strip())
    return {option.variable: option.flag for option in given if option.flag not in listed}


def _doubt_without_trial(container: Mapping[str, Any], variables: Mapping[str, str]) -> str | None:
    if FOLDER not in mount_points(container):
        return f"this line needs {LAUNCHER}, which is copied there only without --up-print"
    if is_observed(variables):
        return f"{LAUNCHER} may be too old to observe, which is checked only without --up-print"
    return None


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

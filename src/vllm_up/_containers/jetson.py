"""`jetson-containers run`, which puts options of its own before its words for `docker run`."""

import grp
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from vllm_up._containers.line import RunLine, client_start, read_run_line, word_at
from vllm_up._machine.host import is_jetson

# It takes this one out before Docker sees the line.
_SWITCHES = ("--csi2webcam",)


def read_jetson_line(words: Sequence[str]) -> tuple[tuple[str, ...], RunLine] | None:
    """The words before `run`, and the `docker run` line that it amounts to. None for any other."""
    at = client_start(words)
    if PurePath(word_at(words, at)).name != "jetson-containers" or word_at(words, at + 1) != "run":
        return None
    has_sudo = any(PurePath(word).name == "sudo" for word in words[:at])
    docker = ("docker",) if has_sudo or _may_use_docker() else ("sudo", "docker")
    if (line := read_run_line((*words[:at], *docker, *words[at + 1 :]), _SWITCHES)) is None:
        return None
    gpus = ("--runtime", "nvidia") if is_jetson(Path("/")) else ("--gpus", "all")
    # Those of its own options that bear on the launcher. The volume's source does not.
    implied = (gpus, ("--rm", ""), ("--shm-size", "8g"), ("--volume", ":/data"))
    return tuple(words[: at + 1]), replace(line, options=(*implied, *line.options))


def _may_use_docker() -> bool:
    """Whether that script does without sudo."""
    try:
        return os.geteuid() == 0 or grp.getgrnam("docker").gr_gid in os.getgroups()
    except KeyError:
        return False

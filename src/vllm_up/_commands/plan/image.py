"""Asks a container's image for its vLLM, and for the model as the container will see it.

The launcher runs there for a moment, with no network and no GPU, and with the line's mounts
read-only. Question and answer go by stdin and stdout, so that no variable is on a command line.
"""

import json
import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_up._containers.bundle import write_folder
from vllm_up._containers.client import ask, json_object, last_words
from vllm_up._containers.line import Mount, RunLine, UncertainError
from vllm_up._containers.rewrite import Image
from vllm_up._engine.locate import find_program, past_shim, read_engine
from vllm_up._engine.release import Engine
from vllm_up._errors import EngineMissingError
from vllm_up._machine.checkpoint import Checkpoint, UnknownError
from vllm_up._machine.model_files import read_local
from vllm_up._request.folders import IMAGE_CACHES, caches_of_image
from vllm_up._request.grammar import flag_words, scan
from vllm_up._request.options import Options
from vllm_up._request.request import Request
from vllm_up._store.stored import FieldError, from_json, to_json

# `plan` answers under this option.
OPTION = "--in-image"
# Not where the line itself may mount a launcher.
_FOLDER = "/opt/vllm-up-plan"
# The options that decide which files the container sees, and may read.
_SAME = ("--platform", "--arch", "--user", "-u", "--userns", "--group-add", "--workdir", "-w")
# The flags and variables that decide where vLLM and the model are.
_FLAGS = ("--revision", "--download-dir", "--load-format")
_VARIABLES = (
    *("PATH", "PYTHONPATH", "HOME", "XDG_CACHE_HOME", "VLLM_USE_MODELSCOPE"),
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"),
)


@dataclass(frozen=True)
class Inside:
    # None where the image has no vLLM.
    engine: Engine | None = None
    program: tuple[str, ...] = ()
    checkpoint: Checkpoint | None = None
    # Why the model cannot be read there.
    problem: str | None = None


def ask_image(
    line: RunLine,
    image: Image,
    request: Request,
    variables: Mapping[str, str],
    env: Mapping[str, str],
) -> Inside:
    """`variables` are those that the line gives. Raises UncertainError or OSError."""
    question = {
        "program": request.program,
        "model": request.model,
        "flags": {flag: value for flag in _FLAGS if (value := request.text(flag))},
        "env": {name: variables[name] for name in _VARIABLES if name in variables},
    }
    options = ["--rm", "--interactive", "--pull=never", "--network=none", "--no-healthcheck"]
    # Under SELinux a mount has to be relabelled otherwise, which may lock its container out.
    options += ["--security-opt=label=disable", "--env=NVIDIA_VISIBLE_DEVICES=void"]
    options += line.as_words(*_SAME)
    options += [
        f"--volume={source}:{mount.target}:ro"
        for mount in line.mounts
        if (source := _existing_source(mount, line, env))
    ]
    if caches := caches_of_image(image.env, variables):
        options.append(f"--env={IMAGE_CACHES}={caches}")
    with tempfile.TemporaryDirectory(prefix="vllm-up-") as folder:
        write_folder(Path(folder))
        options += [f"--volume={folder}:{_FOLDER}:ro", f"--entrypoint={_FOLDER}/vllm-up"]
        command = (*line.client, "run", *options, line.image, "plan", OPTION)
        done = ask(command, env, text=json.dumps(question))
    if done.returncode or (answer := json_object(done)) is None:
        raise UncertainError(f"the launcher does not run in {line.image} ({last_words(done)})")
    try:
        return _read_answer(answer)
    except FieldError as error:
        raise UncertainError(f"{line.image} gave no usable value for {error}") from None


def _existing_source(mount: Mount, line: RunLine, env: Mapping[str, str]) -> str | None:
    """The mount's file, folder or volume. Docker would make one that is not there."""
    source = mount.source
    if source.startswith(("/", ".")):
        # Unlike pathlib's, these never raise.
        is_plain = os.path.isdir(source) or os.path.isfile(source)  # noqa: PTH112, PTH113
        return str(Path(source).absolute()) if is_plain else None
    if not source or "subpath=" in mount.word:
        return None
    is_there = ask((*line.client, "volume", "inspect", "--", source), env).returncode == 0
    return source if is_there else None


def _read_answer(answer: dict[str, Any]) -> Inside:
    # A config may be larger than anything that is stored.
    config = answer.pop("config", None)
    inside = from_json(Inside, answer)
    if inside.checkpoint is None or not isinstance(config, dict):
        return inside
    return replace(inside, checkpoint=replace(inside.checkpoint, config=config))


def answer(env: Mapping[str, str]) -> str:
    """What `ask_image` reads. This runs in the container."""
    question = json.load(sys.stdin)
    # vLLM's Python inherits this process's own.
    os.environ.update(question["env"])
    env, uses = {**env, **question["env"]}, tuple(scan(flag_words(question["flags"])))
    inside, config = Inside(), None
    try:
        program = tuple(question["program"])
        is_default = program == ("vllm", "serve")
        program = find_program(env) if is_default else past_shim(program, env)
        inside = Inside(read_engine(program, env), program)
    except EngineMissingError:
        pass
    try:
        if found := read_local(Request(Options(), env, uses, question["model"])):
            inside, config = replace(inside, checkpoint=replace(found, config={})), found.config
    except UnknownError as error:
        inside = replace(inside, problem=str(error))
    return json.dumps({**to_json(inside), "config": config})

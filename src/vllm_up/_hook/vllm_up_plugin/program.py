"""Gives each `LLM(...)` of a program a launcher's process, which caps and mends its start.

That process begins at this very moment, so it sees the GPUs and the memory that the program has by
then. It is the program's own child, since a program may outlive `vllm-up run`.
"""

import contextlib
import inspect
import json
import os
import select
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from . import server
from .channel import stepping_aside

# The command for that process, as JSON.
VARIABLE = "VLLMUP_PLANNER"
# The line that tells it of an engine that has come up.
STARTED = b"started\n"
_FRACTION = "gpu_memory_utilization"
_ARGUMENTS = (
    "model",
    "max_model_len",
    "kv_cache_memory_bytes",
    "num_gpu_blocks_override",
    "enforce_eager",
    "load_format",
    "runner",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "distributed_executor_backend",
)
_TIMEOUT_S, _END_S = 60, 5

_planner: "subprocess.Popen[bytes] | None" = None
# The variables that lead the engine to it.
_variables: dict[str, str] = {}


def plan(engine_args: Any) -> None:
    """Caps the arguments, and leads the engine that is about to start to its planner."""
    _end_planner(b"")
    first = _start_planner(engine_args)
    if first["fraction"]:
        setattr(engine_args, _FRACTION, first["fraction"])
    _variables.update(first["env"])
    os.environ.update(_variables)
    if not _variables:
        _end_planner(b"")


def connect(original: Any, client: Any, *args: Any, **kwargs: Any) -> None:
    """Starts an engine in processes of its own."""
    if not _variables:
        original(client, *args, **kwargs)
        return
    with _planner_ending():
        server.connect(original, client, *args, **kwargs)


def start_inside(original: Any, client: Any, *args: Any, **kwargs: Any) -> None:
    """Starts an engine in the program's process, where both have the one length."""
    with _planner_ending(), server.asking():
        original(client, *args, **kwargs)


@contextlib.contextmanager
def _planner_ending() -> Iterator[None]:
    last_line = b""
    try:
        yield
        last_line = STARTED
    finally:
        with stepping_aside("the report on LLM(...)"):
            _end_planner(last_line)


def _start_planner(engine_args: Any) -> Any:
    global _planner
    given = {name: getattr(engine_args, name, None) for name in _ARGUMENTS}
    if _has_own_fraction(engine_args):
        given[_FRACTION] = getattr(engine_args, _FRACTION)
    flags = [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in given.items()
        if value and isinstance(value, int | float | str)
    ]
    command, pipe = json.loads(os.environ[VARIABLE]), subprocess.PIPE
    _planner = subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0)
    assert _planner.stdin
    assert _planner.stdout
    _planner.stdin.write(json.dumps([sys.executable, *flags]).encode() + b"\n")
    answers = select.poll()
    answers.register(_planner.stdout, select.POLLIN)
    if not answers.poll(1000 * _TIMEOUT_S):
        raise TimeoutError
    return json.loads(_planner.stdout.readline())


def _has_own_fraction(engine_args: Any) -> bool:
    """Whether the program gave one. vLLM's default is one object, which an equal number is not."""
    fraction = getattr(engine_args, _FRACTION, None)
    defaults = [getattr(type(engine_args), _FRACTION, None)]
    if module := sys.modules.get("vllm.entrypoints.llm"):
        parameter = inspect.signature(module.LLM.__init__).parameters.get(_FRACTION)
        defaults.append(parameter and parameter.default)
    return not any(fraction is default for default in defaults)


def _end_planner(last_line: bytes) -> None:
    """Waits for its report, so that this stands before the program's own output."""
    global _planner
    planner, _planner = _planner, None
    while _variables:
        os.environ.pop(_variables.popitem()[0], None)
    if planner:
        with planner, contextlib.suppress(subprocess.TimeoutExpired):
            try:
                # A forked engine holds the pipe open too, so its end would not show.
                planner.communicate(last_line or b"\n", _END_S)
            finally:
                planner.kill()

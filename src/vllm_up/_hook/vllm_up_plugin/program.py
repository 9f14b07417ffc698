"""Gives each `LLM(...)` of a program a launcher's process, which caps and mends its start.

That process begins at this very moment, so it sees the GPUs and the memory that the program has by
then. It is the program's own child, since a program may outlive `vllm-up run`.
"""

import contextlib
import inspect
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from . import callers
from .channel import stepping_aside

# The command for that process, as JSON.
VARIABLE = "VLLMUP_PLANNER"
# The lines that tell it that its engine has come up, has not, or starts beside another.
STARTED, ENDED, OVERLAPPED = b"started\n", b"ended\n", b"overlapped\n"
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


class _Planner:
    def __init__(self) -> None:
        # Not a pipe: a write to one that has ended kills a program that has restored SIGPIPE.
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_TIMEOUT_S)
        # A program's default timeout would leave it non-blocking.
        theirs.settimeout(None)
        with theirs:
            command = json.loads(os.environ[VARIABLE])
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=theirs.fileno())
        # The configuration that it is for, and the variables that lead an engine to it.
        self.config: object = None
        self.variables: dict[str, str] = {}

    def ask_for_cap(self, engine_args: Any) -> float | None:
        line = {"argv": [sys.executable, *_as_flags(engine_args)], "is_caught": callers.catch()}
        self.tell(json.dumps(line).encode() + b"\n")
        with self._socket.makefile("rb") as answers:
            first = json.loads(answers.readline())
        self.variables = first["env"]
        return float(first["fraction"]) if first["fraction"] else None

    def tell(self, line: bytes) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendall(line, socket.MSG_NOSIGNAL)

    def end(self, last_line: bytes = ENDED) -> None:
        """Waits for its report, so that this stands before the program's own output."""
        with stepping_aside("the report on LLM(...)"), self._socket, self._process as process:
            # A forked engine holds the socket open too, so its end would not show.
            self.tell(last_line)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_END_S)
            process.kill()


# Threads share these lists, and each operation on a list is atomic. A lock would make their engines
# start in turn, and they may wait for each other. The first holds the planner of the latest
# configuration until its engine starts, and the second one entry for each engine that is starting.
_waiting: list[_Planner] = []
_starting: list[_Planner | None] = []
os.register_at_fork(after_in_child=_waiting.clear)


def configure(original: Any, engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    """Makes an engine's configuration with the cap, and leaves a planner waiting for its start."""
    if unused := _take_waiting():
        unused.end()
    with contextlib.ExitStack() as undo, contextlib.ExitStack() as ending:
        planner = None
        with stepping_aside("capping and mending LLM(...)"):
            planner = _Planner()
            ending.callback(planner.end)
            if fraction := planner.ask_for_cap(engine_args):
                given = getattr(engine_args, _FRACTION, None)
                undo.callback(setattr, engine_args, _FRACTION, given)
                setattr(engine_args, _FRACTION, fraction)
        config = original(engine_args, *args, **kwargs)
        if planner and planner.variables:
            planner.config = config
            _waiting.append(planner)
            ending.pop_all()
        return config


@contextlib.contextmanager
def starting(arguments: Iterable[object]) -> Iterator[bool]:
    """Leads the engine of a client with these arguments to its planner, and says whether it has.

    The way there is in the environment, which threads share. So where starts overlap, no planner
    could tell its own engine from another, and they stop mending.
    """
    planner = _take_waiting()
    if planner and not any(each is planner.config for each in arguments):
        _waiting.append(planner)
        planner = None
    _starting.append(planner)
    variables = planner.variables if planner else {}
    if len(overlapping := _starting.copy()) > 1:
        variables = {}
        for each in filter(None, overlapping):
            each.tell(OVERLAPPED)
    os.environ.update(variables)
    last_line = ENDED
    try:
        yield bool(variables)
        last_line = STARTED
    finally:
        for name in variables:
            os.environ.pop(name, None)
        _starting.remove(planner)
        if planner:
            planner.end(last_line)


def _take_waiting() -> _Planner | None:
    with contextlib.suppress(IndexError):
        return _waiting.pop()
    return None


def _as_flags(engine_args: Any) -> list[str]:
    given = {name: getattr(engine_args, name, None) for name in _ARGUMENTS}
    if _has_own_fraction(engine_args):
        given[_FRACTION] = getattr(engine_args, _FRACTION)
    return [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in given.items()
        if value and isinstance(value, int | float | str)
    ]


def _has_own_fraction(engine_args: Any) -> bool:
    """Whether the program gave one. vLLM's default is one object, which an equal number is not."""
    fraction = getattr(engine_args, _FRACTION, None)
    defaults = [getattr(type(engine_args), _FRACTION, None)]
    if module := sys.modules.get("vllm.entrypoints.llm"):
        parameter = inspect.signature(module.LLM.__init__).parameters.get(_FRACTION)
        defaults.append(parameter and parameter.default)
    return not any(fraction is default for default in defaults)

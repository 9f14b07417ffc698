"""Caps the utilization of a program's `LLM(...)`, as `vllm-up plan` says.

It asks at that very moment, so the answer holds for the GPUs and the memory that the program has
by then. It asks a command and not the channel, since a program may outlive `vllm-up run`.
"""

import json
import os
import subprocess
import sys
from typing import Any

from .channel import say, stepping_aside

# The launcher's command, as JSON.
VARIABLE = "VLLMUP_PLANNER"
_FRACTION = "gpu_memory_utilization"
_ARGUMENTS = (
    _FRACTION,
    "kv_cache_memory_bytes",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "distributed_executor_backend",
)
_TIMEOUT_S = 60


def cap(original: Any, engine_args: Any, *args: Any, **kwargs: Any) -> Any:
    with stepping_aside(f"capping {_FRACTION}"):
        for change in _plan(engine_args)["changes"]:
            if change["setting"] == "--gpu-memory-utilization":
                setattr(engine_args, _FRACTION, change["to"])
                say(f"{_FRACTION}: {change['from']} -> {change['to']} ({change['reason']})")
    return original(engine_args, *args, **kwargs)


def _plan(engine_args: Any) -> Any:
    given = {name: getattr(engine_args, name, None) for name in _ARGUMENTS}
    flags = [
        f"--{name}={value}" for name, value in given.items() if isinstance(value, int | float | str)
    ]
    line = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *flags]
    ask = [*json.loads(os.environ[VARIABLE]), "plan", "--json", "--up-attempts=1", "--up-fresh"]
    # Nothing will mend this start or retry it, so the plan must count on neither.
    env = {**os.environ, "VLLM_PLUGINS": ""}
    done = subprocess.run(
        [*ask, *line], capture_output=True, check=True, timeout=_TIMEOUT_S, env=env
    )
    return json.loads(done.stdout)

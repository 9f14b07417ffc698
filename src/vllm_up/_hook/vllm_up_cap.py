"""A vLLM plugin that caps the utilization of a program's `LLM(...)`, as `vllm-up plan` says.

It asks at that very moment, so the answer holds for the GPUs and the memory that the program has
by then. This runs inside the program, and imports nothing of the launcher.
"""

import functools
import json
import os
import subprocess
import sys
from typing import Any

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


def install() -> None:
    arguments: Any = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    original = getattr(arguments, "create_engine_config", None)
    if VARIABLE not in os.environ or original is None or hasattr(original, "capped_by_vllm_up"):
        return

    @functools.wraps(original)
    def create(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            _cap(self)
        except (OSError, ValueError, KeyError, subprocess.SubprocessError) as error:
            _say(f"warning: {_FRACTION} is left as it is ({type(error).__name__})")
        return original(self, *args, **kwargs)

    create.capped_by_vllm_up = True  # type: ignore[attr-defined]
    arguments.create_engine_config = create


def _cap(engine_args: Any) -> None:
    given = {name: getattr(engine_args, name, None) for name in _ARGUMENTS}
    flags = [
        f"--{name}={value}" for name, value in given.items() if isinstance(value, int | float | str)
    ]
    line = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *flags]
    ask = [
        *json.loads(os.environ[VARIABLE]),
        "plan",
        "--json",
        "--up-attempts=1",
        "--up-fresh",
        *line,
    ]
    done = subprocess.run(ask, capture_output=True, check=True, timeout=_TIMEOUT_S)
    for change in json.loads(done.stdout)["changes"]:
        if change["setting"] == "--gpu-memory-utilization":
            setattr(engine_args, _FRACTION, change["to"])
            _say(f"{_FRACTION}: {change['from']} -> {change['to']} ({change['reason']})")


def _say(text: str) -> None:
    print(f"vllm-up: {text}", file=sys.stderr, flush=True)

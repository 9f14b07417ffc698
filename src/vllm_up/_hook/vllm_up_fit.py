"""A vLLM plugin that asks the launcher for a shorter context when the KV cache is too small.

The weights stay loaded and the model compiled. This runs inside vLLM's processes, so it imports
nothing of the launcher. Where it gets no answer, vLLM's error stands, and a retry follows.
"""

import contextlib
import functools
import os
import socket
import sys
from typing import Any

VARIABLE = "VLLMUP_FIT_SOCKET"
MODULE = "vllm.v1.engine.core"
# What sizes the cache: from 0.36, and before.
FUNCTIONS = ("plan_kv_cache", "get_kv_cache_configs")
# The length with which vLLM chooses one itself.
AUTO = -1


def install() -> None:
    # Plugins load in every process, and only an engine core has a cache to fit.
    core: Any = sys.modules.get(MODULE)
    name = next((name for name in FUNCTIONS if hasattr(core, name)), "")
    original = getattr(core, name, None)
    if VARIABLE not in os.environ or original is None or hasattr(original, "fitted_by_vllm_up"):
        return

    @functools.wraps(original)
    def fit(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except ValueError as error:
            model: Any = getattr(args[0] if args else None, "model_config", None)
            if not hasattr(model, "original_max_model_len") or not (length := _ask(error)):
                raise
        # The engine core itself tells the workers and the API server of a length that has changed.
        setattr(model, "original_max_model_len" if length == AUTO else "max_model_len", length)
        return original(*args, **kwargs)

    fit.fitted_by_vllm_up = True  # type: ignore[attr-defined]
    setattr(core, name, fit)


def _ask(error: ValueError) -> int:
    with (
        contextlib.suppress(OSError, ValueError),
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as launcher,
    ):
        launcher.connect(f"\0{os.environ[VARIABLE]}")
        launcher.send(f"ValueError: {error}\n".encode())
        return int(launcher.recv(32))
    return 0

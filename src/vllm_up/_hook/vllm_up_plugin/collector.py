"""Keeps Python's collector off a worker's imports while it starts.

vLLM unfreezes the heap around each capture, and the collections that follow walk over all that was
imported, for seconds. So the heap is frozen once, before any tensor is made, and vLLM's own
freezing waits until the warm-up is over. Its collections all still run, since they free tensors.
"""

import contextlib
import gc
import importlib
import sys
from typing import Any

VARIABLE = "VLLMUP_FREEZE_IMPORTS"

_FREEZE, _UNFREEZE = gc.freeze, gc.unfreeze
# What vLLM has asked for meanwhile.
_asked: list[str] = []


def hold(original: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs once the worker has chosen its device, and before it has a model runner."""
    result = original(vllm_config, *args, **kwargs)
    worker = getattr(sys.modules[original.__module__], "Worker", None)
    if not hasattr(getattr(worker, "compile_or_warm_up_model", None), "wrapped_by_vllm_up"):
        return result
    # The model is about to import this, and FlashInfer with it. vLLM then meets any error itself.
    with contextlib.suppress(Exception):
        if vllm_config.compilation_config.mode:
            importlib.import_module("vllm.compilation.backends")
    gc.collect()
    _FREEZE()
    gc.freeze = lambda: _asked.append("freeze")
    gc.unfreeze = lambda: _asked.append("unfreeze")
    return result


def release(original: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    finally:
        gc.freeze, gc.unfreeze = _FREEZE, _UNFREEZE
        if _asked[-1:] == ["freeze"]:
            gc.freeze()
        _asked.clear()

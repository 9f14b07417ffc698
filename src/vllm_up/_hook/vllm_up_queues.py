"""A vLLM plugin that makes its shared-memory queues fit a small /dev/shm.

This runs inside vLLM's processes, which find it through PYTHONPATH, so it imports nothing of the
launcher. A queue is a ring of chunks. Readers learn the chunk size from the ring's creator, and a
message that is larger goes through a socket, so a smaller chunk changes no answer.
"""

import functools
import importlib
import inspect
import os
import sys
from typing import Any

_MODULE = "vllm.distributed.device_communicators.shm_broadcast"
_CLASS = "ShmRingBuffer"
_PARAMETERS = ["self", "n_reader", "max_chunk_bytes", "max_chunks", "name"]


def shrink() -> None:
    # This folder may be on the path for another plugin's sake.
    if "VLLMUP_QUEUE_CHUNK_BYTES" not in os.environ:
        return
    try:
        _patch(int(os.environ["VLLMUP_QUEUE_CHUNK_BYTES"]))
    # vLLM does not catch what a plugin raises.
    except Exception as error:  # noqa: BLE001
        why = f"{type(error).__name__}, {error}"
        print(f"vllm-up: vLLM's queues are left as they are ({why})", file=sys.stderr, flush=True)


def _patch(most_bytes: int) -> None:
    ring = getattr(importlib.import_module(_MODULE), _CLASS)
    original = ring.__init__
    if hasattr(original, "shrunk_by_vllm_up"):
        return
    signature = inspect.signature(original)
    if list(signature.parameters) != _PARAMETERS:
        raise TypeError(f"its ring now takes {', '.join(signature.parameters)}")

    @functools.wraps(original)
    def create(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        # With a name, this opens a ring that another process has made.
        if (
            call.arguments.get("name") is None
            and call.arguments.get("max_chunk_bytes", 0) > most_bytes
        ):
            call.arguments["max_chunk_bytes"] = most_bytes
        original(*call.args, **call.kwargs)

    create.shrunk_by_vllm_up = True  # type: ignore[attr-defined]
    ring.__init__ = create

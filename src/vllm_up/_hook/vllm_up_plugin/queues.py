"""Makes vLLM's shared-memory queues fit a small /dev/shm.

A queue is a ring of chunks. Readers learn the chunk size from the ring's creator, and a message
that is larger goes through a socket, so a smaller chunk changes no answer. The size is a variable,
so that it also holds for rings that are made while serving, and without the launcher.
"""

import inspect
import os
from typing import Any

from .channel import stepping_aside

VARIABLE = "VLLMUP_QUEUE_CHUNK_BYTES"


def shrink(original: Any, *args: Any, **kwargs: Any) -> None:
    with stepping_aside("smaller queues"):
        call, most_bytes = inspect.signature(original).bind(*args, **kwargs), os.environ[VARIABLE]
        # With a name, this opens a ring that another process has made.
        if call.arguments.get("name") is None:
            given = call.arguments["max_chunk_bytes"]
            call.arguments["max_chunk_bytes"] = min(given, int(most_bytes))
            args, kwargs = call.args, call.kwargs
    original(*args, **kwargs)

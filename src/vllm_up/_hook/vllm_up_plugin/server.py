"""Tells the API server of a context that was shortened, which vLLM 0.14 to 0.19 do not."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from . import channel

# An engine core that inherits this was started by the one API server that will ask.
VARIABLE = "VLLMUP_SERVER_ASKS"


@contextlib.contextmanager
def asking() -> Iterator[None]:
    os.environ[VARIABLE] = "1"
    try:
        yield
    finally:
        os.environ.pop(VARIABLE, None)


def connect(original: Any, client: Any, *args: Any, **kwargs: Any) -> None:
    with asking():
        original(client, *args, **kwargs)
    with channel.stepping_aside("telling the API server"):
        model = client.vllm_config.model_config
        if length := channel.ask(channel.SERVER, None, [channel.LENGTH], {}).get(channel.LENGTH):
            model.max_model_len = min(model.max_model_len, length)

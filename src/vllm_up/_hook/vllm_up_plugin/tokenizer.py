"""Has the API server copy its tokenizer while it waits for the engine, and not before it starts it.

vLLM's pool makes a copy whenever it has none to lend. So it begins empty, and is safe for threads
from the same moment as ever. Borrowing several at once then fills it.
"""

import contextlib
import inspect
import threading
from typing import Any

from .channel import stepping_aside

VARIABLE = "VLLMUP_COPY_TOKENIZER_LATER"

_BORROW = "_borrow_from_pool"
# Copying holds the GIL for long, and the engine's greeting has to be answered first.
_HANDSHAKE_S = 0.2

_unfilled: list[tuple[Any, int]] = []


def make_empty_pool(original: Any, tokenizer: Any, copies: int = 1) -> Any:
    # Not at the top, since the launcher imports this file.
    import multiprocessing

    # Of several API servers, none waits for the engine's start.
    if multiprocessing.parent_process() or _BORROW not in original.__code__.co_cellvars:
        return original(tokenizer, copies)
    before, pooled = type(tokenizer), original(tokenizer, 0)
    if type(tokenizer) is not before:
        _unfilled.append((tokenizer, copies))
    return pooled


def fill_meanwhile(original: Any, *args: Any, **kwargs: Any) -> Any:
    filling = threading.Timer(_HANDSHAKE_S, _fill)
    filling.daemon = True
    filling.start()
    result = original(*args, **kwargs)
    filling.join()
    return result


def _fill() -> None:
    while _unfilled:
        tokenizer, copies = _unfilled.pop()
        with stepping_aside("copying the tokenizer"), contextlib.ExitStack() as borrowed:
            borrow = inspect.getclosurevars(type(tokenizer).encode).nonlocals[_BORROW]
            for _ in range(copies):
                borrowed.enter_context(borrow())

"""A tiny process that ends the engine if the launcher is killed.

The kernel's parent-death signal would reach only vLLM's top process, and nothing ties the engine
core, which holds the GPU, to that one.
"""

import sys

from vllm_up._process.tree import kill_all, members

_TIMEOUT_S = 5.0


def main() -> None:
    """Waits for the launcher's end, and then ends the session that it named last.

    Each line of input is the session to guard, or 0 for none. Its end is the launcher's.
    """
    session = 0
    for line in sys.stdin.buffer:
        session = int(line)
    if not session:
        return
    try:
        # Imported only now, so that the keeper is small for as long as it waits.
        from vllm_up._process.leftovers import Leftovers

        leftovers = Leftovers(None, late=True)
        leftovers.look(lambda: members(session))
    finally:
        kill_all(session, frozenset(), _TIMEOUT_S)
    leftovers.remove()

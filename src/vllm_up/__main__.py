"""The process entry point."""

import atexit
import gc
import signal
import sys


def entrypoint() -> None:
    # PID 1 has no default signal actions, so a stop during the imports below would be lost.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    # Or Python's exit would walk over all that was imported, for a seventh of a short command.
    atexit.register(gc.freeze)
    try:
        from vllm_up._commands.main import main

        # Under this name the launcher is the shim, and stands in front of vLLM's own command.
        is_shim = sys.argv[0].rpartition("/")[2] == "vllm"
        sys.exit(main(["vllm", *sys.argv[1:]] if is_shim else sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    entrypoint()

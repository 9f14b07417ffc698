"""Short-lived helper processes, so that a driver's crash or hang cannot take the launcher down."""

import atexit
import contextlib
import json
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from vllm_up._errors import ProbeError

# The single file, if that is what this process runs from.
ARCHIVE: str | None = getattr(__spec__.loader, "archive", None)


def module_command(module: str) -> list[str]:
    """A command that runs `main()` of one of our modules, on this process's import path."""
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main()"
    return [sys.executable, "-S", "-c", code, *sys.path]


def ask(command: Sequence[str], *, timeout_s: float) -> Any:
    """Run a command and return the JSON on its last line of output."""
    try:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
    except OSError as error:
        raise ProbeError(f"could not be started ({error.strerror})") from error
    # A stop signal ends the launcher while this call is still waiting on another thread.
    atexit.register(process.kill)
    try:
        output, _ = process.communicate(timeout=timeout_s)
    except subprocess.TimeoutExpired:
        process.kill()
        # A process that is stuck in a driver may never die.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=1)
        raise ProbeError(f"gave no answer in {timeout_s:g} s") from None
    finally:
        atexit.unregister(process.kill)
    try:
        return json.loads(output.splitlines()[-1])
    except (IndexError, ValueError):
        raise ProbeError(f"ended with status {process.returncode} and no answer") from None

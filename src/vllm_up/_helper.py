"""Short-lived helper processes, so that a driver's crash or hang cannot take the launcher down."""

import ast
import atexit
import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from vllm_up._errors import ProbeError

# The single file, if that is what this process runs from.
ARCHIVE: str | None = getattr(__spec__.loader, "archive", None)
# What runs inside vLLM is imported from here.
HOOK_FOLDER = ARCHIVE or f"{__file__.rpartition('/')[0]}/_hook"

# `-c` puts the working folder on the path, where a script has its own folder. That is mended before
# any import. The hook's folder leaves the path again, since vLLM's children would inherit it.
_BOOT = """\
import sys
head = sys.argv.pop(1)
if sys.path[0] == "":
    sys.path[0] = head
sys.path.insert(0, sys.argv.pop(1))
from {module} import main
del sys.path[0]
main()
"""

_early: dict[tuple[str, ...], "subprocess.Popen[bytes]"] = {}


def module_command(module: str) -> list[str]:
    """A command that runs `main()` of one of our modules, on this process's import path."""
    code = f"import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main()"
    # From 3.13 on, Python imports a module before the code, with the working folder on the path.
    options = ["-S", "-P"] if sys.version_info >= (3, 11) else ["-S"]
    return [sys.executable, *options, "-c", code, *sys.path]


def hook_command(python: str, module: str, *, head: str) -> list[str]:
    """A command that runs `main()` of a hook in vLLM's Python, with `head` first on its path."""
    return [python, "-c", _BOOT.format(module=module), head, HOOK_FOLDER]


def own_command() -> tuple[str, ...]:
    """What starts this launcher again, from any folder and with any PATH.

    It is never `-m`, which would import from the working folder of whoever runs it.
    """
    script = ARCHIVE or os.path.abspath(sys.argv[0])  # noqa: PTH100 (a link's name has to stay)
    return sys.executable, script


def with_hooks(env: Mapping[str, str]) -> dict[str, str]:
    """The variables with which vLLM finds the launcher's plugins, after all of the user's."""
    path = env["PYTHONPATH"].split(":") if env.get("PYTHONPATH") else []
    if HOOK_FOLDER not in path:
        path.append(HOOK_FOLDER)
    return {**env, "PYTHONPATH": ":".join(path)}


def without_hooks(env: Mapping[str, str]) -> dict[str, str]:
    """Undoes `with_hooks`. Even a plugin that does nothing can change what vLLM chooses."""
    path = [each for each in env.get("PYTHONPATH", "").split(":") if each != HOOK_FOLDER]
    others = {name: value for name, value in env.items() if name != "PYTHONPATH"}
    return {**others, "PYTHONPATH": ":".join(path)} if any(path) else others


def ask_early(command: Sequence[str]) -> None:
    """Start what `ask` will soon be given, so that it works while the launcher loads."""
    with contextlib.suppress(ProbeError):
        _early[tuple(command)] = _start(command)


def drop_early() -> None:
    """End those that nobody asked."""
    while _early:
        process = _early.popitem()[1]
        atexit.unregister(process.kill)
        _end(process)


def ask(command: Sequence[str], *, timeout_s: float) -> Any:
    """Run a command and return the Python literal on its last line. JSON is slow to import."""
    process = _early.pop(tuple(command), None) or _start(command)
    try:
        output, _ = process.communicate(timeout=timeout_s)
    except subprocess.TimeoutExpired:
        _end(process)
        raise ProbeError(f"gave no answer in {timeout_s:g} s") from None
    finally:
        atexit.unregister(process.kill)
    try:
        return ast.literal_eval(output.splitlines()[-1].decode())
    except (IndexError, SyntaxError, TypeError, ValueError):
        raise ProbeError(f"ended with status {process.returncode} and no answer") from None


def _start(command: Sequence[str]) -> "subprocess.Popen[bytes]":
    try:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
    except OSError as error:
        raise ProbeError(f"could not be started ({error.strerror})") from error
    # A stop signal ends the launcher while its answer is still awaited on another thread.
    atexit.register(process.kill)
    return process


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    # A process that is stuck in a driver may never die.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=1)

"""Processes beside a command that hold memory on the first card, for as long as it runs."""

import ctypes
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rigs.process import descendants, is_running, read_proc

EVERY_S = 0.2


def ram_of(pid: int) -> int:
    """The RAM of a process and all below it, which on unified memory the GPU cannot have."""
    files = (Path(f"/proc/{each}/status") for each in (pid, *descendants(pid)))
    return sum(
        int(kib) << 10 for kib in re.findall(rb"RssAnon:\s*(\d+)", b"".join(map(read_proc, files)))
    )


def hold(library: Path, size: Callable[[], int]) -> bool:
    """Starts a process that holds `size()` bytes until this one ends, and says whether they fit.

    It is nobody's child, or the launcher would take it for a part of vLLM.
    """
    reader, writer = os.pipe()
    command = os.getpid()
    if child := os.fork():
        os.close(writer)
        os.waitpid(child, 0)
        with os.fdopen(reader, "rb") as answer:
            return bool(answer.read(1))
    try:
        os.setsid()
        if not os.fork():
            _keep(library, size, command, writer)
    except OSError as error:
        print(error, file=sys.stderr)
    finally:
        os._exit(0)


def _keep(library: Path, size: Callable[[], int], command: int, writer: int) -> None:
    core = ctypes.CDLL(str(library))

    def charge(more: int) -> bool:
        return core.ng_charge_card(0, ctypes.c_int64(more), b"a holder") == 0

    if not charge(held := size()):
        return
    os.write(writer, b"1")
    while is_running(command):
        time.sleep(EVERY_S)
        wanted = size()
        if charge(wanted - held):
            held = wanted

"""Imports vLLM, leaves the parents, and runs the server."""

import contextlib
import gc
import os
import runpy
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from .forks import INSPECTION, Forks
from .guards import why_loader_differs, why_unsafe
from .imports import Imports, Sources
from .parent import (
    PARENT_NAME,
    Job,
    be_parent,
    fork_twice,
    has_hung_up,
    own_name,
    set_name,
    take_on,
    tell,
)
from .spare import become_spare

_COMMON = ("vllm.entrypoints.cli.main", "vllm.entrypoints.cli.serve", "vllm.v1.engine.core")
# On a GPU, a worker's modules may start the driver when they are imported. The spare tries them.
_FOR_CPU = ("vllm.v1.executor.multiproc_executor", "vllm.v1.worker.cpu_worker")
# The CPU platform sets this for its children, and torch reads it as it is imported.
_CPU_VARIABLES = {"TORCHINDUCTOR_CPP_DYNAMIC_THREADS": "1"}


def main() -> None:
    """The arguments are two sockets, `cpu`, `gpu` or `unified`, and what Python would be given.

    The launcher hears of this start on the first socket, and asks for another on the second.
    """
    launcher, starts = (socket.socket(fileno=int(fd)) for fd in sys.argv[1:3])
    device, words = sys.argv[3], sys.argv[4:]
    launcher.set_inheritable(False)
    starts.set_inheritable(False)
    given, began = dict(os.environ), time.monotonic()
    # As Python itself would have them.
    sys.argv = words[1:] if words[0] == "-m" else words
    if words[0] != "-m":
        set_name(os.fsencode(Path(words[0]).name))
    if device == "cpu":
        os.environ.update(_CPU_VARIABLES)
    imports, is_imported = Imports(), False
    with contextlib.suppress(Exception):
        imports.add(_COMMON + _FOR_CPU if device == "cpu" else _COMMON)
        is_imported = True
    if not is_imported:
        # It may be the order of ours that failed. If not, the error is shown as ever.
        os.execve(sys.executable, [sys.executable, *words], given)
    if why := why_unsafe() or why_loader_differs(given):
        tell(launcher, declined=why)
        starts.close()
        return _run_server(words)
    tell(launcher, imports_s=time.monotonic() - began)
    name = own_name()
    # On unified memory, what a parent holds comes out of the cache.
    if device != "unified" and not fork_twice(new_session=True):
        set_name(PARENT_NAME)
        start = _be_parent_of_starts(starts, launcher, imports, given, has_spare=device == "gpu")
        set_name(name)
        take_on(start, given)
        launcher.set_inheritable(False)
        words = start["words"]
    starts.close()
    forks = Forks(launcher, imports)
    job = forks.leave_parent([], has_spare=device == "gpu", is_brief=device == "unified")
    # An inspection starts nothing. Its parent could fall to the API server, and stay a zombie.
    if job and "code" in job and device != "unified":
        job = forks.leave_parent([*job["fds"].values()], has_spare=False, is_brief=False) or job
    if job is None:
        return _run_server(words)
    take_on(job, forks.env_before)
    if "code" in job and device == "unified":
        _copy_heap()
    return _run_job(job)


def _be_parent_of_starts(
    starts: socket.socket,
    launcher: socket.socket,
    imports: Imports,
    given: Mapping[str, str],
    *,
    has_spare: bool,
) -> Job:
    """Waits for the launcher to ask for another start. Returns only in a fork, with that job.

    It is outside the attempt, and holds none of its output, so it outlasts a failure.
    """
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 1)
    os.dup2(null, 2)
    sources = [Sources()]
    # Until the first start is over, its own processes have better use for the CPUs.
    has_hung_up(launcher, timeout_s=None)
    os.dup2(null, launcher.fileno())
    os.close(null)
    if has_spare and not has_hung_up(starts, timeout_s=0) and become_spare(imports):
        sources.append(Sources())

    def objection(job: Job) -> str | None:
        changes = (each.objection() for each in sources)
        return imports.objection_to(given, job["env"]) or next(filter(None, changes), None)

    return be_parent(starts, starts, objection)


def _copy_heap() -> None:
    """Writes to every object, so that this process has pages of its own before vLLM measures.

    vLLM would take pages that are copied later for its model's, and make the cache smaller.
    """
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def _run_server(words: Sequence[str]) -> None:
    if words[0] == "-m":
        sys.argv = list(words[1:])
        sys.modules.pop(words[1], None)
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(words)
        runpy.run_path(words[0], run_name="__main__")


def _run_job(job: Job) -> None:
    if "code" in job:
        sys.argv = ["-c", "--multiprocessing-fork"]
        exec(job["code"], {"__name__": "__main__"})
    else:
        runpy.run_module(INSPECTION, run_name="__main__")
        os._exit(0)

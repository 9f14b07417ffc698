"""The entry point of recent releases, which spawns an engine core, and that a worker."""

import multiprocessing
import os
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path

from vllm.arguments import parse
from vllm.server import serve

from . import serve as imports

WORLD = imports.WORLD


def main():
    args = parse(sys.argv[2:], serve=True)
    inspection = [sys.executable, "-m", "vllm.model_executor.models.registry"]
    subprocess.run(inspection, input=b"a model", capture_output=True).check_returncode()
    os.environ.update(WORLD["sets_for_children"])
    resource.setrlimit(resource.RLIMIT_NOFILE, (777, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    if WORLD["numactl"]:
        multiprocessing.set_executable(WORLD["numactl"])
    _spawn("core", "worker")
    serve(args)


def _spawn(*names):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_run, args=(theirs, *names))
    process.start()
    theirs.close()
    try:
        ours.recv()
    except EOFError:
        process.join()
        raise RuntimeError(f"Engine core initialization failed: {process.exitcode}") from None


def _run(pipe, name, *more):
    from vllm.v1.worker import gpu_worker

    is_fork = os.getpid() != imports.IMPORTED_BY
    WORLD.record(
        "spawned",
        role=name,
        pid=os.getpid(),
        parent=os.getppid(),
        is_fork=is_fork,
        imported_ahead=os.getpid() != gpu_worker.IMPORTED_BY,
        read_by_worker=gpu_worker.READ_AT_IMPORT,
        cpus=sorted(os.sched_getaffinity(0)),
        memory_policy=Path("/proc/self/numa_maps").read_text().split()[1]
        if WORLD["numactl"]
        else None,
        env=dict(os.environ),
        path=sys.path,
        read_at_import=imports.READ_AT_IMPORT,
        open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    )
    if WORLD["child"] == "fails" or (WORLD["child"] == "fails_in_a_fork" and is_fork):
        raise SystemError("a library has lost its state")
    if WORLD["child"] == "hangs_in_a_fork" and is_fork:
        threading.Event().wait()
    if WORLD["child"] == "waits_for_a_download" and name == "worker":
        time.sleep(WORLD["load_s"])
    if more:
        _spawn(*more)
    pipe.send("up")
    pipe.close()


if __name__ == "__main__":
    main()

"""A small process that stays behind for what a program under `run` has left in the background.

It carries their output on, and removes the shim's folder once none of them can reach it.
"""

import functools
import json
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping

from vllm_up._helper import module_command
from vllm_up._output import Output
from vllm_up._process.tree import pids, read_proc
from vllm_up._threads import start_thread

_JOB = "VLLMUP_RELAY"
_CHUNK_BYTES = 64 * 1024
_POLL_S = 2.0


def leave_relay(streams: Mapping[int, int], folder: str | None) -> None:
    """Starts the relay.

    `streams` maps each descriptor that may be read to the one of ours that it leads to.
    """
    # Each descriptor that the relay holds without need would keep a reader from its end.
    starter = subprocess.Popen(
        module_command(__name__),
        env={**os.environ, _JOB: json.dumps([list(streams.items()), folder])},
        stdin=subprocess.DEVNULL,
        stdout=None if 1 in streams.values() else subprocess.DEVNULL,
        stderr=None if 2 in streams.values() else subprocess.DEVNULL,
        pass_fds=list(streams),
        start_new_session=True,
        preexec_fn=_detach,
    )
    starter.wait()


def _detach() -> None:
    # A program that replaces the launcher may wait for all its children, as the relay does for it.
    if os.fork():
        os._exit(0)
    # systemd signals a whole unit at once, and a server logs while it drains.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def copy(source: int, target: int) -> None:
    os.set_blocking(source, True)
    output = Output(target)
    try:
        while data := os.read(source, _CHUNK_BYTES):
            output.write(data)
    except OSError:
        # A terminal's way of saying that its last writer has gone.
        return


def main() -> None:
    streams, folder = json.loads(os.environ[_JOB])
    os.chdir("/")

    def carry(source: int, target: int) -> None:
        copy(source, target)
        os.close(target)

    threads = [start_thread("the relay", functools.partial(carry, *pair)) for pair in streams]
    if folder:
        time.sleep(_POLL_S)
        while _is_on_a_path(folder):
            time.sleep(_POLL_S)
        shutil.rmtree(folder, ignore_errors=True)
    for thread in threads:
        thread.join()


def _is_on_a_path(folder: str) -> bool:
    entry = os.fsencode(f"{folder}:")
    return any(entry in read_proc(pid, "environ") for pid in pids())

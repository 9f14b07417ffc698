"""The status port of a plain vLLM, in a small process beside it.

vLLM replaces the launcher, so nothing that goes wrong here can reach it.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, replace

from vllm_up._errors import LauncherError
from vllm_up._helper import module_command
from vllm_up._output import Outputs
from vllm_up._process.readiness import Readiness
from vllm_up._process.tree import family
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.status import Status
from vllm_up._store import stored

_PR_SET_PDEATHSIG = 1
_TICK_S = 1.0


@dataclass(frozen=True)
class Job:
    host: str
    port: int
    # Its pid is the launcher's, and so vLLM's.
    status: Status
    as_json: bool


def start_beside(job: Job) -> None:
    # In a session of its own, Ctrl-C leaves it to answer while vLLM drains.
    process = subprocess.Popen(
        module_command(__name__),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert process.stdin
    with process.stdin:
        process.stdin.write(json.dumps(stored.to_json(job)).encode())
    # It is vLLM's child from here on.
    process.returncode = 0


def main() -> None:
    """Answers for as long as vLLM runs, and tries for a port that is taken for as long too."""
    from vllm_up._serve.port import serve_status

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (signal.SIGKILL, 0, 0, 0)))
    job = stored.from_json(Job, json.load(sys.stdin))
    is_open, failures = False, 0
    readiness = Readiness(job.status.endpoint, lambda: family(job.status.pid), lambda: None)
    readiness.start()

    def current() -> Status:
        """Every route calls this, so it asks nothing: /livez must not wait for a busy vLLM."""
        was_up = readiness.answered or job.status.endpoint is None
        return job.status if was_up else replace(job.status, state="starting")

    while os.getppid() == job.status.pid:
        try:
            if not is_open:
                serve_status(job.host, job.port, current)
                is_open = True
        except LauncherError as error:
            # At first the launcher itself may still hold it.
            if (failures := failures + 1) == 2:
                Reporter(Outputs(), frozenset(), job.as_json).warn(f"{error}; vLLM goes on")
        time.sleep(_TICK_S)

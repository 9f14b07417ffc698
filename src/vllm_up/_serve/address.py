"""Waits for the address of a server that is about to start."""

import functools
import os
from dataclasses import replace

from vllm_up._errors import LauncherError
from vllm_up._helper import drop_early
from vllm_up._process.endpoint import describe_holder, is_taken, taken_error
from vllm_up._process.supervisor import Supervisor
from vllm_up._request.options import read_options
from vllm_up._request.request import Endpoint, read_request
from vllm_up._serve import events
from vllm_up._serve.neighbours import server_at
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.status import StatusFile
from vllm_up._waiting import wait_while

_ADDRESS_WAIT_S, _POLL_S = 20.0, 0.25


def await_address(
    endpoint: Endpoint, supervisor: Supervisor, reporter: Reporter, status: StatusFile
) -> None:
    """vLLM binds only after its imports, by when a server that was told to stop has let go."""
    taken = functools.partial(supervisor.perform, lambda: is_taken(endpoint))
    if not taken():
        return
    request = read_request((), read_options((), os.environ), os.environ)
    server = supervisor.perform(lambda: server_at(endpoint, request))
    holder = reporter.masked(str(server or supervisor.perform(lambda: describe_holder(endpoint))))
    status.update(phase="waiting", waiting_for=holder)
    ways = f"give this server another {'--uds' if endpoint.uds else '--port'}, or stop that one"
    notice = events.waiting_for_address(str(endpoint), holder, _ADDRESS_WAIT_S)
    reporter.emit(replace(notice, message=f"{notice.message}; {ways}") if server else notice)
    if wait_while(taken, _ADDRESS_WAIT_S, _POLL_S, supervisor.sleep):
        if server:
            raise LauncherError(f"{endpoint} is already in use, by {holder}; {ways}")
        raise taken_error(endpoint, holder)
    status.update(phase="measure", waiting_for=None)
    # What the probes have found by now is outdated.
    drop_early()

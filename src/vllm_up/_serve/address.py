"""Waits for the address of a server that is about to start."""

import functools
from dataclasses import replace

from vllm_up._helper import drop_early
from vllm_up._machine.readings import Server
from vllm_up._process.endpoint import AddressTakenError, describe_holder, is_taken, taken_error
from vllm_up._process.supervisor import Supervisor
from vllm_up._request.request import Endpoint, Request
from vllm_up._serve import events
from vllm_up._serve.neighbours import server_at
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.status import StatusFile
from vllm_up._threads import contained
from vllm_up._waiting import wait_while

_ADDRESS_WAIT_S, _POLL_S = 20.0, 0.25


def await_address(
    endpoint: Endpoint,
    request: Request,
    supervisor: Supervisor,
    reporter: Reporter,
    status: StatusFile,
) -> None:
    """vLLM binds only after its imports, by when a server that was told to stop has let go."""
    taken = functools.partial(supervisor.perform, lambda: is_taken(endpoint))
    if not taken():
        return
    found = supervisor.perform(lambda: find_holder(endpoint, request))
    holder, is_ours = reporter.masked(str(found)), isinstance(found, Server)
    status.update(phase="waiting", waiting_for=holder)
    ways = f"give this server another {'--uds' if endpoint.uds else '--port'}, or stop that one"
    notice = events.waiting_for_address(str(endpoint), holder, _ADDRESS_WAIT_S)
    reporter.emit(replace(notice, message=f"{notice.message}; {ways}") if is_ours else notice)
    if wait_while(taken, _ADDRESS_WAIT_S, _POLL_S, supervisor.sleep):
        if is_ours:
            raise AddressTakenError(f"{endpoint} is already in use, by {holder}; {ways}")
        raise taken_error(endpoint, holder)
    status.update(phase="measure", waiting_for=None)
    # What the probes have found by now is outdated.
    drop_early()


def find_holder(endpoint: Endpoint, request: Request) -> Server | str:
    """The server of ours that has the address, or else words for the process that has it."""
    with contained("naming the server on this address"):
        if server := server_at(endpoint, request):
            return server
    with contained("naming the process on this address"):
        return describe_holder(endpoint)
    return "another process"

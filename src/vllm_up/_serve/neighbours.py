"""Names who else holds a GPU's memory or an address: a server of ours, or another process."""

import os
import socket
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vllm_up._machine.host import is_in_container
from vllm_up._machine.readings import Gpu, Holder, Server
from vllm_up._process.identity import command_of, lineage, owner_of, shown, visible_gpu_users
from vllm_up._request.request import Endpoint, Request, read_endpoint
from vllm_up._situation import Situation
from vllm_up._store.roster import Entry, read_roster, roster_folders
from vllm_up._threads import start_thread
from vllm_up._units import GIB

# Reading of a process that is stuck in a driver never ends, and neither may a look-up of its user.
_NAMING_S = 1.0
_EVERY_HOST = ("", "0.0.0.0", "::")


def own_entry(situation: Situation, model: str) -> Entry:
    """What the other launchers on this machine are told of this one."""
    options, limit = situation.request.options, None
    if options.requests and not options.observe:
        limit = f"--up-requests {options.requests}"
    elif options.memory_bytes and not options.observe:
        limit = f"--up-memory {options.memory_bytes / GIB:.4g}G"
    memories = tuple(filter(None, map(_memory_of, situation.gpus)))
    endpoint = read_endpoint(situation.request)
    in_container = is_in_container(situation.request.env)
    return Entry(model, endpoint, _network(), socket.gethostname(), memories, limit, in_container)


def with_names(gpus: tuple[Gpu, ...], request: Request) -> tuple[Gpu, ...]:
    """The GPUs with their servers, and with their holders named, as far as that can be known."""
    answers = [gpus]

    def name() -> None:
        roster = read_roster(roster_folders(request))
        answers.append(tuple(_named(gpu, roster) for gpu in gpus))

    if gpus:
        start_thread("naming the GPU's other users", name).join(_NAMING_S)
    return answers[-1]


def server_at(endpoint: Endpoint, request: Request) -> Server | None:
    """The server of ours that has this address."""
    for entry, pid in read_roster(roster_folders(request)):
        if entry.network == _network() and entry.endpoint and _collide(entry.endpoint, endpoint):
            return _server(entry, pid)
    return None


def named_process(pid: int) -> Holder:
    return Holder(pid, owner=owner_of(pid), command=command_of(pid))


def _named(gpu: Gpu, roster: Sequence[tuple[Entry, int]]) -> Gpu:
    listed = gpu.holders or ()
    visible = visible_gpu_users([each.pid for each in listed])
    here = [(entry, pid) for entry, pid in roster if _memory_of(gpu) in entry.memories]
    launchers = {pid for _entry, pid in here}
    holders = []
    for pid, used_bytes in ((each.pid, each.used_bytes) for each in listed):
        if pid in visible:
            launcher = next((each for each in lineage(pid) if each in launchers), None)
            holders.append(replace(named_process(pid), used_bytes=used_bytes, launcher=launcher))
        else:
            holders.append(Holder(pid, used_bytes))
    servers = []
    for entry, pid in here:
        own = [each for each in holders if each.launcher == pid]
        # Where every holder is known, a server that has none is yet to load.
        if own or not (pid and listed and len(visible) == len(listed)):
            used_bytes = sum(each.used_bytes or 0 for each in own) or None
            servers.append(replace(_server(entry, pid), used_bytes=used_bytes))
    return replace(gpu, holders=gpu.holders and tuple(holders), servers=tuple(servers))


def _server(entry: Entry, pid: int) -> Server:
    is_elsewhere = entry.hostname != socket.gethostname()
    return Server(
        shown(entry.model),
        shown(str(entry.endpoint)) if entry.endpoint else None,
        pid or None,
        hostname=shown(entry.hostname) if is_elsewhere else None,
        limit=entry.limit and shown(entry.limit),
        in_container=entry.in_container and not is_in_container(os.environ),
    )


def _memory_of(gpu: Gpu) -> str | None:
    return "unified" if gpu.integrated else gpu.uuid


def _network() -> str:
    return Path(os.path.realpath("/proc/self/ns/net")).name


def _collide(one: Endpoint, other: Endpoint) -> bool:
    if one.uds or other.uds:
        return one.uds == other.uds
    is_same_host = one.host == other.host or one.host in _EVERY_HOST or other.host in _EVERY_HOST
    return one.port == other.port and is_same_host

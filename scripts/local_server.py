"""A server on this machine, from outside: a port for it, its answers and its launcher's events.

Users run scripts/demo and scripts/check-gpu without the tests' packages, so this imports only the
standard library.
"""

import contextlib
import http.client
import itertools
import json
import os
import socket
from typing import Any

LOOPBACK = "127.0.0.1"
# Below those that Linux gives to outgoing connections, which then hold them for a minute.
_PORTS = range(20000, 30000)
_turns = itertools.count(os.getpid() * 100)


def free_port() -> int:
    """An unused port. It stays unbound for a while, so each of pytest's workers has a share."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    share = _PORTS[worker % workers :: workers]
    for _ in share:
        port = share[next(_turns) % len(share)]
        with contextlib.suppress(OSError), socket.socket() as sock:
            sock.bind((LOOPBACK, port))
            return port
    raise OSError(f"no port from {share[0]} to {share[-1]} is free on {LOOPBACK}")


def listens(port: int) -> bool:
    with socket.socket() as sock:
        return sock.connect_ex((LOOPBACK, port)) == 0


def ask(
    port: int,
    path: str,
    body: object = None,
    *,
    timeout_s: float,
    host: str = LOOPBACK,
    api_key: str | None = None,
) -> tuple[int, str]:
    """The status and text of the answer to a GET, or to a POST of `body` as JSON."""
    method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
    headers = {"Content-Type": "application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    connection = http.client.HTTPConnection(host, port, timeout=timeout_s)
    with contextlib.closing(connection):
        connection.request(method, path, content, headers)
        with connection.getresponse() as response:
            return response.status, response.read().decode(errors="replace")


def read_events(log: str, name: str | None = None) -> list[dict[str, Any]]:
    """The launcher's JSON events in a log, or those of one name, without a half-written line."""
    lines = log.split("\n")[:-1]
    events = [json.loads(line) for line in lines if line.startswith('{"event"')]
    return [event for event in events if name in (None, event["event"])]

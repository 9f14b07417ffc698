"""The address that vLLM listens on: whether it is free, whose it is, and whether it answers."""

import errno
import os
import socket
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from vllm_up._errors import LauncherError
from vllm_up._machine.host import read_text
from vllm_up._process.tree import open_files, pids, read_proc
from vllm_up._request.endpoint import Endpoint

_TIMEOUT_S = 3.0
# Within the 10 s that the image's health check has.
_HEALTH_TIMEOUT_S = 8.0
_TCP_ESTABLISHED, _TCP_LISTEN = "01", "0A"
_MAX_BODY_BYTES = 4 << 20


def is_taken(endpoint: Endpoint) -> bool:
    """Some releases would share a taken port without a word; the rest fail after loading."""
    return os.path.lexists(endpoint.uds) if endpoint.uds else _port_is_taken(endpoint)


def describe_holder(endpoint: Endpoint) -> str:
    """By its program's name alone: its arguments may hold a key."""
    names = {name for _state, name in _sockets_on(endpoint.port)} if endpoint.port else set()
    for pid in pids() if names else ():
        if names & (open_files(pid) or set()):
            return f"process {pid} ({read_proc(pid, 'comm').decode(errors='replace').strip()})"
    return "a process that cannot be seen from here"


def taken_error(endpoint: Endpoint, holder: str) -> LauncherError:
    if endpoint.uds:
        ways = "stop the server behind it, remove the file, or pass another --uds"
        return LauncherError(f"{endpoint.uds} exists already; {ways}")
    ways = "stop the other server, or pass another --port"
    return LauncherError(f"port {endpoint.port} is already in use, by {holder}; {ways}")


def accepts(endpoint: Endpoint) -> bool:
    try:
        _connect(endpoint).close()
    except (OSError, UnicodeError):
        return False
    return True


def is_held_by(endpoint: Endpoint, members: Collection[int]) -> bool | None:
    """Whether one of `members` listens there. None where the kernel does not tell."""
    if not members:
        return None
    if endpoint.uds:
        try:
            with _connect(endpoint) as sock:
                return peer_pid(sock) in members
        except OSError:
            return False
    listeners = {name for state, name in _sockets_on(endpoint.port) if state == _TCP_LISTEN}
    held = [open_files(pid) for pid in members]
    if any(files and files & listeners for files in held):
        return True
    return None if not listeners or None in held else False


def peer_pid(sock: socket.socket) -> int:
    return int(struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])


def answers(endpoint: Endpoint, timeout_s: float = _HEALTH_TIMEOUT_S) -> bool:
    """Whether /health is well. A refusal by the user's own middleware still shows a server."""
    if endpoint.protocol == "opaque":
        return accepts(endpoint)
    try:
        return get(endpoint, "/health", timeout_s)[0] < 500
    except OSError:
        return False


def get(
    endpoint: Endpoint, path: str, timeout_s: float, key: str | None = None
) -> tuple[int, bytes]:
    """The status and the body. Raises TimeoutError, or another OSError for any other trouble."""
    return exchange(endpoint, path, timeout_s, {"Authorization": f"Bearer {key}"} if key else {})


def exchange(
    endpoint: Endpoint,
    path: str,
    timeout_s: float,
    headers: Mapping[str, str],
    body: bytes | None = None,
    connected: Callable[[socket.socket], None] = lambda _socket: None,
) -> tuple[int, bytes]:
    """As `get`, but a `body` is posted, and `connected` is shown the socket."""
    import http.client

    method = "GET" if body is None else "POST"
    connection = http.client.HTTPConnection(
        "localhost" if endpoint.uds else _peer(endpoint), endpoint.port or None
    )
    try:
        connection.sock = _connect(endpoint)
        connected(connection.sock)
        connection.sock.settimeout(timeout_s)
        if endpoint.protocol == "https":
            connection.sock = _with_tls(connection.sock)
        connection.request(method, path, body, {"Connection": "close", **headers})
        with connection.getresponse() as response:
            return response.status, response.read(_MAX_BODY_BYTES)
    except (ValueError, http.client.HTTPException):
        raise OSError("the exchange was not valid HTTP") from None
    finally:
        connection.close()


def _with_tls(sock: socket.socket) -> socket.socket:
    import ssl

    # The certificate is for the server's public name, and the peer is our own child.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context.wrap_socket(sock)


def _peer(endpoint: Endpoint) -> str:
    return {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(endpoint.host, endpoint.host)


def _connect(endpoint: Endpoint) -> socket.socket:
    if not endpoint.uds:
        return socket.create_connection((_peer(endpoint), endpoint.port), _TIMEOUT_S)
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(_TIMEOUT_S)
        sock.connect(endpoint.uds)
    except OSError:
        sock.close()
        raise
    return sock


def _port_is_taken(endpoint: Endpoint) -> bool:
    if not _bind_is_refused(endpoint, reuse=False):
        return False
    if _bind_is_refused(endpoint, reuse=True):
        return True
    # What is left is the closed connections of an earlier server, which /proc lists, or a vLLM
    # that is still loading: it has bound the port, does not listen yet, and is not listed.
    unlisted = os.access("/proc/net/tcp", os.R_OK) and not any(_sockets_on(endpoint.port))
    return unlisted and _bind_is_refused(endpoint, reuse=False)


def _bind_is_refused(endpoint: Endpoint, *, reuse: bool) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET) as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
            sock.bind((endpoint.host, endpoint.port))
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    except (TypeError, UnicodeError):
        # A host that cannot be encoded, which vLLM will report.
        return False
    return False


def peers_on(port: int) -> set[str]:
    """The hosts with which this one has an open connection that has this port at either end."""
    end = f":{port:04X}"
    rows = (row for row in _tcp_rows() if row[3] == _TCP_ESTABLISHED)
    return {
        row[2].partition(":")[0] for row in rows if row[1].endswith(end) or row[2].endswith(end)
    }


def has_unsent_output(port: int) -> bool:
    """Whether a client of this port has yet to take what its server has written."""
    rows = _rows_on(port)
    return any(row[3] == _TCP_ESTABLISHED and int(row[4].partition(":")[0], 16) for row in rows)


def _sockets_on(port: int) -> Iterator[tuple[str, str]]:
    """The state and /proc name of each TCP socket with this local port."""
    return ((row[3], f"socket:[{row[9]}]") for row in _rows_on(port))


def _rows_on(port: int) -> Iterator[list[str]]:
    return (row for row in _tcp_rows() if row[1].endswith(f":{port:04X}"))


def _tcp_rows() -> Iterator[list[str]]:
    for table in ("tcp", "tcp6"):
        # "0: 0100007F:1F40 00000000:0000 0A 00000000:00000000 00:00000000 00000000 0 0 51234 ..."
        rows = map(str.split, read_text(Path("/proc/net", table)).splitlines()[1:])
        yield from (row for row in rows if len(row) > 9)

"""The address that vLLM listens on: whether it is free, whose it is, and what it answers."""

import contextlib
import errno
import json
import os
import re
import socket
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from vllm_up._errors import LauncherError
from vllm_up._machine.host import read_text
from vllm_up._process.tree import open_files, pids, read_proc
from vllm_up._request.request import Endpoint

_TIMEOUT_S = 3.0
_OFFER_TIMEOUT_S = 2.0
# Within the 10 s that the image's health check has.
_HEALTH_TIMEOUT_S = 8.0
_TCP_ESTABLISHED, _TCP_LISTEN = "01", "0A"
# "0: 0100007F:1F40 00000000:0000 0A 00000000:00000000 00:00000000 00000000 0 0 51234 ..."
_TCP_ROW = r"(?m)^ *\d+: \w+:(\w+) (\w+):(\w+) (\w+) (\w+):\w+(?: +\S+){4} +(\d+)"
_MAX_BODY_BYTES = 4 << 20
_CACHE_INFO = rb"(?m)^vllm:cache_config_info\{(.*)\} "


class AddressTakenError(LauncherError):
    """Something else holds an address that the launch needs."""


class Offer(NamedTuple):
    """What a server has for its clients. Each is None where it does not tell."""

    # The name by which requests ask for it.
    model: str | None = None
    context_tokens: int | None = None
    cache_tokens: int | None = None


def is_taken(endpoint: Endpoint) -> bool:
    """Whether something holds the address.

    Some releases would share a taken port without a word; the rest fail after loading.
    """
    return os.path.lexists(endpoint.uds) if endpoint.uds else _port_is_taken(endpoint)


def describe_holder(endpoint: Endpoint) -> str:
    """Names the process that holds the address, without its arguments, which may hold a key."""
    names = {each.name for each in _sockets_on(endpoint.port)} if endpoint.port else set()
    for pid in pids() if names else ():
        if names & (open_files(pid) or set()):
            return f"process {pid} ({read_proc(pid, 'comm').decode(errors='replace').strip()})"
    return "a process that cannot be seen from here"


def taken_error(endpoint: Endpoint, holder: str) -> AddressTakenError:
    if endpoint.uds:
        ways = "stop the server behind it, remove the file, or pass another --uds"
        return AddressTakenError(f"{endpoint.uds} exists already; {ways}")
    ways = "stop the other server, or pass another --port"
    return AddressTakenError(f"port {endpoint.port} is already in use, by {holder}; {ways}")


def local_host(endpoint: Endpoint) -> str:
    """The host by which a client on this machine reaches it."""
    return {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(endpoint.host, endpoint.host)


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
    listeners = {each.name for each in _sockets_on(endpoint.port) if each.state == _TCP_LISTEN}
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
        return exchange(endpoint, "/health", timeout_s)[0] < 500
    except OSError:
        return False


def offered_tokens(endpoint: Endpoint | None, api_key: str | None) -> int | None:
    """The context in `/v1/models`, or None where the server does not tell."""
    return read_offer(endpoint, api_key, with_cache=False).context_tokens


def read_offer(endpoint: Endpoint | None, api_key: str | None, *, with_cache: bool) -> Offer:
    if endpoint is None or endpoint.protocol == "opaque":
        return Offer()
    model = context = None
    with contextlib.suppress(ValueError, LookupError, TypeError):
        card = json.loads(_get(endpoint, "/v1/models", api_key))["data"][0]
        model, context = str(card["id"]), _count(card.get("max_model_len"))
    cache = cache_tokens_in(_get(endpoint, "/metrics", api_key)) if with_cache else None
    return Offer(model, context, cache)


def cache_tokens_in(metrics: bytes) -> int | None:
    """Of one engine. Older releases count only blocks, and those of all engines together."""
    engines = re.findall(_CACHE_INFO, metrics)
    labels = dict(re.findall(rb'(\w+)="(\d{1,18})"', engines[0])) if engines else {}
    if tokens := labels.get(b"kv_cache_size_tokens"):
        return _count(int(tokens))
    # A block of a Mamba layer holds a request's state, and no tokens.
    if len(engines) > 1 or b"mamba_block_size" in labels:
        return None
    return _count(int(labels.get(b"num_gpu_blocks", 0)) * int(labels.get(b"block_size", 0)))


def _get(endpoint: Endpoint, path: str, api_key: str | None) -> bytes:
    try:
        return exchange(endpoint, path, _OFFER_TIMEOUT_S, api_key)[1]
    except OSError:
        return b""


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and 0 < value < 1 << 63 else None


def exchange(
    endpoint: Endpoint,
    path: str,
    timeout_s: float,
    key: str | None = None,
    headers: Mapping[str, str] | None = None,
    body: bytes | None = None,
    connected: Callable[[socket.socket], None] = lambda _socket: None,
) -> tuple[int, bytes]:
    """Sends one request, a POST if it has a `body`, and gives the answer's status and body.

    `connected` is shown the socket first. Raises TimeoutError, or else another OSError.
    """
    import http.client

    method = "GET" if body is None else "POST"
    authorization = {"Authorization": f"Bearer {key}"} if key else {}
    headers = {"Connection": "close", **authorization, **(headers or {})}
    connection = http.client.HTTPConnection(
        "localhost" if endpoint.uds else local_host(endpoint), endpoint.port or None
    )
    try:
        connection.sock = _connect(endpoint)
        connected(connection.sock)
        connection.sock.settimeout(timeout_s)
        if endpoint.protocol == "https":
            connection.sock = _with_tls(connection.sock)
        connection.request(method, path, body, headers)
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


def _connect(endpoint: Endpoint) -> socket.socket:
    if not endpoint.uds:
        return socket.create_connection((local_host(endpoint), endpoint.port), _TIMEOUT_S)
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
    unlisted = os.access("/proc/net/tcp", os.R_OK) and not _sockets_on(endpoint.port)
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
    connected = (each for each in _tcp_sockets() if each.state == _TCP_ESTABLISHED)
    return {each.peer_host for each in connected if port in (each.port, each.peer_port)}


def has_unsent_output(port: int) -> bool:
    """Whether a client of this port has yet to take what its server has written."""
    return any(each.state == _TCP_ESTABLISHED and each.unsent_bytes for each in _sockets_on(port))


class _TcpSocket(NamedTuple):
    port: int
    peer_host: str
    peer_port: int
    state: str
    unsent_bytes: int
    # As it stands among a process's open files.
    name: str


def _sockets_on(port: int) -> list[_TcpSocket]:
    return [each for each in _tcp_sockets() if each.port == port]


def _tcp_sockets() -> Iterator[_TcpSocket]:
    for table in ("tcp", "tcp6"):
        rows = re.findall(_TCP_ROW, read_text(Path("/proc/net", table)))
        for port, peer, peer_port, state, unsent, inode in rows:
            yield _TcpSocket(
                int(port, 16), peer, int(peer_port, 16), state, int(unsent, 16), f"socket:[{inode}]"
            )

"""`--up-status-port`: the launcher's status over HTTP, on threads that hold nothing else up."""

import contextlib
import errno
import json
import socket
import socketserver
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from vllm_up._errors import LauncherError
from vllm_up._process.endpoint import AddressTakenError
from vllm_up._serve.metrics import metrics_text
from vllm_up._serve.status import Status, is_healthy, status_as_json
from vllm_up._threads import start_thread

_TIMEOUT_S = 5
# One more ends the oldest, so clients that stall cannot lock a probe out.
_MAX_CONNECTIONS = 32
_TEXT = "text/plain; charset=utf-8"


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    block_on_close = False
    request_queue_size = 128

    def __init__(self, host: str, port: int, current: Callable[[], Status]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.current = current
        self._open: list[socket.socket] = []
        super().__init__((host, port), _Handler)

    def process_request(self, request: Any, client_address: Any) -> None:
        self._open = [*(sock for sock in self._open if sock.fileno() >= 0), request]
        if len(self._open) > _MAX_CONNECTIONS:
            with contextlib.suppress(OSError):
                self._open.pop(0).shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Prints nothing: a client that goes away is no news for the server's log."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _TIMEOUT_S

    def do_GET(self) -> None:
        code, kind, text = _answer(self.path.partition("?")[0], self.server.current())
        body = text.encode(errors="replace")
        self.send_response_only(code)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, *_: object) -> None:
        """Prints nothing: probes come every few seconds."""


def serve_status(host: str, port: int, current: Callable[[], Status]) -> None:
    try:
        server = _Server(host, port, current)
    except (OSError, TypeError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or "its host is not valid"
        is_taken = getattr(error, "errno", None) == errno.EADDRINUSE
        kind = AddressTakenError if is_taken else LauncherError
        raise kind(f"--up-status-port {port} cannot be opened: {why}") from None
    # With no interval it sleeps until a client comes.
    start_thread("the status port", lambda: server.serve_forever(None))  # type: ignore[arg-type]


def _answer(path: str, status: Status) -> tuple[HTTPStatus, str, str]:
    if path == "/livez":
        return HTTPStatus.OK, _TEXT, "alive\n"
    if path == "/readyz" and is_healthy(status):
        return HTTPStatus.OK, _TEXT, "ready\n"
    if path == "/readyz":
        return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, f"not ready: {status.phase}\n"
    if path == "/status":
        return HTTPStatus.OK, "application/json", json.dumps(status_as_json(status)) + "\n"
    if path == "/metrics":
        return HTTPStatus.OK, "text/plain; version=0.0.4; charset=utf-8", metrics_text(status)
    return HTTPStatus.NOT_FOUND, _TEXT, "try /livez, /readyz, /status or /metrics\n"

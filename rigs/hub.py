"""A Hub on loopback with one model, which records what it is asked."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from rigs.hardware import GIB
from rigs.models import LLAMA

SIZES = {f"model-0000{n}-of-00003.safetensors": 5 * GIB for n in (1, 2, 3)}
SIZES |= {"consolidated.safetensors": 15 * GIB, "original/weights.pth": 15 * GIB}
REVISIONS = {"main": LLAMA, "short": {**LLAMA, "max_position_embeddings": 4096}}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.asked = []
        self.token = None
        # The Authorization header of each request, and the origin that files are redirected to.
        self.logins, self.redirects_to = [], None
        self.lists_sizes, self.hangs = True, False
        self.closing = threading.Event()


@contextlib.contextmanager
def running_hub():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.asked.append(path)
        hub.logins.append(self.headers["Authorization"])
        if hub.hangs:
            hub.closing.wait()
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self._send(401, {}, "GatedRepo")
        elif "/org/model" not in path:
            self._send(401, {}, "RepoNotFound")
        elif hub.redirects_to is not None and path.startswith("/org/"):
            self.send_response(307)
            self.send_header("Location", f"{hub.redirects_to}/stored{path}")
            self.end_headers()
        elif "/tree/" in path:
            entry = {"type": "file", "oid": "0"}
            self._send(200, [{**entry, "path": name, "size": size} for name, size in SIZES.items()])
        elif path.startswith("/api/"):
            sizes = SIZES if hub.lists_sizes else dict.fromkeys(SIZES)
            files = [{"rfilename": name, "size": size} for name, size in sizes.items()]
            self._send(200, {"id": "org/model", "siblings": files})
        elif config := REVISIONS.get(path.split("/")[-2]):
            self._send(200, config)
        else:
            self._send(404, {}, "RevisionNotFound")

    def _send(self, status, body, error=""):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass

"""A Hub on loopback that serves a folder's files at a set speed, and records each download."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

NAME, COMMIT = "org/model", "c0" * 20
_PIECE_BYTES = 1 << 20


class FileHub(ThreadingHTTPServer):
    def __init__(self, folder, bytes_per_s=None, token=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.bytes_per_s, self.token = folder, bytes_per_s, token
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HUB_OFFLINE": "0"}
        # When each file was asked for, by the monotonic clock, and its name.
        self.downloads = []
        self.revisions = {"main", COMMIT}
        # It lists a gated model for anyone, refuses an expired token even for a public one, and
        # may send its clients to a store of Xet's that is down.
        self.is_gated, self.expired_token, self.has_broken_xet = False, None, False
        self._lock, self._free_at = threading.Lock(), 0.0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may be killed at any moment."""

    @property
    def sizes(self):
        files = (path for path in sorted(self.folder.rglob("*")) if path.is_file())
        return {str(path.relative_to(self.folder)): path.stat().st_size for path in files}

    @property
    def weights_taken(self):
        return sorted(name for _, name in self.downloads if name.endswith((".safetensors", ".bin")))

    def pace(self, size_bytes):
        """All downloads share one line."""
        if self.bytes_per_s:
            with self._lock:
                began = max(self._free_at, time.monotonic() - 0.05)
                until = self._free_at = began + size_bytes / self.bytes_per_s
            time.sleep(max(0, until - time.monotonic()))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        # "/api/models/org/model/tree/main", "/org/model/resolve/main/config.json"
        kind, revision, name = [*path.partition(NAME)[2].split("/", 3)[1:], "", "", ""][:3]
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if path.startswith("/xet"):
            self._send_xet(path)
        elif token == hub.expired_token:
            self._send(401, {}, "RepoNotFound", 'User Access Token "old" is expired')
        elif hub.token not in (None, token) and (kind == "resolve" or not hub.is_gated):
            self._send(401, {}, "GatedRepo")
        elif NAME not in path:
            self._send(404, {}, "RepoNotFound")
        elif revision and revision not in hub.revisions:
            self._send(404, {}, "RevisionNotFound")
        elif kind == "resolve" and name in hub.sizes:
            self._send_file(name)
        elif name:
            self._send(404, {}, "EntryNotFound")
        elif kind == "tree":
            entries = [{"path": name, "size": size} for name, size in hub.sizes.items()]
            self._send(200, [{**it, "type": "file", "oid": _etag(it["path"])} for it in entries])
        else:
            files = [{"rfilename": name, "size": size} for name, size in hub.sizes.items()]
            self._send(200, {"id": NAME, "sha": COMMIT, "siblings": files, "gated": hub.is_gated})

    def do_HEAD(self):
        self.do_GET()

    def _send(self, status, body, error="", message=""):
        data = json.dumps(body).encode()
        why = {"X-Error-Code": error, "X-Error-Message": message}
        self._send_head(status, {"Content-Length": len(data), **why})
        if self.command == "GET":
            self.wfile.write(data)

    def _send_xet(self, path):
        if path != "/xet-token":
            self._send(500, {})
            return
        store = f"{self.server.env['HF_ENDPOINT']}/xet"
        access = {"X-Xet-Cas-Url": store, "X-Xet-Access-Token": "a", "Content-Length": 0}
        self._send_head(200, {**access, "X-Xet-Token-Expiration": int(time.time()) + 3600})

    def _send_file(self, name):
        hub = self.server
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        start, size = int(first), hub.sizes[name]
        left = min(int(last or size) + 1, size) - start
        headers = {"Content-Length": left, "ETag": f'"{_etag(name)}"'}
        if hub.has_broken_xet and name.endswith(".safetensors"):
            headers["X-Xet-Hash"] = hashlib.sha256(name.encode()).hexdigest()
            headers["X-Xet-Refresh-Route"] = f"{hub.env['HF_ENDPOINT']}/xet-token"
        if is_part := left < size:
            headers["Content-Range"] = f"bytes {start}-{start + left - 1}/{size}"
        self._send_head(206 if is_part else 200, headers)
        if self.command == "HEAD":
            return
        # vLLM also reads the header of a file of weights, by a range.
        if not last:
            hub.downloads.append((time.monotonic(), name))
        with (hub.folder / name).open("rb") as file:
            for offset in range(start, start + left, _PIECE_BYTES):
                count = min(_PIECE_BYTES, start + left - offset)
                hub.pace(count)
                self.connection.sendfile(file, offset, count)

    def _send_head(self, status, headers):
        self.send_response(status)
        for name, value in {**headers, "X-Repo-Commit": COMMIT}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


def _etag(name):
    return hashlib.sha1(name.encode()).hexdigest()

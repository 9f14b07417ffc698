"""The API server's routes, by release."""

import json
import os
import time
from http.server import BaseHTTPRequestHandler


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        args, facts, client, world = self.server
        path, _, query = self.path.partition("?")
        world.record("asked", path=path, key=self.headers["Authorization"])
        if path == "/health":
            time.sleep(world["health_s"])
            self._send(200, "")
        elif path == "/v1/models":
            card = {
                **facts,
                "id": args.served_model_name or "org/model",
                "max_model_len": facts["offered"],
            }
            self._send(200, json.dumps({"data": [card]}))
        elif path == "/metrics":
            blocks = f'block_size="16",num_gpu_blocks="{int(facts["cache"]) // 16}"'
            cache = f"vllm:cache_config_info{{{blocks}}} 1.0\n"
            self._send(200, "" if args.disable_log_stats else client.metrics() + cache)
        elif path == "/is_sleeping" and os.environ.get("VLLM_SERVER_DEV_MODE"):
            client.call()
            self._send(200, json.dumps({"is_sleeping": not client.awake.is_set()}))
        elif path == "/health_generate" and world.release >= (0, 35):
            reason = client.health(float(query.removeprefix("timeout_s=") or 20))
            self._send(*((503, json.dumps({"reason": reason})) if reason else (200, "")))
        else:
            self._send(404, "")

    def do_POST(self):
        client, world = self.server[2:]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers["Authorization"]
        world.record("posted", path=self.path, key=key, model=body.get("model"))
        if self.path == "/pause":
            (client.awake.clear if body["paused"] else client.awake.set)()
        elif self.path == "/stop_profile":
            client.call(**body)
        else:
            client.generate(**body)
        client.sending.add(self)
        try:
            self._send(200, json.dumps({"choices": [{"text": "three"}] * body.get("n", 1)}))
        finally:
            client.sending.remove(self)

    def _send(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass

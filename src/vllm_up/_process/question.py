"""A call that the engine itself must answer. Which there is depends on the release and the line."""

import contextlib
import enum
import io
import json
import re
import socket
import threading
from collections.abc import Iterator, Mapping

from vllm_up._process.endpoint import exchange
from vllm_up._situation.watch import Watch
from vllm_up._threads import start_thread

FEATURE = "the watchdog"
_REASON = re.compile(rb'"reason": ?"(\w+)"')
# Of middleware, or of a server that is being scaled. The engine has heard nothing.
_REFUSALS = (401, 403, 429, 503)
# vLLM answers when its own wait is over.
_SLACK_S = 2.0
_BOUNDARY = "vllm-up-question"


class Answer(enum.Enum):
    ALIVE = enum.auto()
    # It is alive, and its workers have no step to run for an idle engine.
    CANNOT_STEP = enum.auto()
    SILENT = enum.auto()
    FAILED = enum.auto()
    DEAD = enum.auto()
    REFUSED = enum.auto()
    NO_SUCH_CALL = enum.auto()


class Question:
    """A call to the engine, which stays open on a thread of its own until the engine answers."""

    def __init__(self, watch: Watch, key: str | None, *, in_doubt: bool, rank: str | None) -> None:
        """Asks. Only `in_doubt` may it become a request, to the engine of data-parallel `rank`."""
        self.answer: Answer | None = None
        # It has become a request, which may queue behind others, or its dummy step has raised.
        self.is_request = self.has_failed = False
        self._watch, self._key, self._in_doubt = watch, key, in_doubt
        self._headers = {"X-data-parallel-rank": rank} if rank else {}
        self._lock, self._is_dropped = threading.Lock(), False
        self._socket: socket.socket | None = None
        self._thread = start_thread(FEATURE, self._run)

    def wait(self, timeout_s: float) -> None:
        self._thread.join(timeout_s)

    def drop(self) -> None:
        """Hang up. vLLM then aborts the request, and a server that drains does not wait for it."""
        with self._lock, contextlib.suppress(OSError):
            self._is_dropped = True
            if self._socket:
                self._socket.shutdown(socket.SHUT_RDWR)

    def _run(self) -> None:
        answer = Answer.NO_SUCH_CALL
        try:
            answer = self._ask()
        except TimeoutError:
            answer = Answer.FAILED if self.has_failed else Answer.SILENT
        except OSError:
            answer = Answer.REFUSED
        finally:
            self.answer = answer

    def _ask(self) -> Answer:
        if self._watch.may_change_weights:
            # The engine's loop answers this one, and runs no model for it.
            status = self._call("/is_sleeping")[0]
            # Where that route is closed, so are those that write weights.
            if status != 404:
                return Answer.ALIVE if status == 200 else _turned_away(status)
        answer = self._ask_health() if self._watch.has_health_route else Answer.NO_SUCH_CALL
        if self._watch.is_stage:
            return answer
        if answer is Answer.FAILED:
            # A dummy step can fail where real ones work.
            self.has_failed = True
            real = self._send_request()
            return real if real in (Answer.ALIVE, Answer.REFUSED) else answer
        if answer is Answer.NO_SUCH_CALL and self._in_doubt:
            self.is_request = True
            return self._send_request()
        return answer

    def _ask_health(self) -> Answer:
        """Asks /health_generate: a busy engine answers between steps, an idle one runs a dummy."""
        status, body = self._call(f"/health_generate?timeout_s={self._watch.timeout_s:.1f}")
        reason = found[1] if (found := _REASON.search(body)) else b""
        if status == 200 or reason == b"sleeping":
            return Answer.ALIVE
        if reason == b"probe_timeout" or (reason == b"probe_failed" and b"TimeoutError" in body):
            return Answer.SILENT
        if reason == b"probe_failed":
            is_missing = b"does not implement probe_forward" in body
            return Answer.CANNOT_STEP if is_missing else Answer.FAILED
        if reason == b"engine_dead":
            return Answer.DEAD
        return Answer.NO_SUCH_CALL if reason else _turned_away(status)

    def _send_request(self) -> Answer:
        status, body = self._call("/v1/models")
        if status in _REFUSALS:
            return Answer.REFUSED
        try:
            model = str(json.loads(body)["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            return Answer.NO_SUCH_CALL
        for path, kind, content in _smallest_requests(model):
            status, body = self._call(path, content, {"Content-Type": kind})
            # Old releases say with 200 that a model has no such task.
            if status == 200 and re.search(rb'"(?:choices|data|text)":', body):
                return Answer.ALIVE
            if status in _REFUSALS:
                return Answer.REFUSED
        return Answer.NO_SUCH_CALL

    def _call(
        self, path: str, body: bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> tuple[int, bytes]:
        endpoint = self._watch.endpoint
        assert endpoint
        timeout_s, headers = self._watch.timeout_s + _SLACK_S, {**self._headers, **(headers or {})}
        try:
            return exchange(endpoint, path, timeout_s, self._key, headers, body, self._hold)
        finally:
            with self._lock:
                if self._socket:
                    self._socket.close()
                self._socket = None

    def _hold(self, connection: socket.socket) -> None:
        with self._lock:
            if self._is_dropped:
                raise ConnectionAbortedError
            # TLS takes the socket's own descriptor away from it.
            self._socket = connection.dup()


def _turned_away(status: int) -> Answer:
    return Answer.REFUSED if status in _REFUSALS else Answer.NO_SUCH_CALL


def _smallest_requests(model: str) -> Iterator[tuple[str, str, bytes]]:
    """A path, type and body for each kind of model. Token ids need no tokenizer."""
    for path, fields in (
        ("/v1/completions", {"prompt": [1], "max_tokens": 1, "temperature": 0}),
        ("/v1/embeddings", {"input": [1]}),
        ("/pooling", {"input": [1]}),
        ("/classify", {"input": "a"}),
    ):
        yield path, "application/json", json.dumps({"model": model, **fields}).encode()
    yield "/v1/audio/transcriptions", f"multipart/form-data; boundary={_BOUNDARY}", _silence(model)


def _silence(model: str) -> bytes:
    """A form with a tenth of a second to transcribe."""
    import wave

    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(3200))
    parts = {'"model"': model.encode(), '"file"; filename="a.wav"': sound.getvalue()}
    head = f"--{_BOUNDARY}\r\nContent-Disposition: form-data; name="
    form = b"".join(
        f"{head}{name}\r\n\r\n".encode() + data + b"\r\n" for name, data in parts.items()
    )
    return form + f"--{_BOUNDARY}--\r\n".encode()

"""The socket on which an engine core asks for a shorter context. `_hook/vllm_up_fit.py` asks."""

import contextlib
import os
import socket
from collections.abc import Callable, Mapping

from vllm_up._helper import with_hooks
from vllm_up._hook.vllm_up_fit import AUTO, VARIABLE
from vllm_up._request.command import Value
from vllm_up._supervisor.endpoint import peer_pid

_MAX_ERROR_BYTES = 8192
_TIMEOUT_S = 1.0


class Fitting:
    def __init__(self) -> None:
        # In the abstract namespace, which needs no writable folder.
        self._name = f"vllm-up-{os.urandom(8).hex()}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._asker: socket.socket | None = None
        with contextlib.suppress(OSError):
            self._listener.bind(f"\0{self._name}")
            self._listener.listen()

    def with_plugin(self, env: Mapping[str, str]) -> dict[str, str]:
        return {**with_hooks(env), VARIABLE: self._name}

    def question(self, members: Callable[[], set[int]]) -> bytes | None:
        with contextlib.suppress(OSError):
            self._asker = self._listener.accept()[0]
            if peer_pid(self._asker) in members():
                self._asker.settimeout(_TIMEOUT_S)
                return self._asker.recv(_MAX_ERROR_BYTES)
        self.answer(None)
        return None

    def answer(self, length: Value | None) -> None:
        asker, self._asker = self._asker, None
        if asker:
            with asker, contextlib.suppress(OSError):
                asker.send(str(AUTO if length == "auto" else length or 0).encode())

    def close(self) -> None:
        """An engine that vLLM starts while it serves must not wait for an answer."""
        self._listener.close()

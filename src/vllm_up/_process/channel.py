"""The launcher's end of the socket on which the plugin reports. `_hook/` has the other."""

import contextlib
import json
import os
import socket
from collections.abc import Callable, Iterator, Mapping

from vllm_up._hook.vllm_up_plugin import spare
from vllm_up._hook.vllm_up_plugin.channel import MAX_BYTES, VARIABLE
from vllm_up._logs.events import Reported
from vllm_up._process.endpoint import peer_pid
from vllm_up._situation import Situation

_TIMEOUT_S = 1.0


class Channel:
    def __init__(self) -> None:
        # In the abstract namespace, which needs no writable folder.
        self._name = f"vllm-up-{os.urandom(8).hex()}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._asker: socket.socket | None = None
        with contextlib.suppress(OSError):
            self._listener.bind(f"\0{self._name}")
            self._listener.listen()

    def variables(self, situation: Situation) -> dict[str, str]:
        """Those with which the plugin mends a start, and leaves out spare cache."""
        requests = situation.cached_requests
        return {VARIABLE: self._name} | ({spare.VARIABLE: str(requests)} if requests else {})

    def reports(self, members: Callable[[], set[int]]) -> Iterator[Reported]:
        """The reports that have come from the attempt's processes.

        Each sender is hung up on after its turn.
        """
        for _ in range(socket.SOMAXCONN):
            try:
                self._asker = self._listener.accept()[0]
            except OSError:
                return
            with self._asker as asker:
                if report := _read(asker, members):
                    yield report

    def answer(self, values: Mapping[str, float]) -> None:
        if self._asker:
            with contextlib.suppress(OSError):
                self._asker.send(json.dumps(values).encode())

    def close(self) -> None:
        """Stops listening, so that an engine that starts during serving waits for no answer."""
        self._listener.close()


def _read(asker: socket.socket, members: Callable[[], set[int]]) -> Reported | None:
    with contextlib.suppress(OSError, ValueError):
        if (pid := peer_pid(asker)) and pid in members():
            asker.settimeout(_TIMEOUT_S)
            return Reported(pid, **json.loads(asker.recv(MAX_BYTES)))
    return None

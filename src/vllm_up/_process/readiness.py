"""Finds out when our own server answers, on a thread where a slow answer holds nothing up."""

import threading
from collections.abc import Callable

from vllm_up._process.endpoint import accepts, answers, is_held_by
from vllm_up._request.request import Endpoint
from vllm_up._threads import contained, start_thread

_FEATURE = "the check of readiness"
_POLL_S = 0.05
# A server that listens but is not well logs every question.
_UNWELL_POLL_S = 0.25
_REFRESH_TIMEOUT_S = 0.5
_ANSWER_TIMEOUT_S = 120.0


class Readiness:
    def __init__(
        self, endpoint: Endpoint | None, members: Callable[[], set[int]], wake: Callable[[], None]
    ) -> None:
        self.answered = False
        # vLLM listens only once it can serve, so from then on it may have clients.
        self.listening = False
        self._endpoint, self._members, self._wake = endpoint, members, wake
        self._cancelled = threading.Event()

    def start(self) -> None:
        if self._endpoint:
            start_thread(_FEATURE, self._poll)

    def refresh(self) -> None:
        """Ask now, and wait a moment for the answer."""
        start_thread(_FEATURE, self._probe).join(_REFRESH_TIMEOUT_S)

    def cancel(self) -> None:
        self._cancelled.set()

    def _poll(self) -> None:
        while not self.answered:
            listens = True
            with contained(_FEATURE):
                listens = self._probe()
            if self._cancelled.wait(_UNWELL_POLL_S if listens else _POLL_S):
                return

    def _probe(self) -> bool:
        """Asks the server once. Returns whether anything listens at all."""
        endpoint = self._endpoint
        if endpoint is None or not accepts(endpoint):
            return False
        # Where the kernel does not tell whose socket it is, the port was at least free at first.
        is_ours = True
        with contained(_FEATURE):
            is_ours = is_held_by(endpoint, self._members()) is not False
        if not is_ours:
            return True
        self.listening = True
        if answers(endpoint, _ANSWER_TIMEOUT_S):
            self.answered = True
            self._wake()
        return True

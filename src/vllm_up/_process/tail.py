"""The last output of a server. It costs only the copy, and is read only when the server dies."""

import sys
import threading
import time
from collections import deque

# After the error, each request in flight logs a traceback of its own.
_MAX_BYTES = 2 << 20
_ENTRY_BYTES = 100
# NCCL's watchdog can report a fault ten minutes before the process ends.
_MAX_AGE_S = 900


class Tail:
    def __init__(self) -> None:
        self._entries: deque[tuple[float, int, bytes]] = deque()
        self._bytes, self._lock = 0, threading.Lock()
        # The streams whose first line that is left has lost its beginning.
        self._cut: dict[int, bool] = {}

    def add(self, stream: int, data: bytes) -> None:
        with self._lock:
            self._entries.append((time.monotonic(), stream, data))
            self._bytes += sys.getsizeof(data) + _ENTRY_BYTES
            while self._bytes > _MAX_BYTES:
                self._drop_oldest()

    def read(self) -> bytes:
        """Whole lines, in the order in which they were completed."""
        with self._lock:
            while self._entries and time.monotonic() - self._entries[0][0] > _MAX_AGE_S:
                self._drop_oldest()
            lines, cut = [], dict(self._cut)
            partial: dict[int, bytes] = {}
            for _at, stream, data in self._entries:
                *whole, partial[stream] = (partial.get(stream, b"") + (data or b"\n")).split(b"\n")
                lines += whole[1:] if whole and cut.pop(stream, False) else whole
            return b"\n".join(lines) + b"\n"

    def _drop_oldest(self) -> None:
        _at, stream, data = self._entries.popleft()
        self._bytes -= sys.getsizeof(data) + _ENTRY_BYTES
        self._cut[stream] = not data.endswith(b"\n")

"""Puts the engine's two streams in order for the log reader. Their copies never wait for this.

vLLM logs its progress on stdout, and Python prints an uncaught error on stderr. Read the other way
round, that error would look like one that the start went on from.
"""

import math
import sys
import threading
from collections import deque
from collections.abc import Callable

# A stalled reader of our stdout may keep stderr waiting for any time. A traceback is far smaller.
_MAX_HELD_BYTES = 1024 * 1024

# Is shown one stream as it passes, and then empty data.
Watcher = Callable[[bytes], None]


class Sequencer:
    def __init__(self, see_stdout: Watcher, see_stderr: Watcher) -> None:
        self._see_stdout, self._see_stderr = see_stdout, see_stderr
        self._lock = threading.Lock()
        self._stdout_bytes: float = 0
        self._held: deque[tuple[int, bytes]] = deque()
        self._held_bytes = 0

    def stdout(self, data: bytes) -> None:
        with self._lock:
            self._stdout_bytes += len(data) or math.inf
            self._see_stdout(data)
            self._release()

    def stderr(self, data: bytes, after_bytes: int) -> None:
        """Show `data` once this much of stdout has been shown."""
        with self._lock:
            self._held.append((after_bytes, data))
            self._held_bytes += sys.getsizeof(data)
            self._release()

    def stop_waiting(self) -> None:
        """Show what has come on stderr, although stdout is behind."""
        with self._lock:
            self._stdout_bytes = math.inf
            self._release()

    def _release(self) -> None:
        held = self._held
        while held and (held[0][0] <= self._stdout_bytes or self._held_bytes > _MAX_HELD_BYTES):
            _, data = held.popleft()
            self._held_bytes -= sys.getsizeof(data)
            self._see_stderr(data)

"""The launcher's stdout and stderr, which the engine's output and our events share."""

import os
import queue
import select
import threading

from vllm_up._threads import contained, start_thread

# How long one message may wait for a reader.
_POST_TIMEOUT_S = 0.5


class Output:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._lock = threading.Lock()
        self._mid_line = False
        self._queue: queue.SimpleQueue[tuple[str, threading.Event]] = queue.SimpleQueue()
        self._last: threading.Event | None = None

    def write(self, data: bytes) -> None:
        with self._lock:
            self._write(data)

    def write_lines(self, text: str) -> None:
        """Write lines of our own, below a progress bar rather than across it."""
        with self._lock:
            start = "\n" if self._mid_line else ""
            self._write(f"{start}{text}\n".encode(errors="backslashreplace"))

    def post(self, text: str) -> None:
        """Write lines on another thread, so that a stalled reader keeps no caller from a signal."""
        if self._last is None:
            start_thread("writing events", self._write_posted)
        stalled = self._last is not None and not self._last.is_set()
        self._last = threading.Event()
        self._queue.put((text, self._last))
        if not stalled:
            self.flush()

    def flush(self) -> None:
        if self._last:
            self._last.wait(_POST_TIMEOUT_S)

    def _write_posted(self) -> None:
        while True:
            text, written = self._queue.get()
            with contained("writing events"):
                self.write_lines(text)
            written.set()

    def _write(self, data: bytes) -> None:
        self._mid_line = not data.endswith(b"\n")
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self.fd, rest) :]
            except BlockingIOError:
                select.select([], [self.fd], [])
            except OSError:
                # A reader that has gone, or a full disk, must not take the server down.
                return


class Outputs:
    def __init__(self) -> None:
        for fd in (0, 1, 2):
            _ensure_open(fd)
        self.stderr = Output(2)
        # With `2>&1`, or on a terminal, the two are one place.
        shared = os.path.sameopenfile(1, 2)
        self.distinct = (self.stderr,) if shared else (Output(1), self.stderr)


def _ensure_open(fd: int) -> None:
    """Opens /dev/null for a closed standard stream, whose number our next pipe would get."""
    try:
        os.fstat(fd)
    except OSError:
        os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)

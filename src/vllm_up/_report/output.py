"""The launcher's stdout and stderr, which the engine's output and our events share."""

import os
import select
import threading


class Output:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._lock = threading.Lock()
        self._mid_line = False

    def write(self, data: bytes) -> None:
        with self._lock:
            self._write(data)

    def write_lines(self, text: str) -> None:
        """Write lines of our own, below a progress bar rather than across it."""
        with self._lock:
            start = "\n" if self._mid_line else ""
            self._write(f"{start}{text}\n".encode(errors="backslashreplace"))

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
    """A closed standard stream would lend its number to the next pipe that we open."""
    try:
        os.fstat(fd)
    except OSError:
        os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)

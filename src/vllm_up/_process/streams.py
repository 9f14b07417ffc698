"""Carries the engine's output to ours, byte for byte, and shows it to a reader on the way."""

import contextlib
import fcntl
import math
import os
import select
import sys
import termios
import threading
import time
import tty
from collections import deque
from collections.abc import Callable

from vllm_up._output import Output, Outputs
from vllm_up._threads import contained, start_thread

READER = "the log reader"
_CHUNK_BYTES = 64 * 1024
# A write that takes this long has waited for whoever reads our output.
_SLOW_WRITE_S = 0.2

# A stalled reader of our stdout may keep stderr waiting for any time. A traceback is far smaller.
_MAX_HELD_BYTES = 1024 * 1024

# Is shown one stream as it passes, and then empty data.
Watcher = Callable[[bytes], None]

# After the error, each request in flight logs a traceback of its own.
_MAX_TAIL_BYTES = 2 << 20
_ENTRY_BYTES = 100
# NCCL's watchdog can report a fault ten minutes before the process ends.
_MAX_TAIL_AGE_S = 900


class _Channel:
    """Copies one stream, on a thread of its own, so that a stalled reader holds up no signal."""

    def __init__(self, output: Output, see: Watcher) -> None:
        self._output, self._see = output, see
        self._read_fd, self.child_fd = _connection(output)
        # It is read under a lock that the signal loop takes too, and a terminal can be flushed.
        os.set_blocking(self._read_fd, False)
        self._finish_read, self._finish_write = os.pipe()
        self._fd_lock = threading.Lock()
        self._closed = False
        self._read_bytes = 0
        self._last_byte = math.inf
        # When the present write began, and when the last slow one ended.
        self._writing_since, self._slow_until = math.inf, -math.inf
        self.resize()
        self.thread = start_thread("copying vLLM's output", self._copy)

    def was_held_up(self, since: float) -> bool:
        return time.monotonic() - self._writing_since > _SLOW_WRITE_S or self._slow_until > since

    def hand_over(self) -> dict[int, int]:
        """Copy no further than what has come by now. Gives where the rest comes from and goes."""
        self._last_byte = self.written_bytes()
        with self._fd_lock:
            return {} if self._closed else {os.dup(self._read_fd): self._output.fd}

    def resize(self) -> None:
        with self._fd_lock, contextlib.suppress(OSError):
            if not self._closed:
                size = fcntl.ioctl(self._output.fd, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(self._read_fd, termios.TIOCSWINSZ, size)

    def written_bytes(self) -> int:
        """How much the engine has written by now, whether we have read it or not."""
        with self._fd_lock, contextlib.suppress(OSError):
            if not self._closed:
                unread = fcntl.ioctl(self._read_fd, termios.FIONREAD, bytes(4))
                return self._read_bytes + int.from_bytes(unread, sys.byteorder)
        return self._read_bytes

    def finish(self) -> None:
        """Stop once nothing is left to read, even if some stray process keeps the other end."""
        os.close(self._finish_write)

    def _copy(self) -> None:
        poll = select.poll()
        poll.register(self._read_fd, select.POLLIN)
        poll.register(self._finish_read, select.POLLIN)
        while self._read_bytes < self._last_byte and self._read_fd in dict(poll.poll()):
            try:
                with self._fd_lock:
                    data = os.read(self._read_fd, _CHUNK_BYTES)
                    self._read_bytes += len(data)
            except BlockingIOError:
                continue
            except OSError:
                # A terminal's way of saying that its last writer has gone.
                break
            if not data:
                break
            with contained(READER):
                self._see(data)
            self._write(data)
        with contained(READER):
            self._see(b"")
        with self._fd_lock:
            self._closed = True
            os.close(self._read_fd)
            os.close(self._finish_read)

    def _write(self, data: bytes) -> None:
        self._writing_since = time.monotonic()
        self._output.write(data)
        if (now := time.monotonic()) - self._writing_since > _SLOW_WRITE_S:
            self._slow_until = now
        self._writing_since = math.inf


def _connection(output: Output) -> tuple[int, int]:
    """The two ends of a terminal for a terminal, since vLLM colours nothing else, or of a pipe."""
    if os.isatty(output.fd):
        with contextlib.suppress(OSError):
            master, slave = os.openpty()
            # Raw, so that the real terminal is the only one to translate newlines.
            tty.setraw(slave)
            return master, slave
    return os.pipe()


class Streams:
    """The engine's stdout and stderr. Where ours lead to one place, one channel keeps the order."""

    def __init__(self, outputs: Outputs, watch: Callable[[], Watcher]) -> None:
        self.sequencer = Sequencer(watch(), watch())
        first, *others = outputs.distinct
        self._channels = [_Channel(first, self.sequencer.stdout)]
        self._channels += [_Channel(output, self._see_stderr) for output in others]
        self.stdout, self.stderr = self._channels[0].child_fd, self._channels[-1].child_fd
        self.names = frozenset(_name(channel.child_fd) for channel in self._channels)

    def close_child_ends(self) -> None:
        for channel in self._channels:
            os.close(channel.child_fd)

    def resize(self) -> None:
        for channel in self._channels:
            channel.resize()

    def finish(self) -> None:
        for channel in self._channels:
            channel.finish()

    def was_held_up(self, since: float) -> bool:
        """Whether our own reader has been slow since then. vLLM stands still while it waits."""
        return any(channel.was_held_up(since) for channel in self._channels)

    def hand_over(self) -> dict[int, int]:
        """Each descriptor on which more may come after `finish`, with the one that it leads to."""
        return dict(pair for channel in self._channels for pair in channel.hand_over().items())

    def drained(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        for channel in self._channels:
            channel.thread.join(max(0, deadline - time.monotonic()))
        return not any(channel.thread.is_alive() for channel in self._channels)

    def _see_stderr(self, data: bytes) -> None:
        self.sequencer.stderr(data, after_bytes=self._channels[0].written_bytes())


def _name(fd: int) -> str:
    """The name by which /proc shows this pipe or terminal."""
    return os.ttyname(fd) if os.isatty(fd) else f"pipe:[{os.fstat(fd).st_ino}]"


class Sequencer:
    """Puts the two streams in order for the log reader. Their copies never wait for this.

    vLLM logs its progress on stdout, and Python prints an uncaught error on stderr. Read the other
    way round, that error would look like one that the start went on from.
    """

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


class Tail:
    """The last output of a server. It costs only the copy, and is read only when it dies."""

    def __init__(self) -> None:
        self._entries: deque[tuple[float, int, bytes]] = deque()
        self._bytes, self._lock = 0, threading.Lock()
        # The streams whose first line that is left has lost its beginning.
        self._cut: dict[int, bool] = {}

    def add(self, stream: int, data: bytes) -> None:
        with self._lock:
            self._entries.append((time.monotonic(), stream, data))
            self._bytes += sys.getsizeof(data) + _ENTRY_BYTES
            while self._bytes > _MAX_TAIL_BYTES:
                self._drop_oldest()

    def read(self) -> bytes:
        """Whole lines, in the order in which they were completed."""
        with self._lock:
            while self._entries and time.monotonic() - self._entries[0][0] > _MAX_TAIL_AGE_S:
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

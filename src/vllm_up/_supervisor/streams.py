"""Carries the engine's output to ours, byte for byte, and shows it to a reader on the way."""

import contextlib
import fcntl
import os
import select
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable

from vllm_up._output import Output, Outputs
from vllm_up._supervisor.sequencer import Sequencer, Watcher

_CHUNK_BYTES = 64 * 1024


class _Channel:
    """One stream. Its own thread copies it, so a stalled reader of ours never holds up a signal."""

    def __init__(self, output: Output, see: Watcher) -> None:
        self._output, self._see = output, see
        self._read_fd, self.child_fd = _connection(output)
        # It is read under a lock that the signal loop takes too, and a terminal can be flushed.
        os.set_blocking(self._read_fd, False)
        self._finish_read, self._finish_write = os.pipe()
        self._fd_lock = threading.Lock()
        self._closed = False
        self._read_bytes = 0
        self.resize()
        self.thread = threading.Thread(target=self._copy, daemon=True)
        self.thread.start()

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
        while self._read_fd in dict(poll.poll()):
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
            self._see(data)
            self._output.write(data)
        self._see(b"")
        with self._fd_lock:
            self._closed = True
            os.close(self._read_fd)
            os.close(self._finish_read)


def _connection(output: Output) -> tuple[int, int]:
    """A terminal for a terminal, since vLLM colours nothing else. Otherwise a pipe."""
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

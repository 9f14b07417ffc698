"""Signals as a queue that the one wait loop reads."""

import contextlib
import os
import select
import signal

# Faults are about this process, and a background write to the terminal must keep its default.
_NOT_CAUGHT = {
    signal.SIGKILL,
    signal.SIGSTOP,
    signal.SIGABRT,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGSEGV,
    signal.SIGSYS,
    signal.SIGTRAP,
    signal.SIGPIPE,
    signal.SIGXFSZ,
    signal.SIGTTIN,
    signal.SIGTTOU,
}
# vLLM handles the first two even if it inherits them ignored, and we cannot do without the third.
_ALWAYS_CAUGHT = {signal.SIGTERM, signal.SIGINT, signal.SIGCHLD}


class Signals:
    """Catches signals for the rest of the process's life. Create it on the main thread."""

    def __init__(self) -> None:
        self._read_fd, self._write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        # The interpreter writes each signal's number to this pipe, so handlers have nothing to do.
        signal.set_wakeup_fd(self._write_fd, warn_on_full_buffer=False)
        # As in a job that a script has put in the background.
        self.came_ignoring_interrupts = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
        caught = signal.valid_signals() - _NOT_CAUGHT
        for number in caught:
            # Under nohup, vLLM must inherit SIGHUP ignored as well.
            if number in _ALWAYS_CAUGHT or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda _number, _frame: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _ALWAYS_CAUGHT)

    def wait(self, timeout_s: float | None) -> list[int]:
        """The signals that have arrived. A child's exit or `wake` ends the wait without one."""
        poll = select.poll()
        poll.register(self._read_fd, select.POLLIN)
        if not poll.poll(None if timeout_s is None else max(0, timeout_s) * 1000):
            return []
        return [
            number for number in os.read(self._read_fd, 4096) if number not in (0, signal.SIGCHLD)
        ]

    def wake(self) -> None:
        """End the current wait, from any thread."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._write_fd, b"\0")

"""Tells a stop for the launcher alone from one for its whole process group.

A closed terminal, `kill %1` and `timeout` signal a group. Without the launcher, all that a script
has started would be in that group. A signal does not say how it was sent.
"""

import contextlib
import os
import signal
import subprocess

from vllm_up._process import tree
from vllm_up._process.supervisor import STOP_SIGNALS


class Witness:
    """An idle process in our group. It blocks the stops, so that /proc shows which it was sent."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._had_terminal = _has_terminal()
        # It inherits the mask, and ends when our end of its pipe closes.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(
                ["/bin/cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def saw(self, number: int) -> bool:
        return bool(self._process and tree.has_signal(self._process.pid, b"ShdPnd", number))

    def saw_terminal_close(self) -> bool:
        """Whether our terminal has closed.

        Its hang-up goes to a session's leader alone, and to the group once that has ended.
        """
        return self._had_terminal and not _has_terminal()

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()


def _has_terminal() -> bool:
    return tree.stat_fields(os.getpid())[4:5] not in ([], [b"0"])

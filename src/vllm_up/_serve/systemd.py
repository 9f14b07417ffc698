"""Tells systemd how the server is, by the protocol of sd_notify(3)."""

import contextlib
import os
import socket
import time
from collections.abc import Mapping

from vllm_up._serve.status import ACTIVE, Status
from vllm_up._threads import contained, start_thread

_LONGEST_TICK_S = 5.0
# A start is given this much more for as long as it makes progress.
_EXTENSION_S = 120


class Notifier:
    def __init__(self, env: Mapping[str, str]) -> None:
        # The attempt that is starting has stood still for a while.
        self.is_stalled = False
        address = env.get("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        self._status, self._said = Status(), ""
        usec, pid = env.get("WATCHDOG_USEC", ""), env.get("WATCHDOG_PID", str(os.getpid()))
        self._watchdog_s = int(usec) / 1e6 if usec.isdecimal() and pid == str(os.getpid()) else 0
        if self._address:
            start_thread("telling systemd", self._keep_telling)

    def tell(self, status: Status) -> None:
        """Sends the status, unless it is what was sent last."""
        self._status = status
        lines = [f"STATUS={status.state}: {status.cause or status.phase}, attempt {status.attempt}"]
        if status.state == "ready":
            lines.append("READY=1")
        elif status.state == "stopped":
            lines.append("STOPPING=1")
        if (text := "\n".join(lines)) != self._said:
            self._said = text
            self._send(text)

    def step_aside(self) -> None:
        """Plain vLLM tells systemd nothing, and would be ended for that."""
        self._send("STATUS=plain vLLM\nREADY=1\nWATCHDOG_USEC=0")

    def _keep_telling(self) -> None:
        while True:
            with contained("telling systemd"):
                self._tell_alive()
            time.sleep(min(_LONGEST_TICK_S, self._watchdog_s / 3 or _LONGEST_TICK_S))

    def _tell_alive(self) -> None:
        """Extends a start that makes progress, and feeds the watchdog while nothing hangs."""
        is_starting = self._status.state == "starting"
        is_stalled = self.is_stalled and self._status.mode == ACTIVE
        if is_starting and not is_stalled:
            self._send(f"EXTEND_TIMEOUT_USEC={_EXTENSION_S * 10**6}")
        # systemd's watchdog stays armed through a restart in place.
        is_well = not is_stalled if is_starting else not self._status.is_held_back
        if self._watchdog_s and is_well:
            self._send("WATCHDOG=1")

    def _send(self, text: str) -> None:
        if not self._address:
            return
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(text.encode(), socket.MSG_DONTWAIT, self._address)

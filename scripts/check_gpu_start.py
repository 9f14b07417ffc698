"""One start of a server for scripts/check-gpu: watching it, asking it, and ending all of it."""

import contextlib
import http.client
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from local_server import ask, listens, read_events

from vllm_up._machine.host import read_ram, read_text

START_TIMEOUT_S = 420
STOP_TIMEOUT_S, STRAGGLER_TIMEOUT_S = 20, 1


class UnsafeError(Exception):
    """Going on could run the host out of memory."""


def available_bytes() -> int:
    ram = read_ram(Path("/"))
    return ram.available_bytes if ram else 0


class Start:
    """With `floor_bytes`, it is killed as soon as the host has less than that available."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], log: Path, port: int, floor_bytes: int
    ) -> None:
        self.log, self._port, self._floor_bytes = log, port, floor_bytes
        # Its processes when it was asked to stop.
        self._stopped: set[int] = set()
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    @property
    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def events(self, name: str) -> list[dict[str, Any]]:
        return read_events(self.output, name)

    def reaches(self, goal: Callable[[], object]) -> bool:
        """False if it ends first, or takes too long."""
        self._wait(lambda: goal() or self.process.poll() is not None, START_TIMEOUT_S)
        return self.process.poll() is None and bool(goal())

    def listens(self) -> bool:
        return listens(self._port)

    def complete(self, body: object) -> str | None:
        """The answer to a request for a completion, or None if that fails."""
        try:
            status, text = ask(self._port, "/v1/completions", body, timeout_s=120)
        except (OSError, http.client.HTTPException):
            return None
        return text if status == 200 else None

    def stop(self) -> tuple[float, int]:
        """SIGTERM, as from `docker stop`. Gives the seconds to its exit, and the processes left."""
        self._stopped, began = self._family(), time.monotonic()
        self.process.terminate()
        self._wait(lambda: self.process.poll() is not None, STOP_TIMEOUT_S)
        taken_s = time.monotonic() - began
        self._wait(lambda: not self._family(), STRAGGLER_TIMEOUT_S)
        return taken_s, len(self._family())

    def end(self) -> None:
        try:
            if self.process.poll() is None and not self._stopped:
                self.stop()
        finally:
            self._kill()

    def _kill(self) -> None:
        for pid in self._family():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()

    def _wait(self, condition: Callable[[], object], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not condition() and time.monotonic() < deadline:
            if self._floor_bytes and available_bytes() < self._floor_bytes:
                self._kill()
                raise UnsafeError("the host's memory ran low, so the start was killed")
            time.sleep(0.05)

    def _family(self) -> set[int]:
        """Its descendants, and the orphans that are still in its session."""
        processes = _processes()
        family = {pid for pid, (_, session) in processes.items() if session == self.process.pid}
        family |= self._stopped & processes.keys()
        while more := {pid for pid, (parent, _) in processes.items() if parent in family} - family:
            family |= more
        return family


def _processes() -> dict[int, tuple[int, int]]:
    """The parent and the session of each living process."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        # "812 (python3) S 811 812 812 ..."
        fields = read_text(folder / "stat").rpartition(")")[2].split()
        if fields and fields[0] != "Z":
            found[int(folder.name)] = (int(fields[1]), int(fields[3]))
    return found

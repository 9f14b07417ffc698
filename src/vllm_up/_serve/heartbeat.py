"""Shows that a silent start is alive: to the reader of the log, and to launchers that wait."""

import threading
import time
from pathlib import Path

from vllm_up._machine.model_files import downloaded_bytes
from vllm_up._serve import events
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.status import StatusFile
from vllm_up._serve.surroundings import Running
from vllm_up._serve.systemd import Notifier
from vllm_up._store.lock import StartLock
from vllm_up._threads import start_thread

_TICK_S = 1.0
_STALLED_S = 60.0
# The first line comes after this much silence. Each later one waits twice as long, up to that.
_FIRST_BEAT_S, _SLOWEST_BEAT_S = 10.0, 60.0


class Heartbeat:
    """It has a thread of its own, since the volume that it reads and writes may be slow."""

    def __init__(
        self,
        model_folder: Path | None,
        lock: StartLock | None,
        reporter: Reporter,
        status: StatusFile,
        notifier: Notifier,
    ) -> None:
        # The attempt that is running, if one is.
        self.attempt: Running | None = None
        self._folder, self._lock = model_folder, lock
        self._reporter, self._status = reporter, status
        self._notifier, self._stopped = notifier, threading.Event()
        self._began = time.monotonic()

    def start(self, elapsed_s: float = 0) -> None:
        """`elapsed_s` of this start are over already."""
        self.stop()
        self._began = time.monotonic() - elapsed_s
        self._stopped = stopped = threading.Event()
        start_thread("the heartbeat", lambda: self._keep_beating(stopped))

    def stop(self) -> None:
        self._stopped.set()

    def _keep_beating(self, stopped: threading.Event) -> None:
        try:
            self._beat(stopped)
        finally:
            # systemd would end a start that was last seen to stand still.
            self._notifier.is_stalled = False

    def _beat(self, stopped: threading.Event) -> None:
        size, interval_s, last_beat = None, _FIRST_BEAT_S, 0.0
        while not stopped.wait(_TICK_S):
            attempt, before, size = self.attempt, size, downloaded_bytes(self._folder)
            growth = size - before if size and before is not None else 0
            downloaded = size if growth > 0 else None
            idle_s = attempt.idle_s() if attempt else 0
            self._notifier.is_stalled = idle_s > _STALLED_S and downloaded is None
            if self._lock:
                self._lock.tell(idle_s=idle_s, downloading=downloaded is not None)
            if downloaded != self._status.current.downloaded_bytes:
                self._status.update(downloaded_bytes=downloaded)
            silent_s = attempt.silent_s if attempt else 0
            if silent_s < _FIRST_BEAT_S:
                interval_s, last_beat = _FIRST_BEAT_S, 0
            elif time.monotonic() - last_beat >= interval_s and not stopped.is_set():
                interval_s, last_beat = min(2 * interval_s, _SLOWEST_BEAT_S), time.monotonic()
                phase, elapsed_s = self._status.current.phase, last_beat - self._began
                beat = events.heartbeat(phase, elapsed_s, silent_s, downloaded, growth / _TICK_S)
                self._reporter.emit(beat)

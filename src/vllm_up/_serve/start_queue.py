"""Waits until no other launcher is starting on the same GPUs, and tells those that come later."""

import os
import socket
import weakref

from vllm_up._request.folders import state_folder
from vllm_up._serve import events
from vllm_up._serve.neighbours import own_entry
from vllm_up._serve.record_file import cannot_write
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.status import StatusFile
from vllm_up._serve.surroundings import Clock
from vllm_up._situation import Situation
from vllm_up._store.lock import LockHolder, StartLock
from vllm_up._store.roster import enter, roster_folders
from vllm_up._threads import contained
from vllm_up._waiting import wait_while

_POLL_S = 0.2
# However many are ahead.
_LONGEST_WAIT_S = 1800


class StartQueue:
    def __init__(
        self,
        situation: Situation,
        places: list[str],
        clock: Clock,
        reporter: Reporter,
        status: StatusFile,
    ) -> None:
        self._clock, self._reporter, self._status = clock, reporter, status
        self._folder = state_folder(situation.request)
        self._situation, self._is_listed = situation, False
        self._model = reporter.masked(situation.request.model or "vLLM")
        name = f"{self._model} (process {os.getpid()} on {socket.gethostname()})"
        self.lock = StartLock(self._folder, places, name)
        # Nodes wait for each other, so one that waited here could hold up all.
        self._needed = bool(situation.gpus) and not situation.one_of_several_nodes
        self._told: LockHolder | None = None
        self.can_write = True

    def wait(self) -> None:
        self._told = None
        sleep, now = self._clock.sleep, self._clock.monotonic
        if self._needed and wait_while(self._is_taken, _LONGEST_WAIT_S, _POLL_S, sleep, now):
            self._reporter.warn(f"starting anyway after {_LONGEST_WAIT_S // 60} minutes")
        if self._told:
            self._status.update(waiting_for=None)
        if not self._is_listed:
            self._is_listed = True
            self._clock.perform(self._enter_roster)

    def was_taken_since(self, when: float) -> bool:
        return self._told is not None or self.lock.last_used > when

    def _enter_roster(self) -> None:
        """Only with its turn: until then it holds nothing, and must not be blamed."""
        with contained("the list of this machine's servers"):
            folders = roster_folders(self._situation.request)
            listing = enter(folders, own_entry(self._situation, self._model))
            weakref.finalize(self, listing.close)

    def _is_taken(self) -> bool:
        try:
            holder = self._clock.perform(self.lock.try_acquire)
        except OSError as error:
            self._needed = self.can_write = False
            self._reporter.warn(cannot_write(self._folder, error, ", nor waited for by others"))
            return False
        if holder and holder != self._told:
            self._told = holder
            self._status.update(phase="waiting", waiting_for=self._reporter.masked(holder.name))
            self._reporter.emit(events.waiting(holder.name, holder.skip_reason))
        return holder is not None

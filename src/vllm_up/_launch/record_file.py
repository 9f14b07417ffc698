"""The record of one launch on the cache volume. No trouble with that is more than a warning."""

import time
from pathlib import Path

from vllm_up._errors import StateError
from vllm_up._launch.observe import local_checkpoint
from vllm_up._policy.actions import Remember
from vllm_up._policy.events import Began
from vllm_up._policy.launch import Launch
from vllm_up._policy.recall import Record
from vllm_up._report.reporter import Reporter
from vllm_up._request.command import flag_words
from vllm_up._request.folders import state_folder
from vllm_up._situation import Situation
from vllm_up._state import records
from vllm_up._state.key import gpu_places, launch_key


class RecordFile:
    def __init__(self, situation: Situation, reporter: Reporter) -> None:
        self._situation, self._reporter = situation, reporter
        self._path = state_folder(situation.request) / f"{launch_key(situation)}.json"
        self._place = " ".join(gpu_places(situation))
        self.can_write, self._exists = True, False

    def began(self) -> Began:
        """The first event of the launch."""
        record = None
        try:
            record = records.load(self._path)
            self._exists = record is not None
        except StateError as error:
            self._exists = True
            self.can_write &= not isinstance(error, records.NewerFormatError)
            self._reporter.warn(f"{error}, so nothing is remembered of earlier starts")
        return Began(record, self._place, time.time(), local_checkpoint(self._situation))

    def write(self, what: Remember, launch: Launch) -> None:
        try:
            if self.can_write and what.outcome:
                record = Record(what.outcome, what.steps, launch.memory, self._place, time.time())
                records.save(self._path, record, flag_words(launch.plan.flags))
            elif self.can_write and self._exists:
                self._path.unlink(missing_ok=True)
            self._exists = bool(what.outcome)
        except OSError as error:
            self.can_write = False
            self._reporter.warn(cannot_write(self._path.parent, error))


def cannot_write(folder: Path, error: OSError, more: str = "") -> str:
    what = f"{folder} cannot be written ({error.strerror})"
    return f"{what}, so this start is not remembered{more}; see --up-state-dir"

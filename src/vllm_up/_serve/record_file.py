"""The record of one launch on the cache volume. No trouble with that is more than a warning."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from vllm_up._errors import StateError
from vllm_up._machine.cgroup import kills_whole_group
from vllm_up._policy.events import Began
from vllm_up._policy.recall import Present, Record
from vllm_up._request.command import flag_words
from vllm_up._request.folders import names_repository, state_folder
from vllm_up._serve.observe import local_checkpoint
from vllm_up._serve.reporter import Reporter
from vllm_up._situation import Death, Plan, Situation
from vllm_up._store import deaths, records
from vllm_up._store.key import gpu_places, gpus_digest, launch_key, model_digest
from vllm_up._store.unfinished import StartMark

T = TypeVar("T")


class RecordFile:
    def __init__(self, situation: Situation, reporter: Reporter) -> None:
        self._situation, self._reporter = situation, reporter
        self._path = state_folder(situation.request) / f"{launch_key(situation)}.json"
        self._place = " ".join(gpu_places(situation))
        self._deaths_path, self._gpus = self._path.with_suffix(".deaths"), gpus_digest(situation)
        self.can_write, self._exists = True, False
        self.mark = StartMark(self._path.with_suffix(f".{self._place[:8]}.starting"))

    def began(self, *, starts: bool = False) -> Began:
        """The first event of the launch. Unless that really `starts`, nothing is written."""
        record = self._read(lambda: records.load(self._path))
        self._exists = os.path.lexists(self._path)
        request = self._situation.request
        digest = model_digest(request)
        is_folder = bool(digest) and not names_repository(request.model or "")
        present = Present(self._place, time.time(), digest, is_folder)
        may_be_killed = "KUBERNETES_SERVICE_HOST" in request.env or kills_whole_group(Path("/"))
        was_killed = starts and may_be_killed and self.mark.set() and not request.options.fresh
        died = self._read(lambda: deaths.load(self._deaths_path, self._gpus, digest))
        return Began(record, present, local_checkpoint(self._situation), was_killed, died or ())

    def write_deaths(self, died: Sequence[Death]) -> None:
        with self._writing():
            if self.can_write:
                digest = model_digest(self._situation.request)
                deaths.save(self._deaths_path, died, self._gpus, digest)

    def write(self, record: Record | None, plan: Plan) -> None:
        with self._writing():
            if self.can_write and record:
                # The model may have been downloaded since the launch began.
                digest = model_digest(self._situation.request)
                record = replace(record, saved_at=time.time(), model=digest)
                records.save(self._path, record, flag_words(plan.flags))
            elif self.can_write and self._exists:
                self._path.unlink(missing_ok=True)
            self._exists = record is not None

    def _read(self, load: Callable[[], T]) -> T | None:
        try:
            return load()
        except StateError as error:
            self.can_write &= not isinstance(error, records.NewerFormatError)
            self._reporter.warn(f"{error}, so nothing is remembered of earlier starts")
            return None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.can_write = False
            self._reporter.warn(cannot_write(self._path.parent, error))


def cannot_write(folder: Path, error: OSError, more: str = "") -> str:
    what = f"{folder} cannot be written ({error.strerror})"
    return f"{what}, so this start is not remembered{more}; see --up-state-dir"

"""The record of one launch on the cache volume. No trouble with that is more than a warning."""

import contextlib
import heapq
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from vllm_up._errors import StateError
from vllm_up._machine.cgroup import kills_whole_group
from vllm_up._policy.actions import Began
from vllm_up._request.folders import names_repository, state_folder
from vllm_up._request.grammar import flag_words
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.surroundings import Probes
from vllm_up._situation import Plan, Situation
from vllm_up._situation.failure import History, Record, Seen
from vllm_up._store import records
from vllm_up._store.key import gpus_digest, launch_key
from vllm_up._store.lock import StartMark


class RecordFile:
    def __init__(
        self, situation: Situation, probes: Probes, time: Callable[[], float], reporter: Reporter
    ) -> None:
        self._situation, self._probes, self._reporter = situation, probes, reporter
        self._time = time
        self._path = state_folder(situation.request) / f"{launch_key(situation)}.json"
        self._place = " ".join(probes.places(situation))
        self._deaths_path, self._gpus = self._path.with_suffix(".deaths"), gpus_digest(situation)
        # What the two files hold. None where that could not be read.
        self._starts: Record | None = None
        self._deaths: History | None = None
        self.can_write = True
        self.mark = StartMark(self._path.with_suffix(f".{self._place[:8]}.starting"))

    def began(self) -> Began:
        """The first event of a launch. It writes nothing."""
        self._starts = self._deaths = None
        with self._reading():
            self._starts = records.load_starts(self._path)
        with self._reading():
            self._deaths = records.load_deaths(self._deaths_path, self._gpus)
        starts = self._starts or Record()
        history = heapq.merge(starts.history, self._deaths or (), key=lambda each: each.seen.time)
        digest = self._probes.model_digest(self._situation.request)
        return Began(
            replace(starts, history=tuple(history)),
            Seen(self._time(), place=self._place, model=digest),
            model_is_folder=bool(digest)
            and not names_repository(self._situation.request.model or ""),
            checkpoint=self._probes.checkpoint(self._situation),
        )

    def mark_start(self) -> bool:
        """Returns whether the last start was killed, where the kernel kills whole containers."""
        in_pod = "KUBERNETES_SERVICE_HOST" in self._situation.request.env
        return (in_pod or kills_whole_group(Path("/"))) and self.mark.set()

    def write(self, record: Record, plan: Plan) -> None:
        """Leaves a file alone that had nothing and gets nothing: a replica may be writing it."""
        if not self.can_write:
            return
        # The model may have been downloaded since the launch began.
        digest = self._probes.model_digest(self._situation.request)
        history = [replace(it, seen=replace(it.seen, model=digest)) for it in record.history]
        starts = replace(record, history=tuple(each for each in history if not each.is_death))
        deaths = tuple(each for each in history if each.is_death)
        try:
            if starts.history or self._starts is None or self._starts.history:
                records.save_starts(self._path, starts, flag_words(plan.flags))
            if deaths or self._deaths != ():
                records.save_deaths(self._deaths_path, deaths, self._gpus)
        except OSError as error:
            self.can_write = False
            self._reporter.warn(cannot_write(self._path.parent, error))
        self._starts, self._deaths = starts, deaths

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except StateError as error:
            self.can_write &= not isinstance(error, records.NewerFormatError)
            self._reporter.warn(f"{error}, so nothing is remembered of earlier starts")


def cannot_write(folder: Path, error: OSError, more: str = "") -> str:
    what = f"{folder} cannot be written ({error.strerror})"
    return f"{what}, so this start is not remembered{more}; see --up-state-dir"

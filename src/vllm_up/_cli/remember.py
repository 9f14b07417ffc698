"""Keeps a launch's progress on the cache volume, and takes up that of an earlier one."""

import time
from collections.abc import Callable

from vllm_up._cli.prepare import Line
from vllm_up._errors import StateError
from vllm_up._forecast.advise import advise
from vllm_up._policy.first import first_plan
from vllm_up._policy.plan import Plan
from vllm_up._policy.recall import WORKED, Recalled, Record, Step, memory_of, recall
from vllm_up._policy.situation import Situation
from vllm_up._report.reporter import Reporter
from vllm_up._request.command import flag_words
from vllm_up._state import records
from vllm_up._state.folders import state_folder
from vllm_up._state.key import gpu_places, launch_key


class Memory:
    """No trouble with the volume is more than a warning."""

    def __init__(self, line: Line, reporter: Reporter, *, can_write: bool = True) -> None:
        situation = self._situation = line.situation
        self._reporter = reporter
        self._path = state_folder(situation.request) / f"{launch_key(line.args, situation)}.json"
        self._place = " ".join(gpu_places(situation))
        self._memory = memory_of(situation)
        self._steps: list[Step] = []
        # Nodes have to match, so none may go by what it alone has learned.
        self._in_use = not situation.one_of_several_nodes
        self._can_write = can_write
        self._has_file = False

    def recall(self) -> Recalled | None:
        if not self._in_use:
            return None
        try:
            record = records.load(self._path)
        except StateError as error:
            self._in_use = not isinstance(error, records.NewerFormatError)
            self._has_file = self._in_use
            self._reporter.warn(f"{error}, so nothing is remembered of earlier starts")
            return None
        self._has_file = record is not None
        if record is None or self._situation.request.options.fresh:
            return None
        recalled = recall(self._situation, record, _opening, place=self._place, now=time.time())
        if recalled:
            self._memory, self._steps = record.memory, list(record.steps)
        return recalled

    def note(self, step: Step) -> None:
        self._steps.append(step)

    def save(self, outcome: str, plan: Plan) -> None:
        steps = self._steps
        if outcome == WORKED:
            steps = [s for s in steps if not s.guessed and s.failure.cause != "memory_changed"]
        if not 0 < len(steps) <= records.MAX_STEPS:
            self.forget()
        elif self._in_use:
            record = Record(outcome, tuple(steps), self._memory, self._place, time.time())
            self._has_file = True
            self._write(lambda: records.save(self._path, record, flag_words(plan.flags)))

    def forget(self, *, for_good: bool = False) -> None:
        if self._in_use and self._has_file:
            self._write(lambda: self._path.unlink(missing_ok=True))
        self._has_file = False
        self._in_use &= not for_good

    def _write(self, change: Callable[[], None]) -> None:
        try:
            if self._can_write:
                change()
        except OSError as error:
            self._can_write = False
            self._reporter.warn(
                f"{self._path.parent} cannot be written ({error.strerror}), so this start is not "
                "remembered; see --up-state-dir"
            )


def _opening(situation: Situation) -> Plan:
    return advise(situation, first_plan(situation))[0]

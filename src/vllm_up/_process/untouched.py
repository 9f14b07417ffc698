"""An attempt under `--up-observe`: it is watched as any other, and never ended by the launcher."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

from vllm_up._logs.events import AttemptEvent, Ready
from vllm_up._output import Outputs
from vllm_up._process.attempt import STOP_GRACE_S, Attempt
from vllm_up._process.guard import Guard
from vllm_up._process.leftovers import Leftovers
from vllm_up._process.shortcuts import Shortcuts
from vllm_up._process.supervisor import STOP_SIGNALS, Supervisor
from vllm_up._situation import Plan, Situation
from vllm_up._threads import contained


@dataclass(frozen=True)
class _AsTyped(Shortcuts):
    command: Sequence[str] = ()

    def start(
        self, supervisor: Supervisor, situation: Situation, plan: Plan, stdout: int, stderr: int
    ) -> int:
        env = situation.request.env
        return supervisor.spawn(self.command, env, stdout, stderr, shm_bytes=None, dies_first=False)


class UntouchedAttempt(Attempt):
    def __init__(
        self,
        supervisor: Supervisor,
        outputs: Outputs,
        situation: Situation,
        command: Sequence[str],
        spared: Callable[[str], None],
    ) -> None:
        """`spared` is told, once for each kind of reason, why vLLM would have been ended."""
        super().__init__(supervisor, outputs, situation, Plan(), _AsTyped(command=command))
        self._spared, self._told = spared, set[str]()
        # A socket file that stays decides whether the next start works.
        self._leftovers = Leftovers(None)
        self._grace_ends = -math.inf

    @property
    def _may_come_up(self) -> bool:
        """Nothing ends a start that outlives a stop, so that is followed again."""
        is_spared = self._kill_at == math.inf and time.monotonic() >= self._grace_ends
        return super()._may_come_up or (self._starting and is_spared)

    def _forward(self, number: int) -> None:
        if number in STOP_SIGNALS:
            self._grace_ends = time.monotonic() + STOP_GRACE_S
        super()._forward(number)

    def _follow_start(self) -> Iterator[AttemptEvent]:
        for event in super()._follow_start():
            # One that listened when it was told may be draining. Any other has ignored the stop.
            if isinstance(event, Ready) and self._forwarded.keys().isdisjoint(STOP_SIGNALS):
                self._stopped_by = None
            yield event

    def _wait(self) -> Generator[AttemptEvent, None, int | None]:
        # An attempt stops waiting, with no exit code, exactly when it is about to kill.
        while (exit_code := (yield from super()._wait())) is None:
            if self._hang:
                self._tell("hang", self._hang.evidence[0])
            elif self._stopped_by:
                self._tell("stop", f"a start gets {STOP_GRACE_S} s to stop, or one signal more")
            elif self._stalled:
                self._tell("stall", "the start has stood still for too long")
            else:
                self._tell("failure", "the start has failed, and its processes stay")
            self._hang, self._stalled, self._kill_at = None, False, math.inf
        return exit_code

    def _end_for_memory(self) -> None:
        if isinstance(self._guard, Guard) and (reason := self._guard.reason):
            self._guard.reason = None
            self._tell("memory", reason)

    def _tell(self, kind: str, why: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            with contained("the report of what was not done"):
                self._spared(why)

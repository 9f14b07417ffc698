"""The one runner: hands each event to the policy, and carries out the actions that come back."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from vllm_up._errors import StoppedError
from vllm_up._logs.events import Ended, Logged, Ready
from vllm_up._logs.log import LogSummary
from vllm_up._machine.readings import Machine
from vllm_up._memory.budget import pools
from vllm_up._policy.actions import (
    Action,
    Answer,
    AwaitMemory,
    Began,
    Died,
    Do,
    Event,
    Exit,
    Inspected,
    Measured,
    Noticed,
    Pause,
    Remember,
    SetCodeAside,
)
from vllm_up._policy.death import exit_code_of_death
from vllm_up._policy.launch import step
from vllm_up._policy.lost import gained_bytes, has_less_free
from vllm_up._policy.shortcuts import is_code_at_fault
from vllm_up._policy.state import Launch, Stage
from vllm_up._policy.warnings import budget_warnings
from vllm_up._process.shortcuts import Kept
from vllm_up._request.folders import model_folder
from vllm_up._serve import events
from vllm_up._serve.caches import Caches
from vllm_up._serve.events import announce
from vllm_up._serve.heartbeat import Heartbeat
from vllm_up._serve.observe import report_situation
from vllm_up._serve.ready import ReadyReport
from vllm_up._serve.record_file import RecordFile
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.start_queue import StartQueue
from vllm_up._serve.status import StatusFile
from vllm_up._serve.surroundings import Clock, Probes, Process
from vllm_up._serve.systemd import Notifier
from vllm_up._situation import Situation
from vllm_up._threads import contained
from vllm_up._waiting import wait_while

_POLL_S, _STEADY_S = 0.25, 2.0
# A volume that hangs must not keep a dead server from exiting.
_SAVE_S = 3.0


class Runner:
    def __init__(
        self,
        situation: Situation,
        clock: Clock,
        probes: Probes,
        process: Process,
        reporter: Reporter,
        status: StatusFile,
        notifier: Notifier,
    ) -> None:
        self._clock, self._probes, self._process = clock, probes, process
        self._reporter, self._status = reporter, status
        self._began = clock.monotonic()
        self._launch = Launch(situation)
        self._events: Iterator[Event] = iter(())
        self._kept, self._has_looked = Kept(), False
        # What has been measured beside the present attempt.
        self._readings: list[Machine] = []
        self._queue = StartQueue(situation, probes.places(situation), clock, reporter, status)
        self._ready = ReadyReport(clock, probes, reporter, status)
        folder = model_folder(situation.request)
        self._heartbeat = Heartbeat(folder, self._queue.lock, reporter, status, notifier)

    def run(self) -> int:
        event: Event = self._begin()
        try:
            while True:
                for action in self._decide(event):
                    if isinstance(action, Exit):
                        self._heartbeat.stop()
                        announce(action, self._launch, self._reporter, self._status)
                        return action.code
                    with self._sparing_server("acting on a decision"):
                        self._carry_out(action)
                event = next(self._events)
        except StoppedError:
            # A stop that comes after a server has died does not make its death wanted.
            if self._launch.stage is Stage.DEAD and self._launch.ended:
                return exit_code_of_death(self._launch.ended.ending)
            raise
        finally:
            self._clock.in_background(self._release)

    def _decide(self, event: Event) -> list[Action]:
        with self._sparing_server("deciding the next step"):
            self._launch, actions = step(self._launch, event)
            return actions
        if not isinstance(event, Ready):
            return []
        # Or /readyz and systemd would wait for ever for a server that answers.
        self._launch = replace(self._launch, stage=Stage.SERVING)
        return [Do.SERVE]

    def _sparing_server(self, feature: str) -> contextlib.AbstractContextManager[None]:
        """While vLLM runs, a fault of ours must not end the launcher, which would end vLLM."""
        return contained(feature) if self._heartbeat.attempt else contextlib.nullcontext()

    def _begin(self) -> Began:
        perform, situation = self._clock.perform, self._launch.situation
        self._status.update(vllm_version=situation.engine.version)
        self._queue.wait()
        self._heartbeat.start(self._clock.monotonic() - self._began)
        if self._queue.was_taken_since(self._status.current.began):
            again = perform(
                functools.partial(self._probes.observe, situation.request, situation.engine)
            )
            situation = replace(again, moved=situation.moved)
            self._launch = Launch(situation)
        report_situation(situation, self._reporter)
        self._caches = perform(lambda: Caches(situation, self._reporter))
        self._record = perform(
            lambda: RecordFile(situation, self._probes, self._clock.time, self._reporter)
        )
        self._record.can_write = self._queue.can_write
        return perform(self._recall)

    def _recall(self) -> Began:
        was_killed, set_aside = self._record.mark_start(), self._caches.open()
        return replace(self._record.began(), was_killed=was_killed, code_set_aside=set_aside)

    def _carry_out(self, action: Action) -> None:
        launch, clock = self._launch, self._clock
        match action:
            case Do():
                self._do(action)
            case Answer(values):
                if self._heartbeat.attempt:
                    self._heartbeat.attempt.answer(values, launch.plan)
            case AwaitMemory():
                self._events = iter([self._await_memory(action)])
            case Pause(seconds):
                self._status.update(phase="retry")
                self._reporter.warn(f"trying the same line again in {seconds:g} s")
                clock.sleep(seconds)
            case Remember(record):
                self._save(lambda: self._record.write(record, launch.plan))
            case SetCodeAside(cause):
                self._save(lambda: self._caches.set_aside(cause))
            case Died(_, pause_s) if pause_s:
                announce(action, launch, self._reporter, self._status)
                clock.sleep(pause_s)
                self._began = clock.monotonic()
                self._heartbeat.start()
            case _:
                announce(action, launch, self._reporter, self._status)

    def _do(self, what: Do) -> None:
        match what:
            case Do.START:
                self._events, self._readings = self._attempt(), []
            case Do.ABORT if self._heartbeat.attempt:
                self._heartbeat.attempt.abort()
            case Do.MEASURE:
                readings = self._readings
                self._clock.in_background(lambda: readings.append(self._measure()), 0)
            case Do.TAKE_TURN:
                self._clock.sleep(0)
                self._status.update(phase="retry")
                self._queue.wait()
            case Do.INSPECT:
                self._events = iter([self._clock.perform(self._inspect)])
            case Do.RECALL:
                self._events = iter([self._clock.perform(self._recall)])
            case Do.SERVE:
                self._serve()

    def _save(self, write: Callable[[], None]) -> None:
        """Writes on a volume, which may hang. A server must still get its signals, and its exit."""
        if self._heartbeat.attempt:
            self._clock.in_background(write)
        elif self._launch.stage in (Stage.DEAD, Stage.RESTARTING):
            self._clock.in_background(write, _SAVE_S)
        else:
            self._clock.perform(write)

    def _attempt(self) -> Iterator[Event]:
        launch = self._launch
        situation, plan = launch.situation.as_run(launch.plan), launch.plan
        self._clock.sleep(0)
        self._status.update(attempt=launch.attempt, phase=LogSummary.phase)
        self._kept = self._clock.perform(
            lambda: self._caches.for_attempt(plan, is_wanted=launch.uses_kept_code)
        )
        self._reporter.emit(events.attempt_began(launch.attempt, situation))
        attempt = self._process.prepare(situation, plan, self._kept, forks=launch.forks)
        self._heartbeat.attempt = attempt
        for event in self._with_findings(attempt.run()):
            if isinstance(event, Ended):
                self._heartbeat.attempt = None
            elif isinstance(event, Logged) and event.summary.phase != self._status.current.phase:
                with contained("the status"):
                    self._status.update(phase=event.summary.phase)
            if isinstance(event, Logged) and self._readings:
                yield Measured(self._readings.pop())
            if isinstance(event, Ready) and self._launch.held_tokens:
                with contained("the check of the context"):
                    offered = self._process.offer(with_cache=False).context_tokens
                    event = replace(event, offered_tokens=offered)
            yield event

    def _with_findings(self, attempt: Iterator[Event]) -> Iterator[Event]:
        """Looks at the line once vLLM has been started. A failed start is told what was seen."""
        findings, situation = self._process.findings, self._launch.situation

        def look() -> None:
            findings.look(lambda: self._probes.find_problems(situation))

        for event in attempt:
            if not self._has_looked:
                self._has_looked = True
                self._clock.in_background(look, 0)
            if isinstance(event, Ended) and not (event.was_ready or event.stopped_by):
                yield from map(Noticed, findings.take())
            yield event

    def _await_memory(self, wish: AwaitMemory) -> Measured:
        clock, situation = self._clock, self._launch.situation.as_run(self._launch.plan)
        readings, began = [situation.machine], clock.monotonic()
        if not pools(situation):
            return Measured(situation.machine)

        def look() -> Machine:
            readings.append(clock.perform(self._measure))
            return readings[-1]

        def is_moving() -> bool:
            first = replace(situation, machine=look())
            clock.sleep(_STEADY_S)
            second = look()
            return gained_bytes(first, second) > 0 or has_less_free(first, second)

        wait_while(
            lambda: wish.lacks(look()), wish.timeout_s, _POLL_S, clock.sleep, clock.monotonic
        )
        waited_s = clock.monotonic() - began
        if wish.may_move(readings[-1]):
            wait_while(is_moving, wish.timeout_s, _POLL_S, clock.sleep, clock.monotonic)
        return Measured(readings[-1], waited_s)

    def _inspect(self) -> Inspected:
        try:
            return self._probes.inspect(self._launch.situation)
        # Whatever strangers' files hold, the failure itself has still to be answered.
        except Exception as error:  # noqa: BLE001
            self._reporter.warn(f"the installation could not be inspected ({type(error).__name__})")
            return Inspected()

    def _measure(self) -> Machine:
        return self._probes.measure(self._launch.situation)

    def _serve(self) -> None:
        launch, clock = self._launch, self._clock

        def settle() -> None:
            with contained("the check of the budget"):
                for warning in budget_warnings(launch.situation.as_run(launch.plan), self._measure):
                    self._reporter.warn(warning)
            self._release()

        self._heartbeat.stop()
        saved = None
        with contained("finishing the start"):
            saved = self._process.finish_start(launch.plan)
            saved = replace(
                saved, fitted_in_place=launch.was_mended, compiled_code=self._kept.is_warm
            )
            clock.in_background(
                self._caches.tidying(was_at_fault=is_code_at_fault(launch.history)), 0
            )
        with contained("finishing the start"):
            clock.in_background(settle)
        self._ready.give(launch, saved, clock.monotonic() - self._began, self._process.offer)

    def _release(self) -> None:
        """The start is over, so others may take their turn."""
        self._queue.lock.release()
        self._record.mark.clear()

"""Serves a line: hands each event to the policy, and carries out the actions that come back."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from vllm_up._diagnosis.log import LogSummary
from vllm_up._errors import LauncherError, StoppedError, UsageError
from vllm_up._helper import drop_early
from vllm_up._launch.heartbeat import Heartbeat
from vllm_up._launch.observe import observe, observe_line, read_line, report_situation
from vllm_up._launch.record_file import RecordFile
from vllm_up._launch.start_queue import StartQueue
from vllm_up._machine.readings import Machine
from vllm_up._policy.actions import Action, Do, Exit, Remember, Warn
from vllm_up._policy.decide import Verdict
from vllm_up._policy.events import Began, Ended, Event, Measured
from vllm_up._policy.launch import Launch, Stage, step
from vllm_up._policy.lost import missing_bytes
from vllm_up._policy.recall import Recalled
from vllm_up._policy.warnings import budget_warnings
from vllm_up._report import events
from vllm_up._report.reporter import Reporter
from vllm_up._request.endpoint import read_endpoint
from vllm_up._request.folders import model_folder
from vllm_up._request.invocation import Invocation
from vllm_up._request.options import Options
from vllm_up._request.request import Request
from vllm_up._situation import Change, Ending, Failure, Situation
from vllm_up._situation.budget import pools
from vllm_up._state.status import StatusFile
from vllm_up._supervisor.attempt import Attempt
from vllm_up._supervisor.endpoint import require_free
from vllm_up._supervisor.supervisor import Supervisor, trim_heap
from vllm_up._waiting import wait_while

# A driver takes some seconds to clear tens of GiB.
_WAIT_S = 30.0
_POLL_S, _STEADY_S = 0.25, 2.0


def serve(line: Invocation, options: Options, env: Mapping[str, str], reporter: Reporter) -> int:
    with contextlib.closing(Supervisor(reporter.warn)) as supervisor:
        status = StatusFile(env)
        if not status.update():
            reporter.warn("the temporary directory is not writable, so `vllm-up status` will fail")
        try:
            request = supervisor.perform(lambda: read_line(line, options, env, reporter))
            reporter = reporter.hiding(request.secrets)
            supervisor.perform(lambda: _claim_addresses(request, status))
            situation = supervisor.perform(lambda: observe_line(line.program, request, reporter))
            drop_early()
            return _Runner(situation, supervisor, reporter, status).run()
        except LauncherError as error:
            status.update(state="stopped" if isinstance(error, StoppedError) else "failed")
            raise


def _claim_addresses(request: Request, status: StatusFile) -> None:
    endpoint = read_endpoint(request)
    if port := request.options.status_port:
        from vllm_up._report.port import serve_status

        if endpoint and endpoint.port == port:
            raise UsageError(f"--up-status-port must not be vLLM's own port, {port}")
        host = "127.0.0.1" if endpoint and endpoint.uds else request.text("--host") or ""
        serve_status(host, port, lambda: status.current)
    if endpoint:
        require_free(endpoint)


class _Runner:
    def __init__(
        self, situation: Situation, supervisor: Supervisor, reporter: Reporter, status: StatusFile
    ) -> None:
        self._supervisor, self._reporter, self._status = supervisor, reporter, status
        self._began, self._endpoint = time.monotonic(), read_endpoint(situation.request)
        self._launch = Launch(situation)
        self._events: Iterator[Event] = iter(())
        self._queue = StartQueue(situation, supervisor, reporter, status)
        folder = model_folder(situation.request)
        self._heartbeat = Heartbeat(folder, self._queue.lock, reporter, status)

    def run(self) -> int:
        event: Event = self._begin()
        while True:
            self._launch, actions = step(self._launch, event)
            for action in actions:
                if isinstance(action, Exit):
                    return self._exit(action)
                self._carry_out(action)
            event = next(self._events)

    def _begin(self) -> Began:
        perform, situation = self._supervisor.perform, self._launch.situation
        self._queue.wait()
        self._heartbeat.start()
        if self._queue.was_taken_since(self._status.current.began):
            situation = replace(situation, machine=perform(self._measure))
            self._launch = Launch(situation)
        report_situation(situation, self._reporter)
        self._record = perform(lambda: RecordFile(situation, self._reporter))
        self._record.can_write = self._queue.can_write
        return perform(self._record.began)

    def _carry_out(self, action: Action) -> None:
        launch, emit = self._launch, self._reporter.emit
        match action:
            case Warn(message):
                self._reporter.warn(message)
            case Recalled():
                emit(events.recalled(action))
            case Failure():
                emit(events.attempt_failed(len(launch.tried), action))
            case Change():
                emit(events.changed(action))
                changes = map(events.change_as_json, launch.plan.changes)
                self._status.update(changes=self._reporter.masked(list(changes)))
            case Remember():
                # A volume that hangs must not keep a server from its signals.
                serves = launch.stage is Stage.SERVING
                do = self._supervisor.in_background if serves else self._supervisor.perform
                do(lambda: self._record.write(action, launch))
            case Do.START:
                self._events = self._attempt()
            case Do.ABORT if self._heartbeat.attempt:
                self._heartbeat.attempt.abort()
            case Do.AWAIT_MEMORY:
                self._events = self._await_memory()
            case Do.SERVE:
                self._serve()

    def _attempt(self) -> Iterator[Event]:
        launch = self._launch
        situation, plan = launch.situation.as_run(launch.plan), launch.plan
        self._supervisor.sleep(0)
        self._status.update(attempt=launch.attempt, phase=LogSummary.phase, endpoint=self._endpoint)
        limit = situation.request.options.attempts
        self._reporter.emit(events.attempt_began(launch.attempt, limit))
        attempt = Attempt(self._supervisor, self._reporter.outputs, situation, plan)
        self._heartbeat.attempt = attempt
        for event in attempt.run():
            if isinstance(event, Ended):
                self._heartbeat.attempt = None
            elif event.summary.phase != self._status.current.phase:
                self._status.update(phase=event.summary.phase)
            yield event

    def _await_memory(self) -> Iterator[Measured]:
        """Until a failed attempt's memory is back, and steady if its moving was the cause."""
        plan, failure = self._launch.tried[-1]
        before, sleep = self._launch.situation.as_run(plan), self._supervisor.sleep
        readings = [before.machine]

        def look() -> Machine:
            readings.append(self._supervisor.perform(self._measure))
            return readings[-1]

        def is_moving() -> float:
            first = replace(before, machine=look())
            sleep(_STEADY_S)
            second = replace(before, machine=look())
            return missing_bytes(first, second.machine) or missing_bytes(second, first.machine)

        sleep(0)
        self._status.update(phase="retry")
        self._queue.wait()
        if pools(before) and not before.on_cpu:
            wait_while(lambda: missing_bytes(before, look(), failure), _WAIT_S, _POLL_S, sleep)
            if failure.cause == "memory_changed":
                wait_while(is_moving, _WAIT_S, _POLL_S, sleep)
        yield Measured(readings[-1])

    def _measure(self) -> Machine:
        return observe(self._launch.situation.request, self._launch.situation.engine).machine

    def _serve(self) -> None:
        launch = self._launch

        def settle() -> None:
            for warning in budget_warnings(launch.situation.as_run(launch.plan), self._measure):
                self._reporter.warn(warning)
            self._queue.lock.release()
            trim_heap()

        self._heartbeat.stop()
        self._supervisor.in_background(settle)
        self._status.update(state="ready", phase="serving", downloaded_bytes=None)
        address = str(self._endpoint) if self._endpoint else None
        elapsed_s = time.monotonic() - self._began
        self._reporter.emit(events.ready(launch.attempt, launch.plan, address, elapsed_s))

    def _exit(self, action: Exit) -> int:
        self._heartbeat.stop()
        self._status.update(state=action.state)
        match action.why:
            case Verdict() as verdict:
                self._reporter.emit(events.gave_up(verdict, self._launch.tried))
            case Ending() as ending:
                self._reporter.emit(events.engine_died(action.code, ending.lack_of_ram))
            case StoppedError() as stop:
                self._reporter.emit(events.error(stop, action.code))
        return action.code

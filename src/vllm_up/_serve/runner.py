"""Serves a line: hands each event to the policy, and carries out the actions that come back."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from vllm_up._errors import LauncherError, StoppedError, UsageError
from vllm_up._helper import drop_early
from vllm_up._logs.events import Ended, Logged, Ready
from vllm_up._logs.log import LogSummary
from vllm_up._machine.readings import Machine
from vllm_up._memory.budget import pools
from vllm_up._memory.placement import on_permitted_gpus
from vllm_up._policy.actions import (
    Action,
    Answer,
    Died,
    Do,
    Exit,
    Pause,
    Remember,
    RememberDeaths,
    SetCodeAside,
)
from vllm_up._policy.events import Began, Event, Inspected, Measured
from vllm_up._policy.launch import step
from vllm_up._policy.lost import gained_bytes, missing_bytes
from vllm_up._policy.state import Launch, Stage
from vllm_up._policy.warnings import budget_warnings
from vllm_up._process.attempt import Attempt
from vllm_up._process.endpoint import describe_holder, is_taken, offered_tokens, taken_error
from vllm_up._process.supervisor import Supervisor, trim_heap
from vllm_up._request.endpoint import Endpoint, read_endpoint
from vllm_up._request.folders import model_folder
from vllm_up._request.invocation import Invocation
from vllm_up._request.options import Options
from vllm_up._request.request import Request
from vllm_up._serve import events
from vllm_up._serve.announce import NO_FAILURE, announce
from vllm_up._serve.heartbeat import Heartbeat
from vllm_up._serve.observe import (
    inspect_install,
    measure_again,
    observe,
    observe_line,
    read_line,
    report_situation,
)
from vllm_up._serve.record_file import RecordFile
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.speed import Speed
from vllm_up._serve.start_queue import StartQueue
from vllm_up._serve.status import StatusFile
from vllm_up._serve.systemd import Notifier
from vllm_up._situation import Cause, Situation
from vllm_up._threads import contained, start_thread
from vllm_up._waiting import wait_while

# A driver takes some seconds to clear tens of GiB.
_WAIT_S = 30.0
_POLL_S, _STEADY_S = 0.25, 2.0
_ADDRESS_WAIT_S = 20.0
# A volume that hangs must not keep a dead server from exiting.
_SAVE_S = 3.0


def serve(line: Invocation, options: Options, env: Mapping[str, str], reporter: Reporter) -> int:
    with contextlib.closing(Supervisor(reporter.warn)) as supervisor:
        notifier = Notifier(env)
        status = StatusFile(env, notifier.tell)
        if not status.update():
            reporter.warn("the temporary directory is not writable, so `vllm-up status` will fail")
        try:
            request = supervisor.perform(lambda: read_line(line, options, env, reporter))
            reporter = reporter.hiding(request.secrets)
            supervisor.perform(lambda: _open_status_port(request, status))
            endpoint = read_endpoint(request)
            status.update(model=reporter.masked(request.model), endpoint=endpoint)
            if endpoint:
                _await_address(endpoint, supervisor, reporter, status)
            situation = supervisor.perform(lambda: observe_line(line.program, request, reporter))
            drop_early()
            if (situation := on_permitted_gpus(situation)).moved:
                # The probes go by this process's own.
                os.environ[situation.moved.setting] = str(situation.moved.new)
            return _Runner(situation, supervisor, reporter, status, notifier).run()
        except LauncherError as error:
            status.update(state="stopped" if isinstance(error, StoppedError) else "failed")
            raise


def _open_status_port(request: Request, status: StatusFile) -> None:
    endpoint = read_endpoint(request)
    if port := request.options.status_port:
        from vllm_up._serve.port import serve_status

        if endpoint and endpoint.port == port:
            raise UsageError(f"--up-status-port must not be vLLM's own port, {port}")
        host = "127.0.0.1" if endpoint and endpoint.uds else request.text("--host") or ""
        serve_status(host, port, lambda: status.current)


def _await_address(
    endpoint: Endpoint, supervisor: Supervisor, reporter: Reporter, status: StatusFile
) -> None:
    """vLLM binds only after its imports, by when a server that was told to stop has let go."""
    taken = functools.partial(supervisor.perform, lambda: is_taken(endpoint))
    if not taken():
        return
    holder = supervisor.perform(lambda: describe_holder(endpoint))
    status.update(phase="waiting", waiting_for=holder)
    reporter.emit(events.waiting_for_address(str(endpoint), holder, _ADDRESS_WAIT_S))
    if wait_while(taken, _ADDRESS_WAIT_S, _POLL_S, supervisor.sleep):
        raise taken_error(endpoint, holder)
    status.update(phase="measure", waiting_for=None)
    # What the probes have found by now is outdated.
    drop_early()


class _Runner:
    def __init__(
        self,
        situation: Situation,
        supervisor: Supervisor,
        reporter: Reporter,
        status: StatusFile,
        notifier: Notifier,
    ) -> None:
        self._supervisor, self._reporter, self._status = supervisor, reporter, status
        self._began = time.monotonic()
        self._launch = Launch(situation)
        self._events: Iterator[Event] = iter(())
        # What has been measured beside the present attempt.
        self._readings: list[Machine] = []
        self._queue = StartQueue(situation, supervisor, reporter, status)
        folder = model_folder(situation.request)
        self._heartbeat = Heartbeat(folder, self._queue.lock, reporter, status, notifier)

    def run(self) -> int:
        event: Event = self._begin()
        try:
            while True:
                for action in self._decide(event):
                    if isinstance(action, Exit):
                        return self._exit(action)
                    with self._sparing_server("acting on a decision"):
                        self._carry_out(action)
                event = next(self._events)
        finally:
            self._supervisor.in_background(self._record.mark.clear)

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
        perform, situation = self._supervisor.perform, self._launch.situation
        self._queue.wait()
        self._heartbeat.start()
        if self._queue.was_taken_since(self._status.current.began):
            again = perform(functools.partial(observe, situation.request, situation.engine))
            situation = replace(again, moved=situation.moved)
            self._launch = Launch(situation)
        report_situation(situation, self._reporter)
        self._speed = perform(lambda: Speed(situation, self._supervisor, self._reporter))
        self._record = perform(lambda: RecordFile(situation, self._reporter))
        self._record.can_write = self._queue.can_write
        return perform(lambda: self._record.began(starts=True))

    def _carry_out(self, action: Action) -> None:
        launch = self._launch
        match action:
            case Pause(seconds):
                self._status.update(phase="retry")
                self._reporter.warn(f"trying the same line again in {seconds:g} s")
                self._supervisor.sleep(seconds)
            case Answer(values) if self._heartbeat.attempt:
                self._heartbeat.attempt.answer(values, launch.plan)
            case Answer():
                pass
            case RememberDeaths(deaths):
                self._supervisor.in_background(lambda: self._record.write_deaths(deaths), _SAVE_S)
            case SetCodeAside(cause):
                self._supervisor.in_background(lambda: self._speed.caches.set_aside(cause), _SAVE_S)
            case Died(_, pause_s):
                announce(action, launch, self._reporter, self._status)
                self._supervisor.sleep(pause_s or 0)
                self._began = time.monotonic()
                self._heartbeat.start()
            case Remember(record):
                # A volume that hangs must not keep a server from its signals.
                serves = launch.stage is Stage.SERVING
                do = self._supervisor.in_background if serves else self._supervisor.perform
                do(lambda: self._record.write(record, launch.plan))
            case Do():
                self._do(action)
            case _:
                announce(action, launch, self._reporter, self._status)

    def _do(self, what: Do) -> None:
        match what:
            case Do.START:
                self._events = self._attempt()
                self._readings = []
            case Do.ABORT if self._heartbeat.attempt:
                self._heartbeat.attempt.abort()
            case Do.MEASURE if self._launch.stage is Stage.STARTING:
                readings = self._readings
                start_thread("measuring memory", lambda: readings.append(self._measure()))
            case Do.MEASURE:
                self._events = iter([Measured(self._supervisor.perform(self._measure))])
            case Do.AWAIT_MEMORY:
                self._events = self._await_memory()
            case Do.INSPECT:
                self._events = iter([self._supervisor.perform(self._inspect)])
            case Do.SERVE:
                self._serve()

    def _attempt(self) -> Iterator[Event]:
        launch = self._launch
        situation, plan = launch.situation.as_run(launch.plan), launch.plan
        self._supervisor.sleep(0)
        self._status.update(attempt=launch.attempt, phase=LogSummary.phase)
        limit = situation.request.options.attempts
        shortcuts = self._speed.prepare(plan)
        with_plugin = shortcuts.channel is not None
        self._reporter.emit(events.attempt_began(launch.attempt, limit, with_plugin=with_plugin))
        attempt = Attempt(self._supervisor, self._reporter.outputs, situation, plan, shortcuts)
        self._heartbeat.attempt = attempt
        for event in attempt.run():
            if isinstance(event, Ended):
                self._heartbeat.attempt = None
                self._speed.after_failure()
            elif isinstance(event, Logged) and event.summary.phase != self._status.current.phase:
                with contained("the status"):
                    self._status.update(phase=event.summary.phase)
            if isinstance(event, Logged) and self._readings:
                yield Measured(self._readings.pop())
            if isinstance(event, Ready) and self._launch.held_tokens:
                with contained("the check of the context"):
                    request = situation.request
                    offered = offered_tokens(read_endpoint(request), request.api_key)
                    event = replace(event, offered_tokens=offered)
            yield event

    def _await_memory(self) -> Iterator[Measured]:
        """Until an ended attempt's memory is back, and steady if it has been seen to move."""
        launch, sleep = self._launch, self._supervisor.sleep
        plan, failure = (
            launch.tried[-1] if launch.stage is Stage.RECOVERING else (launch.plan, None)
        )
        before = launch.situation.as_run(plan)
        readings = [before.machine]

        def look() -> Machine:
            readings.append(self._supervisor.perform(self._measure))
            return readings[-1]

        def is_moving() -> float:
            first = replace(before, machine=look())
            sleep(_STEADY_S)
            second = replace(before, machine=look())
            return gained_bytes(first, second.machine) or gained_bytes(second, first.machine)

        sleep(0)
        self._status.update(phase="retry")
        self._queue.wait()
        began, waited_s = time.monotonic(), 0.0
        if pools(before):
            wait_while(lambda: missing_bytes(before, look(), failure), _WAIT_S, _POLL_S, sleep)
            waited_s = time.monotonic() - began
            if failure is None or failure.cause == Cause.MEMORY_CHANGED:
                wait_while(is_moving, _WAIT_S, _POLL_S, sleep)
        yield Measured(readings[-1], waited_s)

    def _inspect(self) -> Inspected:
        try:
            return inspect_install(self._launch.situation)
        # Whatever strangers' files hold, the failure itself has still to be answered.
        except Exception as error:  # noqa: BLE001
            self._reporter.warn(f"the installation could not be inspected ({type(error).__name__})")
            return Inspected()

    def _measure(self) -> Machine:
        return measure_again(self._launch.situation)

    def _serve(self) -> None:
        launch = self._launch

        def settle() -> None:
            with contained("the check of the budget"):
                for warning in budget_warnings(launch.situation.as_run(launch.plan), self._measure):
                    self._reporter.warn(warning)
            self._queue.lock.release()
            self._record.mark.clear()
            trim_heap()

        self._heartbeat.stop()
        saved = None
        with contained("finishing the start"):
            saved = self._speed.finish(launch.plan, was_fitted=launch.was_fitted)
        with contained("finishing the start"):
            self._supervisor.in_background(settle)
        self._status.update(
            state="ready", phase="serving", downloaded_bytes=None, saved=saved, **NO_FAILURE
        )
        elapsed_s = time.monotonic() - self._began
        self._reporter.emit(
            events.ready(launch.attempt, launch.plan, self._status.current, elapsed_s)
        )

    def _exit(self, action: Exit) -> int:
        self._heartbeat.stop()
        causes = [failure.cause for _plan, failure in self._launch.tried]
        self._supervisor.in_background(lambda: self._speed.caches.note_failures(causes))
        announce(action, self._launch, self._reporter, self._status)
        return action.code

"""The main job: observe, plan, and run attempts until one is ready or none is left."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import tenacity

from vllm_up._cli.observe import await_memory, report_situation
from vllm_up._cli.prepare import Line, observe_line, read_words
from vllm_up._engine.log import Reading
from vllm_up._errors import EXIT_FAILURE, LauncherError, StoppedError
from vllm_up._policy.causes import RULES
from vllm_up._policy.decide import Verdict, as_run, decide
from vllm_up._policy.diagnose import chose_too_little, diagnose, diagnose_hang
from vllm_up._policy.failure import Failure
from vllm_up._policy.first import context_floor, first_plan
from vllm_up._policy.plan import Change, Plan
from vllm_up._policy.remedies.context import context_warning
from vllm_up._report import events
from vllm_up._report.output import Outputs
from vllm_up._report.reporter import Reporter
from vllm_up._request.grammar import MAX_MODEL_LEN
from vllm_up._request.options import Options
from vllm_up._state.status import StatusFile
from vllm_up._supervisor.attempt import Attempt, Job, Outcome
from vllm_up._supervisor.endpoint import read_endpoint, require_free
from vllm_up._supervisor.supervisor import Supervisor


def serve(
    program: Sequence[str],
    args: Sequence[str],
    options: Options,
    env: Mapping[str, str],
    outputs: Outputs,
    reporter: Reporter,
) -> int:
    with Supervisor(reporter.warn) as supervisor:
        status = StatusFile(env)
        if not status.update():
            reporter.warn("the temporary directory is not writable, so `vllm-up status` is blind")
        try:
            line = supervisor.perform(lambda: _prepare(program, args, options, env, reporter))
            return _Launch(line, supervisor, outputs, reporter, status).run()
        except LauncherError as error:
            status.update(state="stopped" if isinstance(error, StoppedError) else "failed")
            raise


def _prepare(
    program: Sequence[str],
    args: Sequence[str],
    options: Options,
    env: Mapping[str, str],
    reporter: Reporter,
) -> Line:
    request = read_words(args, options, env, reporter)
    if endpoint := read_endpoint(request):
        require_free(endpoint)
    return observe_line(program, args, request, reporter)


class _Launch:
    def __init__(
        self,
        line: Line,
        supervisor: Supervisor,
        outputs: Outputs,
        reporter: Reporter,
        status: StatusFile,
    ) -> None:
        self._line, self._situation = line, line.situation
        self._supervisor, self._outputs = supervisor, outputs
        self._reporter, self._status = reporter, status
        self._endpoint = read_endpoint(line.situation.request)
        self._limit = line.situation.request.options.attempts
        self._began = time.monotonic()
        self._plan = Plan()
        self._tried: list[tuple[Plan, Failure]] = []

    def run(self) -> int:
        report_situation(self._situation, self._reporter)
        self._adopt(first_plan(self._situation))
        exit_code = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda code: code is None),
            stop=tenacity.stop_after_attempt(self._limit),
            before_sleep=self._await_memory,
            sleep=self._supervisor.sleep,
        )(self._attempt)
        assert exit_code is not None
        return exit_code

    @property
    def _number(self) -> int:
        return len(self._tried) + 1

    def _attempt(self) -> int | None:
        """The launcher's exit code, or None if there is a new plan to try."""
        endpoint = asdict(self._endpoint) if self._endpoint else None
        self._status.update(attempt=self._number, phase=Reading.phase, endpoint=endpoint)
        self._reporter.emit(events.attempt_began(self._number, self._limit))
        floor = context_floor(self._situation, self._plan)
        job = Job(
            self._line.command(self._plan),
            self._plan.environment(self._situation.request.env),
            RULES,
            self._endpoint,
            ready_phases=self._situation.ready_phases,
            shm_bytes=self._plan.shm_bytes,
            stall_timeout_s=as_run(self._situation, self._plan).stall_timeout_s,
            rejects=lambda reading: chose_too_little(reading, floor),
            on_phase=lambda phase: self._status.update(phase=phase),
            on_ready=self._on_ready,
        )
        outcome = Attempt(self._supervisor, self._outputs, job).run()
        if outcome.stopped_by:
            return self._on_stop(outcome, outcome.stopped_by)
        if outcome.was_ready and not (self._situation.follows_a_head and outcome.reading.named):
            # vLLM exits with 0 when its engine has died, and no restart policy would act on that.
            exit_code = outcome.exit_code or EXIT_FAILURE
            self._status.update(state="failed")
            self._reporter.emit(events.engine_died(exit_code))
            return exit_code
        reading = outcome.reading
        if outcome.stalled and not reading.named:
            return self._on_failure(diagnose_hang(reading), outcome)
        return self._on_failure(diagnose(reading, outcome.exit_code, floor), outcome)

    def _on_ready(self, reading: Reading) -> None:
        figures, plan = reading.figures, self._plan
        if plan.flags.get(MAX_MODEL_LEN) == "auto" and "fitted_len" in figures:
            reason = "vLLM chose the longest that fits" + context_warning(self._situation)
            length, fitted = int(figures["max_model_len"]), int(figures["fitted_len"])
            chosen = Change(MAX_MODEL_LEN, length, fitted, reason)
            self._adopt(plan.noting(chosen))
        self._status.update(state="ready", phase="serving")
        address = str(self._endpoint) if self._endpoint else None
        elapsed_s = time.monotonic() - self._began
        self._reporter.emit(events.ready(self._number, self._plan, address, elapsed_s))

    def _on_stop(self, outcome: Outcome, signal_number: int) -> int:
        self._status.update(state="stopped")
        if outcome.was_ready:
            return outcome.exit_code or 0
        # A loading vLLM turns SIGTERM into a traceback and 1, or into SIGINT. Neither tells why.
        exit_code = 0 if outcome.exit_code == 0 else 128 + signal_number
        self._reporter.emit(events.stopped(exit_code))
        return exit_code

    def _on_failure(self, failure: Failure, outcome: Outcome) -> int | None:
        failure = replace(failure, evidence=tuple(map(self._reporter.quote, failure.evidence)))
        number = self._number
        self._tried.append((self._plan, failure))
        decision = decide(
            self._situation,
            self._plan,
            failure,
            attempts_left=self._limit - number,
            exit_code=outcome.exit_code,
        )
        if isinstance(decision, Verdict):
            self._status.update(state="failed")
            self._reporter.emit(events.gave_up(decision, self._tried))
            return decision.exit_code
        self._reporter.emit(events.attempt_failed(number, failure))
        self._adopt(decision)
        return None

    def _adopt(self, plan: Plan) -> None:
        for change in plan.changes_since(self._plan):
            self._reporter.emit(events.changed(change))
        self._plan = plan
        self._status.update(changes=[change.as_json() for change in plan.changes])

    def _await_memory(self, _state: tenacity.RetryCallState) -> None:
        self._status.update(phase="retry")
        plan, failure = self._tried[-1]
        await_memory(self._supervisor, as_run(self._situation, plan), failure, self._reporter)

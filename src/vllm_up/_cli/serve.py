"""The main job: observe, plan, and run attempts until one is ready or none is left."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from vllm_up._cli.observe import await_memory, check_budget, observe, report_situation
from vllm_up._cli.prepare import Line, observe_line, opening_plan, read_words
from vllm_up._cli.pulse import Pulse
from vllm_up._cli.remember import Memory
from vllm_up._cli.turn import Turn
from vllm_up._engine.log import Reading
from vllm_up._errors import EXIT_FAILURE, EXIT_NO_FIT, LauncherError, StoppedError, UsageError
from vllm_up._helper import drop_early
from vllm_up._policy.causes import RULES
from vllm_up._policy.decide import Verdict, as_run, decide
from vllm_up._policy.diagnose import chose_too_little, diagnose_attempt
from vllm_up._policy.failure import Failure
from vllm_up._policy.first import context_floor
from vllm_up._policy.floor import memory_limits
from vllm_up._policy.lost import LostMemory
from vllm_up._policy.plan import Change, Plan
from vllm_up._policy.recall import HOPELESS, TRYING, WORKED, Step, is_hopeless
from vllm_up._policy.remedies.context import context_warning
from vllm_up._report import events
from vllm_up._report.output import Outputs
from vllm_up._report.reporter import Reporter
from vllm_up._request.grammar import ENFORCE_EAGER, MAX_MODEL_LEN
from vllm_up._request.options import Options
from vllm_up._state.folders import model_folder
from vllm_up._state.status import StatusFile
from vllm_up._supervisor.attempt import Attempt, Job, Outcome
from vllm_up._supervisor.endpoint import read_endpoint, require_free
from vllm_up._supervisor.supervisor import Supervisor, trim_heap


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
            line = supervisor.perform(
                lambda: _prepare(program, args, options, env, reporter, status)
            )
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
    status: StatusFile,
) -> Line:
    request = read_words(args, options, env, reporter)
    endpoint = read_endpoint(request)
    if options.status_port:
        from vllm_up._state.port import serve_status

        if endpoint and endpoint.port == options.status_port:
            raise UsageError(f"--up-status-port must not be vLLM's own port, {endpoint.port}")
        host = "127.0.0.1" if endpoint and endpoint.uds else request.text("--host") or ""
        serve_status(host, options.status_port, lambda: status.current)
    if endpoint:
        require_free(endpoint)
    line = observe_line(program, args, request, reporter)
    drop_early()
    return line


class _Launch:
    def __init__(
        self,
        line: Line,
        supervisor: Supervisor,
        outputs: Outputs,
        reporter: Reporter,
        status: StatusFile,
    ) -> None:
        self._supervisor, self._outputs = supervisor, outputs
        self._reporter, self._status = reporter, status
        self._began = time.monotonic()
        request = line.situation.request
        self._endpoint, self._limit = read_endpoint(request), request.options.attempts
        self._turn = Turn(line.situation, supervisor, reporter, status)
        self._pulse = Pulse(model_folder(request), self._turn.lock, reporter, status)
        self._line = self._in_turn(line)
        self._situation = self._line.situation
        self._memory = supervisor.perform(
            lambda: Memory(self._line, reporter, can_write=self._turn.can_write)
        )
        self._lost = LostMemory()
        self._plan = Plan()
        self._tried: list[tuple[Plan, Failure]] = []
        self._after_failure = False

    def run(self) -> int:
        report_situation(self._situation, self._reporter)
        if verdict := self._begin():
            return self._give_up(verdict)
        if (exit_code := self._attempt()) is None:
            # Only now, as most launches need no retry.
            import tenacity

            exit_code = tenacity.Retrying(
                retry=tenacity.retry_if_result(lambda code: code is None),
                stop=tenacity.stop_after_attempt(self._limit - 1),
                sleep=self._supervisor.sleep,
            )(self._attempt)
        assert exit_code is not None
        return exit_code

    @property
    def _number(self) -> int:
        return len(self._tried) + 1

    def _in_turn(self, line: Line) -> Line:
        """The line as measured once no other launcher is starting on its GPUs."""
        self._turn.wait()
        self._pulse.start()
        if not self._turn.was_taken_since(self._status.current.began):
            return line
        request, engine = line.situation.request, line.situation.engine
        return replace(line, situation=self._supervisor.perform(lambda: observe(request, engine)))

    def _begin(self) -> Verdict | None:
        perform = self._supervisor.perform
        recalled = perform(self._memory.recall)
        if recalled is None:
            self._adopt(perform(lambda: opening_plan(self._situation, self._reporter)))
            return None
        record, plan = recalled.record, recalled.plan
        outcome = record.outcome if recalled.verdict or record.outcome == WORKED else TRYING
        self._reporter.emit(events.recalled(outcome, time.time() - record.saved_at))
        if recalled.verdict:
            self._tried = [*plan.failed, (plan, record.steps[-1].failure)]
            return recalled.verdict
        if outcome == TRYING:
            self._tried = list(plan.failed)[: self._limit - 1]
        self._adopt(plan)
        return None

    def _attempt(self) -> int | None:
        """The launcher's exit code, or None if there is a new plan to try."""
        self._supervisor.sleep(0)
        if self._after_failure and (verdict := self._recover()):
            return self._give_up(verdict)
        endpoint = asdict(self._endpoint) if self._endpoint else None
        self._status.update(attempt=self._number, phase=Reading.phase, endpoint=endpoint)
        self._reporter.emit(events.attempt_began(self._number, self._limit))
        floor = context_floor(self._situation, self._plan)
        self._pulse.attempt = Attempt(self._supervisor, self._outputs, self._job(floor))
        outcome = self._pulse.attempt.run()
        self._pulse.attempt = None
        if outcome.stopped_by:
            return self._on_stop(outcome, outcome.stopped_by)
        if outcome.was_ready and not (self._situation.follows_a_head and outcome.reading.named):
            return self._on_death(outcome)
        failure = diagnose_attempt(outcome.reading, outcome.exit_code, outcome.witness, floor)
        return self._on_failure(failure, outcome)

    def _job(self, floor: int) -> Job:
        situation, plan = as_run(self._situation, self._plan), self._plan
        return Job(
            self._line.command(plan),
            plan.environment(situation.request.env),
            RULES,
            self._endpoint,
            ready_phases=situation.ready_phases,
            shm_bytes=plan.shm_bytes,
            stall_timeout_s=situation.stall_timeout_s,
            limits=memory_limits(situation, plan),
            dies_first=situation.unified,
            rejects=lambda reading: chose_too_little(reading, floor),
            on_phase=lambda phase: self._status.update(phase=phase),
            on_ready=self._on_ready,
        )

    def _recover(self) -> Verdict | None:
        """Wait for the failed attempt's memory, and face it if that does not come back."""
        self._status.update(phase="retry")
        self._turn.wait()
        plan, failure = self._tried[-1]
        before = as_run(self._situation, plan)
        missing, now = await_memory(self._supervisor, before, failure)
        if missing:
            self._reporter.emit(events.memory_missing(missing, unified=before.unified))
        if not (missing and before.unified):
            return None
        self._supervisor.perform(lambda: self._memory.forget(for_good=True))
        self._situation = replace(self._situation, machine=now.machine)
        self._lost, decision = self._lost.face(missing, self._situation, self._plan, failure)
        if isinstance(decision, Verdict):
            return decision
        self._adopt(decision)
        return None

    def _on_ready(self, reading: Reading) -> None:
        figures, plan = reading.figures, self._plan
        if plan.flags.get(MAX_MODEL_LEN) == "auto" and "fitted_len" in figures:
            reason = "vLLM chose the longest that fits" + context_warning(self._situation)
            length, fitted = int(figures["max_model_len"]), int(figures["fitted_len"])
            self._adopt(plan.noting(Change(MAX_MODEL_LEN, length, fitted, reason)))
        self._pulse.stop()
        # A volume that hangs must not keep a server from its signals.
        self._supervisor.in_background(self._settle)
        self._status.update(state="ready", phase="serving", downloaded_bytes=None)
        address = str(self._endpoint) if self._endpoint else None
        elapsed_s = time.monotonic() - self._began
        self._reporter.emit(events.ready(self._number, self._plan, address, elapsed_s))

    def _settle(self) -> None:
        self._memory.save(WORKED, self._plan)
        check_budget(as_run(self._situation, self._plan), self._reporter)
        self._turn.lock.release()
        trim_heap()

    def _on_stop(self, outcome: Outcome, signal_number: int) -> int:
        self._status.update(state="stopped")
        if outcome.was_ready:
            return outcome.exit_code or 0
        # A loading vLLM turns SIGTERM into a traceback and 1, or into SIGINT. Neither tells why.
        exit_code = 0 if outcome.exit_code == 0 else 128 + signal_number
        self._reporter.emit(events.stopped(exit_code))
        return exit_code

    def _on_death(self, outcome: Outcome) -> int:
        witness = outcome.witness
        # vLLM exits with 0 when its engine has died, and no restart policy would act on that.
        exit_code = EXIT_NO_FIT if witness.guard else outcome.exit_code or EXIT_FAILURE
        self._status.update(state="failed")
        self._reporter.emit(events.engine_died(exit_code, witness.lack_of_ram))
        return exit_code

    def _on_failure(self, failure: Failure, outcome: Outcome) -> int | None:
        failure = replace(failure, evidence=tuple(map(self._reporter.quote, failure.evidence)))
        number, plan = self._number, self._plan
        self._tried.append((plan, failure))
        left = self._limit - number
        decision = self._lost.review(
            decide(self._situation, plan, failure, attempts_left=left, exit_code=outcome.exit_code),
            failure,
        )
        if isinstance(decision, Verdict):
            self._memory.note(Step(failure))
            hopeless = is_hopeless(self._situation, decision.failure)
            self._supervisor.perform(
                (lambda: self._memory.save(HOPELESS, plan)) if hopeless else self._memory.forget
            )
            return self._give_up(decision)
        went_eager = ENFORCE_EAGER in decision.flags.keys() - plan.flags.keys()
        self._memory.note(Step(failure, left == 1, failure.cause == "other" and went_eager))
        self._supervisor.perform(lambda: self._memory.save(TRYING, decision))
        self._reporter.emit(events.attempt_failed(number, failure))
        self._adopt(decision)
        self._after_failure = True
        return None

    def _give_up(self, verdict: Verdict) -> int:
        self._pulse.stop()
        self._status.update(state="failed")
        self._reporter.emit(events.gave_up(verdict, self._tried))
        return verdict.exit_code

    def _adopt(self, plan: Plan) -> None:
        for change in plan.changes_since(self._plan):
            self._reporter.emit(events.changed(change))
        self._plan = plan
        changes = [change.as_json() for change in plan.changes]
        self._status.update(changes=self._reporter.masked(changes))

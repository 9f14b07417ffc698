"""`vllm-up run`: one run of a program that calls `LLM(...)` itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from vllm_up._cli.observe import observe, report_situation
from vllm_up._engine.locate import read_engine
from vllm_up._policy.causes import RULES
from vllm_up._policy.diagnose import diagnose_attempt
from vllm_up._policy.floor import memory_limits
from vllm_up._policy.program import plan_program, verdict_for_program
from vllm_up._report import events
from vllm_up._report.output import Outputs
from vllm_up._report.reporter import Reporter
from vllm_up._request.options import Options
from vllm_up._request.request import Request, names_shm
from vllm_up._state.status import HANDED_OVER, StatusFile
from vllm_up._supervisor.attempt import Attempt, Job
from vllm_up._supervisor.supervisor import Supervisor

# Any program can fail in these ways, with no vLLM involved.
_ANY_PROGRAMS = ("bad_args", "host_oom", "disk_full", "port_in_use")


def run_program(
    command: Sequence[str],
    options: Options,
    env: Mapping[str, str],
    outputs: Outputs,
    reporter: Reporter,
) -> int:
    reporter.keeps_last_words = True
    with Supervisor(reporter.warn) as supervisor:
        request = Request(options, env, mentions_shm=names_shm(command, env))
        situation = supervisor.perform(lambda: observe(request, read_engine(command, env)))
        report_situation(situation, reporter)
        plan = plan_program(situation)
        for change in plan.changes:
            reporter.emit(events.changed(change))
        status = StatusFile(env)
        changes = [change.as_json() for change in plan.changes]
        status.update(state="ready", phase=HANDED_OVER, attempt=1, changes=changes)
        # A program never says that it has started, so only a floor of the user's ends it.
        limits = memory_limits(situation, plan) if options.floor_bytes else None
        job = Job(
            command,
            plan.environment(env),
            RULES,
            is_server=False,
            shm_bytes=plan.shm_bytes,
            limits=limits,
            dies_first=situation.unified,
        )
        outcome = Attempt(supervisor, outputs, job).run()
    exit_code = outcome.exit_code or 0
    failed = exit_code != 0 and not outcome.stopped_by
    status.update(state="failed" if failed else "stopped")
    failure = diagnose_attempt(outcome.reading, exit_code, outcome.witness)
    # The program's own failures are not ours to comment on.
    reading = outcome.reading
    in_vllm = reading.core_began or failure.figures or outcome.witness.guard
    if failed and (
        reading.fatal
        or (failure.cause != "other" and (in_vllm or failure.cause not in _ANY_PROGRAMS))
    ):
        failure = replace(failure, evidence=tuple(map(reporter.quote, failure.evidence)))
        verdict = verdict_for_program(situation, plan, failure, exit_code)
        reporter.emit(events.gave_up(verdict, [(plan, failure)]))
    return exit_code

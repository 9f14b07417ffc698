"""`vllm-up run`: one run of a program that calls `LLM(...)` itself."""

from collections.abc import Sequence

from vllm_up._engine.locate import read_engine
from vllm_up._launch.observe import observe, report_situation
from vllm_up._policy.events import Ended
from vllm_up._policy.program import plan_program, verdict_for_program
from vllm_up._report import events
from vllm_up._report.reporter import Reporter
from vllm_up._request.request import Request
from vllm_up._state.status import HANDED_OVER, StatusFile
from vllm_up._supervisor.attempt import Attempt, Job
from vllm_up._supervisor.supervisor import Supervisor


def run_program(command: Sequence[str], request: Request, reporter: Reporter) -> int:
    with Supervisor(reporter.warn) as supervisor:
        situation = supervisor.perform(lambda: observe(request, read_engine(command, request.env)))
        report_situation(situation, reporter)
        plan = plan_program(situation)
        for change in plan.changes:
            reporter.emit(events.changed(change))
        status, changes = StatusFile(request.env), list(map(events.change_as_json, plan.changes))
        status.update(state="ready", phase=HANDED_OVER, attempt=1, changes=changes)
        job = Job(command, situation, plan, is_server=False)
        (ended,) = Attempt(supervisor, reporter.outputs, job).run()
    assert isinstance(ended, Ended)
    failed = ended.ending.exit_code and not ended.stopped_by
    status.update(state="failed" if failed else "stopped")
    if failed and (verdict := verdict_for_program(situation, plan, ended)):
        reporter.emit(events.gave_up(verdict, [(plan, verdict.failure)]))
    return ended.ending.exit_code or 0

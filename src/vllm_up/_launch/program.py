"""`vllm-up run`: one run of a program that calls `LLM(...)` itself."""

import contextlib

from vllm_up._engine.locate import read_engine
from vllm_up._launch.observe import observe, report_situation
from vllm_up._policy.events import Ended
from vllm_up._policy.program import plan_program, verdict_for_program
from vllm_up._report import events
from vllm_up._report.reporter import Reporter
from vllm_up._request.request import Request
from vllm_up._state.status import HANDED_OVER, StatusFile
from vllm_up._supervisor.attempt import Attempt
from vllm_up._supervisor.shortcuts import Shortcuts
from vllm_up._supervisor.supervisor import Supervisor


def run_program(request: Request, reporter: Reporter) -> int:
    with contextlib.closing(Supervisor(reporter.warn)) as supervisor:
        engine = supervisor.perform(lambda: read_engine(request.program, request.env))
        situation = supervisor.perform(lambda: observe(request, engine))
        report_situation(situation, reporter)
        plan = plan_program(situation)
        for change in plan.changes:
            reporter.emit(events.changed(change))
        status, changes = StatusFile(request.env), list(map(events.change_as_json, plan.changes))
        status.update(state="ready", phase=HANDED_OVER, attempt=1, changes=changes)
        (ended,) = Attempt(supervisor, reporter.outputs, situation, plan, Shortcuts()).run()
    assert isinstance(ended, Ended)
    failed = ended.ending.exit_code and not ended.stopped_by
    status.update(state="failed" if failed else "stopped")
    if failed and (verdict := verdict_for_program(situation, plan, ended)):
        reporter.emit(events.gave_up(verdict, [(plan, verdict.failure)]))
    return ended.ending.exit_code or 0

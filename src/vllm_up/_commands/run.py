"""`vllm-up run`: one run of a program that calls `LLM(...)` itself."""

import contextlib
import json
import os
import shutil
import signal
from dataclasses import replace
from functools import partial

from vllm_up._commands.shim import make_shim
from vllm_up._commands.wrapped import shell_text, warn_if_unsupervised
from vllm_up._engine.locate import read_engine
from vllm_up._helper import own_command, with_hooks
from vllm_up._hook.vllm_up_plugin.program import VARIABLE
from vllm_up._logs.events import Ended
from vllm_up._policy.program import plan_program, program_warnings, verdict_for_program
from vllm_up._process.attempt import Attempt
from vllm_up._process.relay import copy, leave_relay
from vllm_up._process.shortcuts import Shortcuts
from vllm_up._process.supervisor import STOP_SIGNALS, Supervisor
from vllm_up._request.options import GivenOptions, as_variables
from vllm_up._request.request import Request
from vllm_up._request.wrappers import starts_server, why_shim_would_break
from vllm_up._serve import events
from vllm_up._serve.observe import observe, report_situation
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.status import HANDED_OVER, StatusFile
from vllm_up._threads import start_thread


def run_program(request: Request, given: GivenOptions, reporter: Reporter) -> int:
    with contextlib.ExitStack() as stack:
        supervisor = stack.enter_context(contextlib.closing(Supervisor(reporter.warn)))
        engine = supervisor.perform(lambda: read_engine(request.program, request.env))
        path = os.get_exec_path(request.env)
        removal = stack.enter_context(contextlib.ExitStack())
        text = shell_text(request.program)
        folder = None if why_shim_would_break(text) else make_shim(request.env, engine.python)
        if folder:
            path.insert(0, folder)
            removal.callback(shutil.rmtree, folder, ignore_errors=True)
        env = {**with_hooks(request.env), **as_variables(given, {}), "PATH": os.pathsep.join(path)}
        env[VARIABLE] = json.dumps(own_command())
        situation = supervisor.perform(lambda: observe(replace(request, env=env), engine))
        report_situation(situation, reporter)
        warn_if_unsupervised(request.program, env, reporter)
        for warning in program_warnings(situation, starts_server(text)):
            reporter.warn(warning)
        plan = plan_program(situation)
        for change in plan.changes:
            reporter.emit(events.changed(change))
        status, changes = StatusFile(request.env), list(map(events.change_as_json, plan.changes))
        status.update(state="ready", phase=HANDED_OVER, attempt=1, changes=changes)
        attempt = Attempt(supervisor, reporter.outputs, situation, plan, Shortcuts())
        (ended,) = attempt.run()
        if attempt.left_behind is not None and _hand_over(attempt.left_behind, folder, reporter):
            removal.pop_all()
    assert isinstance(ended, Ended)
    failed = ended.ending.exit_code and not ended.stopped_by
    status.update(state="failed" if failed else "stopped")
    if failed and (verdict := verdict_for_program(situation, plan, ended)):
        reporter.emit(events.gave_up(verdict, [(plan, verdict.failure)]))
    return ended.ending.exit_code or 0


def _hand_over(streams: dict[int, int], folder: str | None, reporter: Reporter) -> bool:
    """Whether a relay has taken over the output and the shim of what the program left running."""
    # When PID 1 exits, the kernel ends all the rest, as it would after the program itself.
    if os.getpid() == 1 or not (streams or folder):
        return False
    try:
        leave_relay(streams, folder)
    except OSError as error:
        reporter.warn(f"staying to copy the output of what still runs (relay: {error.strerror})")
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        copies = [start_thread("the relay", partial(copy, *pair)) for pair in streams.items()]
        for thread in copies:
            thread.join()
        return False
    return True

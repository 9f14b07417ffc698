"""`vllm-up run`: one run of a program that calls `LLM(...)` itself."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import click

from vllm_up._commands.launcher import Context
from vllm_up._commands.plain import script_variables
from vllm_up._commands.serve import hand_over, shell_text, warn_if_unsupervised
from vllm_up._engine.locate import has_shim, read_engine
from vllm_up._helper import module_command, own_command, with_hooks
from vllm_up._hook.vllm_up_plugin.program import VARIABLE
from vllm_up._logs.events import Ended
from vllm_up._memory.placement import on_permitted_gpus
from vllm_up._policy.failed import Tried
from vllm_up._policy.program import plan_program, program_warnings, verdict_for_program
from vllm_up._policy.would import Would
from vllm_up._process.attempt import Attempt
from vllm_up._process.background import PLANNER
from vllm_up._process.relay import copy, leave_relay
from vllm_up._process.shortcuts import Shortcuts
from vllm_up._process.supervisor import STOP_SIGNALS, Supervisor
from vllm_up._process.untouched import UntouchedAttempt
from vllm_up._request.options import GivenOptions, as_variables, is_disabled, read_options
from vllm_up._request.request import Request
from vllm_up._request.wrappers import starts_server, why_shim_would_break
from vllm_up._serve import events
from vllm_up._serve.observe import observe, report_situation
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.status import HANDED_OVER, OBSERVING, StatusFile
from vllm_up._situation import Plan, Situation
from vllm_up._situation.failure import Incident
from vllm_up._threads import contained, report_faults_to, start_thread

# The `vllm` that a program finds on its PATH, so that its `vllm serve` leads to a launcher.
# It is a script for sh and for Python, since `python3 $(which vllm)` is a common line. The second
# line is how the launcher knows it for its own, and sh leaves at the third. Another Python than
# vLLM's own, or one with options or a profiler, gets vLLM's script as it is.
_SHIM = """\
#!/bin/sh
# from vllm_up.__main__
"true" ""#; {check} && exec {launcher_line} vllm "$@"; exec {script} "$@"
import sys
script, script_folder, python_folder, launcher = {facts!a}
if sys.path[0] == __file__.rpartition("/")[0]:
    sys.path[0] = script_folder
import os, runpy
is_plain = getattr(sys, "orig_argv", [])[1:] == sys.argv
if is_plain and os.path.dirname(sys.executable) == python_folder:
    os.execv(launcher[0], [*launcher, "vllm", *sys.argv[1:]])
if sys.argv[1:2] == ["serve"]:
    why = "it is started by another Python, or one with options"
    print("vllm-up: warning: vLLM runs without the launcher, because", why, file=sys.stderr)
runpy.run_path(script, run_name="__main__")
"""


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("program", metavar="COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
@click.pass_obj
def command(context: Context, program: tuple[str, ...]) -> int:
    """Run COMMAND once. Its LLM(...) is capped and mended, and its `vllm serve` is supervised.

    \b
      vllm-up run -- python3 batch.py
      vllm-up run -- ./serve.sh
    """
    if is_disabled(env := context.env):
        _run_plainly(program, context.given, env, context.reporter)
    options = read_options(context.given, env)
    request = Request(options, env, program=program, is_server=False)
    return _run(request, context.given, context.reporter)


def _run_plainly(
    program: tuple[str, ...], given: GivenOptions, env: Mapping[str, str], reporter: Reporter
) -> NoReturn:
    """Is replaced by the program, which keeps the shim only if its `vllm serve` needs that."""
    report_faults_to(reporter.warn)
    with contained("the shim"):
        text = shell_text(program)
        variables = script_variables(text, given, env, reporter)
        if variables and not why_shim_would_break(text):
            env = {**env, **variables}
            if folder := _make_shim(env, read_engine(program, env).python):
                env = {**env, "PATH": os.pathsep.join([folder, *os.get_exec_path(env)])}
                # The relay would become a child of PID 1, and would not outlive it.
                if os.getpid() != 1:
                    leave_relay({}, folder)
    reporter.outputs.stderr.flush()
    hand_over(program, env)


def _run(request: Request, given: GivenOptions, reporter: Reporter) -> int:
    with contextlib.ExitStack() as stack:
        supervisor = stack.enter_context(contextlib.closing(Supervisor(reporter.warn)))
        engine = supervisor.perform(lambda: read_engine(request.program, request.env))
        path = os.get_exec_path(request.env)
        removal = stack.enter_context(contextlib.ExitStack())
        text = shell_text(request.program)
        folder = None if why_shim_would_break(text) else _make_shim(request.env, engine.python)
        if folder:
            path.insert(0, folder)
            removal.callback(shutil.rmtree, folder, ignore_errors=True)
        env = {**request.env, **as_variables(given, {}), "PATH": os.pathsep.join(path)}
        if not request.options.observe:
            env = with_hooks(env) | {VARIABLE: json.dumps(module_command(PLANNER))}
        situation = supervisor.perform(lambda: observe(replace(request, env=env), engine))
        placed = on_permitted_gpus(situation)
        report_situation(placed, reporter)
        warn_if_unsupervised(request.program, env, reporter)
        for warning in program_warnings(placed, starts_server(text)):
            reporter.warn(warning)
        plan, status = plan_program(placed), StatusFile(request.env)
        if request.options.observe:
            attempt = _untouched(supervisor, reporter, situation, plan)
            plan = Plan()
            status.update(mode=OBSERVING)
        else:
            situation = placed
            attempt = Attempt(supervisor, reporter.outputs, situation, plan, Shortcuts())
        for change in plan.changes:
            reporter.emit(events.changed(change))
        changes = list(map(events.change_as_json, plan.changes))
        status.update(state="ready", phase=HANDED_OVER, attempt=1, changes=changes)
        (ended,) = attempt.run()
        if attempt.left_behind is not None and _leave_to_relay(
            attempt.left_behind, folder, reporter
        ):
            removal.pop_all()
    assert isinstance(ended, Ended)
    failed = ended.ending.exit_code and not ended.stopped_by
    status.update(state="failed" if failed else "stopped")
    if failed and (verdict := verdict_for_program(situation, plan, ended)):
        reporter.emit(events.gave_up(verdict, [Tried(plan, Incident(verdict.failure))]))
    return ended.ending.exit_code or 0


def _untouched(
    supervisor: Supervisor, reporter: Reporter, situation: Situation, plan: Plan
) -> Attempt:
    """The attempt under `--up-observe`, once it has been said what `plan` would have changed."""

    def note_spared(why: str) -> None:
        reporter.emit(events.not_done(Would("end", f"ended the program: {why}")))

    if plan.changes:
        would = Would("change", "started the program with changes", plan.changes)
        reporter.emit(events.not_done(would))
    program = situation.request.program
    return UntouchedAttempt(supervisor, reporter.outputs, situation, program, note_spared)


def _leave_to_relay(streams: dict[int, int], folder: str | None, reporter: Reporter) -> bool:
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


def _make_shim(env: Mapping[str, str], python: str | None) -> str | None:
    """Writes the shim into a new folder, if it is needed and can be made. `python` is vLLM's."""
    script = shutil.which("vllm", path=os.pathsep.join(os.get_exec_path(env)))
    line = shlex.join(own_command())
    # Without a vLLM on PATH, a shim would make the program believe in one.
    if not script or has_shim(env) or not f"{line} {Path(script).absolute()}".isprintable():
        return None
    path, python_folder = Path(script).absolute(), python and str(Path(python).parent)
    facts = (str(path), str(path.resolve().parent), python_folder, own_command())
    interpreter, program = map(shlex.quote, own_command())
    check = f"[ -x {interpreter} ] && [ -r {program} ]"
    with contextlib.suppress(OSError):
        folder = tempfile.mkdtemp(prefix="vllm-up-")
        try:
            shim = Path(folder, "vllm")
            words = {"check": check, "launcher_line": line, "script": shlex.quote(str(path))}
            shim.write_text(_SHIM.format(**words, facts=facts), encoding="utf-8")
            # A script may run it as another user, who gets vLLM itself if ours is out of reach.
            shim.chmod(0o755)
            shim.parent.chmod(0o755)
            return folder
        except OSError:
            shutil.rmtree(folder)
    return None

"""`vllm-up run`: one run of a program that calls `LLM(...)` itself."""

import contextlib
import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from vllm_up._engine.locate import has_shim, read_engine
from vllm_up._helper import own_command, with_hooks
from vllm_up._hook.vllm_up_cap import VARIABLE
from vllm_up._launch.observe import observe, report_situation
from vllm_up._launch.wrapped import shell_text, warn_if_unsupervised
from vllm_up._policy.events import Ended
from vllm_up._policy.program import plan_program, program_warnings, verdict_for_program
from vllm_up._report import events
from vllm_up._report.reporter import Reporter
from vllm_up._request.options import GivenOptions, as_variables
from vllm_up._request.request import Request
from vllm_up._request.wrappers import starts_server
from vllm_up._state.status import HANDED_OVER, StatusFile
from vllm_up._supervisor.attempt import Attempt
from vllm_up._supervisor.shortcuts import Shortcuts
from vllm_up._supervisor.supervisor import Supervisor

# The second line is how the launcher knows a `vllm` on PATH for its own.
_SHIM = '#!/bin/sh\n# from vllm_up.__main__\nexec {} vllm "$@"\n'


def run_program(request: Request, given: GivenOptions, reporter: Reporter) -> int:
    with contextlib.closing(Supervisor(reporter.warn)) as supervisor, _shim(request.env) as path:
        engine = supervisor.perform(lambda: read_engine(request.program, request.env))
        env = {**with_hooks(request.env), **as_variables(given, {}), "PATH": path}
        env[VARIABLE] = json.dumps(own_command())
        situation = supervisor.perform(lambda: observe(replace(request, env=env), engine))
        report_situation(situation, reporter)
        warn_if_unsupervised(request.program, env, reporter)
        for warning in program_warnings(situation, starts_server(shell_text(request.program))):
            reporter.warn(warning)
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


@contextlib.contextmanager
def _shim(env: Mapping[str, str]) -> Iterator[str]:
    """A PATH on which a script's own `vllm serve` leads to a launcher."""
    path = os.pathsep.join(os.get_exec_path(env))
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            # Without a vLLM on PATH, a shim would make the program believe in one.
            if shutil.which("vllm", path=path) and not has_shim(env):
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="vllm-up-"))
                shim = Path(folder, "vllm")
                shim.write_text(_SHIM.format(shlex.join(own_command())))
                shim.chmod(0o755)
                path = f"{folder}:{path}"
        yield path

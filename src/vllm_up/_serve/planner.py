"""The process that caps and mends the start of one `LLM(...)`. The plugin starts it and ends it.

It reads a line with vLLM's Python and the arguments as flags, and answers with a line that holds
the first plan. Then it answers the engine's reports, by the rules for a server's last attempt.
"""

import contextlib
import io
import json
import os
import select
import signal
import sys
from collections.abc import Iterable
from dataclasses import replace

from vllm_up._engine.locate import read_engine
from vllm_up._hook.vllm_up_plugin.channel import SERVER
from vllm_up._hook.vllm_up_plugin.program import ENDED, OVERLAPPED, STARTED
from vllm_up._output import Outputs
from vllm_up._policy.actions import Action, Answer, Warn
from vllm_up._policy.mend import answer_report
from vllm_up._policy.program import as_arguments, begin_program, finish_program, keeping_context
from vllm_up._process import tree
from vllm_up._process.channel import Channel
from vllm_up._request.grammar import UTILIZATION
from vllm_up._request.options import read_options
from vllm_up._request.request import read_request
from vllm_up._serve import events
from vllm_up._serve.observe import local_checkpoint, observe
from vllm_up._serve.reporter import Reporter
from vllm_up._situation import Change, Situation
from vllm_up._threads import contained

_TICK_S = 0.1
_NOT_CUT = (
    "the program catches the failure of LLM(...), so its context is never cut; "
    "--up-min-context allows that"
)


def main() -> None:
    # Ctrl-C is for the program, and ends this without a word.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with contained("capping and mending LLM(...)"):
        _plan_and_mend(os.getppid())


def _plan_and_mend(program_pid: int) -> None:
    # Unbuffered, so that `select` sees each line.
    lines = io.FileIO(sys.stdin.fileno(), closefd=False)
    asked = json.loads(lines.readline())
    situation = _read_situation(*asked["argv"])
    has_fallback = asked["is_caught"] and situation.request.options.min_context is None
    if has_fallback:
        situation = keeping_context(situation)
    request = situation.request
    reporter = Reporter(Outputs(), request.secrets, as_json=request.options.log_format == "json")
    launch, actions = begin_program(situation, local_checkpoint(situation))
    with contextlib.closing(Channel()) as channel:
        _carry_out(actions, channel, reporter)
        env = channel.variables(situation) if situation.may_be_mended else {}
        print(json.dumps({"fraction": launch.plan.flags.get(UTILIZATION), "env": env}), flush=True)
        if not env:
            return
        is_alone = True
        while os.getppid() == program_pid:
            line = lines.readline() if select.select([lines], [], [], _TICK_S)[0] else None
            is_alone = is_alone and line != OVERLAPPED
            # The last figures may have come just before the end.
            for report in channel.reports(lambda: tree.members(os.getsid(0))):
                # A context that is cut already has to reach the engine's client.
                if is_alone or report.place == SERVER:
                    launch, actions = answer_report(launch, report)
                    _carry_out(actions, channel, reporter)
            if line == STARTED:
                _carry_out(finish_program(launch), channel, reporter)
            elif line == ENDED and has_fallback and "available_gib" in launch.summary.figures:
                reporter.warn(_NOT_CUT)
            if line not in (None, OVERLAPPED):
                return


def _read_situation(python: str, *flags: str) -> Situation:
    env = dict(os.environ)
    program = (python, "-m", "vllm.entrypoints.openai.api_server")
    request = replace(read_request(flags, read_options((), env), env), is_server=False)
    return observe(replace(request, program=program), read_engine(program, env))


def _carry_out(actions: Iterable[Action], channel: Channel, reporter: Reporter) -> None:
    for action in actions:
        match action:
            case Answer(values):
                channel.answer(values)
            case Warn(message):
                reporter.warn(as_arguments(message))
            case Change():
                notice = events.changed(action)
                reporter.emit(replace(notice, message=as_arguments(notice.message)))

"""`vllm-up doctor`: this machine as the launcher sees it, and what to fix."""

import json
import sys
from collections.abc import Mapping

from vllm_up import __version__
from vllm_up._cli.observe import observe
from vllm_up._engine.locate import find_program, read_engine
from vllm_up._engine.release import Engine
from vllm_up._errors import EngineMissingError, UsageError
from vllm_up._machine.disk import read_disk
from vllm_up._policy.checkup import check_up
from vllm_up._report.checkup import describe_machine
from vllm_up._report.output import Outputs
from vllm_up._report.reporter import Reporter, printable
from vllm_up._request.options import Options
from vllm_up._request.request import Request
from vllm_up._state import snapshot
from vllm_up._state.folders import hub_cache, state_folder


def show_doctor(
    options: Options, env: Mapping[str, str], outputs: Outputs, reporter: Reporter, *, as_json: bool
) -> int:
    if sys.platform != "linux":
        raise UsageError("only Linux can be measured; run doctor on the machine that has vLLM")
    try:
        program = find_program(env)
    except EngineMissingError:
        program = ()
    engine = read_engine(program, env) if program else None
    request = Request(Options(state_dir=options.state_dir), env)
    situation = observe(request, engine or Engine())
    variables = {name: env[name] for name in snapshot.VARIABLES if name in env}
    cache, state = read_disk(hub_cache(env)), read_disk(state_folder(request))
    seen = snapshot.Snapshot(situation.machine, engine, program, variables, cache, state)
    problems = check_up(situation, cache, state, has_vllm=engine is not None)
    if as_json:
        stored = {
            "format_version": snapshot.FORMAT_VERSION,
            "launcher": __version__,
            **snapshot.as_json(seen),
            "problems": snapshot.as_json(problems),
        }
        text = json.dumps(reporter.masked(stored), indent=2)
    else:
        text = printable(reporter.masked(describe_machine(seen, problems, on_cpu=situation.on_cpu)))
    outputs.distinct[0].write_lines(text)
    return 0

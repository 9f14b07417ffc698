"""`vllm-up doctor`: this machine as the launcher sees it, and what to fix."""

import os
import sys
from dataclasses import replace

from vllm_up._commands.doctor_problems import find_problems
from vllm_up._commands.doctor_text import describe_machine
from vllm_up._engine.locate import find_program, read_engine
from vllm_up._engine.release import Engine
from vllm_up._errors import EngineMissingError, UsageError
from vllm_up._machine.disk import read_disk
from vllm_up._machine.model_files import model_problems
from vllm_up._machine.packages import package_problems
from vllm_up._request.folders import cached_models, config_folder, hub_cache, state_folder
from vllm_up._request.request import Request
from vllm_up._serve.observe import observe
from vllm_up._serve.reporter import Reporter
from vllm_up._store.snapshot import VARIABLES, Snapshot, snapshot_as_json
from vllm_up._store.stored import pick


def show_doctor(request: Request, reporter: Reporter, *, as_json: bool) -> None:
    if sys.platform != "linux":
        raise UsageError("only Linux can be measured; run doctor on the machine that has vLLM")
    env, folder = request.env, config_folder(request)
    if request.model and not (folder and os.path.lexists(folder)):
        raise UsageError(f"{request.model!r} is neither a folder nor a model in the cache")
    try:
        program = find_program(env)
    except EngineMissingError:
        program = ()
    engine = read_engine(program, env) if program else None
    situation = observe(request, engine or Engine())
    variables = {name: env[name] for name in VARIABLES if name in env}
    cache, state = read_disk(hub_cache(env)), read_disk(state_folder(request))
    seen = Snapshot(situation.machine, engine, program, variables, cache, state)
    problems = find_problems(situation, cache, state, has_vllm=engine is not None)
    problems += package_problems(situation.engine, situation.machine)
    for model in [request.model] if request.model else cached_models(env):
        problems += model_problems(replace(request, model=model))
    if as_json:
        listed = [pick(problem, "name", "problem", "fix") for problem in problems]
        reporter.show({**snapshot_as_json(seen), "problems": listed}, indent=2)
    else:
        reporter.show(describe_machine(seen, problems, situation))

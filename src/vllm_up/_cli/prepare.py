"""From the user's words to the first attempt, for the main job and for `plan` alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vllm_up._cli.observe import observe
from vllm_up._engine.locate import find_program, read_engine
from vllm_up._forecast.advise import advise
from vllm_up._policy.first import first_plan
from vllm_up._policy.plan import Plan
from vllm_up._policy.situation import Situation
from vllm_up._report.reporter import Reporter
from vllm_up._report.secrets import find_secrets
from vllm_up._request.command import place_model, write_command
from vllm_up._request.options import Options
from vllm_up._request.request import Request, read_request


@dataclass(frozen=True)
class Line:
    program: Sequence[str]
    args: Sequence[str]
    situation: Situation

    def command(self, plan: Plan) -> list[str]:
        return write_command(self.program, self.args, plan.flags)


def read_words(
    args: Sequence[str], options: Options, env: Mapping[str, str], reporter: Reporter
) -> Request:
    request = read_request(args, options, env)
    reporter.secrets |= find_secrets(request.uses, env)
    if any(word.startswith("--config=") for word in args):
        reporter.warn("vLLM ignores --config=FILE; write it as --config FILE")
    return request


def observe_line(
    program: Sequence[str], args: Sequence[str], request: Request, reporter: Reporter
) -> Line:
    program = program or find_program(request.env)
    engine = read_engine(program, request.env)
    if engine.version is None:
        reporter.warn("vLLM's version could not be read, so only flags that all have are used")
    args = place_model(program, args, serve_takes_model_flag=engine.release > (0, 11, 0))
    return Line(program, args, observe(request, engine))


def opening_plan(situation: Situation, reporter: Reporter) -> Plan:
    plan, warnings = advise(situation, first_plan(situation))
    for warning in warnings:
        reporter.warn(warning)
    return plan

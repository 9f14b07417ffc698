"""Plans and advice for a program that calls `LLM(...)`, whose arguments we cannot see or change."""

import re
from dataclasses import replace

from vllm_up._policy.case import Case, Failure
from vllm_up._policy.decide import Verdict, fix_for, next_plan
from vllm_up._policy.plan import Plan
from vllm_up._policy.shm import prepare_shm
from vllm_up._policy.situation import Situation
from vllm_up._request.grammar import Use

# vLLM's flags in our advice. `--shm-size` is Docker's, and `--up-` ones are ours.
_FLAG = re.compile(r"--((?!up-|shm-size)[a-z-]+)")


def plan_program(situation: Situation) -> Plan:
    # The program may use every visible GPU. If it uses one, these variables do nothing.
    return prepare_shm(situation, Plan(), len(situation.machine.gpus))


def verdict_for_program(
    situation: Situation, plan: Plan, failure: Failure, exit_code: int
) -> Verdict:
    """The surest remedy, in the words of `LLM(...)`."""
    ranks = int(failure.figures.get("tensor_parallel_size", len(situation.machine.gpus)))
    request = situation.request
    request = replace(
        request,
        uses=(Use("--tensor-parallel-size", (str(ranks),)),),
        # This is advice, so it need not stop at a floor.
        options=replace(request.options, min_context=request.options.min_context or 1),
    )
    case = Case(replace(situation, request=request), plan, failure, last=True)
    fix = fix_for(case)
    if (remedy := next_plan(case)) and remedy.flags:
        arguments = ", ".join(f"{flag}={value}" for flag, value in remedy.flags.items())
        fix = f"pass {arguments} to LLM(...)"
    elif remedy:
        variables = " ".join(f"{item.setting}={item.new}" for item in remedy.changes_since(plan))
        fix = f"{fix}\nor try with {variables}"
    return Verdict(failure, _FLAG.sub(lambda flag: flag[1].replace("-", "_"), fix), exit_code)

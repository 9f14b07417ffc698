"""Plans and advice for a program that calls `LLM(...)`, whose arguments we cannot see or change."""

import re
import shlex
from dataclasses import replace

from vllm_up._policy.case import Case
from vllm_up._policy.decide import Verdict, fix_for, next_plan
from vllm_up._policy.failure import Failure
from vllm_up._policy.first import prepare_surroundings
from vllm_up._policy.plan import Plan
from vllm_up._policy.situation import Situation
from vllm_up._request.command import flag_words

# vLLM's flags in our advice. `--up-` ones are ours, and those in backticks other programs'.
_FLAG = re.compile(r"`[^`]*`|--((?!up-|shm-size)[a-z-]+)")


def plan_program(situation: Situation) -> Plan:
    # The program may use every visible GPU. If it uses one, these variables do nothing.
    return prepare_surroundings(situation, len(situation.machine.gpus))


def verdict_for_program(
    situation: Situation, plan: Plan, failure: Failure, exit_code: int
) -> Verdict:
    """The surest remedy, in the words of `LLM(...)`."""
    ranks = int(failure.figures.get("tensor_parallel_size", len(situation.machine.gpus)))
    request = situation.request
    # This is advice, so it need not stop at a floor.
    options = replace(request.options, min_context=request.options.min_context or 1)
    situation = replace(situation, request=replace(request, options=options)).spread_over(ranks)
    case = Case(situation, plan, failure, last=True)
    fix = fix_for(case)
    if (remedy := next_plan(case)) and remedy.flags:
        arguments = ", ".join(f"{flag}={value!r}" for flag, value in remedy.flags.items())
        fix = f"pass {arguments} to LLM(...)"
    if remedy and (variables := dict(remedy.env.items() - plan.env.items())):
        words = shlex.join(sorted(flag_words(variables)))
        fix += f"\n{'and' if remedy.flags else 'or'} try with {words}"
    fix = _FLAG.sub(lambda flag: flag[1].replace("-", "_") if flag[1] else flag[0], fix)
    return Verdict(failure, fix, exit_code)

"""What follows a failed attempt: another plan, or a verdict."""

import functools
import shlex
from dataclasses import dataclass, replace

from vllm_up._errors import EXIT_FAILURE, EXIT_NO_FIT
from vllm_up._policy.case import Case
from vllm_up._policy.causes import BY_NAME
from vllm_up._policy.cures import known_cures
from vllm_up._policy.failure import Failure
from vllm_up._policy.plan import Plan
from vllm_up._policy.situation import Situation
from vllm_up._policy.withdraw import blamed_flags, without
from vllm_up._request.grammar import TENSOR_PARALLEL


@dataclass(frozen=True)
class Verdict:
    failure: Failure
    fix: str
    exit_code: int


def decide(
    situation: Situation, plan: Plan, failure: Failure, *, attempts_left: int, exit_code: int | None
) -> Plan | Verdict:
    case = _case(situation, plan, failure, last=attempts_left == 1)
    remedy = None
    if blamed := blamed_flags(case):
        # The failure to answer is still the one before, if there was one.
        retraced = without(case, blamed)
        if plan.answers:
            case = _case(situation, retraced, plan.answers[1], last=case.last)
        else:
            remedy = retraced
    remedy = remedy or next_plan(case)
    failed = (*plan.failed, (plan, failure))
    # An engine that ends without being asked to has failed, whatever its own code says.
    final_code = BY_NAME[case.failure.cause].exit_code or exit_code or EXIT_FAILURE
    if remedy is None:
        return Verdict(case.failure, fix_for(case), final_code)
    untried = shlex.join(remedy.words) or "the same line again"
    if situation.one_of_several_nodes:
        fix = f"nodes must match, so try on every node: {untried}\nelse {fix_for(case)}"
        return Verdict(case.failure, fix, final_code)
    if attempts_left == 0:
        fix = f"raise --up-attempts, or try {untried}\nelse {fix_for(case)}"
        return Verdict(case.failure, fix, EXIT_NO_FIT)
    return replace(remedy, failed=failed, answers=plan.answers if blamed else (plan, failure))


def as_run(situation: Situation, plan: Plan) -> Situation:
    """The situation of an attempt, which may use more GPUs than the line asked for."""
    size = plan.flags.get(TENSOR_PARALLEL)
    return situation.spread_over(size) if isinstance(size, int) else situation


def next_plan(case: Case) -> Plan | None:
    cause = BY_NAME[case.failure.cause]
    # Memory ran out for the CUDA context itself, which no setting shrinks.
    if cause.name == "oom_unknown" and case.shows("context"):
        return None
    remedies = cause.remedies
    if case.last and cause.adds_up:
        together = functools.reduce(lambda so_far, add: so_far.having(add(so_far)), remedies, case)
        if _is_new(case, together.plan):
            return together.plan
    for remedy in (*(reversed(remedies) if case.last else remedies), *cause.last_resorts):
        if (plan := remedy(case)) and (cause.may_repeat or _is_new(case, plan)):
            return plan
    return None


def fix_for(case: Case) -> str:
    fix = BY_NAME[case.failure.cause].fix
    return "\n".join(filter(None, [*known_cures(case), fix if isinstance(fix, str) else fix(case)]))


def _case(situation: Situation, plan: Plan, failure: Failure, *, last: bool) -> Case:
    situation = replace(situation, seen_v0=failure.figures.get("generation") == 0)
    return Case(as_run(situation, plan), plan, failure, last)


def _is_new(case: Case, plan: Plan) -> bool:
    earlier = (case.plan, *(failed for failed, _failure in case.plan.failed))
    return plan.refused.isdisjoint(plan.flags) and not any(map(plan.runs_like, earlier))

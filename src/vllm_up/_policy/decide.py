"""What follows a failed attempt: another plan, or a verdict."""

from dataclasses import dataclass, replace

from vllm_up._errors import EXIT_FAILURE, EXIT_NO_FIT
from vllm_up._policy.case import Case, Failure
from vllm_up._policy.causes import BY_NAME
from vllm_up._policy.plan import Plan
from vllm_up._policy.situation import Situation


@dataclass(frozen=True)
class Verdict:
    failure: Failure
    fix: str
    exit_code: int


def decide(
    situation: Situation, plan: Plan, failure: Failure, *, attempts_left: int, exit_code: int | None
) -> Plan | Verdict:
    situation = replace(situation, seen_v0=failure.figures.get("generation") == 0)
    case = Case(situation, plan, failure, last=attempts_left == 1)
    cause, fix = BY_NAME[failure.cause], fix_for(case)
    # An engine that ends without being asked to has failed, whatever its own code says.
    final_code = cause.exit_code or exit_code or EXIT_FAILURE
    if (remedy := next_plan(case)) is None:
        return Verdict(failure, fix, final_code)
    untried = " ".join(remedy.words)
    if situation.one_of_several_nodes:
        return Verdict(failure, f"nodes must match, so try on every node: {untried}", final_code)
    if attempts_left == 0:
        return Verdict(failure, f"raise --up-attempts, or try {untried}\nelse {fix}", EXIT_NO_FIT)
    return replace(remedy, after=(*plan.after, failure.cause))


def next_plan(case: Case) -> Plan | None:
    remedies = BY_NAME[case.failure.cause].remedies
    plans = (remedy(case) for remedy in (reversed(remedies) if case.last else remedies))
    return next(filter(None, plans), None)


def fix_for(case: Case) -> str:
    fix = BY_NAME[case.failure.cause].fix
    return fix if isinstance(fix, str) else fix(case)

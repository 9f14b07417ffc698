"""What follows a failed attempt: another plan, or a verdict."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

from vllm_up._errors import EXIT_FAILURE, EXIT_NO_FIT
from vllm_up._policy.failed import FailedAttempt, Tried
from vllm_up._policy.remedies.cache import lift_cap, restore_fraction
from vllm_up._policy.responses import RESPONSES, Remedy, Same, advice_for
from vllm_up._policy.withdraw import blamed_flags, last_answered, without
from vllm_up._request.grammar import MAX_MODEL_LEN, UTILIZATION
from vllm_up._situation import Cause, Detail, Failure, Plan, Situation
from vllm_up._situation.history import Incident
from vllm_up._situation.situation import EngineReading
from vllm_up._units import GIB


@dataclass(frozen=True)
class Verdict:
    failure: Failure
    fix: str
    exit_code: int


def decide(
    situation: Situation, plan: Plan, incident: Incident, earlier: tuple[Tried, ...] = ()
) -> Plan | Verdict:
    failed = as_failed(situation, plan, incident.failure, earlier)
    if failed.failure.cause in (Cause.FORKING, Cause.KEPT_CODE):
        # Doing without a shortcut changes nothing that nodes have to agree on.
        return next(remedies_for(failed), plan)
    if failed.shows(Detail.IN_PLACE):
        mends = (each for each in remedies_for(failed) if is_mend(plan, each))
        return next(mends, plan)
    failed, remedy = _next_plan(situation, failed, is_last=incident.attempts_left == 1)
    response = RESPONSES[failed.failure.cause]
    # An engine that ends without being asked to has failed, whatever its own code says.
    final_code = response.exit_code or incident.exit_code or EXIT_FAILURE
    if failed.shows(*response.passing):
        final_code = EXIT_NO_FIT
    if remedy is None:
        return Verdict(failed.failure, advice_for(failed), final_code)
    untried = shlex.join(remedy.words) or "the same line again"
    if failed.situation.one_of_several_nodes:
        fix = f"nodes must match, so try on every node: {untried}\nelse {advice_for(failed)}"
        return Verdict(failed.failure, fix, final_code)
    if incident.attempts_left == 0:
        fix = f"raise --up-attempts, or try {untried}\nelse {advice_for(failed)}"
        return Verdict(failed.failure, fix, EXIT_NO_FIT)
    return remedy


def _next_plan(
    situation: Situation, failed: FailedAttempt, *, is_last: bool
) -> tuple[FailedAttempt, Plan | None]:
    """The failure to answer, and its remedy. After a refused flag, that is the failure before."""
    if blamed := blamed_flags(failed):
        retraced, answered = without(failed, blamed), last_answered(failed)
        if answered is None:
            return failed, retraced
        others = (each for each in failed.earlier if each is not answered)
        earlier = (*others, Tried(failed.plan, Incident(failed.failure)))
        failed = as_failed(situation, retraced, answered.failure, earlier)
    # What is solved from measurements is as sure as the largest step.
    failed = replace(failed, last=is_last and not failed.is_measured)
    return failed, next(remedies_for(failed), None)


def remedies_for(failed: FailedAttempt) -> Iterator[Plan]:
    """Each plan that could follow, with the one that loses least first."""
    # Memory ran out for the CUDA context itself, which no setting shrinks.
    if failed.failure.cause == Cause.OOM_UNKNOWN and failed.shows(Detail.CONTEXT):
        return
    if failed.shows(Detail.FITTED):
        yield from filter(None, [apply(lift_cap, failed)])
        return
    response = RESPONSES[failed.failure.cause]
    # What the launcher did on an estimate goes before anything of the user's.
    restored = restore_fraction(failed, wants_cache=response.wants_cache)
    if response.remembered_while is Same.MEMORY and restored and _is_new(failed, restored):
        yield restored
    if failed.last and response.adds_up:
        together = failed
        for remedy in response.remedies:
            together = together.with_plan(apply(remedy, together))
        if _is_new(failed, together.plan):
            yield together.plan
    # The last attempt gets the strongest first.
    remedies = reversed(response.remedies) if failed.last else response.remedies
    for remedy in (*remedies, *response.last_resorts):
        if (plan := apply(remedy, failed)) and (response.may_repeat or _is_new(failed, plan)):
            yield plan


def is_mend(old: Plan, new: Plan) -> bool:
    """Whether a running engine can go from one plan to the other."""
    changed = dict(new.flags.items() - old.flags.items())
    is_numeric = not any(isinstance(value, str) for value in changed.values())
    is_of_cache = changed.keys() <= {UTILIZATION, MAX_MODEL_LEN}
    return is_numeric and is_of_cache and new.runs_like(replace(old, flags=new.flags))


def apply(remedy: Remedy, failed: FailedAttempt) -> Plan | None:
    """The remedy's plan, or None where it cannot help or needs a flag that it may not pass."""
    plan = remedy(failed)
    changed = plan.flags.items() - failed.plan.flags.items() if plan else ()
    return plan if all(failed.can_pass(flag) for flag, _value in changed) else None


def as_failed(
    situation: Situation, plan: Plan, failure: Failure, earlier: tuple[Tried, ...] = ()
) -> FailedAttempt:
    """The failure in its situation, with all that it shows of the engine."""
    figures, causes = failure.figures, [failure.cause, *(it.failure.cause for it in earlier)]
    situation = replace(
        situation,
        seen_v0=figures.get("generation") == 0,
        seen_check=Cause.FREE_MEMORY in causes or figures.get("is_extensible") == 0,
        reading=_reading(failure),
    )
    return FailedAttempt(situation.as_run(plan), plan, failure, earlier)


def _reading(failure: Failure) -> EngineReading | None:
    names = ("start_free_gib", "device_gib", "graphs_gib", "room_gib", "overrun_gib")
    free, total, graphs, room, overrun = (failure.figures.get(name, 0) * GIB for name in names)
    layers = int(failure.figures.get("layers", 0))
    return (
        EngineReading(int(free), int(total), graphs, room, overrun, layers) if total >= 1 else None
    )


def _is_new(failed: FailedAttempt, plan: Plan) -> bool:
    tried = (failed.plan, *(each.plan for each in failed.earlier))
    return not any(map(plan.runs_like, tried))

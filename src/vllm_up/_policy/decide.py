"""What follows a failed attempt: another plan, or a verdict."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

from vllm_up._errors import EXIT_FAILURE, EXIT_NO_FIT
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.remedies.cache import restore_fraction
from vllm_up._policy.responses import RESPONSES, Holds, Remedy, advice_for
from vllm_up._policy.withdraw import blamed_flags, without
from vllm_up._situation import Cause, Detail, Failure, Plan, Situation
from vllm_up._situation.situation import EngineReading
from vllm_up._units import GIB


@dataclass(frozen=True)
class Verdict:
    failure: Failure
    fix: str
    exit_code: int


def decide(
    situation: Situation, plan: Plan, failure: Failure, *, attempts_left: int, exit_code: int | None
) -> Plan | Verdict:
    failed = as_failed(situation, plan, failure, last=attempts_left == 1)
    remedy = None
    if blamed := blamed_flags(failed):
        # The failure to answer is still the one before, if there was one.
        retraced = without(failed, blamed)
        if plan.answers:
            failed = as_failed(situation, retraced, plan.answers[1], last=failed.last)
        else:
            remedy = retraced
    remedy = remedy or next_plan(failed)
    history = (*plan.history, (plan, failure))
    # An engine that ends without being asked to has failed, whatever its own code says.
    final_code = RESPONSES[failed.failure.cause].exit_code or exit_code or EXIT_FAILURE
    if failed.shows(*RESPONSES[failed.failure.cause].passing):
        final_code = EXIT_NO_FIT
    if remedy is None:
        return Verdict(failed.failure, advice_for(failed), final_code)
    untried = shlex.join(remedy.words) or "the same line again"
    if situation.one_of_several_nodes:
        fix = f"nodes must match, so try on every node: {untried}\nelse {advice_for(failed)}"
        return Verdict(failed.failure, fix, final_code)
    if attempts_left == 0:
        fix = f"raise --up-attempts, or try {untried}\nelse {advice_for(failed)}"
        return Verdict(failed.failure, fix, EXIT_NO_FIT)
    return replace(remedy, history=history, answers=plan.answers if blamed else (plan, failure))


def next_plan(failed: FailedAttempt) -> Plan | None:
    return next(remedies_for(failed), None)


def remedies_for(failed: FailedAttempt) -> Iterator[Plan]:
    """Each plan that could follow, with the one that loses least first."""
    cause = RESPONSES[failed.failure.cause]
    # Memory ran out for the CUDA context itself, which no setting shrinks.
    if failed.failure.cause == Cause.OOM_UNKNOWN and failed.shows(Detail.CONTEXT):
        return
    # What the launcher did on an estimate goes before anything of the user's.
    if restored := _without_estimate(failed):
        yield restored
    if failed.last and cause.adds_up:
        together = failed
        for remedy in cause.remedies:
            together = together.with_plan(apply(remedy, together))
        if _is_new(failed, together.plan):
            yield together.plan
    for remedy in (*cause.remedies[:: -1 if failed.last else 1], *cause.last_resorts):
        if (plan := apply(remedy, failed)) and (cause.may_repeat or _is_new(failed, plan)):
            yield plan


def apply(remedy: Remedy, failed: FailedAttempt) -> Plan | None:
    """The remedy's plan, or None where it cannot help or needs a flag that it may not pass."""
    plan = remedy(failed)
    changed = plan.flags.items() - failed.plan.flags.items() if plan else ()
    return plan if all(failed.can_pass(flag) for flag, _value in changed) else None


def may_be_of_estimate(situation: Situation, plan: Plan, failure: Failure) -> bool:
    """Whether the line's own fraction, which has not been tried, may get further."""
    return _without_estimate(as_failed(situation, plan, failure)) is not None


def _without_estimate(failed: FailedAttempt) -> Plan | None:
    cause = RESPONSES[failed.failure.cause]
    restored = restore_fraction(failed, wants_cache=cause.wants_cache)
    is_worth_it = cause.holds is Holds.MEMORY and restored and _is_new(failed, restored)
    return restored if is_worth_it else None


def as_failed(
    situation: Situation, plan: Plan, failure: Failure, *, last: bool = False
) -> FailedAttempt:
    """The failure in its situation, with all that it shows of the engine."""
    figures = failure.figures
    checked = failure.cause == Cause.FREE_MEMORY or plan.failures_of(Cause.FREE_MEMORY) > 0
    situation = replace(
        situation,
        seen_v0=figures.get("generation") == 0,
        seen_check=checked or figures.get("is_extensible") == 0,
        reading=_reading(failure),
    )
    failed = FailedAttempt(situation.as_run(plan), plan, failure)
    # What is solved from measurements is as sure as the largest step.
    return replace(failed, last=last and not failed.is_measured)


def _reading(failure: Failure) -> EngineReading | None:
    names = ("start_free_gib", "device_gib", "graphs_gib", "room_gib", "overrun_gib")
    free, total, graphs, room, overrun = (failure.figures.get(name, 0) * GIB for name in names)
    layers = int(failure.figures.get("layers", 0))
    return (
        EngineReading(int(free), int(total), graphs, room, overrun, layers) if total >= 1 else None
    )


def _is_new(failed: FailedAttempt, plan: Plan) -> bool:
    tried = (failed.plan, *(earlier for earlier, _failure in failed.plan.history))
    return not any(map(plan.runs_like, tried))

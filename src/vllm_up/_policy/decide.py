"""What follows a failed attempt: another plan, a refused flag taken back, or a verdict."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

from vllm_up._errors import EXIT_FAILURE, EXIT_NO_FIT
from vllm_up._policy.failed import FailedAttempt, Tried
from vllm_up._policy.remedies.cache import lift_cap, restore_fraction
from vllm_up._policy.remedies.kernels import take_named_switch
from vllm_up._policy.responses import RESPONSES, Remedy, Same, advice_for
from vllm_up._request import grammar
from vllm_up._request.grammar import MAX_MODEL_LEN, UTILIZATION
from vllm_up._request.levers import LEVER_OF
from vllm_up._situation import Cause, Change, Detail, Failure, Plan, Situation
from vllm_up._situation.failure import Incident
from vllm_up._situation.situation import EngineReading
from vllm_up._units import GIB

_NOT_FOR_ALL = frozenset(
    [grammar.CHUNKED_PREFILL, *(flag for flag, lever in LEVER_OF.items() if lever.may_be_refused)]
)
# A model may refuse one of their values, and take another.
_BACKENDS = frozenset([grammar.MOE_BACKEND, grammar.LINEAR_BACKEND])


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
    named = apply(take_named_switch, failed) if response.may_name_cure else None
    if named and _is_new(failed, named):
        yield named
    if failed.last and response.adds_up:
        together = failed
        for remedy in response.remedies:
            together = together.with_plan(apply(remedy, together))
        if _is_new(failed, together.plan):
            yield together.plan
    # The last attempt gets the strongest first.
    remedies = reversed(response.remedies) if failed.last else response.remedies
    for remedy in (*remedies, *response.last_resorts):
        if (plan := apply(remedy, failed)) and (
            response.repeats_after_s is not None or _is_new(failed, plan)
        ):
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


def last_answered(failed: FailedAttempt) -> Tried | None:
    """The attempt whose failure this one's plan was meant to cure."""
    cured = [it for it in failed.earlier if it.incident.ended_attempt and not it.was_refusal]
    return cured[-1] if cured else None


def blamed_flags(failed: FailedAttempt) -> frozenset[str]:
    """The flags of ours that this failure may be vLLM's refusal of."""
    plan, failure = failed.plan, failed.failure
    if not RESPONSES[failure.cause].may_be_our_flag:
        return frozenset()
    answered = last_answered(failed)
    before = answered.plan if answered else Plan()
    new = frozenset(flag for flag, value in plan.flags.items() if before.flags.get(flag) != value)
    evidence = "".join(failure.evidence).replace("_", "-")
    named = frozenset(flag for flag in new if flag.removeprefix("--") in evidence)
    if failed.figure("least_batched_tokens") and grammar.BATCHED_TOKENS in new:
        return frozenset([grammar.BATCHED_TOKENS])
    if named and (failure.cause == Cause.BAD_ARGS or named <= _BACKENDS):
        return named
    # The line got further without them.
    if answered and answered.failure.core_began and not failure.core_began:
        return new & _NOT_FOR_ALL or new
    return new & _NOT_FOR_ALL


def without(failed: FailedAttempt, blamed: frozenset[str]) -> Plan:
    """The plan as it was before the step that brought `blamed`, and what the refusal taught."""
    plan, answered = failed.plan, last_answered(failed)
    kept = {flag: value for flag, value in plan.flags.items() if flag not in blamed}
    before = answered.plan if answered else replace(plan, flags=kept)
    reason = f"vLLM refused {', '.join(sorted(blamed))}, which the launcher had added"
    taken_back = [
        Change(setting, value, before.settings.get(setting), reason)
        for setting, value in plan.settings.items()
        if before.settings.get(setting) != value
    ]
    # A minimum that vLLM names rules out the value, not the flag.
    least = int(failed.figure("least_batched_tokens") or 0)
    is_new_minimum = least > plan.least_batched_tokens and blamed == {grammar.BATCHED_TOKENS}
    return replace(
        before,
        changes=(*plan.changes, *taken_back),
        refused=plan.refused if is_new_minimum else plan.refused | (blamed - _BACKENDS),
        least_batched_tokens=max(least, plan.least_batched_tokens),
    )

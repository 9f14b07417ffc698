"""Takes back a flag of ours that vLLM has refused."""

from dataclasses import replace

from vllm_up._policy.failed import FailedAttempt, Tried
from vllm_up._policy.responses import RESPONSES
from vllm_up._request import grammar
from vllm_up._request.levers import LEVER_OF
from vllm_up._situation import Cause, Change, Plan

_NOT_FOR_ALL = frozenset(
    [grammar.CHUNKED_PREFILL, *(flag for flag, lever in LEVER_OF.items() if lever.may_be_refused)]
)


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
    if failure.cause == Cause.BAD_ARGS and named:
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
        refused=plan.refused if is_new_minimum else plan.refused | blamed,
        least_batched_tokens=max(least, plan.least_batched_tokens),
    )

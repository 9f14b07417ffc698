"""What saves time in a start, and when that is itself suspected of a failure."""

from dataclasses import replace

from vllm_up._policy.kept_code import names_kept_code, suspects_kept_code
from vllm_up._policy.recall import Step
from vllm_up._policy.responses import RESPONSES
from vllm_up._situation import Cause, Ending, Failure


def blame_shortcut(failure: Failure, ending: Ending) -> Failure | None:
    """Its details hold the cause that it stands for, and no figure that a remedy could go by."""
    row = RESPONSES[failure.cause]
    if not failure.details.isdisjoint(row.passing):
        return None
    if ending.forked and row.may_be_our_fork and not names_kept_code(failure, ending):
        cause = Cause.FORKING
    elif suspects_kept_code(failure, ending):
        cause = Cause.KEPT_CODE
    else:
        return None
    return replace(failure, cause=cause, details=frozenset([failure.cause]), component=None)


def without_cleared(steps: tuple[Step, ...], failure: Failure) -> tuple[Step, ...]:
    """A start that fails alike without forking has cleared it, so later ones may fork again."""
    return tuple(
        step
        for step in steps
        if step.failure.cause != Cause.FORKING or failure.cause not in step.failure.details
    )

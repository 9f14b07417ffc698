"""What saves time in a start, and when that is itself suspected of a failure."""

from dataclasses import replace

from vllm_up._diagnosis.causes import BY_NAME, RULES
from vllm_up._diagnosis.diagnose import diagnose
from vllm_up._diagnosis.log import read_on
from vllm_up._diagnosis.scan import Scanner
from vllm_up._policy.actions import Action, Fit, Remember
from vllm_up._policy.decide import decide
from vllm_up._policy.kept_code import names_kept_code, suspects_kept_code
from vllm_up._policy.recall import TRYING, Step
from vllm_up._policy.state import Launch
from vllm_up._request.grammar import MAX_MODEL_LEN, UTILIZATION
from vllm_up._situation import Ending, Failure, Plan


def fit_in_place(launch: Launch, error: bytes) -> tuple[Launch, list[Action]]:
    """Takes the step that a retry would take, if that is a shorter context and nothing else."""
    situation, plan = launch.situation, launch.plan
    failure = diagnose(read_on(launch.log, Scanner(RULES, live=True).feed(error)), None)
    failure = failure.quoted(situation.request.secrets)
    # The engine's own memory hides a neighbour that has left, which only a retry would see.
    rests_on_the_past = UTILIZATION in plan.flags and not situation.cache_is_fixed
    rests_on_the_past |= launch.has_learned or bool(launch.recalled and launch.recalled.verdict)
    if failure.cause != "kv_too_small" or rests_on_the_past or launch.freer:
        return launch, [Fit(None)]
    left = launch.attempts_left
    new = decide(situation, plan, failure, attempts_left=left, exit_code=None)
    if not isinstance(new, Plan) or (length := new.flags.get(MAX_MODEL_LEN)) is None:
        return launch, [Fit(None)]
    if not new.runs_like(replace(plan, flags={**plan.flags, MAX_MODEL_LEN: length})):
        return launch, [Fit(None)]
    steps = (*launch.steps, Step(failure, left == 1))
    launch = replace(launch, plan=new, steps=steps, recalled=None, was_fitted=True)
    return launch, [Remember(launch.record(TRYING)), *new.changes_since(plan), Fit(length)]


def blame_shortcut(failure: Failure, ending: Ending) -> Failure | None:
    """Its details hold the cause that it stands for, and no figure that a remedy could go by."""
    row = BY_NAME[failure.cause]
    if not failure.details.isdisjoint(row.passing):
        return None
    if ending.forked and row.may_be_our_fork and not names_kept_code(failure, ending):
        cause = "forking"
    elif suspects_kept_code(failure, ending):
        cause = "kept_code"
    else:
        return None
    return replace(failure, cause=cause, details=frozenset([failure.cause]), component=None)


def without_cleared(steps: tuple[Step, ...], failure: Failure) -> tuple[Step, ...]:
    """A start that fails alike without forking has cleared it, so later ones may fork again."""
    return tuple(
        step
        for step in steps
        if step.failure.cause != "forking" or failure.cause not in step.failure.details
    )

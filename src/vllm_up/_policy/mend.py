"""Answers the plugin: with the remedy that a retry would get, if the running engine can take it.

An empty answer lets vLLM's error stand, and the ordinary retry follows with the same figures.
"""

from dataclasses import replace

from vllm_up._hook.vllm_up_plugin import channel
from vllm_up._hook.vllm_up_plugin.channel import FRACTION, LENGTH, MEASURE, WAIT_S
from vllm_up._logs.causes import RULES
from vllm_up._logs.diagnose import diagnose
from vllm_up._logs.events import Reported
from vllm_up._logs.log import read_on
from vllm_up._logs.scan import Scanner
from vllm_up._memory.budget import GPU_NOISE_BYTES
from vllm_up._policy.actions import Action, Answer, but_context
from vllm_up._policy.decide import as_failed, remedies_for
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.recall import Step
from vllm_up._policy.remedies.cache import raise_by_shortfall, raise_to_ceiling
from vllm_up._policy.remedies.solved import has_large_batches, may_measure
from vllm_up._policy.state import Launch
from vllm_up._request.grammar import MAX_MODEL_LEN, UTILIZATION
from vllm_up._situation import Cause, Detail, Failure, Plan
from vllm_up._units import GIB

# An old server that has closed its port needs a few seconds to let go of the GPU. So free memory
# has to be steady for this many looks, and is waited for while it grows.
_LOOK_AGAIN_S, _STEADY_LOOKS, _MOST_LOOKS = 1.0, 3, 30
_OF_THE_CACHE = (Cause.KV_TOO_SMALL, Cause.NO_KV_MEMORY)

Transition = tuple[Launch, list[Action]]


def answer_report(launch: Launch, report: Reported) -> Transition:
    if report.place in (channel.NOTE, channel.CHECK, channel.TRIAL):
        launch = replace(launch, told=launch.told.adding(report.pid, report.figures))
    if report.place == channel.NOTE:
        return launch, []
    if report.place == channel.SERVER:
        return launch, [Answer({LENGTH: launch.held_tokens})] if launch.held_tokens else []
    failed = as_failed(launch.situation, launch.plan, _failure(launch, report))
    if report.place == channel.TRIAL:
        is_wanted = failed.failure.cause.startswith("oom_") and _may_measure(launch, failed)
        return launch, [Answer({MEASURE: 1})] if is_wanted else []
    if report.place == channel.CHECK:
        return _at_check(launch, report, failed)
    if failed.failure.cause not in _OF_THE_CACHE:
        return launch, []
    if not report.error:
        return _at_fitted_length(launch, report, failed)
    return _at_cache(launch, report, failed)


def _failure(launch: Launch, report: Reported) -> Failure:
    summary = launch.summary
    summary = replace(summary, figures={**summary.figures, **report.figures})
    if report.error:
        hits = Scanner(RULES, live=True).feed(f"{report.error}\n".encode())
        failure = diagnose(read_on(replace(summary, matches=()), hits), None)
    else:
        failure = Failure(Cause.KV_TOO_SMALL, ("vLLM shortened the context",), summary.figures)
    # A cache that is sized for good counts as sized after the graphs, in eager mode too.
    details = (
        {Detail.IN_PLACE}
        if report.place == channel.EARLY_CACHE
        else {Detail.IN_PLACE, Detail.CAPTURED}
    )
    failure = replace(failure, details=failure.details | details)
    return failure.quoted(launch.situation.request.secrets)


def _at_check(launch: Launch, report: Reported, failed: FailedAttempt) -> Transition:
    if failed.failure.cause != Cause.FREE_MEMORY:
        return launch, []
    free, ran = report.figures["start_free_gib"] * GIB, report.figures["utilization"]
    looks = (*launch.looks.get(report.pid, ()), free)
    is_steady = len(looks) >= _STEADY_LOOKS and free <= looks[-_STEADY_LOOKS] + GPU_NOISE_BYTES
    if WAIT_S in report.can and not is_steady and len(looks) < _MOST_LOOKS:
        launch = replace(launch, looks={**launch.looks, report.pid: looks})
        return launch, [Answer({WAIT_S: _LOOK_AGAIN_S})]
    if _has_given_up_before(launch, failed) or not launch.situation.request.may_change(UTILIZATION):
        return launch, []
    if plan := next(remedies_for(failed), None):
        return _take(launch, failed, plan, {FRACTION: launch.situation.fraction(plan)})
    # Another rank's cap serves this one too.
    is_enough = (
        failed.fraction < ran and failed.fraction * report.figures["device_gib"] * GIB <= free
    )
    return launch, [Answer({FRACTION: failed.fraction})] if is_enough else []


def _at_fitted_length(launch: Launch, report: Reported, failed: FailedAttempt) -> Transition:
    """The line's own `auto` has shortened the context, for which a cap of ours may be to blame."""
    if FRACTION not in _applicable(launch, report) or UTILIZATION not in launch.plan.flags:
        return launch, []
    limit = min(launch.plan.fraction_limit, failed.situation.asked_fraction)
    failed = failed.with_plan(replace(launch.plan, fraction_limit=limit))
    if plan := raise_by_shortfall(failed) or raise_to_ceiling(failed):
        return _take(launch, failed, plan, {FRACTION: launch.situation.fraction(plan)})
    return launch, []


def _at_cache(launch: Launch, report: Reported, failed: FailedAttempt) -> Transition:
    can = _applicable(launch, report)
    if not can:
        return launch, []
    plans = remedies_for(failed)
    if not launch.attempts_left:
        plans = (plan for plan in plans if _as_answer(failed, plan, can))
    plan = next(plans, None)
    answer = _as_answer(failed, plan, can) if plan else {}
    # Batches go before the context, and what they take is known only once it is measured.
    is_open = not answer or (LENGTH in answer and has_large_batches(failed))
    if is_open and MEASURE in can and _may_measure(launch, failed):
        return launch, [Answer({MEASURE: 1})]
    if plan is None or not answer:
        return launch, []
    if LENGTH in answer and report.place == channel.EARLY_CACHE:
        # The true length is known only after the warm-up, where the whole one is tried again.
        return launch, [Answer({LENGTH: int(failed.longest_context or 0)})]
    if _has_given_up_before(launch, failed):
        return launch, []
    return _take(launch, failed, plan, answer)


def _applicable(launch: Launch, report: Reported) -> set[str]:
    """What the plugin offers, and is safe for this line."""
    situation, can = launch.situation.as_run(launch.plan), set(report.can)
    # A lesson of earlier deaths is forgotten before any cut.
    if not situation.is_mended_at_the_cache or launch.has_learned_less_cache:
        return set()
    if len(launch.told.workers) != situation.request.workers:
        can -= {FRACTION, MEASURE}
        # The engine's own memory hides a neighbour that has left, which only a retry would see.
        if UTILIZATION in launch.plan.flags and not situation.cache_is_fixed:
            return set()
    server_learns = situation.engine.shares_fitted_length or report.figures.get("server_asks")
    if not server_learns or situation.request.options.attempts == 1:
        can.discard(LENGTH)
    return can


def _as_answer(failed: FailedAttempt, plan: Plan, can: set[str]) -> dict[str, float]:
    """What the engine has to do to run as `plan`. It is empty if that takes a new start."""
    names = {UTILIZATION: FRACTION, MAX_MODEL_LEN: LENGTH}
    changed = dict(plan.flags.items() - failed.plan.flags.items())
    if not plan.runs_like(replace(failed.plan, flags=plan.flags)):
        return {}
    if not all(names.get(flag) in can for flag in changed):
        return {}
    return {names[flag]: value for flag, value in changed.items() if not isinstance(value, str)}


def _may_measure(launch: Launch, failed: FailedAttempt) -> bool:
    """Only a retry can have other batches."""
    may_retry = launch.attempts_left > 0 and not launch.situation.one_of_several_nodes
    return may_retry and may_measure(failed)


def _has_given_up_before(launch: Launch, failed: FailedAttempt) -> bool:
    """After this very failure, which then ends this launch and saves a crash loop its load."""
    ahead = launch.failures_ahead
    return len(ahead) > 1 and ahead[0].cause == failed.failure.cause


def _take(
    launch: Launch, failed: FailedAttempt, plan: Plan, answer: dict[str, float]
) -> Transition:
    before, failure = launch.plan, failed.failure
    plan = replace(plan, history=(*before.history, (before, failure)))
    launch = replace(launch, plan=plan, steps=(*launch.steps, Step(failure)), was_fitted=True)
    # The context is reported once the server has it.
    return launch, [*but_context(plan.changes_since(before)), Answer(answer)]

"""Mends a running start, and sees that its clients are offered the context that came of that.

The plugin gets the remedy that a retry would, if the engine can take it. An empty answer lets
vLLM's error stand, and the ordinary retry follows with the same figures.
"""

from dataclasses import replace

from vllm_up._hook.vllm_up_plugin import channel
from vllm_up._hook.vllm_up_plugin.channel import FRACTION, LENGTH, MEASURE, WAIT_S
from vllm_up._logs.causes import RULES
from vllm_up._logs.diagnose import diagnose
from vllm_up._logs.events import Reported
from vllm_up._logs.reader import read_on
from vllm_up._logs.scan import Scanner
from vllm_up._memory.budget import GPU_NOISE_BYTES
from vllm_up._policy.actions import Answer
from vllm_up._policy.decide import as_failed, decide, is_mend, remedies_for
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.recall import is_of_memory
from vllm_up._policy.remedies.solved import has_large_batches, may_measure
from vllm_up._policy.state import Figures, Launch, Transition, report_changes
from vllm_up._request.grammar import MAX_MODEL_LEN, UTILIZATION
from vllm_up._situation import Cause, Detail, Failure, Plan
from vllm_up._situation.causes import GPU_OUT_OF_MEMORY
from vllm_up._situation.failure import Incident
from vllm_up._units import GIB

# An old server that has closed its port needs a few seconds to let go of the GPU. So free memory
# has to be steady for this many looks, and is waited for while it grows.
_LOOK_AGAIN_S, _STEADY_LOOKS, _MOST_LOOKS = 1.0, 3, 30
_OF_THE_CACHE = (Cause.KV_TOO_SMALL, Cause.NO_KV_MEMORY)
_ANSWER_FOR = {UTILIZATION: FRACTION, MAX_MODEL_LEN: LENGTH}


def answer_report(launch: Launch, report: Reported) -> Transition:
    if report.place in (channel.NOTE, channel.CHECK, channel.TRIAL):
        launch = replace(launch, told=launch.told.adding(report.pid, report.figures))
    if report.place == channel.NOTE:
        return launch, []
    if report.place == channel.SERVER:
        return launch, [Answer({LENGTH: launch.held_tokens})] if launch.held_tokens else []
    failed = as_failed(
        launch.situation, launch.plan, _failure(launch, report), launch.course.answered
    )
    if report.place == channel.TRIAL:
        is_wanted = failed.failure.cause in GPU_OUT_OF_MEMORY and _may_measure(launch, failed)
        return launch, [Answer({MEASURE: 1})] if is_wanted else []
    if report.place == channel.CHECK:
        return _at_check(launch, report, failed)
    if failed.failure.cause not in _OF_THE_CACHE:
        return launch, []
    if failed.shows(Detail.FITTED):
        return _mend(launch, failed, _applicable(launch, report) & {FRACTION})
    return _at_cache(launch, report, failed)


def _failure(launch: Launch, report: Reported) -> Failure:
    summary = launch.summary
    summary = replace(summary, figures={**summary.figures, **report.figures})
    if report.error:
        hits = Scanner(RULES, live=True).feed(f"{report.error}\n".encode())
        failure = diagnose(read_on(replace(summary, matches=()), hits), None)
    else:
        failure = _shortened(summary.figures)
    # A cache that is sized for good counts as sized after the graphs, in eager mode too.
    details = (
        {Detail.IN_PLACE}
        if report.place == channel.EARLY_CACHE
        else {Detail.IN_PLACE, Detail.CAPTURED}
    )
    failure = replace(failure, details=failure.details | details)
    return failure.quoted(launch.situation.request.secrets)


def _shortened(figures: Figures) -> Failure:
    evidence = ("vLLM shortened the context",)
    return Failure(Cause.KV_TOO_SMALL, evidence, figures, frozenset([Detail.FITTED]))


def _at_check(launch: Launch, report: Reported, failed: FailedAttempt) -> Transition:
    if failed.failure.cause != Cause.FREE_MEMORY:
        return launch, []
    free, ran = report.figures["start_free_gib"] * GIB, report.figures["utilization"]
    looks = (*launch.told.looks.get(report.pid, ()), free)
    is_steady = len(looks) >= _STEADY_LOOKS and free <= looks[-_STEADY_LOOKS] + GPU_NOISE_BYTES
    if WAIT_S in report.can and not is_steady and len(looks) < _MOST_LOOKS:
        launch = replace(
            launch, told=replace(launch.told, looks={**launch.told.looks, report.pid: looks})
        )
        return launch, [Answer({WAIT_S: _LOOK_AGAIN_S})]
    if launch.gave_up_after(failed.failure) or not launch.situation.request.may_change(UTILIZATION):
        return launch, []
    mended, actions = _mend(launch, failed, {FRACTION})
    if actions:
        return mended, actions
    # Another rank's cap serves this one too.
    is_enough = (
        failed.fraction < ran and failed.fraction * report.figures["device_gib"] * GIB <= free
    )
    return launch, [Answer({FRACTION: failed.fraction})] if is_enough else []


def _at_cache(launch: Launch, report: Reported, failed: FailedAttempt) -> Transition:
    can = _applicable(launch, report)
    if not can:
        return launch, []
    plans = remedies_for(failed)
    if not launch.attempts_left:
        plans = (plan for plan in plans if is_mend(launch.plan, plan))
    answer = _as_answer(launch.plan, next(plans, launch.plan), can)
    # Batches go before the context, and what they take is known only once it is measured.
    is_open = not answer or (LENGTH in answer and has_large_batches(failed))
    if is_open and MEASURE in can and _may_measure(launch, failed):
        return launch, [Answer({MEASURE: 1})]
    if not answer:
        return launch, []
    if LENGTH in answer and report.place == channel.EARLY_CACHE:
        # The true length is known only after the warm-up, where the whole one is tried again.
        return launch, [Answer({LENGTH: int(failed.longest_context or 0)})]
    if launch.gave_up_after(failed.failure):
        return launch, []
    return _mend(launch, failed, can)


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


def _as_answer(old: Plan, new: Plan, can: set[str]) -> dict[str, float]:
    """What the engine has to do to run as `new`. It is empty if that takes a new start."""
    if not is_mend(old, new):
        return {}
    changed = new.flags.items() - old.flags.items()
    answer = {_ANSWER_FOR[flag]: value for flag, value in changed if not isinstance(value, str)}
    return answer if answer.keys() <= can else {}


def _may_measure(launch: Launch, failed: FailedAttempt) -> bool:
    """Only a retry can have other batches."""
    may_retry = launch.attempts_left > 0 and not launch.situation.one_of_several_nodes
    return may_retry and may_measure(failed)


def _mend(launch: Launch, failed: FailedAttempt, can: set[str]) -> Transition:
    """Adds the failure to the history, if the engine can take the plan that follows."""
    mended = launch.with_history((*launch.history, Incident(failed.failure, launch.seen())))
    if not (answer := _as_answer(launch.plan, mended.plan, can)):
        return launch, []
    # The context is reported once the server has it.
    mended, changes = report_changes(mended, with_context=False)
    return mended, [*changes, Answer(answer)]


def shortened_by_cap(launch: Launch) -> Failure | None:
    """The failure of the line's own `auto` under the first cap, if only a retry can lift that.

    The cap rests on a reading from before the start, and keeps a reserve that may cost no context.
    """
    situation, figures = launch.situation, launch.log.figures
    if not (situation.unified and situation.asks_for_auto) or launch.told.by_process:
        return None
    # An extensible cache is fitted twice, and its size is logged after the second time.
    is_final = "fitted_len" in figures and "kv_tokens" in figures
    if not is_final or any(is_of_memory(each.failure) for each in launch.history):
        return None
    failure = _shortened({**figures, "estimated_max_len": figures["fitted_len"]})
    failed = as_failed(situation, launch.plan, failure, launch.course.answered)
    # The driver may keep the weights of an attempt that is ended, and they have to fit once more.
    if 2 * (failed.figure_bytes("weights_gib") or 0) > failed.fraction * (failed.total_bytes or 0):
        return None
    # Where vLLM may refuse the higher fraction, an attempt has to be left for going back.
    needed = 2 if failed.situation.regime.checks else 1
    return failure if launch.attempts_left >= needed and next(remedies_for(failed), None) else None


def offered_too_much(launch: Launch, offered_tokens: float | None) -> Failure | None:
    """The failure of a server that offers more context than its engine holds, if a retry mends it.

    A prompt between the two is accepted and never scheduled, and all others wait behind it.
    """
    situation, held = launch.situation, launch.held_tokens
    if not (held and offered_tokens and offered_tokens > held):
        return None
    evidence = f"the engine holds {held} tokens, and the API server offers {offered_tokens:.0f}"
    figures = {**launch.log.figures, "max_model_len": offered_tokens, "fitted_len": held}
    failure = Failure(Cause.CONTEXT_MISMATCH, (evidence,), figures, phase=launch.log.phase)
    incident = Incident(failure, attempts_left=launch.attempts_left)
    decision = decide(situation, launch.plan, incident, launch.course.answered)
    return failure if isinstance(decision, Plan) else None


def mismatch_warning(launch: Launch, offered_tokens: int | None) -> str | None:
    held = launch.held_tokens
    if not (held and offered_tokens) or offered_tokens == held:
        return None
    if offered_tokens < held:
        return f"vLLM gives its clients a context of {offered_tokens} tokens, not {held}"
    return (
        f"vLLM offers its clients {offered_tokens} tokens, but its engine holds {held}: a longer "
        f"prompt hangs, and all others behind it; pass --max-model-len={held}"
    )

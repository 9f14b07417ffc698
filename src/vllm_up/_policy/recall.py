"""What a launch remembers of its history, and what a later one takes up of that.

Every loss lapses: a failure is used again only while its cause can be seen to hold, and for at most
a week. What is remembered is never the plan, which the same rules make again. So a file on a shared
volume can do no more than vLLM's log could: it cannot name a flag, or cross a limit of the user's.
"""

import math
from dataclasses import replace

from vllm_up._memory.budget import graph_bytes, has_neighbours, noise_bytes, pools, read_budget
from vllm_up._policy.actions import Began
from vllm_up._policy.failed import CONTEXT_BYTES, JITTER_BYTES, FailedAttempt, Tried
from vllm_up._policy.replay import Course, replay
from vllm_up._policy.responses import RESPONSES, Same
from vllm_up._policy.shortcuts import is_cleared
from vllm_up._request.grammar import (
    BATCHED_TOKENS,
    ENFORCE_EAGER,
    GRAPH_SIZES,
    MAX_GRAPH_SIZE,
    MAX_NUM_SEQS,
    UTILIZATION,
)
from vllm_up._request.levers import LEVER_OF
from vllm_up._situation import Cause, Detail, Failure, Plan, Situation
from vllm_up._situation.failure import History, Incident, Memory, Outcome, Record, Seen
from vllm_up._units import GIB, MIB

LAPSE_S = 7 * 24 * 3600
# Ranks also stand still for a volume that hangs or a process that is paused. A wrong guess slows
# every request, whereas finding a broken path again costs one timeout.
STALL_LAPSE_S = 3600
# For this long a launch that gave up need not repeat all its attempts.
HOPELESS_FOR_S = 600
_SAME_FREE_SHARE = 0.05
# A server that runs with these does not show what it could do without them.
_UNPROVABLE_CUTS = (BATCHED_TOKENS, MAX_NUM_SEQS, MAX_GRAPH_SIZE, GRAPH_SIZES, ENFORCE_EAGER)
# A fraction loses no more than the memory that has come free. These can lose far more.
_CUTS = LEVER_OF.keys() - {UTILIZATION}


def is_of_memory(failure: Failure) -> bool:
    return RESPONSES[failure.cause].remembered_while is Same.MEMORY


def is_shortage(incident: Incident) -> bool:
    """Whether a start lacked memory."""
    return is_of_memory(incident.failure) and not incident.is_death


def is_of_fixed_cache(situation: Situation, failure: Failure) -> bool:
    """Whether it is the same however much is free."""
    return situation.cache_is_fixed and failure.cause == Cause.KV_TOO_SMALL


def shows_visitor(situation: Situation, failure: Failure) -> bool:
    """Whether, by torch's error, other processes held more than they did before the start."""
    before = max((pool.total_bytes - pool.spare_bytes for pool in pools(situation)), default=None)
    others = failure.figures.get("others_gib", 0) * GIB
    # vLLM's own processes have a CUDA context each on a GPU that is not theirs.
    ours = (1 + situation.request.workers) * CONTEXT_BYTES
    return before is not None and others > before + ours


def worth_remembering(history: History, outcome: Outcome) -> Record:
    ended = [index for index, each in enumerate(history) if each.ended_attempt]
    had_visitor = any(each.had_visitor for each in history if not each.is_death)

    def is_kept(index: int, incident: Incident) -> bool:
        if incident.is_death:
            return not incident.had_visitor
        # What was mended in place since the last failed attempt is mended again, at no cost.
        if index > max(ended, default=-1) or (had_visitor and is_shortage(incident)):
            return False
        if Detail.UNFINISHED in incident.failure.details and outcome is Outcome.WORKED:
            return False
        return _can_be_seen(incident.failure) and not is_cleared(incident, history)

    kept = [each for index, each in enumerate(history) if is_kept(index, each)]
    if outcome is Outcome.HOPELESS and history[-1] not in kept:
        # Neither may what was tried in vain be taken for what worked.
        return Record(tuple(each for each in kept if each.is_death or each.is_remembered))
    return Record(tuple(kept), outcome)


def recall(situation: Situation, began: Began, now: Seen) -> History:
    """The failures of the record that still hold."""
    history = tuple(replace(each, is_remembered=True) for each in began.record.history)
    if began.record.outcome is Outcome.HOPELESS:
        history = _mark_in_vain(history, situation.request.options.attempts)
    lapsed = [
        each
        for each in history
        if _is_too_old(each, history, now) or not _holds(each, situation, began, now)
    ]
    held = tuple(each for each in without_in_vain(history) if each not in lapsed)
    lapsed += _eased(situation, began, held)
    # Each of these failures met the plan that the one before it had led to.
    if any(map(is_shortage, lapsed)):
        lapsed += (each for each in history if is_of_memory(each.failure))
    # No remedy of a launch that gave up is known to have helped.
    if any(each.was_in_vain for each in lapsed):
        lapsed += (each for each in history if not each.is_death)
    kept = [each for each in history if each not in lapsed]
    # Only the figures of a lack of memory need the old reading. Else the cap goes by today's.
    needs_old = any(is_of_memory(each.failure) for each in kept)
    return tuple(
        each if needs_old and _same_memory(situation, each) else _seen_with(each, now.memory)
        for each in kept
    )


def may_outlast_cause(situation: Situation, plan: Plan) -> bool:
    """Whether this plan cuts batches or graphs for a neighbour that could leave unnoticed.

    A vLLM that does not check for free memory at first can use what comes free while it loads.
    """
    is_shared = any(
        it.spare_bytes < it.total_bytes * (1 - _SAME_FREE_SHARE) for it in pools(situation)
    )
    is_cut = not plan.flags.keys().isdisjoint(_UNPROVABLE_CUTS)
    return is_shared and is_cut and not (situation.regime.checks or situation.is_capped_first)


def without_in_vain(history: History) -> History:
    """The failures that count for the plan, unlike those of a launch that gave up."""
    return tuple(each for each in history if not each.was_in_vain)


def without_shortages(situation: Situation, history: History, memory: Memory) -> History:
    """What is left of a history once more memory is free."""
    return tuple(
        _seen_with(each, memory)
        for each in without_in_vain(history)
        if not is_of_memory(each.failure) or is_of_fixed_cache(situation, each.failure)
    )


def _seen_with(incident: Incident, memory: Memory) -> Incident:
    seen = replace(incident.seen, memory=memory)
    return replace(incident, seen=seen, had_visitor=False, lost_bytes=0)


def _mark_in_vain(history: History, attempts: int) -> History:
    """Marks the failure that ended a launch, and after a shortage all cuts that led up to it.

    If the shortage has ended unseen, cuts that never helped must not be what is served.
    """
    deaths = [each for each in history if each.is_death]
    if not (starts := [each for each in history if not each.is_death]):
        return history
    left = max(0, attempts - sum(each.ended_attempt for each in starts))
    starts[-1] = replace(starts[-1], attempts_left=left)
    first = len(starts) - 1
    if is_shortage(starts[-1]):
        first = next(index for index, each in enumerate(starts) if is_shortage(each))
    return (*starts[:first], *deaths, *(replace(it, was_in_vain=True) for it in starts[first:]))


def _can_be_seen(failure: Failure) -> bool:
    """Whether a later launch can tell that it still holds.

    NCCL's vague errors may be anything, and others may have taken the threads. Only vLLM knows
    why it asks for a switch.
    """
    is_vague = failure.named_switch or failure.details & {Detail.NCCL_VAGUE, Detail.THREADS}
    return RESPONSES[failure.cause].remembered_while is not None and not is_vague


def _is_too_old(incident: Incident, history: History, now: Seen) -> bool:
    """A time in the future says that a clock is wrong, and so nothing of an age."""
    if not incident.was_in_vain:
        lapse_s = STALL_LAPSE_S if Detail.HANG in incident.failure.details else LAPSE_S
        return not 0 <= now.time - incident.seen.time <= lapse_s
    gave_up = history[-1].seen
    return gave_up.place != now.place or not 0 <= now.time - gave_up.time < HOPELESS_FOR_S


def _holds(incident: Incident, situation: Situation, began: Began, now: Seen) -> bool:
    then, failure = incident.seen, incident.failure
    same_model = None in (then.model, now.model) or then.model == now.model
    if incident.is_death:
        return same_model and (not is_of_memory(failure) or _same_memory(situation, incident))
    match RESPONSES[failure.cause].remembered_while if _can_be_seen(failure) else None:
        case Same.LINE:
            return True
        case Same.MEMORY if situation.on_cpu and is_of_fixed_cache(situation, failure):
            return same_model
        case Same.MEMORY:
            return same_model and _same_memory(situation, incident) and _sees_change(situation)
        case Same.BOOT:
            return then.place == now.place
        case Same.SHM if then.shm_free_bytes is not None and now.shm_free_bytes is not None:
            return now.shm_free_bytes <= then.shm_free_bytes + MIB
        case Same.MODEL_FOLDER:
            return began.model_is_folder and same_model
    return False


def _eased(situation: Situation, began: Began, history: History) -> list[Incident]:
    """The shortages, if the little more that is free now could spare the cuts that they led to."""
    shortages = list(filter(is_shortage, history))
    gains = (
        pool.spare_bytes - then
        for each in shortages
        for pool, (_free, then) in zip(pools(situation), each.seen.memory, strict=False)
    )
    if (gain := max(gains, default=0)) <= JITTER_BYTES:
        return []
    course = replay(situation, began.checkpoint, history)
    return shortages if could_decide_cuts(situation, course, gain) else []


def could_decide_cuts(situation: Situation, course: Course, size_bytes: float) -> bool:
    """Whether the plan has cuts that it might do without, given this much more memory.

    That may be far less than readings vary by, since a line can fail for lack of a few MiB. Less
    than vLLM's own profile varies by decides nothing.
    """
    if size_bytes <= JITTER_BYTES or _CUTS.isdisjoint(course.plan.flags):
        return False
    shortages = (each for each in course.tried if is_shortage(each.incident))
    return all(_known_lack_bytes(situation, each) <= size_bytes for each in shortages)


def _known_lack_bytes(situation: Situation, tried: Tried) -> float:
    """The least that the cache would have lacked at the highest fraction, or 0 if unknown."""
    if is_of_fixed_cache(situation, tried.failure):
        return math.inf
    then = replace(situation, earlier_memory=tried.incident.seen.memory)
    failed = FailedAttempt(then.as_run(tried.plan), tried.plan, tried.failure)
    if not (budget := failed.budget) or not RESPONSES[tried.failure.cause].wants_cache:
        return 0
    lack = failed.shortfall_bytes() or -(failed.cache_bytes or 0)
    unused = max(0, max(budget.bare_ceiling, budget.as_asked) - failed.fraction)
    return max(0, lack - unused * budget.tightest.total_bytes)


def _sees_change(situation: Situation) -> bool:
    """Whether a neighbour that leaves in time for plain vLLM would be noticed, and acted on."""
    if not has_neighbours(situation):
        return True
    is_shown = situation.request.logs_progress or situation.may_be_mended
    return is_shown and situation.request.options.attempts > 1


def _same_memory(situation: Situation, incident: Incident) -> bool:
    """A little less may be free, but no more: that could be all that the line had lacked."""
    now, failure = pools(situation), incident.failure
    # Early files of deaths do not have it.
    if incident.is_death and not incident.seen.memory:
        return True
    if len(now) != len(incident.seen.memory):
        return False
    # Where vLLM saw far less than we had, a neighbour had come, and the plan is for living with it.
    seen_gib = failure.figures.get("free_gib") if failure.cause == Cause.FREE_MEMORY else None
    if seen_gib and (budget := read_budget(situation)):
        own_bytes = max(GIB, budget.allowance_bytes - graph_bytes(situation))
        if min(pool.free_bytes for pool in now) > seen_gib * GIB + own_bytes:
            return False
    return all(
        then * (1 - _SAME_FREE_SHARE) <= pool.spare_bytes <= then + noise_bytes(situation, pool)
        for pool, (_free, then) in zip(now, incident.seen.memory, strict=True)
    )

"""Whether a cut was only for a neighbour, by a running engine or by the memory after a failure."""

import math
from collections.abc import Mapping
from dataclasses import replace

from vllm_up._machine.readings import Machine
from vllm_up._memory import defaults
from vllm_up._memory.budget import pools
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.lost import has_less_free
from vllm_up._policy.recall import could_decide_cuts, is_shortage
from vllm_up._policy.replay import Course
from vllm_up._policy.responses import RESPONSES
from vllm_up._request.grammar import BATCHED_TOKENS, MAX_MODEL_LEN, MAX_NUM_SEQS
from vllm_up._situation import Cause, Failure, Situation

# A cut leaves a cache for 1.01 requests, and a little more once margins are spent.
_SPARE_REQUESTS = 1.15
_OF_BATCHES = (Cause.OOM_PROFILE, Cause.NO_KV_MEMORY, Cause.KV_TOO_SMALL)


def is_disproved(situation: Situation, course: Course, figures: Mapping[str, float]) -> bool:
    """`figures` are those of the attempt that runs on the course's plan."""
    running = FailedAttempt(
        situation.as_run(course.plan), course.plan, Failure(Cause.OTHER, (), figures)
    )
    return _context_would_fit(running, course) or _batches_would_fit(running, course)


def shows_others(before: Situation, course: Course, now: Machine) -> bool:
    """Whether the reading after a failed attempt shows that others took memory meanwhile.

    Less than readings vary by counts too, if the cache lacked no more and something was cut for
    that. A launch that ran out of memory keeps its lesson, since repeating that can hurt the host.
    """
    if before.on_cpu:
        return False
    if has_less_free(before, now):
        return True
    shortages = [each.failure for each in course.tried if is_shortage(each.incident)]
    if not (shortages and all(RESPONSES[each.cause].wants_cache for each in shortages)):
        return False
    pairs = zip(pools(before), pools(replace(before, machine=now)), strict=False)
    less = max((old.spare_bytes - new.spare_bytes for old, new in pairs), default=0)
    return could_decide_cuts(before, course, less)


def _context_would_fit(running: FailedAttempt, course: Course) -> bool:
    """The context was cut to fit the cache, and this one holds all of it, or far more."""
    length = course.plan.flags.get(MAX_MODEL_LEN)
    cuts = [each for each in course.tried if each.failure.cause == Cause.KV_TOO_SMALL]
    if not isinstance(length, int) or not cuts:
        return False
    whole = replace(running, plan=cuts[0].plan, failure=cuts[0].failure).context or math.inf
    return (running.requests_cached or 0) >= min(_SPARE_REQUESTS, whole / length)


def _batches_would_fit(running: FailedAttempt, course: Course) -> bool:
    """The cache would hold its request even if all beside it and the weights grew with a batch."""
    defaults_of = dict(
        zip((BATCHED_TOKENS, MAX_NUM_SEQS), defaults.batch(running.situation), strict=True)
    )
    growth = [
        (running.situation.request.count(flag) or default) / int(course.plan.flags[flag])
        for flag, default in defaults_of.items()
        if flag in course.plan.flags
    ]
    weights, cache = running.figure_bytes("weights_gib"), running.cache_bytes
    total, requests = running.total_bytes, running.requests_cached
    is_for_batches = all(
        each.failure.cause in _OF_BATCHES for each in course.tried if is_shortage(each.incident)
    )
    if not (growth and is_for_batches and weights and cache and total and requests):
        return False
    if running.situation.cache_is_fixed or running.situation.uses_v0:
        return False
    beside = running.fraction * total - weights - cache
    return beside > 0 and cache - beside * (max(growth) - 1) >= _SPARE_REQUESTS * cache / requests

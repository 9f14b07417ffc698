"""Whether a running engine shows that a cut was not needed, as after a neighbour that has gone."""

import math
from collections.abc import Mapping
from dataclasses import replace

from vllm_up._memory import defaults
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.recall import is_shortage
from vllm_up._policy.replay import Course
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

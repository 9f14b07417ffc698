"""The memory that a server would hold once it is up, with or without `--up-requests`. Pure."""

from dataclasses import dataclass

from vllm_up._memory.forecast.forecast import Forecast, forecast
from vllm_up._memory.forecast.room import outside_bytes
from vllm_up._situation import Plan, Situation


@dataclass(frozen=True)
class Holding:
    # On the fullest GPU, with the CUDA context.
    total_bytes: int
    # On each GPU.
    cache_bytes: tuple[int, ...]
    # Of the context that is served.
    requests: int | None
    # Whether `--up-requests` decides the cache's size.
    is_limited: bool


def holding(situation: Situation, plan: Plan, found: Forecast) -> Holding | None:
    """None where it is not known, or no server would come up."""
    if not found.max_context or found.oversized:
        return None
    # The fraction is raised only for a context that does not fit otherwise.
    first = forecast(
        situation, plan, found.need, min(situation.fraction(plan), found.fraction or 1)
    )
    served = first if first.fits else found
    wanted = None if situation.cache_is_fixed else situation.request.options.requests
    is_limited = bool(wanted and served.fits and (served.requests or 0) >= wanted)
    caches = [load.cache_room_bytes or 0 for load in served.loads]
    if wanted and is_limited:
        caches = [wanted * (load.kv_bytes or 0) for load in served.loads]
    fullest = max(
        (load.weights_bytes or 0) + (load.overhead_bytes or 0) + cache
        for load, cache in zip(served.loads, caches, strict=True)
    )
    outside = 0 if situation.on_cpu else outside_bytes(situation)
    requests = wanted if is_limited else served.requests
    return Holding(fullest + outside, tuple(caches), requests, is_limited)


def requests_note(situation: Situation, found: Forecast, held: Holding | None) -> str | None:
    """Why `--up-requests` would change nothing, if it is given and would not."""
    wanted = situation.request.options.requests
    if wanted and situation.cache_is_fixed:
        return "--up-requests does not apply, since the line gives the cache's size"
    if not wanted or held is None or held.is_limited or not found.need.keeps_cache:
        return None
    room = held.requests if found.fits else 0
    return (
        f"--up-requests asks for {wanted} of the full context, and there is room for {room}, so "
        "the server would run as it does without that option, with a warning"
    )

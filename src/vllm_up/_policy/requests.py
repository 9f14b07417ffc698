"""`--up-requests`: a ceiling on the cache, which the plugin applies, or else a second start."""

from collections.abc import Iterator, Mapping

from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.remedies.cache import SPARE_REQUESTS, keep_to_requests
from vllm_up._situation import Cause, Change, Failure, Plan, Situation

SETTING = "cached requests"


def spare_cache(situation: Situation, plan: Plan, figures: Mapping[str, float]) -> Failure | None:
    """The reason to start again, where the log shows spare cache that no plugin will leave out."""
    wanted = situation.cached_requests
    if not wanted or situation.may_be_mended or situation.one_of_several_nodes:
        return None
    evidence = f"--up-requests is {wanted}, and this vLLM cannot resize its cache as it starts"
    failure = Failure(Cause.SPARE_CACHE, (evidence,), figures, phase="cache")
    failed = FailedAttempt(situation, plan, failure)
    return failure if keep_to_requests(failed) else None


def with_kept_requests(plan: Plan, figures: Mapping[str, float]) -> Plan:
    """The plan, with a note of what the plugin has left out."""
    possible, kept = figures.get("possible_requests", 0), figures.get("kept_requests", 0)
    reason = "--up-requests leaves the rest of the memory to others"
    return plan.noting(Change(SETTING, round(possible, 1), round(kept, 1), reason))


def requests_warnings(
    situation: Situation, plan: Plan, figures: Mapping[str, float]
) -> Iterator[str]:
    """Says so where a server that is ready has not got the cache that was asked for."""
    if not (wanted := situation.request.options.requests):
        return
    if situation.cache_is_fixed:
        yield "--up-requests is not applied, because the cache's size is given"
        return
    logged = FailedAttempt(situation, plan, Failure(Cause.OTHER, (), figures)).requests_cached
    if not (held := figures.get("kept_requests") or logged):
        yield "--up-requests is not applied, because vLLM did not say what its cache holds"
    elif round(held, 1) < wanted:
        yield f"--up-requests is {wanted}, but memory leaves room for only {held:.1f}"
    # The block that the scheduler holds back can be a large share of a tiny cache.
    elif held > max(wanted * SPARE_REQUESTS, wanted + 0.5):
        how = "lower --max-num-seqs" if "kept_requests" in figures else "give --up-memory"
        yield f"--up-requests is {wanted}, but the cache holds {held:.1f}; {how} to take less"

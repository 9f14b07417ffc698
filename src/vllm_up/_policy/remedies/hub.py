"""Remedies for a Hub that does not answer, or that refuses a token."""

from dataclasses import replace

from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.remedies.host import try_again
from vllm_up._request.secrets import MASK
from vllm_up._situation import Change, Detail, Plan

_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


def drop_bad_token(failed: FailedAttempt) -> Plan | None:
    """No token, if it has expired: a public model needs none."""
    request = failed.situation.request
    if not failed.shows(Detail.EXPIRED) or request.has("--hf-token"):
        return None
    reason = "the Hub refuses the token, and a public model needs none"
    # That covers a token in a file. Some releases of vLLM read the variables themselves.
    if (plan := failed.with_default("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", reason)) is None:
        return None
    given = [name for name in _TOKENS if name in request.env]
    plan = plan.noting(*(Change(name, MASK, None, reason) for name in given))
    return replace(plan, dropped=plan.dropped.union(given))


def download_without_xet(failed: FailedAttempt) -> Plan | None:
    """`HF_HUB_DISABLE_XET=1`, if Xet's store failed."""
    reason = "Xet's store has failed, and the Hub serves the same files without it"
    return (
        failed.with_default("HF_HUB_DISABLE_XET", "1", reason) if failed.shows(Detail.XET) else None
    )


def ask_the_hub_again(failed: FailedAttempt) -> Plan | None:
    """After a 5xx or a 429, the same command in 5, 10 and 20 s."""
    return try_again(failed) if failed.shows(Detail.BUSY, Detail.XET) else None


def go_offline(failed: FailedAttempt) -> Plan | None:
    """`HF_HUB_OFFLINE=1`, if the model is whole in the cache, or in ModelScope's."""
    reason = "the Hub does not answer, and the model is whole in the cache"
    return (
        failed.with_default("HF_HUB_OFFLINE", "1", reason) if failed.shows(Detail.CACHED) else None
    )

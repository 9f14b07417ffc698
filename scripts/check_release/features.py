"""What the watchdog counts on in a release."""

from vllm_up._engine import features

from .subject import Findings, Subject, unless


def check_features(subject: Subject) -> Findings:
    wheel, has = subject.wheel, subject.engine.has
    route = wheel.paths(r"entrypoints/.*", '"/health_generate"')
    assumed = has(features.ENGINE_HEALTH_ROUTE)
    yield unless(assumed == bool(route), f"it has {'no' if assumed else 'a'} /health_generate")
    if assumed:
        says = "does not implement probe_forward" in wheel.text("v1/worker/worker_base.py")
        yield unless(says, "a worker without a dummy step now says so in other words")
    shares = has(features.SHARES_FITTED_LENGTH)
    yield unless(
        subject.engine.shares_fitted_length == shares,
        f"the API server {'no longer' if shares else 'now'} learns of a fitted length",
    )

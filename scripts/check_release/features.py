"""What the watchdog and the plugins count on in a release."""

from vllm_up._engine import features
from vllm_up._hook import vllm_up_fit as fit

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
    if shares:
        core = wheel.text("v1/engine/core.py")
        for names in (fit.FUNCTIONS, ["update_max_model_len"], ["load_general_plugins"]):
            found = any(name in core for name in names)
            yield unless(found, f"the engine core no longer calls {' or '.join(names)}")
    if has(features.PLUGINS_BEFORE_CONFIG):
        loads = "load_general_plugins" in wheel.text("engine/arg_utils.py")
        yield unless(loads, "plugins are no longer loaded with the engine's arguments")

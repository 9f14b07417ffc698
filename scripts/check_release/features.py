"""Checks the launcher's table of releases: switches, features, and how a build is dated."""

from vllm_up._engine import features
from vllm_up._engine.features import Releases
from vllm_up._engine.flags import flags_of, recorded_releases
from vllm_up._engine.release import describe_engine
from vllm_up._logs.components import COMPONENTS
from vllm_up._request import grammar

from .parser import read_flags
from .subject import Findings, Subject, show, unless

# Where each setting's values are known.
_BACKENDS = r"platforms/(?:cuda|interface)\.py|(?:v1/)?attention/backends/registry\.py"
_KNOWN_IN = {
    grammar.ATTENTION: _BACKENDS,
    "VLLM_ATTENTION_BACKEND": _BACKENDS,
    grammar.ENCODER_ATTENTION: _BACKENDS,
    grammar.LINEAR_BACKEND: r"config/kernel\.py",
    grammar.MOE_BACKEND: r"config/kernel\.py",
    grammar.COMPILATION: r"config/compilation\.py",
}
_FEATURES = (
    (features.FULL_GRAPHS, r"config/compilation\.py", "FULL_AND_PIECEWISE"),
    (features.REFUSES_GPU_UUIDS, r"platforms/(?:cuda|interface)\.py", "int(physical_device_id)"),
    (features.PAIRS_ENABLE_AND_DISABLE, r"utils/argparse_utils\.py", "EnableDisableAction"),
)
_VENDOR_VERSION = "0.1.dev1"


def check_switches(subject: Subject) -> Findings:
    """Checks the switches of vLLM's optional parts, and the history of its flags."""
    wheel = subject.wheel
    for component in COMPONENTS:
        if (switch := component.switch(subject.engine)) and switch.setting in _KNOWN_IN:
            word = switch.key.rpartition(".")[2] or str(switch.value)
            known = wheel.paths(_KNOWN_IN[switch.setting], word)
            yield unless(known, f"{switch.setting} no longer knows {word}")
    for name, releases in features.OPTIONAL_VARIABLES.items():
        seen, listed = subject.engine.has_variable(name), subject.is_among(releases)
        yield unless(seen == listed, f"{name} is {'here' if seen else 'gone'}, against the table")
    for releases, files, text in _FEATURES:
        if subject.is_among(releases):
            yield unless(wheel.paths(files, text), f"`{text}` is gone")
    if wheel.release in recorded_releases():
        flags = {flag for flag in read_flags(wheel) if flag.startswith("--")}
        new = ", ".join(sorted(flags - flags_of(wheel.release)))
        yield unless(not new, f"the history lacks {new}; run scripts/write-flags")


def check_features(subject: Subject) -> Findings:
    """Checks what the watchdog counts on."""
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


def check_dating(subject: Subject) -> Findings:
    """Checks that a release is told by its files, as a vendor's build must be.

    A date is right if the launcher acts on it as it would on the true number.
    """
    wheel, true = subject.wheel, subject.release
    if wheel.release:
        dated = subject.engine.release
        yield unless(dated == wheel.release, f"under its own number it is dated {show(dated)}")
    vendor = describe_engine(_VENDOR_VERSION, None, wheel.files.get)
    taken = f"as {_VENDOR_VERSION} it is dated {show(vendor.release)}"
    yield unless(vendor.release <= true, f"{taken}, which is too late")
    named = {name: row for name, row in vars(features).items() if isinstance(row, Releases)}
    named |= {f"NCCL {show(nccl)}": row for row, nccl in features.USUAL_NCCL.items()}
    for name, releases in named.items():
        agrees = (vendor.release in releases) == (true in releases)
        yield unless(agrees, f"{taken}, and so differs in {name}")
    same_flags = vendor.optional_flags == subject.engine.optional_flags
    yield unless(same_flags, f"{taken}, and gets other flags")

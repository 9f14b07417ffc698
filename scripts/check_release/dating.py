"""Checks that the launcher tells a release by its files, as it must for a vendor's build."""

from vllm_up._engine import features
from vllm_up._engine.release import describe_engine
from vllm_up._engine.spans import Releases

from .subject import Findings, Subject, show, unless

_VENDOR_VERSION = "0.1.dev1"


def check_dating(subject: Subject) -> Findings:
    """A date is right if the launcher acts on it as it would on the true number."""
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

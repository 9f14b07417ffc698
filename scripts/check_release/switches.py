"""Checks the switches of vLLM's optional parts, and the history of its flags."""

from vllm_up._engine import features
from vllm_up._engine.flags import flags_of, recorded_releases
from vllm_up._logs.components import COMPONENTS
from vllm_up._request import grammar

from .parser import read_flags
from .subject import Findings, Subject, unless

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


def check_switches(subject: Subject) -> Findings:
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

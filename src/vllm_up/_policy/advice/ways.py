"""What all advice shares, and the check that holds each way to the case at hand."""

import re

from vllm_up._engine.features import NEWEST_RELEASE
from vllm_up._engine.flags import is_flag, refused_flags
from vllm_up._engine.release import Engine, describe_engine
from vllm_up._machine.vendors.nvidia import ORIN, THOR
from vllm_up._policy.failed import FailedAttempt
from vllm_up._situation import Detail

# How a way names a setting. One that has no value is a flag that takes none, or is only mentioned.
_ADVISED = r"\b(?:pass|set|by|and) (--[a-z][\w-]*|[A-Z][A-Z0-9_]{3,})(?:=('[^']*'|[\w./-]*\w))?"


def worth_trying(failed: FailedAttempt, advice: str) -> list[str]:
    """The ways that are left: not one that the line has, that was tried, or that vLLM refuses."""
    return [way for way in advice.split("\n") if way and not _is_in_vain(failed, way)]


def _is_in_vain(failed: FailedAttempt, way: str) -> bool:
    # It is about a flag that has to go, whatever takes its place.
    if way.startswith("--"):
        return False
    settings, engine = re.findall(_ADVISED, way), failed.situation.engine
    flags = [name for name, _value in settings if is_flag(name)]
    if not failed.plan.refused.isdisjoint(flags):
        return True
    if engine.is_dated and (refused_flags(flags, engine) or not all(map(engine.has_flag, flags))):
        return True
    if engine.is_dated and not all(engine.has_variable(name) for name, _value in settings):
        return True
    return bool(settings) and all(_was_tried(failed, *setting) for setting in settings)


def _was_tried(failed: FailedAttempt, name: str, value: str) -> bool:
    request, wanted = failed.situation.request, value.strip("'").lower()
    plans = [failed.plan, *(each.plan for each in failed.earlier)]
    added = [plan.settings[name] for plan in plans if name in plan.settings]
    typed = request.typed
    if not wanted:
        return True in added or (name in typed and typed[name] is None)
    given = {**request.env, **typed}.get(name)
    return wanted in (str(each).lower() for each in (given, *added))


def either(ways: list[str]) -> str:
    return "\nor ".join(dict.fromkeys(ways))


def how_to_set(typed: str) -> str:
    return f"{'pass' if typed.startswith('-') else 'set'} {typed}"


def permission(failed: FailedAttempt, name: str) -> str:
    return "" if name in failed.situation.request.options.allow else f" (--up-allow {name})"


def fewer_graphs(failed: FailedAttempt) -> str:
    eager = "pass --enforce-eager, which makes decoding slower"
    if not failed.has_full_graphs:
        return eager
    return f"""pass --compilation-config='{{"cudagraph_mode":"PIECEWISE"}}'\nor {eager}"""


def gpu_tool(failed: FailedAttempt) -> str:
    if (
        failed.shows(Detail.XPU)
        or "xpu" in f"{failed.situation.engine.version}{failed.situation.engine.torch}"
    ):
        return "xpu-smi"
    if failed.shows(Detail.NPU):
        return "npu-smi info"
    if is_jetson(failed):
        return "tegrastats"
    return "rocm-smi" if failed.shows(Detail.ROCM) else failed.situation.vendor.tool


def is_jetson(failed: FailedAttempt) -> bool:
    gpus = [gpu for gpu in failed.situation.gpus if gpu.integrated]
    is_seen = any(gpu.capability in (ORIN, THOR) or gpu.name == "Jetson" for gpu in gpus)
    return is_seen or failed.shows(Detail.TEGRA)


def likely_engine(failed: FailedAttempt) -> Engine:
    """A log that names no release, or only a source build's 0.1.dev, is likely of a recent one."""
    if failed.situation.engine.is_dated:
        return failed.situation.engine
    return describe_engine(".".join(map(str, NEWEST_RELEASE)), None, lambda _name: None)


def this_vllm(failed: FailedAttempt) -> str:
    engine = failed.situation.engine
    is_source = (engine.version or "").startswith("0.1.dev")
    return f"vLLM {engine.version}" if engine.version and not is_source else "your vLLM"

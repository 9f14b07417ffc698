"""Remedies that do without one optional part of vLLM, and keep the graphs and the context."""

import json
from typing import Any

from vllm_up._logs.components import COMPONENT_NAMED, FORCE_MARLIN, Component
from vllm_up._logs.named_switches import listed_switch
from vllm_up._policy.failed import FailedAttempt
from vllm_up._request import grammar
from vllm_up._request.grammar import Value, as_json, nested
from vllm_up._request.request import Request
from vllm_up._situation import Detail, Plan


def take_named_switch(failed: FailedAttempt) -> Plan | None:
    """The [switch that the error names](#switches-that-an-error-names)."""
    typed, request = failed.failure.named_switch or "", failed.situation.request
    if (switch := listed_switch(typed)) is None or (switch.is_kernel and request.keeps("kernels")):
        return None
    setting, _, value = typed.partition("=")
    reason = "vLLM's error asks for it"
    if setting == FORCE_MARLIN and not (
        "other-kernels" in request.options.allow or "marlin" in failed.line.typed.values()
    ):
        return None
    if not setting.startswith("-"):
        return failed.with_default(setting, value, reason)
    if _is_chosen(request, setting):
        return None
    if not value:
        return failed.plan.with_flag(setting, False, True, reason)
    return failed.plan.with_flag(setting, None, int(value) if value.isdigit() else value, reason)


def _is_chosen(request: Request, flag: str) -> bool:
    """Whether the line has this flag, or its opposite."""
    name = flag.removeprefix("--no-").removeprefix("--")
    return not {f"--{name}", f"--no-{name}"}.isdisjoint(request.typed)


def turn_off_component(failed: FailedAttempt) -> Plan | None:
    """Do without [the component](#components) that failed."""
    component = COMPONENT_NAMED.get(failed.failure.component or "")
    if component is None or failed.situation.request.keeps("kernels"):
        return None
    # Once its own switch has been tried, only the wider one's is left.
    kinds = component.with_wider[-1:] if _was_off(failed, component) else component.with_wider
    return next(filter(None, (_without(failed, each) for each in kinds)), None)


def _was_off(failed: FailedAttempt, component: Component) -> bool:
    plans = (failed.plan, *(each.plan for each in failed.earlier))
    return any(each.setting in plan.settings for each in component.switches for plan in plans)


def _without(failed: FailedAttempt, component: Component) -> Plan | None:
    request, switch = failed.situation.request, component.switch(failed.situation.engine)
    if switch is None or component.chosen_by(request):
        return None
    if component.changes_numbers and "other-kernels" not in request.options.allow:
        return None
    reason = f"{component.title} failed, so vLLM does without it"
    if switch.needs:
        failed = failed.with_plan(failed.with_default(switch.needs, "1", reason))
    if switch.key:
        is_chosen = switch.key.rpartition(".")[2] in failed.compilation
        return None if is_chosen else with_compilation(failed, switch.key, switch.value, reason)
    if not switch.setting.startswith("-"):
        return failed.plan.with_variable(switch.setting, str(switch.value), reason)
    if switch.value is False:
        return failed.plan.with_flag(switch.typed, False, True, reason)
    old = failed.plan.flags.get(switch.setting)
    return failed.plan.with_flag(switch.setting, old, switch.value, reason)


def use_piecewise_graphs(failed: FailedAttempt) -> Plan | None:
    """`PIECEWISE` graphs, if a graph failed."""
    if not (failed.shows(Detail.GRAPHS) and failed.has_full_graphs):
        return None
    if failed.situation.request.keeps("graphs"):
        return None
    reason = "a full CUDA graph failed; piecewise ones leave attention out, and are a little slower"
    return with_compilation(failed, "cudagraph_mode", "PIECEWISE", reason)


def use_toolkit_ptxas(failed: FailedAttempt) -> Plan | None:
    """The CUDA toolkit's ptxas, if Triton's own failed."""
    ptxas = failed.situation.machine.ptxas
    if not failed.shows(Detail.PTXAS) or ptxas is None:
        return None
    reason = "Triton's own ptxas may not know this GPU"
    # From 3.6, Triton reads the second on these GPUs.
    both = failed.with_plan(failed.with_default("TRITON_PTXAS_PATH", ptxas, reason))
    return both.with_default("TRITON_PTXAS_BLACKWELL_PATH", ptxas, reason) or both.plan


def with_compilation(failed: FailedAttempt, key: str, value: Value, reason: str) -> Plan | None:
    """The user's own compilation config, with one entry more."""
    request = failed.situation.request
    dotted = [
        use for use in request.uses if use.flag == grammar.COMPILATION and use.key and use.end
    ]
    if dotted:
        # vLLM gathers dotted entries by their spelling, and the last whole overrides the others.
        spelling = request.args[dotted[-1].start].partition(".")[0]
        text = value if isinstance(value, str) else as_json(value)
        return failed.plan.with_flag(f"{spelling}.{key}", None, text, reason)
    old = failed.line.text(grammar.COMPILATION)
    try:
        merged = _merged(json.loads(old or "{}"), nested(key, value))
    except (ValueError, TypeError, RecursionError):
        return None
    return failed.plan.with_flag(grammar.COMPILATION, old, as_json(merged), reason)


def _merged(old: Any, new: Any) -> Any:
    if not isinstance(new, dict):
        return new
    return {**old, **{key: _merged(old.get(key) or {}, value) for key, value in new.items()}}

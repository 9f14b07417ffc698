"""Remedies that do without one optional part of vLLM, and keep the graphs and the context."""

import json
from typing import Any

from vllm_up._logs.components import COMPONENT_NAMED
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.fixes import as_json, nested
from vllm_up._request import grammar
from vllm_up._request.grammar import Value
from vllm_up._situation import Detail, Plan


def turn_off_component(failed: FailedAttempt) -> Plan | None:
    """Do without [the component](#components) that failed."""
    situation, component = failed.situation, COMPONENT_NAMED.get(failed.failure.component or "")
    if component is None or situation.request.keeps("kernels"):
        return None
    switch = component.switch(situation.engine)
    if switch is None or component.chosen_by(situation.request):
        return None
    reason = f"{component.title} failed, so vLLM does without it"
    if switch.key:
        is_chosen = switch.key.rpartition(".")[2] in failed.compilation
        return None if is_chosen else with_compilation(failed, switch.key, switch.value, reason)
    if not switch.setting.startswith("-"):
        return failed.with_default(switch.setting, str(switch.value), reason)
    if switch.value is False:
        return failed.plan.with_flag(f"--no-{switch.setting[2:]}", False, True, reason)
    return failed.plan.with_flag(switch.setting, None, switch.value, reason)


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

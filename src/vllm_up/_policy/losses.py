"""Which changes cost the user something. A harmless variable does not, nor does spare cache."""

from dataclasses import replace

from vllm_up._logs.components import COMPONENTS
from vllm_up._logs.named_switches import NAMED_SWITCHES
from vllm_up._request import grammar
from vllm_up._request.levers import LEVER_OF
from vllm_up._situation import Change, Plan

# What a lever's flags cost. Less of these is the loss, and of the others any value of ours.
_LESS_OF = {"context": "context", "graphs": "graphs", "concurrency": "concurrency"}
_ANY_OF = {
    "fp8-kv": "precision",
    "float16": "precision",
    "text-only": "media",
    "cpu-offload": "speed",
}
_SLOWER_LINKS = (
    grammar.NO_ALL_REDUCE,
    "NCCL_P2P_DISABLE",
    "NCCL_SHM_DISABLE",
    "NCCL_MAX_NCHANNELS",
)


def cost_of(change: Change) -> str | None:
    """What the user loses by it: context, graphs, concurrency, kernels, precision, media, speed."""
    if change.new is None:
        return None
    if lever := LEVER_OF.get(change.setting):
        return _LESS_OF[lever.name] if _is_less(change, lever.name) else _ANY_OF.get(lever.name)
    if change.setting in _SLOWER_LINKS:
        return "speed"
    if grammar.resolve(change.setting) == (grammar.COMPILATION, False):
        drops_graphs = "PIECEWISE" in str(change.new) and "PIECEWISE" not in str(change.old)
        return "graphs" if drops_graphs else "kernels"
    return _cost_of_kernel(change)


def losses(plan: Plan) -> list[Change]:
    """Each setting that costs something, from what the user had to what this plan has."""
    first = {change.setting: change for change in reversed(plan.changes)}
    last = {change.setting: change for change in plan.changes}
    net = (
        replace(change, old=first[setting].old, new=plan.settings.get(setting))
        for setting, change in last.items()
    )
    return [change for change in net if cost_of(change)]


def _is_less(change: Change, lever: str) -> bool:
    old, new = change.old, change.new
    # With `auto`, vLLM may yet find room for the whole context.
    if lever not in _LESS_OF or isinstance(new, str):
        return False
    if isinstance(new, bool):
        return new
    if isinstance(old, int | float) and new is not None:
        return new < old
    # Where an error asks for batched tokens, it asks for more.
    return change.setting != grammar.BATCHED_TOKENS


def _cost_of_kernel(change: Change) -> str | None:
    for component in COMPONENTS:
        for switch in component.switches:
            is_set = (change.setting, str(change.new)) == (switch.setting, str(switch.value))
            if is_set or change.setting == switch.typed:
                return "precision" if component.changes_numbers else "kernels"
    is_named = any(it.is_kernel and it.setting == change.setting for it in NAMED_SWITCHES)
    return "kernels" if is_named else None

"""What the forecast adds to a start: a warning, or room for the weights. It cuts nothing."""

from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._memory.budget import read_budget, round_up
from vllm_up._memory.forecast.forecast import forecast, read_need
from vllm_up._request.grammar import UTILIZATION
from vllm_up._situation import Plan, Situation
from vllm_up._units import show_bytes


def advise(situation: Situation, plan: Plan, checkpoint: Checkpoint) -> tuple[Plan, list[str]]:
    need = read_need(situation, checkpoint)
    found = forecast(situation, plan, need)
    if found.obstacle or not need.keeps_cache:
        return plan, []
    for load in found.loads:
        if load.weights_bytes and load.weights_bytes > load.free_bytes:
            return plan, [
                f"the weights need about {show_bytes(load.weights_bytes)}, and {load.name} has "
                f"{show_bytes(load.free_bytes)} free; starting anyway. `vllm-up plan` with this "
                "line shows what would fit"
            ]
    return _with_room(
        situation, plan, (found.weights_bytes_per_gpu or 0) + (need.overhead_bytes or 0)
    ), []


def _with_room(situation: Situation, plan: Plan, size: int) -> Plan:
    """The guard would take weights that reach into our reserve for a fall towards the floor."""
    budget, capped = read_budget(situation), situation.fraction(plan)
    if budget is None or not situation.unified or UTILIZATION not in plan.flags:
        return plan
    needed = round_up(size / budget.tightest.total_bytes)
    if (fraction := min(needed, budget.ceiling, situation.asked_fraction)) <= capped:
        return plan
    return plan.with_flag(UTILIZATION, capped, fraction, "the weights need a part of the reserve")

"""How low available memory may fall on a machine whose GPU shares it, and what has gone missing."""

from dataclasses import dataclass

from vllm_up._memory.budget import floor_bytes, read_budget, reserve_bytes
from vllm_up._situation.plan import Plan
from vllm_up._situation.situation import Situation
from vllm_up._units import GIB

# The kernel's own tables and the driver take a few percent that /proc/meminfo does not list.
_UNLISTED_SHARE, _LEAST_UNLISTED_BYTES = 0.1, 2 * GIB


@dataclass(frozen=True)
class GuardLimits:
    floor_bytes: int
    # What the plan leaves available. A fall down to here is the plan at work, however steep.
    planned_bytes: float
    # The floor ends a server too, not only a start.
    strict: bool


def memory_limits(situation: Situation, plan: Plan) -> GuardLimits | None:
    ram, budget, floor = situation.machine.ram, read_budget(situation), floor_bytes(situation)
    strict = situation.request.options.floor_bytes is not None
    if not floor or ram is None or budget is None:
        return None
    fraction = situation.fraction(plan)
    left = ram.available_bytes - fraction * ram.total_bytes - budget.allowance_bytes
    # The fraction does not tell what a cache of a given size leaves.
    planned = max(0 if situation.cache_is_fixed else left, reserve_bytes(situation)[1], 1.5 * floor)
    return GuardLimits(floor, planned, strict)


def unowned_bytes(situation: Situation) -> int:
    """Memory in use that neither the kernel nor the driver lists for anyone, if it is much."""
    ram = situation.machine.ram
    if not situation.unified or ram is None or ram.listed_bytes is None:
        return 0
    held = sum(holder.used_bytes or 0 for gpu in situation.gpus for holder in gpu.holders or ())
    unowned = ram.total_bytes - ram.available_bytes - ram.listed_bytes - held
    return unowned if unowned > max(_UNLISTED_SHARE * ram.total_bytes, _LEAST_UNLISTED_BYTES) else 0

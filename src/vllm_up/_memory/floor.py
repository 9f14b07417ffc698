"""The memory that has to stay free: the reserve, the floor, and what has gone missing."""

from vllm_up._situation.situation import Situation
from vllm_up._units import GIB, MIB

_UNIFIED_RESERVE_SHARE = 0.10
# Owners of a Spark serve daily with 1.5 GiB left. A small board has less to spare.
_FLOOR_BYTES, _FLOOR_SHARE = GIB, 0.025
_LEAST_FLOOR_BYTES = 128 * MIB
# A plan stays this far above the floor.
_ABOVE_FLOOR = 1.1
# The kernel's own tables and the driver take a few percent that /proc/meminfo does not list.
_UNLISTED_SHARE, _LEAST_UNLISTED_BYTES = 0.1, 2 * GIB


def reserve_bytes(situation: Situation) -> tuple[int, int]:
    """The memory to leave for others, and the part of it that is never given up."""
    options, ram = situation.request.options, situation.machine.ram
    reserve = kept = options.reserve_bytes or 0
    if options.reserve_bytes is None and situation.unified and ram:
        reserve = int(ram.total_bytes * _UNIFIED_RESERVE_SHARE)
    is_planned = options.floor_bytes or options.reserve_bytes is None
    floor = floor_bytes(situation) or _default_floor_bytes(situation)
    least = int(_ABOVE_FLOOR * floor) if is_planned else 0
    return max(reserve, least), max(kept, least)


def floor_bytes(situation: Situation) -> int:
    """The least memory that has to stay available, or 0 where none is guarded."""
    options = situation.request.options
    if options.floor_bytes is not None:
        return options.floor_bytes if situation.unified or situation.on_cpu else 0
    default = _default_floor_bytes(situation)
    # A smaller reserve must not make the guard end a start that keeps it.
    given = options.reserve_bytes
    return default if given is None else min(default, max(given // 2, _LEAST_FLOOR_BYTES))


def _default_floor_bytes(situation: Situation) -> int:
    ram = situation.machine.ram
    if not (situation.unified and ram):
        return 0
    return min(_FLOOR_BYTES, int(ram.total_bytes * _FLOOR_SHARE))


def unowned_bytes(situation: Situation) -> int:
    """Memory in use that neither the kernel nor the driver lists for anyone, if it is much."""
    ram = situation.machine.ram
    if not situation.unified or ram is None or ram.listed_bytes is None:
        return 0
    # A driver need not list what a server of ours holds.
    if any(server.used_bytes is None for gpu in situation.gpus for server in gpu.servers):
        return 0
    held = sum(holder.used_bytes or 0 for gpu in situation.gpus for holder in gpu.holders or ())
    unowned = ram.total_bytes - ram.available_bytes - ram.listed_bytes - held
    return unowned if unowned > max(_UNLISTED_SHARE * ram.total_bytes, _LEAST_UNLISTED_BYTES) else 0

"""Makes vLLM's queues and NCCL's buffers fit /dev/shm, or gives the engine a larger one."""

import math
from dataclasses import replace
from pathlib import Path

from vllm_up._helper import ARCHIVE
from vllm_up._policy import nccl
from vllm_up._policy.plan import Change, Plan
from vllm_up._policy.situation import Situation
from vllm_up._request import grammar
from vllm_up._units import GIB, KIB, MIB, show_bytes

HOOK_FOLDER = Path(ARCHIVE) if ARCHIVE else Path(__file__).parents[1] / "_hook"
_PLUGIN = "vllm_up_queues"
_CHUNK_VARIABLE = "VLLMUP_QUEUE_CHUNK_BYTES"
_QUEUE_VARIABLE = "VLLM_MQ_MAX_CHUNK_BYTES_MB"
# vLLM's rings: one to broadcast, one for each worker's responses, one for each group of ranks.
_BROADCAST_BYTES, _RESPONSE_BYTES, _GROUP_BYTES = 160 * MIB, 240 * MIB, 24 * MIB
_CHUNKS, _GROUP_CHUNKS = 10, 6
# Ordinary messages are a few KiB. Larger ones go through a socket.
_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES = 4 * KIB, MIB
# All rings together, when full, get this much of what is free: on GPUs NCCL needs the rest.
_RINGS_SHARE, _RINGS_SHARE_BESIDE_NCCL = 1 / 2, 1 / 16


def prepare_shm(situation: Situation, plan: Plan, ranks: int) -> Plan:
    """Act before an attempt, where the shortage is beyond doubt."""
    shm = situation.machine.shm
    if shm is None or plan.shm_bytes or situation.request.keeps("shm"):
        return plan
    nccl_bytes = nccl.need_bytes(situation, ranks) if nccl.surely_uses_shm(situation, ranks) else 0
    nccl_is_short = nccl_bytes > shm.free_bytes
    has_queues = _has_queues(situation, ranks)
    # vLLM compares each queue alone with what is free by then.
    refuses = (
        has_queues and _checks_queues(situation) and shm.free_bytes - nccl_bytes <= _RESPONSE_BYTES
    )
    overflows = has_queues and shm.free_bytes < _BROADCAST_BYTES and _reads_variable(situation)
    if (nccl_is_short or refuses or overflows) and (mounted := _mount(situation, plan, ranks, 0)):
        return mounted
    if refuses:
        plan = _add_hook(situation, plan, ranks)
    elif overflows:
        plan = _shrink_broadcast(situation, plan)
    return nccl.relieve(situation, plan, ranks, certain=False) if nccl_is_short else plan


def relieve_shm(
    situation: Situation, plan: Plan, ranks: int, required_mib: float | None
) -> Plan | None:
    """The next thing to try after /dev/shm has run out. vLLM may have said what it required."""
    required_bytes = (required_mib or 0) * MIB
    has_queues = _has_queues(situation, ranks)
    if situation.request.keeps("shm") or not (has_queues or required_bytes or ranks > 1):
        return None
    if mounted := _mount(situation, plan, ranks, required_bytes):
        return mounted
    # Something other than a queue, or a queue that the hook has not shrunk.
    hooked = _CHUNK_VARIABLE in plan.env
    if required_bytes > (_CHUNKS * _MOST_CHUNK_BYTES if hooked else _RESPONSE_BYTES) + MIB:
        return None
    relieved = plan
    if has_queues and _checks_queues(situation):
        relieved = _add_hook(situation, plan, ranks)
    elif has_queues and _reads_variable(situation):
        relieved = _shrink_broadcast(situation, plan)
    if required_bytes and relieved is not plan:
        return relieved
    return nccl.relieve(situation, relieved, ranks, certain=True)


def nccl_fits(situation: Situation, plan: Plan, ranks: int) -> bool:
    """Whether /dev/shm is so large that a vague error of NCCL's must have another cause."""
    shm = situation.machine.shm
    free_bytes = plan.shm_bytes or (shm.free_bytes if shm else math.inf)
    return free_bytes >= _full_need_bytes(situation, ranks)


def advised_gib(situation: Situation, ranks: int, required_bytes: float = 0) -> int:
    """A size at which every queue and buffer fits when full, beside what is there now."""
    shm = situation.machine.shm
    need = _full_need_bytes(situation, ranks)
    if required_bytes > _RESPONSE_BYTES + MIB:
        need += required_bytes
    used = shm.total_bytes - shm.free_bytes if shm else 0
    # Where the estimate says that the present size should do, it has just been proved wrong.
    least = 2 * shm.total_bytes if shm else 0
    return math.ceil(max(need + used, 512 * MIB * ranks, least) / GIB)


def _full_need_bytes(situation: Situation, ranks: int) -> float:
    replicas = max(1, ranks // situation.request.ranks_per_replica)
    queues = (_BROADCAST_BYTES + _GROUP_BYTES) * replicas + _RESPONSE_BYTES * max(1, ranks)
    return nccl.need_bytes(situation, ranks) + queues


def _has_queues(situation: Situation, ranks: int) -> bool:
    """With one GPU the worker lives inside the engine core. The CPU backend keeps it apart."""
    request = situation.request
    if situation.uses_v0:
        return False
    apart = situation.on_cpu and request.env.get("VLLM_ENABLE_V1_MULTIPROCESSING") != "0"
    return ranks > 1 or apart or request.executor in ("mp", "ray")


def _checks_queues(situation: Situation) -> bool:
    return situation.engine.release >= (0, 27)


def _reads_variable(situation: Situation) -> bool:
    return (0, 9, 1) <= situation.engine.release < (0, 27)


def _mount(situation: Situation, plan: Plan, ranks: int, required_bytes: float) -> Plan | None:
    shm, request = situation.machine.shm, situation.request
    # Processes that we do not start could not see the engine's segments there.
    shares = situation.one_of_several_nodes or "RAY_ADDRESS" in request.env
    if shm is None or not shm.replaceable or shares or request.has(grammar.KV_TRANSFER):
        return None
    size = advised_gib(situation, ranks, required_bytes) * GIB
    if request.mentions_shm or size <= (plan.shm_bytes or 0):
        return None
    reason = "vLLM gets a larger tmpfs of its own, which takes RAM only as it is used"
    change = Change(
        "/dev/shm", show_bytes(plan.shm_bytes or shm.total_bytes), show_bytes(size), reason
    )
    return replace(plan.noting(change), shm_bytes=size)


def _shrink_broadcast(situation: Situation, plan: Plan) -> Plan:
    if _QUEUE_VARIABLE in situation.request.env or _QUEUE_VARIABLE in plan.env:
        return plan
    reason = "vLLM's 160 MiB broadcast queue could overflow /dev/shm; larger messages use a socket"
    return plan.with_variable(_QUEUE_VARIABLE, "1", reason)


def _add_hook(situation: Situation, plan: Plan, ranks: int) -> Plan:
    """Small enough that every ring fits when full: a page too many is a SIGBUS under load."""
    env, shm = situation.request.env, situation.machine.shm
    if shm is None:
        return plan
    share = _RINGS_SHARE if situation.on_cpu or ranks < 2 else _RINGS_SHARE_BESIDE_NCCL
    # At most, each rank has an engine and two groups of its own.
    chunks = max(1, ranks) * 2 * (_CHUNKS + _GROUP_CHUNKS)
    fits = min(max(shm.free_bytes * share / chunks, _LEAST_CHUNK_BYTES), _MOST_CHUNK_BYTES)
    size = str(1 << int(math.log2(fits)))
    if _CHUNK_VARIABLE not in env and plan.env.get(_CHUNK_VARIABLE) != size:
        reason = (
            f"vLLM wants {show_bytes(_RESPONSE_BYTES)} of /dev/shm for one queue, and "
            f"{show_bytes(shm.free_bytes)} is free; larger messages use a socket"
        )
        plan = plan.with_variable(_CHUNK_VARIABLE, size, reason)
    reason = "a plugin of the launcher's applies that size inside vLLM"
    plan = _extend(situation, plan, "PYTHONPATH", ":", str(HOOK_FOLDER), reason)
    # Unset, this variable lets every plugin load.
    if "VLLM_PLUGINS" in env:
        plan = _extend(situation, plan, "VLLM_PLUGINS", ",", _PLUGIN, "so that the plugin loads")
    return plan


def _extend(
    situation: Situation, plan: Plan, name: str, separator: str, item: str, reason: str
) -> Plan:
    """Add to a list of the user's, after all that is in it."""
    old = plan.env.get(name, situation.request.env.get(name))
    if old and item in old.split(separator):
        return plan
    return plan.with_variable(name, f"{old}{separator}{item}" if old else item, reason, old)

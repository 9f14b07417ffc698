"""Makes vLLM's queues and NCCL's buffers fit /dev/shm, or gives the engine a larger one."""

import math
from dataclasses import replace

from vllm_up._engine.features import CHECKS_QUEUE_SPACE, QUEUE_SIZE_VARIABLE
from vllm_up._helper import HOOK_FOLDER
from vllm_up._memory.shm_need import (
    BROADCAST_BYTES,
    RESPONSE_BYTES,
    advised_gib,
    connects_eagerly,
    may_avoid_shm,
    nccl_need_bytes,
    nccl_release,
    pool_bytes,
    surely_uses_shm,
)
from vllm_up._request import grammar
from vllm_up._situation import Change, Plan, Situation
from vllm_up._units import GIB, KIB, MIB, show_bytes

_PLUGIN = "vllm_up"
_CHUNK_VARIABLE = "VLLMUP_QUEUE_CHUNK_BYTES"
_QUEUE_VARIABLE = "VLLM_MQ_MAX_CHUNK_BYTES_MB"
_CHUNKS, _GROUP_CHUNKS = 10, 6
# Ordinary messages are a few KiB. Larger ones go through a socket.
_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES = 4 * KIB, MIB
# All rings together, when full, get this much of what is free: on GPUs NCCL needs the rest.
_RINGS_SHARE, _RINGS_SHARE_BESIDE_NCCL = 1 / 2, 1 / 16


def prepare_shm(situation: Situation, plan: Plan, ranks: int, *, may_retry: bool = True) -> Plan:
    """Act before an attempt, where the shortage is beyond doubt, or no retry could follow."""
    shm = situation.machine.shm
    if shm is None or plan.shm_bytes or situation.request.keeps("shm"):
        return plan
    nccl_bytes = nccl_need_bytes(situation, ranks) if surely_uses_shm(situation, ranks) else 0
    nccl_is_short = nccl_bytes > shm.free_bytes
    has_queues, has = _has_queues(situation, ranks), situation.engine.has
    # vLLM compares each queue alone with what is free by then.
    is_tight = shm.free_bytes - nccl_bytes <= RESPONSE_BYTES
    refuses = has_queues and has(CHECKS_QUEUE_SPACE) and is_tight
    overflows = has_queues and has(QUEUE_SIZE_VARIABLE) and shm.free_bytes < BROADCAST_BYTES
    if (nccl_is_short or refuses or overflows) and (mounted := _mount(situation, plan, ranks, 0)):
        return mounted
    if refuses:
        plan = _add_hook(situation, plan, ranks)
    elif overflows:
        plan = _shrink_broadcast(situation, plan)
    if not nccl_is_short:
        return plan
    is_in_doubt = "NCCL_CUMEM_HOST_ENABLE" not in situation.request.env
    uses_shm = not may_avoid_shm(situation) or (is_in_doubt and not may_retry)
    is_sure = uses_shm and situation.machine.peer_access is False
    return _relieve_nccl(situation, plan, ranks, failed=False, is_sure=is_sure)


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
    if required_bytes > (_CHUNKS * _MOST_CHUNK_BYTES if hooked else RESPONSE_BYTES) + MIB:
        return None
    relieved = plan
    if has_queues and situation.engine.has(CHECKS_QUEUE_SPACE):
        relieved = _add_hook(situation, plan, ranks)
    elif has_queues and situation.engine.has(QUEUE_SIZE_VARIABLE):
        relieved = _shrink_broadcast(situation, plan)
    if required_bytes and relieved is not plan:
        return relieved
    return _relieve_nccl(situation, relieved, ranks, failed=True, is_sure=True)


def _has_queues(situation: Situation, ranks: int) -> bool:
    """With one GPU the worker lives inside the engine core. The CPU backend keeps it apart."""
    request = situation.request
    if situation.uses_v0:
        return False
    apart = situation.on_cpu and request.env.get("VLLM_ENABLE_V1_MULTIPROCESSING") != "0"
    return ranks > 1 or apart or request.executor in ("mp", "ray")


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
    reason = "vLLM's 160 MiB broadcast queue could overflow /dev/shm; larger messages use a socket"
    return plan.with_default(situation.request.env, _QUEUE_VARIABLE, "1", reason)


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
            f"vLLM wants {show_bytes(RESPONSE_BYTES)} of /dev/shm for one queue, and "
            f"{show_bytes(shm.free_bytes)} is free; larger messages use a socket"
        )
        plan = plan.with_variable(_CHUNK_VARIABLE, size, reason)
    reason = "a plugin of the launcher's applies that size inside vLLM"
    plan = _extend(situation, plan, "PYTHONPATH", ":", HOOK_FOLDER, reason)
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


def _relieve_nccl(
    situation: Situation, plan: Plan, ranks: int, *, failed: bool, is_sure: bool
) -> Plan:
    env = situation.request.env
    chosen = env.get("NCCL_SHM_DISABLE")
    if chosen == "1" or not nccl_need_bytes(situation, ranks):
        return plan
    free = situation.machine.shm.free_bytes if situation.machine.shm else 0
    need = show_bytes(nccl_need_bytes(situation, ranks))
    why = f"NCCL needs about {need} of /dev/shm for {ranks} GPUs, and {show_bytes(free)} is free"
    why = "/dev/shm ran out" if failed else why
    # Without SHM an eager NCCL needs only its pools, which from 2.25 are large themselves. A lazy
    # one would make those pools for this very setting.
    pools_are_small = nccl_release(situation) < (2, 25) or pool_bytes(situation, ranks) <= free
    if chosen is None and connects_eagerly(situation) and pools_are_small:
        steps = [("NCCL_SHM_DISABLE", "1", f"{why}; GPUs without P2P will use slower sockets")]
    # One channel would cripple NVLink, so this waits for proof that shared memory is in use.
    elif is_sure:
        steps = [
            ("NCCL_MAX_NCHANNELS", "1", f"{why}; one channel needs half as much"),
            ("NCCL_BUFFSIZE", str(MIB), "smaller buffers need a third less /dev/shm"),
        ]
    else:
        return plan
    relieved = plan
    for step in steps:
        relieved = relieved.with_default(env, *step)
    if relieved is plan:
        return plan
    return relieved.with_default(env, "NCCL_DEBUG", "WARN", "so that NCCL says why, if it fails")

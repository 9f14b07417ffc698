"""What fits in /dev/shm: NCCL's buffers and vLLM's own queues."""

import math

from vllm_up._engine.release import Release
from vllm_up._policy.plan import Plan
from vllm_up._policy.situation import Situation
from vllm_up._units import GIB, MIB, show_bytes

# torch opens one communicator and vLLM more of its own.
_COMMUNICATORS = 3
# One incoming connection: two channels of 9,637,888 bytes, the size in NCCL's error messages.
_CONNECTION_BYTES = 2 * 9_637_888
# The proxy pool of each rank in each communicator, by NCCL release, from its `proxy.h`.
_POOL_MIB: tuple[tuple[Release, float], ...] = (
    ((2, 28), 32.6),
    ((2, 26), 31.5),
    ((2, 25), 30.4),
    ((2, 24), 13.5),
    ((2, 22), 10),
    ((2, 21), 7),
    ((2, 20), 5.5),
    ((0,), 4),
)
# What torch brought with it, by vLLM release, for when NCCL's own metadata is missing.
_USUAL_NCCL: tuple[tuple[Release, Release], ...] = (
    ((0, 9), (2, 26)),
    ((0, 6, 4), (2, 21)),
    ((0, 4, 2), (2, 20)),
    ((0,), (2, 18)),
)
_BROADCAST_BYTES = 160 * MIB
_RESPONSE_BYTES = 240 * MIB
_GROUP_BYTES = 24 * MIB
_QUEUE_VARIABLE = "VLLM_MQ_MAX_CHUNK_BYTES_MB"


def prepare_shm(situation: Situation, plan: Plan, ranks: int) -> Plan:
    """Act before the first attempt, where the shortage is beyond doubt."""
    shm = situation.machine.shm
    if shm is None or ranks < 2 or situation.request.keeps("shm"):
        return plan
    if shm.free_bytes < _BROADCAST_BYTES:
        plan = _shrink_queue(situation, plan)
    # A lazy NCCL may need nothing at all where the GPUs reach each other directly.
    sure = _connects_eagerly(situation) or situation.machine.peer_access is False
    if sure and not situation.on_cpu and _nccl_bytes(situation, ranks) > shm.free_bytes:
        plan = _relieve_nccl(situation, plan, ranks, certain=False)
    return plan


def relieve_shm(situation: Situation, plan: Plan, ranks: int) -> Plan | None:
    """The next thing to try after /dev/shm has run out."""
    if ranks < 2 or situation.request.keeps("shm"):
        return None
    relieved = _shrink_queue(situation, plan)
    if not situation.on_cpu:
        relieved = _relieve_nccl(situation, relieved, ranks, certain=True)
    return relieved if relieved.env != plan.env else None


def advised_gib(situation: Situation, ranks: int) -> int:
    """A size at which every queue and buffer fits when full, beside what is there now."""
    shm = situation.machine.shm
    need = _nccl_bytes(situation, ranks) + _BROADCAST_BYTES + _GROUP_BYTES + _RESPONSE_BYTES * ranks
    used = shm.total_bytes - shm.free_bytes if shm else 0
    # Where the estimate says that the present size should do, it has just been proved wrong.
    least = 2 * shm.total_bytes if shm else 0
    return math.ceil(max(need + used, 512 * MIB * ranks, least) / GIB)


def _nccl(situation: Situation) -> Release:
    release = situation.engine.release
    return situation.engine.nccl or next(nccl for since, nccl in _USUAL_NCCL if release >= since)


def _connects_eagerly(situation: Situation) -> bool:
    """NCCL then makes its rings, trees and pools at start, whatever it goes on to use."""
    # These releases set NCCL_CUMEM_ENABLE=0 themselves.
    cumem_off = (0, 4, 3) <= situation.engine.release < (0, 10, 2)
    cumem_off |= situation.request.env.get("NCCL_CUMEM_ENABLE") == "0"
    return _nccl(situation) < (2, 22) or cumem_off


def _pool_bytes(situation: Situation, ranks: int) -> float:
    mib = next(mib for since, mib in _POOL_MIB if _nccl(situation) >= since)
    return _COMMUNICATORS * ranks * mib * MIB


def _nccl_bytes(situation: Situation, ranks: int) -> float:
    """NCCL's need where the ranks connect through shared memory."""
    if not _connects_eagerly(situation):
        return _COMMUNICATORS * ranks * _CONNECTION_BYTES
    connections = 2 if ranks == 2 else 2 * ranks - 1
    return _COMMUNICATORS * connections * _CONNECTION_BYTES + _pool_bytes(situation, ranks)


def _relieve_nccl(situation: Situation, plan: Plan, ranks: int, *, certain: bool) -> Plan:
    chosen = situation.request.env.get("NCCL_SHM_DISABLE")
    if chosen == "1":
        return plan
    free = situation.machine.shm.free_bytes if situation.machine.shm else 0
    need = show_bytes(_nccl_bytes(situation, ranks))
    why = f"NCCL needs about {need} of /dev/shm for {ranks} GPUs, and {show_bytes(free)} is free"
    why = "/dev/shm ran out" if certain else why
    # Without SHM an eager NCCL needs only its pools, which from 2.25 are large themselves. A lazy
    # one would make those pools for this very setting.
    pools_are_small = _nccl(situation) < (2, 25) or _pool_bytes(situation, ranks) <= free
    if chosen is None and _connects_eagerly(situation) and pools_are_small:
        steps = [("NCCL_SHM_DISABLE", "1", f"{why}; GPUs without P2P will use slower sockets")]
    # One channel would cripple NVLink, so this waits for proof that shared memory is in use.
    elif certain or situation.machine.peer_access is False:
        steps = [
            ("NCCL_MAX_NCHANNELS", "1", f"{why}; one channel needs half as much"),
            ("NCCL_BUFFSIZE", str(MIB), "smaller buffers need a third less /dev/shm"),
        ]
    else:
        return plan
    relieved = plan
    for step in steps:
        relieved = _set(situation, relieved, *step)
    if relieved is plan:
        return plan
    return _set(situation, relieved, "NCCL_DEBUG", "WARN", "so that NCCL says why, if it fails")


def _shrink_queue(situation: Situation, plan: Plan) -> Plan:
    # From 0.27 vLLM also checks each worker's queue, which no variable shrinks.
    if situation.uses_v0 or not (0, 9, 1) <= situation.engine.release < (0, 27):
        return plan
    reason = "vLLM's 160 MiB broadcast queue could overflow /dev/shm; larger messages use a socket"
    return _set(situation, plan, _QUEUE_VARIABLE, "1", reason)


def _set(situation: Situation, plan: Plan, name: str, value: str, reason: str) -> Plan:
    if name in situation.request.env or name in plan.env:
        return plan
    return plan.with_variable(name, value, reason)

"""What vLLM's queues and NCCL take of /dev/shm."""

import math

from vllm_up._engine import features
from vllm_up._engine.features import Release
from vllm_up._situation.plan import Plan
from vllm_up._situation.situation import Situation
from vllm_up._units import GIB, MIB

# vLLM's rings: one to broadcast, one for each worker's responses, one for each group of ranks.
BROADCAST_BYTES, RESPONSE_BYTES, GROUP_BYTES = 160 * MIB, 240 * MIB, 24 * MIB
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


def surely_uses_shm(situation: Situation, ranks: int) -> bool:
    """Whether NCCL is certain to need /dev/shm.

    A lazy NCCL may need nothing at all where the GPUs reach each other directly.
    """
    return ranks > 1 and (connects_eagerly(situation) or situation.machine.peer_access is False)


def may_avoid_shm(situation: Situation) -> bool:
    """Whether NCCL might do without /dev/shm.

    From 2.24 NCCL keeps its buffers in CUDA's host memory, if the driver and seccomp let it.
    """
    nccl, chosen = nccl_release(situation), situation.request.env.get("NCCL_CUMEM_HOST_ENABLE")
    is_on = nccl >= (2, 24) if chosen is None else chosen != "0" and nccl >= (2, 23)
    return is_on and not connects_eagerly(situation)


def nccl_release(situation: Situation) -> Release:
    usual = (nccl for span, nccl in features.USUAL_NCCL.items() if situation.engine.has(span))
    return situation.engine.nccl or next(usual)


def connects_eagerly(situation: Situation) -> bool:
    """Whether NCCL makes its rings, trees and pools at start, whatever it goes on to use."""
    return (
        nccl_release(situation) < (2, 22)
        or situation.engine.has(features.DISABLES_NCCL_CUMEM)
        or situation.request.env.get("NCCL_CUMEM_ENABLE") == "0"
    )


def pool_bytes(situation: Situation, ranks: int) -> float:
    mib = next(mib for since, mib in _POOL_MIB if nccl_release(situation) >= since)
    return _COMMUNICATORS * ranks * mib * MIB


def nccl_need_bytes(situation: Situation, ranks: int) -> float:
    """NCCL's need where the ranks connect through shared memory."""
    if ranks < 2 or situation.on_cpu:
        return 0
    if not connects_eagerly(situation):
        return _COMMUNICATORS * ranks * _CONNECTION_BYTES
    connections = 2 if ranks == 2 else 2 * ranks - 1
    return _COMMUNICATORS * connections * _CONNECTION_BYTES + pool_bytes(situation, ranks)


def nccl_fits(situation: Situation, plan: Plan, ranks: int) -> bool:
    """Whether /dev/shm is so large that a vague error of NCCL's must have another cause."""
    shm = situation.machine.shm
    free_bytes = plan.shm_bytes or (shm.free_bytes if shm else math.inf)
    return free_bytes >= _full_need_bytes(situation, ranks)


def advised_gib(situation: Situation, ranks: int, required_bytes: float = 0) -> int:
    """A size at which every queue and buffer fits when full, beside what is there now."""
    shm = situation.machine.shm
    need = _full_need_bytes(situation, ranks)
    if required_bytes > RESPONSE_BYTES + MIB:
        need += required_bytes
    used = shm.total_bytes - shm.free_bytes if shm else 0
    # Where the estimate says that the present size should do, it has just been proved wrong.
    least = 2 * shm.total_bytes if shm else 0
    return math.ceil(max(need + used, 512 * MIB * ranks, least) / GIB)


def _full_need_bytes(situation: Situation, ranks: int) -> float:
    replicas = max(1, ranks // situation.request.ranks_per_replica)
    queues = (BROADCAST_BYTES + GROUP_BYTES) * replicas + RESPONSE_BYTES * max(1, ranks)
    return nccl_need_bytes(situation, ranks) + queues

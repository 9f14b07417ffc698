"""What NCCL takes of /dev/shm, by its release, and the variables that make it take less."""

from vllm_up._engine.release import Release
from vllm_up._policy.plan import Plan
from vllm_up._policy.situation import Situation
from vllm_up._units import MIB, show_bytes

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


def surely_uses_shm(situation: Situation, ranks: int) -> bool:
    """A lazy NCCL may need nothing at all where the GPUs reach each other directly."""
    return ranks > 1 and (_connects_eagerly(situation) or situation.machine.peer_access is False)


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


def need_bytes(situation: Situation, ranks: int) -> float:
    """NCCL's need where the ranks connect through shared memory."""
    if ranks < 2 or situation.on_cpu:
        return 0
    if not _connects_eagerly(situation):
        return _COMMUNICATORS * ranks * _CONNECTION_BYTES
    connections = 2 if ranks == 2 else 2 * ranks - 1
    return _COMMUNICATORS * connections * _CONNECTION_BYTES + _pool_bytes(situation, ranks)


def relieve(situation: Situation, plan: Plan, ranks: int, *, certain: bool) -> Plan:
    chosen = situation.request.env.get("NCCL_SHM_DISABLE")
    if chosen == "1" or not need_bytes(situation, ranks):
        return plan
    free = situation.machine.shm.free_bytes if situation.machine.shm else 0
    need = show_bytes(need_bytes(situation, ranks))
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


def _set(situation: Situation, plan: Plan, name: str, value: str, reason: str) -> Plan:
    if name in situation.request.env or name in plan.env:
        return plan
    return plan.with_variable(name, value, reason)

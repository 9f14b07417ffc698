"""Advice for what lies between ranks: their number, their links, /dev/shm and ports."""

import re

from vllm_up._memory.shm_need import advised_gib
from vllm_up._policy.advice.ways import either
from vllm_up._policy.failed import FailedAttempt
from vllm_up._request import grammar
from vllm_up._request.request import PARALLEL_SIZES
from vllm_up._situation import Detail
from vllm_up._units import MIB, show_bytes


def split_otherwise(failed: FailedAttempt) -> str:
    if failed.shows(Detail.TOO_FEW_GPUS):
        gpus = failed.figure("gpus") or len(failed.situation.machine.gpus)
        most = f"at most {gpus:.0f}" if gpus else "no more than the GPUs that vLLM sees"
        return either(
            [
                f"make {' times '.join(_split_by(failed))} {most}",
                "show it more GPUs: check `--gpus` and CUDA_VISIBLE_DEVICES",
            ]
        )
    heads, size = int(failed.figure("heads") or 0), int(failed.figure("tensor_parallel_size") or 0)
    if uneven := re.search(
        r"\b(\d{1,9}) is not divisible by (\d{1,4})\b", failed.failure.exception or ""
    ):
        heads, size = heads or int(uneven[1]), size or int(uneven[2])
    if not (heads > 0 and size > 1 and heads % size and size < 10_000):
        flags = _split_by(failed)
        if grammar.TENSOR_PARALLEL not in flags or "ipeline" in (failed.failure.exception or ""):
            return f"lower {flags[-1]}"
        return "pass a smaller --tensor-parallel-size; --pipeline-parallel-size can use the rest"
    what = (
        f"the {heads} heads" if failed.figure("heads") else f"{heads}; it must divide the heads too"
    )
    best = max(count for count in range(1, size + 1) if heads % count == 0)
    return either(
        [
            f"pass --tensor-parallel-size={best}, which divides {what}",
            f"use all {size} GPUs, more slowly, by --tensor-parallel-size=1 "
            f"--pipeline-parallel-size={size}",
        ]
    )


def _split_by(failed: FailedAttempt) -> list[str]:
    """The sizes that are above 1, or all that may be."""
    return failed.line.split_by or list(PARALLEL_SIZES[:3])


def enlarge_shm(failed: FailedAttempt) -> str:
    situation, shm = failed.situation, failed.situation.machine.shm
    required = (failed.figure("required_mib") or 0) * MIB
    size = advised_gib(situation, situation.request.workers, required)
    free_mib = failed.figure("free_mib")
    free = shm.free_bytes if shm else None if free_mib is None else free_mib * MIB
    now = "" if free is None else f"/dev/shm has {show_bytes(free)} free; "
    return now + shm_settings(size)


def shm_settings(gib: int) -> str:
    return (
        f"add --shm-size={gib}g to `docker run`\n"
        f"compose: `shm_size: {gib}g`\n"
        f"Kubernetes: mount `emptyDir: {{medium: Memory, sizeLimit: {gib}Gi}}` at /dev/shm"
    )


def do_without_p2p(failed: FailedAttempt) -> str:
    ways = [
        f"pass {grammar.NO_ALL_REDUCE}",
        "set NCCL_P2P_DISABLE=1 as well, which needs more /dev/shm",
        "turn PCIe ACS off on the host, or boot it with iommu=pt",
    ]
    if failed.shows(Detail.HANG):
        ways.append(
            "see by NCCL_DEBUG=INFO where it waits; if it is only slow, raise --up-stall-timeout"
        )
    return either(ways)


def free_the_port(failed: FailedAttempt) -> str:
    if failed.shows(Detail.INTERNAL_PORT):
        return (
            "this is a port between vLLM's own processes, so another --port does not help\n"
            "start again, not at the same moment as another vLLM; or give each its own VLLM_PORT"
        )
    return "stop the other server, or pass another --port"

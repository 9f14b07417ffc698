"""Inputs for the pure core."""

import functools

from rigs.hardware import GIB, L4, MIB
from vllm_up._engine.release import describe_engine
from vllm_up._logs.causes import RULES
from vllm_up._logs.reader import LogReader
from vllm_up._logs.scan import Scanner
from vllm_up._machine.readings import Gpu, Machine, Ram, Shm
from vllm_up._request.options import read_options, split_options
from vllm_up._request.request import read_request
from vllm_up._situation import Situation

# What each name of --up-keep protects, and each of --up-allow permits.
LEVER_SETTINGS = {
    "utilization": {"--gpu-memory-utilization", "--kv-cache-memory-bytes"},
    "context": {"--max-model-len"},
    "concurrency": {"--max-num-seqs", "--max-num-batched-tokens"},
    "graphs": {"--enforce-eager", "--max-cudagraph-capture-size", "--cuda-graph-sizes"},
    "kernels": {"--attention-backend", "VLLM_USE_FLASHINFER_SAMPLER", "VLLM_USE_DEEP_GEMM"},
    "shm": {"NCCL_SHM_DISABLE", "NCCL_BUFFSIZE", "VLLM_MQ_MAX_CHUNK_BYTES_MB", "PYTHONPATH"},
}
PERMITTED = {
    "fp8-kv": {"--kv-cache-dtype"},
    "float16": {"--dtype"},
    "text-only": {"--language-model-only", "--limit-mm-per-prompt"},
    "cpu-offload": {"--cpu-offload-gb"},
    "other-kernels": {"--linear-backend", "--moe-backend", "VLLM_TEST_FORCE_FP8_MARLIN"},
    "more-gpus": {"--tensor-parallel-size"},
    "other-gpus": {"CUDA_VISIBLE_DEVICES"},
}


def request(line="", env=None):
    given, args = split_options(line.split())
    return read_request(args, read_options(given, env or {}), env or {})


def machine_of(cards=(L4,), shm_mib=8192, **machine):
    gpus = tuple(Gpu(c.name, c.total, c.free, capability=c.capability) for c in cards)
    return Machine(**{"gpus": gpus, "shm": Shm(shm_mib * MIB, shm_mib * MIB), **machine})


def situation(line="", version="0.19.0", cards=(L4,), env=None, nccl=None, shm_mib=8192, **machine):
    machine = machine_of(cards, shm_mib, **machine)
    return Situation(request(line, env), machine, describe_engine(version, nccl, lambda _: None))


def ram(total_gib, available_gib, page_cache_gib=0):
    sizes = (total_gib, available_gib - page_cache_gib, available_gib)
    return Ram(*(int(gib * GIB) for gib in sizes))


def on(board):
    """The arguments of `situation` for a board with unified memory."""
    return {
        "gpus": (Gpu(board.name, integrated=True, capability=board.capability),),
        "ram": ram(board.total_gib, board.available_gib, board.page_cache_gib),
    }


@functools.lru_cache(256)
def read(log):
    """As the supervisor reads one attempt."""
    reader, scanner = LogReader(), Scanner(RULES)
    for data in (log.encode(), b""):
        for hit in scanner.feed(data):
            reader.take(hit)
    return reader.summary

"""What vLLM chooses where the line does not, from its `engine/arg_utils.py` and `platforms/`."""

from vllm_up._engine import features
from vllm_up._machine.vendors.nvidia import SPARK
from vllm_up._memory.budget import Pool, pools
from vllm_up._situation.situation import Situation
from vllm_up._units import GIB

# The batched tokens and the sequences of a small GPU, and the most sequences of any.
SMALL_TOKENS, SMALL_SEQS, MOST_SEQS = 2048, 256, 1024
# The batched tokens of a large GPU.
LARGE_TOKENS = 8192
# V0 chunks prefill unasked only above this length, and its first chunks were this small.
V0_CHUNKS_ABOVE, V0_LEAST_TOKENS = 32768, 512
SWAP_GIB = MEDIA_CACHE_GIB = 4


def least_seqs(situation: Situation) -> int:
    if not situation.on_cpu:
        return SMALL_SEQS
    return 32 if situation.engine.has(features.FEW_CPU_SEQUENCES) else 128


def batch(situation: Situation) -> tuple[int, int]:
    """Batched tokens and sequences. Where the GPU is not known, those of a large one."""
    has, memory = situation.engine.has, pools(situation)
    if situation.on_cpu:
        ranks = situation.request.ranks_per_replica
        return SMALL_TOKENS * ranks, least_seqs(situation) * ranks
    if situation.uses_v0:
        return SMALL_TOKENS, SMALL_SEQS
    if not memory:
        return LARGE_TOKENS, MOST_SEQS
    gpu, total = situation.gpus[0], memory[0].total_bytes
    if total >= 160 * GIB and has(features.HUGE_GPU_BATCHES):
        return 16384, MOST_SEQS
    is_spark = gpu.capability == SPARK and has(features.SMALL_SPARK_BATCHES)
    is_large = total >= 70 * GIB and "a100" not in gpu.name.lower() and not is_spark
    return (LARGE_TOKENS, MOST_SEQS) if is_large else (SMALL_TOKENS, SMALL_SEQS)


def cpu_cache_bytes(situation: Situation, node: Pool) -> int:
    """The cache of a CPU backend that ignores the fraction."""
    by_ram = situation.engine.has(features.CPU_CACHE_IS_HALF_OF_RAM)
    return node.total_bytes // 2 if by_ram else 4 * GIB

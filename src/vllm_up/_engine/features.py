"""What each vLLM release has and does. Code asks `engine.has(FEATURE)`, never for a number."""

import functools
import re
from dataclasses import dataclass

from vllm_up._request import grammar

Release = tuple[int, ...]


@dataclass(frozen=True)
class Releases:
    """Written like `all`, `0.9.1+`, `to 0.17` or `0.4-0.6.3, 0.8`. 0.8 takes in 0.8.5."""

    text: str

    def __contains__(self, release: Release) -> bool:
        return any(first <= release and release[: len(last)] <= last for first, last in self.spans)

    @functools.cached_property
    def spans(self) -> list[tuple[Release, Release]]:
        """The first and the last release of each span. An open end is empty."""
        spans = []
        for span in re.sub(r"all|to |\+", "-", self.text).split(", "):
            ends = [tuple(map(int, end.split("."))) if end else () for end in span.split("-")]
            spans.append((ends[0], ends[-1]))
        return spans


def parse_release(version: str | None) -> Release | None:
    match = re.match(r"v?(\d+)\.(\d+)(?:\.(\d+))?", version or "")
    return tuple(int(part or 0) for part in match.groups()) if match else None


# scripts/check-release has held this table to the releases from one to the other.
OLDEST_RELEASE: Release = (0, 3, 2)
NEWEST_RELEASE: Release = (0, 36, 0)
# Assumed of an installation that tells nothing: it checks free memory, so the cap is needed. Its
# cache is forecast as by the release from which windows and hybrids take the most.
UNKNOWN_RELEASE: Release = (0, 20, 0)
LARGEST_CACHES: Release = (0, 28, 0)

EVERY_RELEASE = Releases("all")

# The two engine architectures.
V0 = Releases("to 0.10")
V1 = Releases("0.6.4+")
V1_BY_DEFAULT = Releases("0.8+")

# Memory. docs/how-it-works.md describes each way of sizing the cache.
CHECKS_FREE_MEMORY = Releases("0.9.1+")
COUNTS_GRAPHS = Releases("0.20+")
EXTENSIBLE_CACHE = Releases("0.34+")
# `--quantization fp8` shrinks each layer as it arrives. Older releases may load all of them first.
QUANTIZES_WHILE_LOADING = Releases("0.19+")
PAGE_CACHE_IS_FREE = Releases("0.11.1+")
CPU_CACHE_IS_HALF_OF_RAM = Releases("0.13+")
CPU_USES_FRACTION = Releases("0.20+")
CPU_READS_CGROUP = Releases("0.24+")

# /dev/shm, and the NCCL that torch brought with it, for when NCCL's own metadata is missing.
QUEUE_SIZE_VARIABLE = Releases("0.9.1-0.26")
CHECKS_QUEUE_SPACE = Releases("0.27+")
DISABLES_NCCL_CUMEM = Releases("0.4.3-0.10.1")
USUAL_NCCL: dict[Releases, Release] = {
    Releases("0.9+"): (2, 26),
    Releases("0.6.4+"): (2, 21),
    Releases("0.4.2+"): (2, 20),
    EVERY_RELEASE: (2, 18),
}

# The command line. An installation's own `engine/arg_utils.py` overrules the last two.
SERVE_TAKES_MODEL_FLAG = Releases("0.11.1+")
PAIRS_ENABLE_AND_DISABLE = Releases("0.33+")
PLAIN_FP8_CACHE = Releases("0.4.1+")
JSON_MEDIA_LIMITS = Releases("0.8.5+")
AUTO_LENGTH = Releases("0.14+")
OPTIONAL_FLAGS = {
    grammar.KV_CACHE_BYTES: Releases("0.10.2+"),
    grammar.MAX_GRAPH_SIZE: Releases("0.11.1+"),
    grammar.GRAPH_SIZES: Releases("0.9.0-0.12"),
    grammar.CHUNKED_PREFILL: Releases("0.4.2+"),
    grammar.CPU_OFFLOAD: Releases("0.5.3+"),
    grammar.SWAP_SPACE: Releases("0.2-0.17"),
    grammar.MEDIA_CACHE: Releases("0.10.1+"),
    grammar.TEXT_ONLY: Releases("0.17+"),
    grammar.ATTENTION: Releases("0.13+"),
    grammar.ENCODER_ATTENTION: Releases("0.11.1+"),
    grammar.AUTOTUNE: Releases("0.16+"),
    grammar.MOE_BACKEND: Releases("0.17+"),
    grammar.LINEAR_BACKEND: Releases("0.22+"),
}

# Variables that a remedy may set. An installation's own `envs.py` overrules this.
OPTIONAL_VARIABLES = {
    "VLLM_ALLREDUCE_USE_SYMM_MEM": Releases("0.10.2+"),
    "VLLM_ATTENTION_BACKEND": Releases("0.4.2-0.14"),
    "VLLM_ENGINE_READY_TIMEOUT_S": Releases("0.14+"),
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": Releases("0.9.2+"),
    "VLLM_NVFP4_GEMM_BACKEND": Releases("0.11.1-0.23"),
    "VLLM_ROCM_USE_AITER": Releases("0.8.4+"),
    "VLLM_ROCM_USE_AITER_MHA": Releases("0.9.2+"),
    "VLLM_ROCM_USE_AITER_MLA": Releases("0.8.5+"),
    "VLLM_ROCM_USE_AITER_MOE": Releases("0.8.4+"),
    "VLLM_ROCM_USE_SKINNY_GEMM": Releases("0.8.5+"),
    "VLLM_TEST_FORCE_FP8_MARLIN": Releases("0.5.5-0.28"),
    "VLLM_USE_DEEP_GEMM": Releases("0.8.4+"),
    "VLLM_USE_FLASHINFER_MOE_FP4": Releases("0.10-0.23"),
    "VLLM_USE_FLASHINFER_MOE_FP8": Releases("0.10-0.23"),
    "VLLM_USE_FLASHINFER_SAMPLER": Releases("0.5.5+"),
    "VLLM_V1_USE_PREFILL_DECODE_ATTENTION": Releases("0.9.1-0.14"),
    "VLLM_WORKER_MULTIPROC_METHOD": Releases("0.4.2+"),
    "VLLM_WSL2_ENABLE_PIN_MEMORY": Releases("0.24+"),
}
TRITON_ATTENTION = Releases("0.11+")
TRITON_ATTENTION_FOR_V1 = Releases("0.8.4-0.10")
TRITON_LATENT_ATTENTION = Releases("0.8+")
CUTLASS_GEMM, MARLIN_GEMM = Releases("0.11.2+"), Releases("0.15+")
ALL_REDUCE_FUSION = Releases("0.12+")
FULL_GRAPHS = Releases("0.11+")
REFUSES_GPU_UUIDS = Releases("0.5.5-0.23")

# While serving. Some releases report on a step only if it gave a token, so their gauges stand still
# through a long prefill, and stay above zero after an aborted request.
ENGINE_HEALTH_ROUTE = Releases("0.35+")
# Sleep mode opens routes for checkpoints without dev mode: in 0.34, and not yet in 0.30.
CHECKPOINT_ROUTES = Releases("0.31+")
STALE_REQUEST_GAUGES = Releases("0.9.1-0.10.1")

# The engine core tells the API server of a length that it has fitted to the cache. Before, a longer
# prompt is accepted and never scheduled, and all others wait behind it. An installation's own
# `v1/engine/core_client.py` overrules this.
SHARES_FITTED_LENGTH = Releases("0.20+")
# A prompt is admitted only if each layer could keep all of it, whatever its sliding window. The
# first are builds from before 0.19.0.
ADMITS_WITHOUT_WINDOWS = Releases("0.18.2-0.19")
# The plugin finds the check of free memory and the sizing of the cache. Files overrule this.
MAY_BE_MENDED = Releases("0.14+")
# Plugins are loaded with the arguments of `LLM(...)`, and so can still change them.
PLUGINS_BEFORE_CONFIG = Releases("0.6.3+")
FORKS = Releases("0.11+")
# The default loader downloads at least the weights that the index lists. From the second on it
# takes Mistral's `consolidated` ones instead, where a repository has both.
DOWNLOADS_INDEXED_WEIGHTS = Releases("0.11+")
PREFERS_CONSOLIDATED = Releases("0.12+")

# Default batch sizes and lengths.
FEW_CPU_SEQUENCES = Releases("0.9.2")
BATCH_HOLDS_A_VIDEO = Releases("0.22+")
HUGE_GPU_BATCHES = Releases("0.28+")
SMALL_SPARK_BATCHES = Releases("0.33+")
LONG_ROPE_STAYS_SHORT = Releases("0.11.1+")
YARN_LENGTH_IS_SCALED = Releases("0.30+")

# The layout of the KV cache.
LATENT_CACHE = Releases("0.7.1+")
FREES_SLIDING_WINDOWS = Releases("0.8.5+")
HYBRID_CACHE = Releases("0.9.1+")
FREES_CHUNKS = Releases("0.10+")
FREES_CHUNKS_BY_DEFAULT = Releases("0.14+")
PADS_GROUPS_BY_A_QUARTER = Releases("0.12+")
PADS_GROUPS_BY_HALF = Releases("0.18+")
MODELOPT_CACHE_SCHEME = Releases("0.14+")
ANY_CACHE_SCHEME = Releases("0.15+")
PLAIN_LATENTS_ON_SM100 = Releases("0.17+")
LARGE_HYBRID_LATENT_BLOCKS = Releases("0.20+")
HOLDS_BATCHES_IN_FLIGHT = Releases("0.26+")
PACKS_LATENTS_ON_SM120 = Releases("0.27+")
HYBRIDS_CACHE_PREFIXES = Releases("0.28+")
PREFILL_CHECKPOINTS = Releases("0.35+")
UNEVEN_KEYS_AND_VALUES = Releases("0.35+")

# Text that first appears in a release. Source and vendor builds call themselves `0.1.dev123`, or
# carry changes ahead of their number, so these date them. Newest first.
LANDMARKS: tuple[tuple[Release, str, str], ...] = (
    ((0, 34, 0), "v1/worker/extensible_kv_cache.py", ""),
    ((0, 27, 0), "distributed/device_communicators/shm_broadcast.py", "Insufficient space in"),
    ((0, 24, 0), "utils/cpu_resource_utils.py", "def get_cgroup_memory_limit"),
    ((0, 20, 0), "envs.py", "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS: bool = True"),
    ((0, 14, 0), "engine/arg_utils.py", "human_readable_int_or_auto"),
    ((0, 13, 0), "config/parallel.py", "is larger than the number of"),
    ((0, 11, 1), "engine/arg_utils.py", "--max-cudagraph-capture-size"),
    ((0, 11, 0), "engine/arg_utils.py", "--mm-processor-cache-type"),
    ((0, 10, 2), "engine/arg_utils.py", "--kv-cache-memory-bytes"),
    ((0, 9, 1), "v1/worker/gpu_worker.py", "Free memory on device"),
    ((0, 9, 0), "engine/arg_utils.py", "--cuda-graph-sizes"),
    ((0, 8, 5), "v1/engine/core.py", "EngineCore failed to start"),
    ((0, 8, 0), "envs.py", "VLLM_USE_V1: bool = True"),
    ((0, 6, 4), "envs.py", "VLLM_USE_V1"),
    ((0, 4, 3), "envs.py", "VLLM_LOGGING_LEVEL"),
    ((0, 4, 2), "envs.py", "VLLM_TARGET_DEVICE"),
    ((0, 4, 1), "engine/arg_utils.py", "--num-gpu-blocks-override"),
    ((0, 3, 0), "worker/worker.py", ""),
)

# A flag that each release in between brought. These say nothing of how a build treats memory, and
# a vendor may have carried one back, so they date only a build that has no number.
NEW_FLAGS: dict[Release, str] = {
    (0, 36, 0): "--release-weight-page-cache",
    (0, 35, 0): "--encoder-cache-size",
    (0, 33, 0): "--watchdog-config",
    (0, 32, 0): "--enable-shm-tensor-arena",
    (0, 31, 0): "--logging-config",
    (0, 30, 0): "--dp-sync-interval",
    (0, 29, 0): "--max-num-queued-reqs",
    (0, 28, 0): "--mm-processor-device",
    (0, 26, 0): "--max-num-scheduled-tokens",
    (0, 25, 0): "--model-class-overrides",
    (0, 22, 0): "--spec-method",
    (0, 21, 0): "--mm-encoder-attn-dtype",
    (0, 19, 0): "--reasoning-config",
    (0, 18, 0): "--shutdown-timeout",
    (0, 17, 0): "--performance-mode",
    (0, 16, 0): "--kernel-config",
    (0, 15, 0): "--mm-encoder-only",
    (0, 12, 0): "--optimization-level",
    (0, 10, 0): "--async-scheduling",
    (0, 9, 2): "--media-io-kwargs",
    (0, 8, 4): "--disable-chunked-mm-input",
    (0, 7, 1): "--override-generation-config",
    (0, 6, 3): "--scheduling-policy",
    (0, 5, 5): "--limit-mm-per-prompt",
}

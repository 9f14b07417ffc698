"""The table of causes: how each shows in the log, what cures it, and what to tell the user.

A new cause is one row here, and one row in tests/test_diagnosis.py.
"""

from collections.abc import Callable
from dataclasses import dataclass

from vllm_up._engine.log import N, Sign
from vllm_up._errors import EXIT_NO_FIT, EXIT_NO_RETRY
from vllm_up._policy import advice, remedies
from vllm_up._policy.case import Case
from vllm_up._policy.remedies import Remedy


@dataclass(frozen=True)
class Cause:
    name: str
    summary: str
    signs: tuple[Sign, ...]
    fix: str | Callable[[Case], str]
    # Gentlest first, surest last.
    remedies: tuple[Remedy, ...] = ()
    # None keeps vLLM's own.
    exit_code: int | None = EXIT_NO_FIT
    # Rows that share a sign are told apart by the functions in its traceback, in the order of the
    # table, and else by the last phase seen.
    frames: tuple[str, ...] = ()
    phases: tuple[str, ...] = ()


# These come from torch and CUDA, and read the same in every phase.
_OUT_OF_MEMORY = (
    Sign(
        r"(?:CUDA|HIP) (?:error: )?out of memory"
        rf"(?:.{{0,200}}?total capaci?ty of (?P<total_gib>{N}) GiB)?",
        "all",
    ),
    Sign(r"CUBLAS_STATUS_ALLOC_FAILED|NVML_SUCCESS == r INTERNAL ASSERT FAILED", "all"),
)
_FREE = rf"\((?P<free_gib>{N})/(?P<total_gib>{N}) GiB\)"
_GRAPH_REMEDIES = (remedies.give_up_spare_cache, remedies.shrink_graphs, remedies.go_eager)

CAUSES = (
    Cause(
        "free_memory",
        "less memory is free than vLLM was told to take",
        (
            Sign(
                rf"Free memory on device (?:\S+ )?{_FREE} on startup is less than"
                rf"[^()]*(?:\((?P<utilization>{N}), )?",
                "0.9.1+",
            ),
            Sign(
                rf"Available memory on node \d+ {_FREE} on startup is less than"
                rf"[^()]*(?:\((?P<utilization>{N}), )?",
                "0.20-0.32, CPU",
            ),
            Sign(
                rf"Available memory on node \d+ {_FREE} on kv cache allocation is less than"
                rf"[^()]*\((?P<cache_gib>{N})(?:/(?P<needed_gib>{N}))? GiB",
                "0.20+, CPU",
            ),
        ),
        advice.free_the_memory,
        (remedies.cap_again,),
    ),
    Cause(
        "kv_too_small",
        "the KV cache cannot hold one request of the full context",
        (
            Sign(
                r"To serve at least one request with the models?'s max seq len "
                rf"\((?P<max_model_len>{N})\), \((?P<needed_gib>{N}) Gi?B KV cache is needed"
                rf"(?:[^()]*\((?P<available_gib>{N}) Gi?B\))?"
                r"(?:.{0,80}?estimated maximum model length is (?P<estimated_max_len>\d{1,18}))?",
                "0.7.3+",
            ),
            Sign(
                rf"The model's max seq len \((?P<max_model_len>{N})\) is larger than the maximum "
                rf"number of tokens that can be stored in KV cache \((?P<kv_tokens>{N})\)",
                "0.3.2-0.10.2",
            ),
        ),
        advice.make_room_for_context,
        (remedies.raise_by_shortfall, remedies.trade_graphs_for_cache, remedies.shorten_context),
    ),
    Cause(
        "no_kv_memory",
        "no memory is left for the KV cache",
        (
            Sign(r"No available memory for the cache blocks", "all"),
            Sign(r"Cannot auto-fit max_model_len", "0.14+"),
            Sign(rf"The worker already uses {N} GiB", "0.33+, CPU"),
        ),
        advice.make_room_for_model,
        (
            remedies.trade_graphs_for_cache,
            remedies.raise_for_any_cache,
            remedies.go_eager_for_cache,
        ),
    ),
    Cause(
        "oom_weights",
        "memory ran out while the weights were loading",
        _OUT_OF_MEMORY,
        advice.make_room_for_model,
        frames=("load_model",),
        phases=("load",),
    ),
    Cause(
        "oom_profile",
        "memory ran out in the trial run that sizes the cache",
        _OUT_OF_MEMORY,
        advice.make_room_for_batches,
        frames=("profile_run", "determine_num_available_blocks", "profile_num_available_blocks"),
        phases=("profile",),
    ),
    Cause(
        "oom_graphs",
        "memory ran out while CUDA graphs were being captured",
        _OUT_OF_MEMORY,
        advice.make_room_beside_cache,
        _GRAPH_REMEDIES,
        frames=(
            "capture_model",
            "profile_cudagraph_memory",
            "compile_or_warm_up_model",
            "warm_up_model",
            "_warm_up_model",
        ),
        phases=("graphs", "warm-up"),
    ),
    Cause(
        "oom_kv_alloc",
        "memory ran out while the KV cache was being allocated",
        _OUT_OF_MEMORY,
        advice.make_room_beside_cache,
        (remedies.shrink_cache,),
        frames=(
            "initialize_kv_cache",
            "initialize_from_config",
            "_allocate_kv_cache",
            "init_cache_engine",
            "_init_cache_engine",
            "extend_kv_cache",
        ),
        phases=("cache",),
    ),
    Cause(
        "oom_unknown",
        "GPU memory ran out",
        _OUT_OF_MEMORY,
        advice.make_room_beside_cache,
        _GRAPH_REMEDIES,
    ),
    Cause(
        "shm",
        "/dev/shm is too small",
        (
            Sign(
                rf"Insufficient space in /dev/shm.{{0,200}}?(?P<required_mib>{N}) MiB req", "0.27+"
            ),
            # Under Ray the driver may wait for ever for the worker that died of this.
            Sign(r"SIGBUS received|Fatal Python error: Bus error", "NCCL to 2.18", fatal=True),
            Sign(r"failed to extend /dev/shm/nccl-", "NCCL 2.19+"),
            Sign(r"Error while creating shared memory segment /dev/shm/nccl-", "NCCL 2.19+"),
        ),
        advice.enlarge_shm,
        (remedies.use_less_shm,),
        EXIT_NO_RETRY,
    ),
    Cause(
        "port_in_use",
        "something else has taken vLLM's address",
        (Sign(r"\[Errno 98\] (?:Address already in use|error while attempting to bind)", "all"),),
        "stop the other server, or pass another --port",
        exit_code=EXIT_NO_RETRY,
    ),
    Cause(
        "other",
        "vLLM failed for a reason that the launcher cannot name",
        (),
        "read vLLM's first error above",
        (remedies.try_eager,),
        exit_code=None,
    ),
)

BY_NAME = {cause.name: cause for cause in CAUSES}
SIGNS = tuple(dict.fromkeys(sign for cause in CAUSES for sign in cause.signs))

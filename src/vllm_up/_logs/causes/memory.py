"""Memory ran short, on the GPU or on the host."""

import signal

from vllm_up._logs.scan import SIZE, N
from vllm_up._logs.signature import ECHO, GENERAL, HINT, Rows, count, from_vllm, only_in, signature
from vllm_up._situation import Cause, Detail

_FREE = rf"\((?P<free_gib>{N})/(?P<total_gib>{N}) GiB\)"
_WANTED = rf"(?:[^()]{{0,100}}\((?P<utilization>{N}), (?:(?P<needed_gib>{N}) GiB)?)?"

_ESTIMATE = rf"estimated maximum model length is {count('estimated_max_len')}(?=\D)"
_STORED = rf"tokens that can be stored in KV cache(?: \({count('kv_tokens')}\))?"

# torch's figures, in its wording from 2.1 on and before.
_TORCH = (
    rf"(?:\. Tried to allocate (?P<tried_gib>{SIZE})"
    rf"(?:[.(] GPU \d{{0,2}}(?: has a total capaci?ty of|;) (?P<total_gib>{SIZE})"
    rf"(?:(?: of which| total capacity; [^;]{{1,40}};) (?P<free_gib>{SIZE}))?)?)?"
)
# These read the same in every phase.
_OUT_OF_MEMORY = (
    signature(
        "torch",
        rf"CUDA out of memory(?! occurred){_TORCH}",
        rf"HIP out of memory{_TORCH}",
        rf"XPU out of memory{_TORCH}",
    ),
    signature(
        "CUDA, ROCm, NCCL",
        r"error: out of memory(?! while warming|! No free blocks)",
        r"Cuda failure \d{0,2} out of memory",
        r"Cuda error [^:]{1,120}:\d+ out of memory",
        r"HIP failure:? out of memory",
        r"\[CUDA\]: out of memory",
        r"cudaErrorMemoryAllocation",
        r"CUDA_ERROR_OUT_OF_MEMORY",
        r"hipErrorOutOfMemory",
        r"BLAS_STATUS_ALLOC_FAILED",
        r"Failed to CUDA calloc",
    ),
    signature(
        "Jetson, MIG",
        r"NVML_SUCCESS == r INTERNAL ASSERT FAILED",
        r"NvMapMemAllocInternalTagged",
        detail=Detail.JETSON,
    ),
    signature(
        "torch",
        r"torch\.(?:cuda\.)?OutOfMemoryError",
        # The stable ABI drops the reason, and little else can make an allocation fail.
        r"torch_call_dispatcher\( aten::(?:new_)?(?:empty|zeros|full|clone|contiguous)",
        r"aoti_torch_(?:aten_(?:new_)?)?(?:empty|zeros)\w{0,12}\(.{0,200}API call failed",
        weight=GENERAL,
    ),
    signature(
        "WSL2",
        r"CUDA driver error: device not ready",
        weight=GENERAL,
        detail=Detail.WSL,
        advice="under WSL2, first set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False",
    ),
)

# Frames that tell which kind of out-of-memory error it is.
DETAIL_FRAMES = {
    **dict.fromkeys(("dummy_sampler_run", "dummy_pooler_run", r"sampler\.py"), Detail.SAMPLER),
    **dict.fromkeys(("embed_multimodal", "get_multimodal_embeddings"), Detail.MEDIA),
    "compile_or_warm_up_model": Detail.WARM_UP,
    "init_device": Detail.CONTEXT,
}

ROWS = Rows()

ROWS.add(
    Cause.FREE_MEMORY,
    from_vllm(
        "0.9.1+", rf"Free memory on device [\w:]{{0,12}} {_FREE} on startup is less{_WANTED}"
    ),
    from_vllm(
        "0.20+",
        only_in("0.20-0.32", rf"Available memory on node \d+ {_FREE} on startup is less{_WANTED}"),
        rf"Available memory on node \d+ {_FREE} on kv cache allocation is less"
        rf"(?:[^()]{{0,80}}\((?P<cache_gib>{N})(?:/(?P<needed_gib>{N}))? GiB)?",
    ),
    from_vllm(
        "0.9.1+",
        rf"on startup is less than{_WANTED}",
        rf"ValueError: Free memory on device(?: [\w:]{{0,12}} {_FREE})?",
        r"Decrease GPU memory utilization or reduce GPU memory used by other",
        weight=GENERAL,
    ),
    raised_in=("request_memory",),
)

ROWS.add(
    Cause.KV_TOO_SMALL,
    from_vllm(
        "0.7+",
        only_in(
            "0.7+",
            r"To serve at least one request with the model"
            rf"(?:s{{1,2}} max seq len \({count('max_model_len')}\)"
            rf"(?:, \(?(?P<needed_gib>{N}) Gi?B KV cache is needed"
            rf"(?:[^()]{{0,80}}\((?P<available_gib>{N}) Gi?B\)(?:.{{0,80}}?{_ESTIMATE})?)?)?)?",
            estimated_max_len="0.9.1+",
        ),
    ),
    from_vllm(
        "to 0.10",
        rf"max seq len \({count('max_model_len')}\) is larger(?: than the maximum number of "
        rf"{_STORED})?",
    ),
    from_vllm(
        "0.7+",
        rf"larger than the available KV cache memory(?: \((?P<available_gib>{N}) Gi?B\))?",
        only_in("0.9.1+", _ESTIMATE),
        only_in("to 0.10", _STORED),
        weight=GENERAL,
    ),
    raised_in=("check_enough_kv_cache_memory", "raise_if_cache_size_invalid"),
)

ROWS.add(
    Cause.NO_KV_MEMORY,
    from_vllm("all", r"No available memory for the c"),
    from_vllm("0.14+", r"Cannot auto-fit max_model_len"),
    from_vllm("0.33+", rf"The worker already uses (?P<used_gib>{N}) GiB"),
    from_vllm("0.32+", r"Externally held weights on device"),
    from_vllm(
        "all",
        only_in("to 0.11.0", r"# GPU blocks: 0,", value="0"),
        only_in("0.7-0.11.0", r"# cuda blocks: 0,", value="0"),
        only_in("0.9.1+", r"Available KV cache memory: -\d", value="-1"),
        weight=HINT,
    ),
)

ROWS.add(
    Cause.OOM_WEIGHTS,
    from_vllm("0.13-0.33", r"Failed to load model - not enough GPU memory"),
    from_vllm("0.11.0", r"Failed to create unquantized linear weights"),
    signature("InstantTensor", r"exceeds device memory budget"),
    *_OUT_OF_MEMORY,
    frames=(
        "load_model",
        "load_weights",
        "initialize_model",
        "create_weights",
        "process_weights_after_loading",
        "model_executor/model_loader",
    ),
    # A model's layers are made in their constructors.
    outer_frames=(r"model_executor/[\w/]{1,80}\.py(?:, line |:)\d+,? in (?:\w+\.)?_*init",),
    phases=("load",),
)

ROWS.add(
    Cause.OOM_PROFILE,
    from_vllm(
        "0.8+",
        r"out of memory occurred when warming up"
        rf"(?:[^.]{{1,60}}? with {count('max_num_seqs')} dummy)?",
        only_in(
            "0.34+",
            r"Out of memory while warming up"
            rf"(?:[^.]{{1,60}}? with {count('max_num_seqs')} dummy)?",
        ),
        detail=Detail.SAMPLER,
    ),
    *_OUT_OF_MEMORY,
    frames=(
        "profile_run",
        "dummy_sampler_run",
        "dummy_pooler_run",
        "determine_num_available_blocks",
        "profile_num_available_blocks",
        # An extensible cache is sized by these full batches, before any graph.
        "warmup_kernels",
        "run_kv_cache_sizing_warmup",
    ),
    outer_frames=("determine_available_memory",),
    phases=("profile",),
)

ROWS.add(
    Cause.OOM_GRAPHS,
    *_OUT_OF_MEMORY,
    frames=(
        "capture_model",
        "capture_cudagraphs",
        "profile_cudagraph_memory",
        "compile_or_warm_up_model",
        "warm_up_model",
        r"torch/cuda/graphs\.py",
    ),
    phases=("graphs", "warm-up"),
)

ROWS.add(
    Cause.OOM_KV_ALLOC,
    *_OUT_OF_MEMORY,
    frames=(
        r"initialize_kv_cache(?!s)",
        "allocate_kv_cache",
        "allocate_gpu_cache",
        "init_cache_engine",
        "extend_kv_cache",
        r"worker/cache_engine\.py",
    ),
    outer_frames=("initialize_from_config", "initialize_cache"),
    phases=("cache",),
)

ROWS.add(Cause.OOM_UNKNOWN, *_OUT_OF_MEMORY)

ROWS.add(
    Cause.MEMORY_CHANGED,
    from_vllm(
        "0.9.1+",
        only_in(
            "0.4+",
            r"Error in memory profiling"
            rf"(?:\. Initial free memory (?P<initial_free_gib>{SIZE}), "
            rf"current free memory (?P<current_free_gib>{SIZE}))?",
            initial_free_gib="0.9.1+",
            current_free_gib="0.9.1+",
        ),
        r"release GPU memory while vLLM is profiling",
    ),
)

ROWS.add(
    Cause.MAMBA_SLOTS,
    from_vllm(
        "0.20+",
        rf"max_num_seqs \({count('max_num_seqs')}\) exceeds available Mamba"
        rf"(?: cache blocks \({count('mamba_slots')}\))?",
        rf"lower max_num_seqs to at most {count('mamba_slots')} or",
    ),
)

ROWS.add(
    Cause.HOST_OOM,
    from_vllm(
        "to 0.17",
        r"Too large swap space",
        detail=Detail.SWAP,
        advice="pass --swap-space=1: that many GiB of RAM are pinned for each GPU",
    ),
    signature(
        "compilers",
        r"Killed signal terminated program",
        r"FAILED: \[code=137\]",
        r"died due to signal 9",
        r"cc1plus: out of memory",
        detail=Detail.BUILD,
    ),
    signature(
        "the kernel, Kubernetes, Ray, torch",
        r"Out of memory: Kill(?:ed)? process",
        r"OOMKilled(?!: false)",
        r"oom-kill(?:er|:| event)",
        r"oom_kill event",
        r"killed by the OOM killer",
        r"Out of memory \[NV_ERR",
        r"due to (?:the node running low on memory|memory pressure)",
        r"DefaultCPUAllocator: (?:cant allocate|not enough) memory",
    ),
    signature(
        "libc, Python",
        r"Cannot allocate memory(?! in static TLS)",
        r"std::bad_alloc",
        weight=GENERAL,
    ),
    signature("Python", r"MemoryError", weight=GENERAL, line=r"(?<![A-Za-z])MemoryError\b"),
    signature(
        "a shell",
        r"Killed",
        weight=GENERAL,
        detail=Detail.SIGKILL,
        line=r"(?:^|\d+ )Killed(?:\W*$|\s+\S)",
    ),
    signature(
        "Docker, systemd",
        only_in("0.9+", r"Failed core proc\(s\): \{[^}]{0,400}?: -9[,}]", value="{core: -9}"),
        only_in("0.4.2+", r"exit code:? \(?(?:-9|137)(?!\d)", value="-9"),
        r"exited with (?:exit )?(?:code|status) (?:-9|137)(?!\d)",
        r"status=9/KILL",
        r"Signals\.SIGKILL",
        detail=Detail.SIGKILL,
        weight=ECHO,
    ),
    ends_a_server=True,
    signal=signal.SIGKILL,
)

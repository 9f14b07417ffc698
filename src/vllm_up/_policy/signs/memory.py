"""Signs that memory ran short, on the GPU or on the host."""

from vllm_up._engine.release import said
from vllm_up._engine.scan import SIZE, N
from vllm_up._policy.signs.notation import ECHO, GENERAL, HINT, count, own, sign

_FREE = rf"\((?P<free_gib>{N})/(?P<total_gib>{N}) GiB\)"
_WANTED = rf"(?:[^()]{{0,80}}\((?P<utilization>{N}), (?:(?P<needed_gib>{N}) GiB)?)?"

FREE_MEMORY = (
    own("0.9.1+", rf"Free memory on device [\w:]{{0,12}} {_FREE} on startup is less{_WANTED}"),
    own(
        "0.20+",
        said("0.20-0.32", rf"Available memory on node \d+ {_FREE} on startup is less{_WANTED}"),
        rf"Available memory on node \d+ {_FREE} on kv cache allocation is less"
        rf"(?:[^()]{{0,80}}\((?P<cache_gib>{N})(?:/(?P<needed_gib>{N}))? GiB)?",
    ),
    own(
        "0.9.1+",
        rf"on startup is less than{_WANTED}",
        rf"ValueError: Free memory on device(?: [\w:]{{0,12}} {_FREE})?",
        r"Decrease GPU memory utilization or reduce GPU memory used by other",
        weight=GENERAL,
    ),
)

_ESTIMATE = rf"estimated maximum model length is {count('estimated_max_len')}(?=\D)"
_STORED = rf"tokens that can be stored in KV cache(?: \({count('kv_tokens')}\))?"

KV_TOO_SMALL = (
    own(
        "0.7+",
        said(
            "0.7+",
            r"To serve at least one request with the model"
            rf"(?:s{{1,2}} max seq len \({count('max_model_len')}\)"
            rf"(?:, \(?(?P<needed_gib>{N}) Gi?B KV cache is needed"
            rf"(?:[^()]{{0,80}}\((?P<available_gib>{N}) Gi?B\)(?:.{{0,80}}?{_ESTIMATE})?)?)?)?",
            estimated_max_len="0.9.1+",
        ),
    ),
    own(
        "to 0.10",
        rf"max seq len \({count('max_model_len')}\) is larger(?: than the maximum number of "
        rf"{_STORED})?",
    ),
    own(
        "0.7+",
        rf"larger than the available KV cache memory(?: \((?P<available_gib>{N}) Gi?B\))?",
        said("0.9.1+", _ESTIMATE),
        said("to 0.10", _STORED),
        weight=GENERAL,
    ),
)

NO_KV_MEMORY = (
    own("all", r"No available memory for the c"),
    own("0.14+", r"Cannot auto-fit max_model_len"),
    own("0.33+", rf"The worker already uses (?P<used_gib>{N}) GiB"),
    own("0.32+", r"Externally held weights on device"),
    own(
        "all",
        said("to 0.11.0", r"# GPU blocks: 0,", value="0"),
        said("0.7-0.11.0", r"# cuda blocks: 0,", value="0"),
        said("0.9.1+", r"Available KV cache memory: -\d", value="-1"),
        weight=HINT,
    ),
)

# torch's figures, in its wording from 2.1 on and before.
_TORCH = (
    rf"(?:\. Tried to allocate (?P<tried_gib>{SIZE})"
    rf"(?:[.(] GPU \d{{0,2}}(?: has a total capaci?ty of|;) (?P<total_gib>{SIZE})"
    rf"(?:(?: of which| total capacity; [^;]{{1,40}};) (?P<free_gib>{SIZE}))?)?)?"
)
# These read the same in every phase.
OUT_OF_MEMORY = (
    sign(
        "torch",
        rf"CUDA out of memory(?! occurred){_TORCH}",
        rf"HIP out of memory{_TORCH}",
        rf"XPU out of memory{_TORCH}",
    ),
    sign(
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
    sign(
        "Jetson, MIG",
        r"NVML_SUCCESS == r INTERNAL ASSERT FAILED",
        r"NvMapMemAllocInternalTagged",
        detail="jetson",
    ),
    sign("torch", r"torch\.(?:cuda\.)?OutOfMemoryError", weight=GENERAL),
    sign("WSL2", r"CUDA driver error: device not ready", weight=GENERAL),
)
OOM_WEIGHTS = (
    own("0.13-0.33", r"Failed to load model - not enough GPU memory"),
    own("0.11.0", r"Failed to create unquantized linear weights"),
    sign("InstantTensor", r"exceeds device memory budget"),
)
OOM_SAMPLER = (
    own(
        "0.8+",
        r"out of memory occurred when warming up"
        rf"(?:[^.]{{1,60}}? with {count('max_num_seqs')} dummy)?",
        said(
            "0.34+",
            r"Out of memory while warming up"
            rf"(?:[^.]{{1,60}}? with {count('max_num_seqs')} dummy)?",
        ),
        detail="sampler",
    ),
)

MEMORY_CHANGED = (
    own(
        "0.9.1+",
        said(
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

MAMBA_SLOTS = (
    own(
        "0.20+",
        rf"max_num_seqs \({count('max_num_seqs')}\) exceeds available Mamba"
        rf"(?: cache blocks \({count('mamba_slots')}\))?",
        rf"lower max_num_seqs to at most {count('mamba_slots')} or",
    ),
)

HOST_OOM = (
    own("to 0.17", r"Too large swap space", detail="swap"),
    sign(
        "compilers",
        r"Killed signal terminated program",
        r"FAILED: \[code=137\]",
        r"died due to signal 9",
        r"cc1plus: out of memory",
        detail="build",
    ),
    sign(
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
    sign(
        "libc, Python",
        r"Cannot allocate memory(?! in static TLS)",
        r"std::bad_alloc",
        weight=GENERAL,
    ),
    sign("Python", r"MemoryError", weight=GENERAL, line=r"(?<![A-Za-z])MemoryError\b"),
    sign("a shell", r"Killed", weight=GENERAL, line=r"(?:^|\d+ )Killed(?:\W*$|\s+\S)"),
    sign(
        "Docker, systemd",
        said("0.9+", r"Failed core proc\(s\): \{[^}]{0,400}?: -9[,}]", value="{core: -9}"),
        said("0.4.2+", r"exit code:? \(?(?:-9|137)(?!\d)", value="-9"),
        r"exited with (?:exit )?(?:code|status) (?:-9|137)(?!\d)",
        r"status=9/KILL",
        r"Signals\.SIGKILL",
        weight=ECHO,
    ),
)

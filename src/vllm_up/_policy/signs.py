"""How each cause shows in a log: the messages of vLLM, torch, NCCL, the Hub and the kernel."""

from typing import Any

from vllm_up._engine.log import Sign, Weight
from vllm_up._engine.scan import SIZE, N

HINT, ECHO, GENERAL = Weight.HINT, Weight.ECHO, Weight.GENERAL


def _sign(seen_in: str, *patterns: str, **how: Any) -> Sign:
    return Sign(seen_in, patterns, **how)


def _count(name: str) -> str:
    return rf"(?P<{name}>\d{{1,18}})"


_FREE = rf"\((?P<free_gib>{N})/(?P<total_gib>{N}) GiB\)"
_WANTED = rf"(?:[^()]{{0,80}}\((?P<utilization>{N}), (?:(?P<needed_gib>{N}) GiB)?)?"

FREE_MEMORY = (
    _sign("0.9.1+", rf"Free memory on device [\w:]{{0,12}} {_FREE} on startup is less{_WANTED}"),
    _sign(
        "0.20+, CPU",
        rf"Available memory on node \d+ {_FREE} on startup is less{_WANTED}",
        rf"Available memory on node \d+ {_FREE} on kv cache allocation is less"
        rf"(?:[^()]{{0,80}}\((?P<cache_gib>{N})(?:/(?P<needed_gib>{N}))? GiB)?",
    ),
    _sign(
        "0.9.1+, in part",
        rf"on startup is less than{_WANTED}",
        rf"ValueError: Free memory on device(?: [\w:]{{0,12}} {_FREE})?",
        r"Decrease GPU memory utilization or reduce GPU memory used by other",
        weight=GENERAL,
    ),
)

_ESTIMATE = rf"estimated maximum model length is {_count('estimated_max_len')}(?=\D)"
_STORED = rf"tokens that can be stored in KV cache(?: \({_count('kv_tokens')}\))?"

KV_TOO_SMALL = (
    _sign(
        "0.7.3+",
        r"To serve at least one request with the model"
        rf"(?:s{{1,2}} max seq len \({_count('max_model_len')}\)"
        rf"(?:, \(?(?P<needed_gib>{N}) Gi?B KV cache is needed"
        rf"(?:[^()]{{0,80}}\((?P<available_gib>{N}) Gi?B\)(?:.{{0,80}}?{_ESTIMATE})?)?)?)?",
    ),
    _sign(
        "0.3.2-0.10.2",
        rf"max seq len \({_count('max_model_len')}\) is larger(?: than the maximum number of "
        rf"{_STORED})?",
    ),
    _sign(
        "all, in part",
        rf"larger than the available KV cache memory(?: \((?P<available_gib>{N}) Gi?B\))?",
        _ESTIMATE,
        _STORED,
        weight=GENERAL,
    ),
)

NO_KV_MEMORY = (
    _sign("all", r"No available memory for the c"),
    _sign("0.14+", r"Cannot auto-fit max_model_len"),
    _sign("0.33+, CPU", rf"The worker already uses (?P<used_gib>{N}) GiB"),
    _sign("0.33+", r"Externally held weights on device"),
    _sign(
        "all, before the error",
        r"# GPU blocks: 0,",
        r"# cuda blocks: 0,",
        r"Available KV cache memory: -\d",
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
    _sign(
        "torch",
        rf"CUDA out of memory(?! occurred){_TORCH}",
        rf"HIP out of memory{_TORCH}",
        rf"XPU out of memory{_TORCH}",
    ),
    _sign(
        "CUDA, ROCm, NCCL",
        r"error: out of memory",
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
    _sign(
        "Jetson, MIG",
        r"NVML_SUCCESS == r INTERNAL ASSERT FAILED",
        r"NvMapMemAllocInternalTagged",
        detail="jetson",
    ),
    _sign("torch, in part", r"torch\.(?:cuda\.)?OutOfMemoryError", weight=GENERAL),
    _sign("WSL2", r"CUDA driver error: device not ready", weight=GENERAL),
)
OOM_WEIGHTS = (
    _sign("0.13-0.33", r"Failed to load model - not enough GPU memory"),
    _sign("InstantTensor", r"exceeds device memory budget"),
)
OOM_SAMPLER = (
    _sign(
        "0.8.5-0.33",
        r"out of memory occurred when warming up"
        rf"(?:[^.]{{1,60}}? with {_count('max_num_seqs')} dummy)?",
        detail="sampler",
    ),
)

MEMORY_CHANGED = (
    _sign(
        "all",
        r"Error in memory profiling"
        rf"(?:\. Initial free memory (?P<initial_free_gib>{SIZE}), "
        rf"current free memory (?P<current_free_gib>{SIZE}))?",
        r"release GPU memory while vLLM is profiling",
    ),
)

MAMBA_SLOTS = (
    _sign(
        "0.20+",
        rf"max_num_seqs \({_count('max_num_seqs')}\) exceeds available Mamba"
        rf"(?: cache blocks \({_count('mamba_slots')}\))?",
        rf"lower max_num_seqs to at most {_count('mamba_slots')} or",
    ),
)

HOST_OOM = (
    _sign("to 0.17", r"Too large swap space", detail="swap"),
    _sign(
        "compilers",
        r"Killed signal terminated program",
        r"FAILED: \[code=137\]",
        r"died due to signal 9",
        r"cc1plus: out of memory",
        detail="build",
    ),
    _sign(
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
    _sign(
        "libc, Python",
        r"Cannot allocate memory(?! in static TLS)",
        r"std::bad_alloc",
        weight=GENERAL,
    ),
    _sign("Python", r"MemoryError", weight=GENERAL, line=r"(?<![A-Za-z])MemoryError\b"),
    _sign("a shell", r"Killed", weight=GENERAL, line=r"(?:^|\d+ )Killed(?:\W*$|\s+\S)"),
    _sign(
        "0.9+, Docker, systemd",
        r"Failed core proc\(s\): \{[^}]{0,400}?: -9[,}]",
        r"exit code:? \(?(?:-9|137)(?!\d)",
        r"exited with (?:exit )?(?:code|status) (?:-9|137)(?!\d)",
        r"status=9/KILL",
        r"Signals\.SIGKILL",
        weight=ECHO,
    ),
)

_SHM_FRAMES = (r"multiprocessing/shared_memory\.py", r"multiprocessing/synchronize\.py")
SHM = (
    _sign(
        "0.27+",
        r"Insufficient space in /dev/shm"
        rf"(?:.{{0,200}}?(?P<required_mib>{N}) MiB required(?:, (?P<free_mib>{N}) MiB free)?)?",
    ),
    # Under Ray the driver may wait for ever for the worker that died of this.
    _sign("NCCL to 2.18", r"SIGBUS received", r"Fatal Python error: Bus error", fatal=True),
    _sign(
        "NCCL, torch",
        r"failed to extend /dev/shm/",
        r"Error while creating shared memory segment",
        r"posix_fallocate failed: No space",
        r"unable to (?:write to|allocate shared memory\(shm\) for) file </torch_",
        r"No space left on device(?:\(28\))?: /(?:dev/shm|psm_)",
        r"Caught signal 7",
    ),
    _sign("Python", r"\[Errno 28\]", within=_SHM_FRAMES),
    _sign("a shell", r"Bus error", weight=GENERAL),
    _sign(
        "0.9+, Docker",
        r"Failed core proc\(s\): \{[^}]{0,400}?: -7[,}]",
        r"exit code:? \(?(?:-7|135)(?!\d)",
        r"exited with (?:exit )?(?:code|status) (?:-7|135)(?!\d)",
        weight=ECHO,
    ),
    _sign("NCCL", r"unhandled system error", weight=ECHO, detail="nccl_vague"),
    _sign("Ray", r"exceeds memory available in /dev/shm", weight=HINT),
)

P2P = (
    _sign(
        "CUDA, NCCL",
        r"peer access is not supported",
        r"peer mapping resources exhausted",
        r"cudaErrorPeerAccess",
        r"failed to peer with device",
        r"transport/p2p\.cc:\d+ NCCL WARN (?!.{0,20}out of memory)",
        r"hipIpcGetMemHandle failed",
    ),
    _sign(
        "vLLM's all-reduce",
        r"custom_all_reduce(?:_hip)?\.cuh?:\d+ (?!\d|out of memory)",
        detail="all_reduce",
    ),
    _sign("NCCL", r"unhandled cuda error", weight=ECHO, detail="nccl_vague"),
)

_COMPILER_FRAMES = (r"vllm/compilation/", r"torch/_inductor/", r"triton/(?:compiler|runtime)/")
COMPILE = (
    _sign(
        "Triton",
        r"ptxas(?:-blackwell)? fatal",
        r"PTXASError",
        r"Command \[[\w/.-]{0,200}ptxas",
        r"Triton PTX codegen error",
        detail="ptxas",
    ),
    _sign(
        "Triton, Inductor",
        r"Failed to find C compiler",
        r"No working C\+\+ compiler",
        r"Python\.h: No such file",
        r"cannot find -lcuda",
        r"Command \[[\w/.-]{0,80}(?:gcc|cc|g\+\+),",
        detail="compiler",
    ),
    _sign(
        "FlashInfer",
        r"Could not find nvcc",
        r"nvcc(?:: (?:command )?not found|: No such file| fatal)",
        r"No such file or directory: (?:[\w/.-]{0,80}nvcc|ninja)",
        r"CUDA_HOME environment variable is not set",
        detail="nvcc",
    ),
    _sign(
        "a damaged cache",
        r"UnpicklingError",
        r"EOFError: Ran out",
        r"JSONDecodeError",
        r"BadZipFile",
        r"SyntaxError",
        r"FileNotFoundError",
        r"file too short",
        within=_COMPILER_FRAMES,
        weight=GENERAL,
        detail="damaged_cache",
    ),
    _sign(
        "a damaged cache",
        r"Bytes object is corrupted",
        r"torch_compile_cache",
        r"torchinductor_",
        line=r"corrupt|(?:NotFound|Unpickling|EOF|Decode|Import)Error",
        weight=GENERAL,
        detail="damaged_cache",
    ),
    _sign(
        "torch",
        r"InductorError",
        r"BackendCompilerFailed",
        r"torch\._(?:dynamo|inductor)\.exc\.",
        r"triton\.(?:compiler|runtime)\.errors\.",
        r"PassManager::run failed",
        r"Ninja build failed",
        r"ninja: build stopped",
        r"Error building extension",
        weight=GENERAL,
    ),
)

CONTEXT_OVER_MODEL = (
    _sign(
        "all",
        rf"User-specified max_model_len \({_count('max_model_len')}\) is greater"
        rf"(?: than the derived max_model_len \([\w.]{{1,60}}={_count('model_limit')}(?=\D))?",
        r"is greater than the derived max_model_len",
    ),
)

DTYPE = (
    _sign(
        "all",
        r"Bfloat16 is only supported on GPUs",
        r"torch\.bfloat16 is not supported for quantization method",
        detail="bfloat16",
    ),
    _sign(
        "all",
        r"torch\.float\d\d is not supported for quantization method",
        r"does not support float16",
        detail="float16",
    ),
    _sign(
        "0.8+",
        r"FP8 KV cache is not supported",
        r"does not support fp8 kv-cache",
        r"requires a BF16 (?:main )?KV cache",
        r"Unsupported (?:data type of kv cache|kv.?cache.?dtype)",
        r"kv-cache is not supported with fp8 checkpoints",
        r"type fp8e4nv not supported in this architecture",
        detail="kv_dtype",
    ),
)

AUTH = (
    _sign(
        "the Hub",
        r"GatedRepoError",
        r"access a gated repo",
        r"Cannot access gated repo",
        r"is restricted(?:\. You must| and you are not)",
        r"enable access to public gated repositories",
        r"Invalid user token",
        r"Access Token .{0,60}is expired",
    ),
    _sign("the Hub", r"Client Error: (?:Unauthorized|Forbidden)", weight=GENERAL),
)

MODEL_NOT_FOUND = (
    _sign(
        "the Hub",
        r"RepositoryNotFoundError",
        r"Repository Not Found for url",
        r"RevisionNotFoundError",
        r"is not a local folder and is not a valid model identifier",
    ),
    _sign(
        "the Hub",
        r"Repo id must (?:be in the form|use alphanumeric)",
        r"Incorrect path_or_model_id",
        detail="path",
    ),
    _sign("all", r"Cannot find any model weights"),
    _sign(
        "the Hub",
        r"LocalEntryNotFoundError",
        r"OfflineModeIsEnabled",
        r"We couldn't connect to http",
        r"Max retries exceeded with url: /(?:api/models|[\w./-]{1,200}/resolve)/",
        weight=GENERAL,
        detail="offline",
    ),
    _sign(
        "0.6+",
        r"Invalid repository ID or local directory",
        r"Could not detect config format",
        r"No supported config format found",
        r"does not appear to have a file named",
        r"Can't load the configuration of",
        weight=GENERAL,
    ),
)

UNSUPPORTED_MODEL = (
    _sign(
        "all",
        r"are not supported for now",
        r"is not supported by ROCm for now",
        r"was supported in vLLM until",
        r"is not supported in-tree anymore",
        r"Transformers does not recognize this architecture",
        r"has no vLLM implementation and the Transformers implementation is not",
        r"No model architectures are specified",
        r"Unknown quantization method",
    ),
    _sign(
        "all",
        r"is not supported for the current GPU",
        r"quantization is currently not supported in ROCm",
        detail="quantization",
    ),
    _sign("0.6.6+", r"failed to be inspected", weight=GENERAL, detail="inspection"),
    _sign("Transformers", r"Unrecognized model in", weight=GENERAL),
)

REMOTE_CODE = (
    _sign(
        "all",
        r"contains custom code which must be executed",
        r"requires you to execute the \w{1,20} file",
        r"Please pass the argument trust_remote_code=True",
    ),
    # vLLM also says this of a tokenizer that is merely missing.
    _sign("all", r"--trust-remote-code flag in the CLI", weight=GENERAL),
)

BAD_ARGS = (
    _sign(
        "argparse",
        r"error: (?:unrecognized arguments|argument [-\w/]{1,80}:|ambiguous option)",
        r"error: the following arguments are required",
        r"you should provide the model as a positional",
    ),
    _sign(
        "all",
        rf"max_num_batched_tokens \(\d+\) must be greater than or equal to max_num_seqs "
        rf"\({_count('least_batched_tokens')}\)",
        rf"max_num_batched_tokens \(\d+\) is smaller than max_model_len "
        rf"\({_count('least_batched_tokens')}\)",
        rf"max_tokens_per_mm_item \({_count('least_batched_tokens')}\) is larger",
        rf"block_size \({_count('least_batched_tokens')}\) must be <= max_num_batched_tokens",
    ),
    _sign(
        "all",
        r"cannot be greater than (?:the )?max_(?:num_seqs|model_len)",
        r"GPU memory utilization must be less than",
        r"--enable-auto-tool-choice requires",
        r"invalid (?:tool call|reasoning) parser",
        r"does not match the quantization method specified",
        r"Chunked prefill (?:is not supported|cannot be used)",
    ),
    _sign("0.9+", r"appears to be a URI", detail="port_uri"),
    _sign("pydantic", r"validation errors? for", weight=GENERAL),
)

DRIVER = (
    _sign(
        "0.6.6+, torch",
        r"Failed to infer device type",
        r"Device string must not be empty",
        r"No HIP GPUs are available",
        r"No CUDA GPUs are available",
        r"Found no NVIDIA driver",
        r"-capable device is detected",
        r"libcuda\.so(?:\.1)?: cannot open shared object",
        r"could not select device driver",
        detail="no_gpu",
    ),
    _sign(
        "CUDA, ROCm",
        r"driver on your system is too old",
        r"driver version is insufficient",
        r"compiled with an unsupported toolchain",
        r"forward compatibility was attempted",
        r"unsupported display driver",
        r"Driver/library version mismatch",
        r"unsatisfied condition: cuda>=",
        detail="old_driver",
    ),
    _sign(
        "CUDA, ROCm",
        r"no kernel image is available",
        r"HIP error: invalid device function",
        r"hipErrorNoBinaryForGpu",
        r"Torch not compiled with CUDA enabled",
        r"libcudart\.so[.\d]{0,6}: cannot open shared object",
        detail="build",
    ),
    _sign(
        "CUDA",
        r"Unexpected error from cudaGetDeviceCount\(\)(?!.{0,200}out of memory)",
        r"CUDA driver initialization failed",
        r"CUDA unknown error",
        r"system not yet initialized",
        r"busy or unavailable",
        r"Failed to initialize NVML",
        weight=GENERAL,
    ),
    _sign(
        "0.6.6+, before the error",
        r"No platform detected",
        r"running on UnspecifiedPlatform",
        weight=HINT,
        detail="no_gpu",
    ),
)

PARALLEL_LAYOUT = (
    _sign(
        "all",
        rf"attention heads \({_count('heads')}\) must be divisible"
        rf"(?: by tensor parallel size \({_count('tensor_parallel_size')}\))?",
        r"must be divisible by (?:pipeline parallel size|dcp_size|--decode-context)",
        r"size is not aligned with the quantized weight shape",
        r"is not divisible by (?:weight quantization block_|group_size|min_thread_)",
        r"Pipeline parallelism is (?:not|only) supported",
    ),
    _sign(
        "all",
        rf"World size \({_count('world_size')}\) is larger than the number of available GPUs"
        rf"(?: \({_count('gpus')}\))?",
        r"number of required \w{1,8} exceeds the total number",
        r"please set tensor_parallel_size (?:\(\d+\) )?to less than max local gpu count",
        r"local rank \d+ is out of bounds",
        r"Cannot provide a placement group",
        r"invalid device ordinal",
        r"Duplicate GPU detected",
        detail="too_few_gpus",
    ),
    _sign("all", r"AssertionError: \d{1,9} is not divisible by \d", weight=GENERAL),
    _sign(
        "Ray, which then waits",
        r"number of required \w{1,8} exceeds the total number",
        r"Waiting for creating a placement group",
        weight=HINT,
        detail="too_few_gpus",
    ),
)

PORT_IN_USE = (
    _sign(
        "torch, ZeroMQ",
        r"server socket has failed to (?:listen|bind).{0,300}?address already in use",
        r"EADDRINUSE",
        r"ZMQError: Address already in use",
        detail="internal_port",
    ),
    _sign("all", r"\[Errno [49]8\] (?:Address already in use|error while attempting to bind)"),
    _sign("Docker", r"port is already allocated", r"bind: address already in use"),
)

DISK_FULL = (
    _sign(
        "the kernel",
        # With its number in brackets it is NCCL's, and about /dev/shm.
        r"No space left on device(?! \(28\))",
        r"Disk quota exceeded",
        r"database or disk is full",
    ),
    _sign("the Hub", r"Not enough free disk space", weight=HINT),
)

# Failures with a known cure but no name of their own, and some that only look like a named one.
OTHER = (
    _sign("0.14+, WSL2", r"UVA is not available", detail="uva"),
    _sign("Jetson", r"NVMLError_NotSupported", weight=GENERAL, detail="nvml"),
    _sign("0.6, Jetson", r"UnboundLocalError", within=("current_memory_usage",), detail="nvml"),
    _sign("NCCL", r"NCCL WARN Cuda failure \d? invalid argument", detail="nccl_argument"),
    _sign("NCCL", r"Error while attaching to shared memory segment"),
    _sign(
        "0.11.1+",
        r"No valid attention backend found",
        r"is not valid for this configuration",
        detail="backend",
    ),
    _sign("0.17+", r"Timed out waiting for engine core", weight=ECHO, detail="timeout"),
)

# Where no message is known, an error that is raised under one of these still tells its cause.
RAISED_IN = {
    "free_memory": ("request_memory",),
    "kv_too_small": ("check_enough_kv_cache_memory", "raise_if_cache_size_invalid"),
    "shm": ("check_shm_free_space",),
    "p2p": (r"device_communicators/custom_all_reduce(?:_utils)?\.py",),
    "compile": (
        r"triton/(?:backends/\w{1,20}/compiler|compiler/\w{1,40}|runtime/build)\.py",
        r"torch/_inductor/(?:compile_fx|codecache|async_compile|cpp_builder)\.py",
        r"torch/utils/cpp_extension\.py",
        r"flashinfer/jit/",
    ),
    "dtype": ("check_if_supports_dtype", "check_if_gpu_supports_dtype"),
    "unsupported_model": ("raise_for_unsupported",),
    "remote_code": ("resolve_trust_remote_code",),
    "driver": (r"torch/cuda/__init__\.py, line \d+, in _lazy_init",),
    "parallel_layout": ("verify_with_parallel_config", "ensure_divisibility"),
}

FRAMES = (
    *_SHM_FRAMES,
    *_COMPILER_FRAMES,
    "current_memory_usage",
    *(frame for frames in RAISED_IN.values() for frame in frames),
)

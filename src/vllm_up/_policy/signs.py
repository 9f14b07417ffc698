"""How each cause shows in a log: the messages of vLLM, torch, NCCL, the Hub and the kernel."""

from typing import Any

from vllm_up._engine.log import Sign, Weight
from vllm_up._engine.release import Wording, said
from vllm_up._engine.scan import SIZE, N

HINT, ECHO, GENERAL = Weight.HINT, Weight.ECHO, Weight.GENERAL


def _sign(source: str, *rows: str | Wording, **how: Any) -> Sign:
    """Messages of `source`. Any of vLLM's own among them is marked by `said`."""
    patterns = tuple(row if isinstance(row, str) else row.pattern for row in rows)
    wordings = tuple(row for row in rows if isinstance(row, Wording))
    return Sign(source, patterns, wordings=wordings, **how)


def _own(releases: str, *rows: str | Wording, **how: Any) -> Sign:
    """Messages of vLLM's own, in these releases unless `said` gives others."""
    return _sign("", *(said(releases, row) if isinstance(row, str) else row for row in rows), **how)


def _count(name: str) -> str:
    return rf"(?P<{name}>\d{{1,18}})"


_FREE = rf"\((?P<free_gib>{N})/(?P<total_gib>{N}) GiB\)"
_WANTED = rf"(?:[^()]{{0,80}}\((?P<utilization>{N}), (?:(?P<needed_gib>{N}) GiB)?)?"

FREE_MEMORY = (
    _own("0.9.1+", rf"Free memory on device [\w:]{{0,12}} {_FREE} on startup is less{_WANTED}"),
    _own(
        "0.20+",
        said("0.20-0.32", rf"Available memory on node \d+ {_FREE} on startup is less{_WANTED}"),
        rf"Available memory on node \d+ {_FREE} on kv cache allocation is less"
        rf"(?:[^()]{{0,80}}\((?P<cache_gib>{N})(?:/(?P<needed_gib>{N}))? GiB)?",
    ),
    _own(
        "0.9.1+",
        rf"on startup is less than{_WANTED}",
        rf"ValueError: Free memory on device(?: [\w:]{{0,12}} {_FREE})?",
        r"Decrease GPU memory utilization or reduce GPU memory used by other",
        weight=GENERAL,
    ),
)

_ESTIMATE = rf"estimated maximum model length is {_count('estimated_max_len')}(?=\D)"
_STORED = rf"tokens that can be stored in KV cache(?: \({_count('kv_tokens')}\))?"

KV_TOO_SMALL = (
    _own(
        "0.7+",
        said(
            "0.7+",
            r"To serve at least one request with the model"
            rf"(?:s{{1,2}} max seq len \({_count('max_model_len')}\)"
            rf"(?:, \(?(?P<needed_gib>{N}) Gi?B KV cache is needed"
            rf"(?:[^()]{{0,80}}\((?P<available_gib>{N}) Gi?B\)(?:.{{0,80}}?{_ESTIMATE})?)?)?)?",
            estimated_max_len="0.9.1+",
        ),
    ),
    _own(
        "to 0.10",
        rf"max seq len \({_count('max_model_len')}\) is larger(?: than the maximum number of "
        rf"{_STORED})?",
    ),
    _own(
        "0.7+",
        rf"larger than the available KV cache memory(?: \((?P<available_gib>{N}) Gi?B\))?",
        said("0.9.1+", _ESTIMATE),
        said("to 0.10", _STORED),
        weight=GENERAL,
    ),
)

NO_KV_MEMORY = (
    _own("all", r"No available memory for the c"),
    _own("0.14+", r"Cannot auto-fit max_model_len"),
    _own("0.33+", rf"The worker already uses (?P<used_gib>{N}) GiB"),
    _own("0.32+", r"Externally held weights on device"),
    _own(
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
    _sign(
        "torch",
        rf"CUDA out of memory(?! occurred){_TORCH}",
        rf"HIP out of memory{_TORCH}",
        rf"XPU out of memory{_TORCH}",
    ),
    _sign(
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
    _own("0.13-0.33", r"Failed to load model - not enough GPU memory"),
    _own("0.11.0", r"Failed to create unquantized linear weights"),
    _sign("InstantTensor", r"exceeds device memory budget"),
)
OOM_SAMPLER = (
    _own(
        "0.8+",
        r"out of memory occurred when warming up"
        rf"(?:[^.]{{1,60}}? with {_count('max_num_seqs')} dummy)?",
        said(
            "0.34+",
            r"Out of memory while warming up"
            rf"(?:[^.]{{1,60}}? with {_count('max_num_seqs')} dummy)?",
        ),
        detail="sampler",
    ),
)

MEMORY_CHANGED = (
    _own(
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
    _own(
        "0.20+",
        rf"max_num_seqs \({_count('max_num_seqs')}\) exceeds available Mamba"
        rf"(?: cache blocks \({_count('mamba_slots')}\))?",
        rf"lower max_num_seqs to at most {_count('mamba_slots')} or",
    ),
)

HOST_OOM = (
    _own("to 0.17", r"Too large swap space", detail="swap"),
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
        "Docker, systemd",
        said("0.9+", r"Failed core proc\(s\): \{[^}]{0,400}?: -9[,}]", value="{core: -9}"),
        said("0.26+", r"exit code:? \(?(?:-9|137)(?!\d)", value="-9"),
        r"exited with (?:exit )?(?:code|status) (?:-9|137)(?!\d)",
        r"status=9/KILL",
        r"Signals\.SIGKILL",
        weight=ECHO,
    ),
)

_SHM_FRAMES = (r"multiprocessing/shared_memory\.py", r"multiprocessing/synchronize\.py")
SHM = (
    _own(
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
        "Docker",
        said("0.9+", r"Failed core proc\(s\): \{[^}]{0,400}?: -7[,}]", value="{core: -7}"),
        said("0.26+", r"exit code:? \(?(?:-7|135)(?!\d)", value="-7"),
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
    _own(
        "all",
        rf"User-specified max_model_len \({_count('max_model_len')}\) is greater"
        rf"(?: than the derived max_model_len \([\w.]{{1,60}}={_count('model_limit')}(?=\D))?",
        r"is greater than the derived max_model_len",
    ),
)

DTYPE = (
    _own(
        "all",
        r"Bfloat16 is only supported on GPUs",
        r"torch\.bfloat16 is not supported for quantization method",
        detail="bfloat16",
    ),
    _own(
        "all",
        r"torch\.float\d\d is not supported for quantization method",
        said("0.9.1+", r"does not support float16"),
        detail="float16",
    ),
    _sign(
        "vLLM's kernels, Triton",
        said("0.24+", r"FP8 KV cache is not supported"),
        said("0.24+", r"bfloat16 KV cache is not supported"),
        said("0.8.2-0.21, 0.27+", r"does not support fp8 kv-cache"),
        said("0.8-0.20", r"is not compatible with FP8 KV cache"),
        said("0.33+", r"--kv-cache-dtype \w{1,20} is not supported by"),
        said("0.29+", r"requires a BF16[^.:]{0,40} KV cache"),
        said("0.8-0.9, 0.11-0.23, 0.34+", r"Unsupported kv.?cache.?d?type"),
        said("0.4.3+", r"kv-cache is not supported with fp8 checkpoints"),
        r"Unsupported data type of kv cache",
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
    _own("all", r"Cannot find any model weights"),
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
        "Transformers",
        said("0.8+", r"Invalid repository ID or local directory"),
        said("0.8.3+", r"Could not detect config format"),
        said("0.6.1-0.7", r"No supported config format found"),
        r"does not appear to have a file named",
        r"Can't load the configuration of",
        weight=GENERAL,
    ),
)

UNSUPPORTED_MODEL = (
    _sign(
        "Transformers",
        said("all", r"are not supported for now"),
        said("all", r"is not supported by ROCm for now"),
        said("0.10+", r"was supported in vLLM until"),
        said("0.19+", r"is not supported in-tree anymore"),
        r"Transformers does not recognize this architecture",
        said("0.7.2-0.9", r"has no vLLM implementation and the Transformers implementation is not"),
        said("0.7.2+", r"Transformers implementation of .{1,120}? is not compatible"),
        said("0.8.5+", r"Cannot find model module"),
        said("0.10.1+", r"No model architectures are specified"),
        said("all", r"Unknown quantization method"),
    ),
    _own(
        "all",
        r"is not supported for the current GPU",
        r"quantization is currently not supported in ROCm",
        detail="quantization",
    ),
    _own("0.6.4+", r"failed to be inspected", weight=GENERAL, detail="inspection"),
    _sign("Transformers", r"Unrecognized model in", weight=GENERAL),
)

REMOTE_CODE = (
    _sign(
        "Transformers",
        r"contains custom code which must be executed",
        r"requires you to execute the \w{1,20} file",
        r"Please pass the argument trust_remote_code=True",
    ),
    # vLLM also says this of a tokenizer that is merely missing.
    _own("all", r"--trust-remote-code flag in the CLI", weight=GENERAL),
)

BAD_ARGS = (
    _sign(
        "argparse",
        r"error: (?:unrecognized arguments|argument [-\w/]{1,80}:|ambiguous option)",
        r"error: the following arguments are required",
        said("0.5.5-0.11.0", r"you should provide the model as a positional"),
    ),
    _own(
        "all",
        rf"max_num_batched_tokens \(\d+\) must be greater than or equal to max_num_seqs "
        rf"\({_count('least_batched_tokens')}\)",
        rf"max_num_batched_tokens \(\d+\) is smaller than max_model_len "
        rf"\({_count('least_batched_tokens')}\)",
        said("0.8.4+", rf"max_tokens_per_mm_item \({_count('least_batched_tokens')}\) is larger"),
        said(
            "0.17-0.26",
            rf"block_size \({_count('least_batched_tokens')}\) must be <= max_num_batched_tokens",
        ),
    ),
    _own(
        "all",
        said("0.7.3+", r"cannot be greater than (?:the )?max_(?:num_seqs|model_len)"),
        said("to 0.11.0", r"GPU memory utilization must be less than"),
        said("0.6+", r"--enable-auto-tool-choice requires"),
        said("0.6.3+", r"invalid (?:tool call|reasoning) parser"),
        r"does not match the quantization method specified",
        # On some CPUs, and for some tasks, a healthy start says nearly the same.
        said(
            "0.4-0.10",
            r"Chunked prefill (?:is not supported|cannot be used)(?!.{0,50}(?:disabl(?:e|ing) it|ALL pooling))",
        ),
        said("0.11.1+", r"customized max_cudagraph_capture_size"),
        said("0.34+", r"max_cudagraph_capture_size cannot be combined with"),
        said("0.29+", r"--language-model-only is incompatible with"),
        said("0.17+", r"does not have enough slots to"),
    ),
    _own("0.9+", r"appears to be a URI", detail="port_uri"),
    _sign("pydantic", r"validation errors? for", weight=GENERAL),
)

DRIVER = (
    _sign(
        "torch",
        said("0.6.2+", r"Failed to infer device type"),
        said("0.6", r"CUDA_VISIBLE_DEVICES is set to empty string"),
        said("0.5.5+", r"Current node has no \w{1,8} available"),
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
    _own(
        "0.7-0.11.0",
        r"No platform detected",
        r"running on UnspecifiedPlatform",
        weight=HINT,
        detail="no_gpu",
    ),
)

PARALLEL_LAYOUT = (
    _own(
        "all",
        rf"attention heads \({_count('heads')}\) must be divisible"
        rf"(?: by tensor parallel size \({_count('tensor_parallel_size')}\))?",
        said("to 0.5.0", r"must be divisible by pipeline parallel size"),
        said("0.10.2+", r"must be divisible by (?:dcp_size|dcp world size|--decode-context)"),
        said("0.11.1+", r"must be divisible by nnodes"),
        r"size is not aligned with the quantized weight shape",
        said(
            "0.3.3+", r"is not divisible by (?:weight quantization block_|group_size|min_thread_)"
        ),
        r"Pipeline parallelism is (?:not|only) supported",
    ),
    _sign(
        "CUDA, NCCL",
        said(
            "0.13+",
            rf"World size \({_count('world_size')}\) is larger than the number of available GPUs"
            rf"(?: \({_count('gpus')}\))?",
        ),
        said("all", r"number of required \w{1,8} exceeds the total number"),
        said("0.9.1+", r"Not enough resources to allocate"),
        said("0.24+", r"--device-ids index \d+ is out of range"),
        said(
            "0.4.3-0.10",
            r"please set tensor_parallel_size (?:\(\d+\) )?to less than max local gpu count",
        ),
        said("0.11.1+", r"local rank \d+ is out of bounds"),
        said("0.5.5+", r"Cannot provide a placement group"),
        r"invalid device ordinal",
        r"Duplicate GPU detected",
        detail="too_few_gpus",
    ),
    _own("all", r"AssertionError: \d{1,9} is not divisible by \d", weight=GENERAL),
    # With Ray, vLLM then waits.
    _own(
        "all",
        r"number of required \w{1,8} exceeds the total number",
        said("0.5.5+", r"Waiting for creating a placement group"),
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
    _sign(
        "the kernel", r"\[Errno [49]8\] (?:Address already in use|error while attempting to bind)"
    ),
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
    _own("0.14+", r"UVA is not available", detail="uva"),
    _sign("Jetson", r"NVMLError_NotSupported", weight=GENERAL, detail="nvml"),
    _sign("Jetson", r"UnboundLocalError", within=("current_memory_usage",), detail="nvml"),
    _sign("NCCL", r"NCCL WARN Cuda failure \d? invalid argument", detail="nccl_argument"),
    _sign("NCCL", r"Error while attaching to shared memory segment"),
    _own(
        "0.11.1+",
        r"No valid attention backend found",
        r"is not valid for this configuration(?! \()",
        detail="backend",
    ),
    _own("0.17+", r"Timed out waiting for engine core", weight=ECHO, detail="timeout"),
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

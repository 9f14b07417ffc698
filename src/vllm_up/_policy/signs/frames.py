"""The frames of a traceback that tell a cause, or that a sign counts under."""

from vllm_up._policy.signs.system import COMPILER_FRAMES, SHM_FRAMES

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
    *SHM_FRAMES,
    *COMPILER_FRAMES,
    "current_memory_usage",
    *(frame for frames in RAISED_IN.values() for frame in frames),
)

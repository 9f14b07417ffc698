"""Optional parts that can be broken. Each runs for as long as vLLM's own switch leaves it on."""

_OFF = "0"
_WORKER = "vllm/v1/worker/gpu_worker.py:init_device"
_RUN = "vllm/v1/worker/gpu_model_runner.py:_dummy_run"
_GRAPHS = "vllm/v1/worker/gpu_model_runner.py:capture_model torch/cuda/graphs.py:capture_end"
_FLASHINFER_MOE = "flashinfer/fused_moe/core.py:cutlass_fused_moe"
_NO_IMAGE = "CUDA error: no kernel image is available for execution on the device"


def _unless(name, value, since=(0,)):
    return lambda core: core.release < since or core.world.env.get(name) != value


def _attention(core):
    by_variable = core.world.env.get("VLLM_ATTENTION_BACKEND") if core.release < (0, 15) else None
    return "TRITON" not in (core.args.attention_backend or by_variable or "")


def _fused(core):
    return core.compilation.get("pass_config", {}).get("fuse_allreduce_rms", not core.eager)


def _marlin(core):
    """Up to 0.28 it is taken for FP8 only with a variable."""
    is_forced = core.world.env.get("VLLM_TEST_FORCE_FP8_MARLIN") == "1"
    if core.release < (0, 22):
        return is_forced
    return core.args.linear_backend == "marlin" and (is_forced or core.release >= (0, 29))


def _flashinfer_linear(core):
    return not (core.args.linear_backend or core.world.env.get("VLLM_NVFP4_GEMM_BACKEND"))


def _fp4_moe(core):
    core.world.write("Using 'FLASHINFER_CUTLASS' NvFp4 MoE backend out of potential backends")
    return core.args.moe_backend not in ("cutlass", "marlin")


def _full_graphs(core):
    return not core.eager and core.compilation.get("cudagraph_mode") != "PIECEWISE"


# When it runs, whether it does, its frames and its error. Without frames, native code prints it.
PARTS = {
    "sampler": (
        "profile",
        _unless("VLLM_USE_FLASHINFER_SAMPLER", _OFF),
        "flashinfer/sampling.py:get_sampling_module flashinfer/jit/cpp_ext.py:get_cuda_path",
        "Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist",
    ),
    "attention": (
        "profile",
        _attention,
        f"{_RUN} vllm/v1/attention/backends/flashinfer.py:forward",
        _NO_IMAGE,
    ),
    "latent_attention": (
        "profile",
        _attention,
        f"{_RUN} vllm/v1/attention/backends/mla/flashmla.py:forward",
        "this architecture is not known",
    ),
    "encoder_attention": (
        "profile",
        lambda core: core.args.mm_encoder_attn_backend != "TORCH_SDPA",
        "",
        "CUDA error (/build/xformers/third_party/hopper/launch.h:180): invalid argument",
    ),
    "deep_gemm": (
        "warm-up",
        _unless("VLLM_USE_DEEP_GEMM", _OFF),
        "vllm/utils/deep_gemm.py:fp8_gemm_nt",
        "Assertion error (csrc/apis/gemm.hpp:90): Unsupported architecture",
    ),
    "autotuner": ("warm-up", lambda core: core.args.autotune is not False, "hangs", ""),
    "symmetric_memory": (
        "device",
        _unless("VLLM_ALLREDUCE_USE_SYMM_MEM", _OFF),
        f"{_WORKER} torch/distributed/_symmetric_memory/__init__.py:rendezvous",
        "CUDA driver error: invalid device ordinal",
    ),
    "all_reduce_fusion": (
        "profile",
        _fused,
        f"{_RUN} vllm/compilation/passes/fusion/allreduce_rms_fusion.py:__init__",
        "Device does not support multicasting.",
    ),
    **{
        name: ("profile", _unless(f"VLLM_ROCM_USE_{switch}", _OFF), f"{_RUN} {place}", "no module")
        for name, switch, place in (
            ("aiter", "AITER", "aiter/ops/rmsnorm.py:rms_norm"),
            ("aiter_mla", "AITER_MLA", "aiter/mla.py:mla_decode_fwd"),
            ("aiter_moe", "AITER_MOE", "aiter/fused_moe.py:fused_moe"),
            ("aiter_attention", "AITER_MHA", "aiter/ops/mha.py:flash_attn_varlen_func"),
        )
    },
    "skinny_gemm": (
        "profile",
        _unless("VLLM_ROCM_USE_SKINNY_GEMM", _OFF),
        "",
        "/app/csrc/rocm/skinny_gemms.hip:530: void kernel(): Device-side assertion `false' failed.",
    ),
    "nvls": (
        "device",
        _unless("NCCL_NVLS_ENABLE", _OFF),
        "",
        "a:1:1 [0] transport/nvls.cc:254 NCCL WARN Cuda failure 1 'invalid argument'",
    ),
    "cumem_host": (
        "device",
        _unless("NCCL_CUMEM_HOST_ENABLE", _OFF),
        "",
        '!!!!!!! Segfault encountered !!!!!!!\n  File "a.cc", line 92, in ncclCuMemHostEnable()',
    ),
    "quantized_linear": (
        "profile",
        lambda core: not _marlin(core),
        f"{_RUN} vllm/_custom_ops.py:cutlass_scaled_mm",
        "Error Internal",
    ),
    "quantized_moe": (
        "profile",
        lambda core: core.args.moe_backend != "marlin",
        f"{_RUN} vllm/model_executor/layers/fused_moe/cutlass_moe.py:apply",
        "Error Internal",
    ),
    "marlin_variable": (
        "profile",
        lambda core: not _marlin(core),
        "vllm/model_executor/kernels/linear/__init__.py:choose_scaled_mm_linear_kernel",
        "Failed to find a kernel for the layer. Reasons:\nplease set VLLM_TEST_FORCE_FP8_MARLIN=1.",
    ),
    **{
        name: ("profile", is_on, f"{_RUN} {place}", _NO_IMAGE)
        for name, is_on, place in (
            ("flashinfer_linear", _flashinfer_linear, "flashinfer/gemm/gemm_base.py:mm_fp4"),
            ("flashinfer_fp4_moe", _fp4_moe, _FLASHINFER_MOE),
            ("flashinfer_moe", lambda core: core.args.moe_backend is None, _FLASHINFER_MOE),
        )
    },
    "no_triton_moe": (
        "device",
        lambda core: core.args.moe_backend == "triton",
        "vllm/model_executor/layers/fused_moe/oracle/nvfp4.py:map_nvfp4_backend",
        "moe_backend='triton' is not supported for NvFP4 MoE.",
    ),
    "rocm_attention": (
        "profile",
        _attention,
        f"{_RUN} vllm/v1/attention/backends/rocm_attn.py:forward triton/compiler/compiler.py:ir",
        "arange's range must be a power of 2",
    ),
    "triton_cache": (
        "profile",
        _unless("TRITON_ALWAYS_COMPILE", "1"),
        "vllm/v1/attention/backends/flashinfer.py:build triton/compiler/compiler.py:load "
        "json/decoder.py:raw_decode",
        "JSONDecodeError: Expecting value: line 1 column 1 (char 0)",
    ),
    "threads": (
        "device",
        _unless("OMP_NUM_THREADS", "1"),
        "",
        "libgomp: Thread creation failed: Resource temporarily unavailable",
    ),
    "no_encoder": (
        "device",
        lambda core: not core.args.language_model_only,
        "vllm/model_executor/model_loader/default_loader.py:load_weights",
        "Following weights were not initialized from checkpoint: {'visual.blocks.0.norm1.bias'}",
    ),
    "mamba_cache_mode": (
        "device",
        lambda core: core.args.mamba_cache_mode != "align",
        "vllm/model_executor/models/qwen3_next.py:build",
        "It does not support 'all' prefix caching, please use '--mamba-cache-mode=align' instead",
    ),
    "fp4_buffer": (
        "profile",
        _unless("VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE", "400000"),
        "vllm/_custom_ops.py:scaled_fp4_experts_quant",
        "observed m_numtopk = 400000. Use VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE to set this value.",
    ),
    "attention_fault": (
        "profile",
        _attention,
        "flashinfer/prefill.py:paged_run",
        "CUDA error: an illegal memory access was encountered",
    ),
    "xet": (
        "config",
        _unless("HF_HUB_DISABLE_XET", "1"),
        "huggingface_hub/file_download.py:xet_get",
        "Data processing error: CAS service error : HTTP status server error (500)",
    ),
    "expired_token": (
        "config",
        lambda core: "HF_HUB_DISABLE_IMPLICIT_TOKEN" not in core.world.env,
        "huggingface_hub/utils/_http.py:hf_raise_for_status",
        'Repository Not Found for url: https://hub.invalid/a\nUser Access Token "ci" is expired',
    ),
    "no_modelscope": (
        "config",
        _unless("HF_HUB_OFFLINE", "1"),
        "modelscope/hub/api.py:get_model_files urllib3/connection.py:connect",
        "ConnectionError: [Errno 111] Connection refused",
    ),
    "ptxas": (
        "profile",
        lambda core: "TRITON_PTXAS_BLACKWELL_PATH" not in core.world.env,
        f"{_RUN} triton/backends/nvidia/compiler.py:make_cubin",
        "ptxas-blackwell fatal   : Value 'sm_110a' is not defined for option 'gpu-name'",
    ),
    "pinned_memory": (
        "device",
        _unless("VLLM_WSL2_ENABLE_PIN_MEMORY", "1", since=(0, 24)),
        _WORKER,
        "UVA is not available",
    ),
    "fork": (
        "device",
        _unless("VLLM_WORKER_MULTIPROC_METHOD", "spawn"),
        f"{_WORKER} torch/cuda/__init__.py:_lazy_init",
        "Cannot re-initialize CUDA in forked subprocess.",
    ),
    "nvml_after_fork": (
        "device",
        _unless("VLLM_WORKER_MULTIPROC_METHOD", "spawn"),
        f"{_WORKER} vllm/third_party/pynvml.py:nvmlInit",
        "NVMLError_NotSupported: Not Supported",
    ),
    "oneccl": (
        "device",
        _unless("CCL_ZE_IPC_EXCHANGE", "sockets"),
        "",
        "|CCL_ERROR| ze_fd_manager.cpp:143 init_device_fds: condition dir failed",
    ),
    "slow_load": (
        "device",
        lambda core: int(core.world.env.get("VLLM_ENGINE_READY_TIMEOUT_S", 600)) < 900,
        "vllm/v1/engine/core_client.py:__init__",
        "Timed out waiting for engine core processes to start.",
    ),
    "lost_port": (
        "device",
        lambda core: core.world.earlier_starts < 1,
        f"{_WORKER} torch/distributed/rendezvous.py:_create_c10d_store",
        "The server socket has failed to listen on any local network address. name: EADDRINUSE",
    ),
    "busy_hub": (
        "config",
        lambda core: core.world.earlier_starts < 2 and "HF_HUB_OFFLINE" not in core.world.env,
        "huggingface_hub/utils/_http.py:hf_raise_for_status",
        "503 Server Error: Service Unavailable for url: https://hub.invalid/api/models/org/model",
    ),
    "no_hub": (
        "config",
        _unless("HF_HUB_OFFLINE", "1"),
        "huggingface_hub/hf_api.py:list_repo_tree httpx/_transports/default.py:handle_request",
        "ConnectError: [Errno -3] Temporary failure in name resolution",
    ),
    "full_graphs": ("warm-up", _full_graphs, _GRAPHS, "CUDA error: misaligned address"),
    "all_graphs": (
        "warm-up",
        lambda core: not core.eager,
        _GRAPHS,
        "CUDA error: misaligned address",
    ),
}
KERNELS = ("sampler", "attention", "deep_gemm", "autotuner", "all_reduce_fusion", "full_graphs")


def run_parts(core, moment):
    for name in core.world["broken"]:
        when, is_on, frames, error = PARTS[name]
        if when != moment or not is_on(core):
            continue
        if frames == "hangs":
            core.world.write("flashinfer.jit: [Autotuner]: Autotuning process starts ...")
            core.world.hang()
        if not frames:
            core.world.write(error)
            raise SystemExit(1)
        raise_under(frames, RuntimeError(error))


def raise_under(frames, error):
    """Raises it with a traceback through these `path:function`."""

    call = None
    for place in reversed(frames.split()):
        path, name = place.split(":")
        scope, body = {"inner": call, "error": error}, "inner()" if call else "raise error"
        exec(compile(f"def {name}(): {body}", f"/site-packages/{path}", "exec"), scope)
        call = scope[name]
    call()

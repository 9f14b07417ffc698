"""Known cures that the launcher does not apply, by the kind of failure that they are for."""

from vllm_up._policy.case import Case

# By cause, or None for any, and by the detail that a sign or a frame gives.
_CURES = {
    (None, "jetson"): "on a Jetson, free the page cache on the host first: "
    "`sudo sysctl -w vm.drop_caches=3`",
    ("oom_profile", "media"): "allow fewer images or videos in a request: --limit-mm-per-prompt",
    ("host_oom", "swap"): "pass --swap-space=1: that many GiB of RAM are pinned for each GPU",
    ("p2p", "all_reduce"): "if PYTORCH_CUDA_ALLOC_CONF has expandable_segments:True, take that out",
    ("compile", "ptxas"): "set TRITON_PTXAS_PATH=/usr/local/cuda/bin/ptxas: "
    "Triton's own ptxas may be too old for this GPU",
    ("compile", "compiler"): "install a C compiler and Python's headers, which Triton needs even "
    "in eager mode: `apt-get install build-essential python3-dev`",
    ("compile", "nvcc"): "install the CUDA toolkit and ninja, and set CUDA_HOME; or install "
    "flashinfer-jit-cache, which has the kernels built",
    ("compile", "damaged_cache"): "delete ~/.cache/vllm/torch_compile_cache, or set "
    "VLLM_DISABLE_COMPILE_CACHE=1",
    ("dtype", "bfloat16"): "pass --dtype=float16, or let the launcher do so by --up-allow float16; "
    "its range is smaller, so answers may change",
    ("dtype", "float16"): "pass the --dtype that the message names: bfloat16 needs compute "
    "capability 8.0, and float32 twice the memory",
    ("dtype", "kv_dtype"): "pass --kv-cache-dtype=auto",
    ("model_not_found", "path"): "a folder that does not exist is taken for a name on the Hub: "
    "check the path, and in a container the volume that holds it",
    ("model_not_found", "offline"): "the model is not in the cache and the Hub was not reached: "
    "unset HF_HUB_OFFLINE, check the network, or mount the cache at HF_HOME",
    ("unsupported_model", "quantization"): "this GPU cannot run that quantization: "
    "use a checkpoint in another format",
    ("unsupported_model", "inspection"): "this is often a broken installation: "
    "read the first import error in the log",
    ("bad_args", "port_uri"): "unset VLLM_PORT: Kubernetes sets it for a Service named vllm, "
    "unless the pod has `enableServiceLinks: false`",
    (
        "driver",
        "no_gpu",
    ): "give the container the GPU: `--gpus all`, on a Jetson `--runtime=nvidia`, "
    "on AMD `--device /dev/kfd --device /dev/dri`; and check CUDA_VISIBLE_DEVICES",
    ("driver", "old_driver"): "update the host's driver and reboot, "
    "or use a vLLM built for the CUDA version that `nvidia-smi` shows",
    ("driver", "build"): "use a vLLM and a torch built for this GPU and its CUDA or ROCm version",
    ("other", "uva"): "under WSL2 set VLLM_WSL2_ENABLE_PIN_MEMORY=1, "
    "or use the older model runner by VLLM_USE_V2_MODEL_RUNNER=0",
    ("other", "nvml"): "this GPU does not answer NVML, as on a Jetson: use a vLLM built for it",
    ("other", "nccl_argument"): "unset NCCL_BUFFSIZE if it is set: with it, NCCL can fail as if "
    "/dev/shm were full",
    ("other", "backend"): "leave the attention backend to vLLM, and pass --kv-cache-dtype=auto",
    ("other", "timeout"): "if the model is only slow to load, set VLLM_ENGINE_READY_TIMEOUT_S=3600",
    (
        None,
        "nccl_vague",
    ): "set NCCL_DEBUG=WARN to see NCCL's own reason, and unset any NCCL_BUFFSIZE of yours; "
    "the likeliest cure follows",
}


def known_cures(case: Case) -> list[str]:
    return [
        cure
        for (cause, detail), cure in _CURES.items()
        if cause in (None, case.failure.cause) and case.shows(detail)
    ]

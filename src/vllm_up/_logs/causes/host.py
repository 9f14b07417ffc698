"""The machine is not as the line needs it, and every failure that has no other name."""

from vllm_up._logs.signature import ECHO, GENERAL, HINT, Rows, count, from_vllm, only_in, signature
from vllm_up._situation import Cause, Detail

ROWS = Rows()

ROWS.add(
    Cause.DRIVER,
    signature(
        "torch",
        only_in("0.6.2+", r"Failed to infer device type"),
        only_in("0.6-0.8", r"CUDA_VISIBLE_DEVICES is set to empty string"),
        only_in("0.5.5-0.32", r"Current node has no \w{1,8} available"),
        r"Device string must not be empty",
        r"No HIP GPUs are available",
        r"No CUDA GPUs are available",
        r"Found no NVIDIA driver",
        r"-capable device is detected",
        r"libcuda\.so(?:\.1)?: cannot open shared object",
        r"could not select device driver",
        detail=Detail.NO_GPU,
    ),
    signature(
        "Jetson",
        r"NvRmMemInit\w{0,10} failed with Permission denied",
        weight=GENERAL,
        explains=True,
        detail=Detail.VIDEO_GROUP,
    ),
    signature("CUDA", r"busy or unavailable", weight=GENERAL, detail=Detail.EXCLUSIVE),
    signature(
        "CUDA, ROCm",
        r"driver on your system is too old",
        r"driver version is insufficient",
        r"compiled with an unsupported toolchain",
        r"forward compatibility was attempted",
        r"unsupported display driver",
        r"Driver/library version mismatch",
        r"unsatisfied condition: cuda>=",
        detail=Detail.OLD_DRIVER,
    ),
    signature(
        "CUDA, ROCm",
        r"no kernel image is available",
        r"HIP error: invalid device function",
        r"hipErrorNoBinaryForGpu",
        r"device kernel image is invalid",
        r"Torch not compiled with CUDA enabled",
        r"libcudart\.so[.\d]{0,6}: cannot open shared object",
        detail=Detail.BUILD,
    ),
    # With NVSwitches, until the fabric manager has come up after a boot.
    signature(
        "CUDA",
        r"system not yet initialized",
        r"cudaErrorSystemNotReady",
        r"CUDA_ERROR_SYSTEM_NOT_READY",
        weight=GENERAL,
        detail=Detail.NOT_READY,
        advice="wait for the driver, and see `systemctl status nvidia-fabricmanager`",
    ),
    signature(
        "CUDA",
        r"Unexpected error from cudaGetDeviceCount\(\)(?!.{0,200}out of memory)",
        r"CUDA driver initialization failed",
        r"CUDA unknown error",
        r"Failed to initialize NVML",
        weight=GENERAL,
    ),
    from_vllm(
        "0.7-0.11.0",
        r"No platform detected",
        r"running on UnspecifiedPlatform",
        weight=HINT,
        detail=Detail.NO_GPU,
    ),
    raised_in=(r"torch/cuda/__init__\.py, line \d+, in _lazy_init",),
)

ROWS.add(
    Cause.PARALLEL_LAYOUT,
    from_vllm(
        "all",
        rf"attention heads \({count('heads')}\) must be divisible"
        rf"(?: by tensor parallel size \({count('tensor_parallel_size')}\))?",
        only_in("to 0.5.0", r"must be divisible by pipeline parallel size"),
        only_in("0.10.2+", r"must be divisible by (?:dcp_size|dcp world size|--decode-context)"),
        only_in("0.11.1+", r"must be divisible by nnodes"),
        r"size is not aligned with the quantized weight shape",
        only_in(
            "0.3.3+", r"is not divisible by (?:weight quantization block_|group_size|min_thread_)"
        ),
        r"Pipeline parallelism is (?:not|only) supported",
    ),
    signature(
        "CUDA, NCCL",
        only_in(
            "0.13+",
            rf"World size \({count('world_size')}\) is larger than the number of available GPUs"
            rf"(?: \({count('gpus')}\))?",
        ),
        only_in("all", r"number of required \w{1,8} exceeds the total number"),
        only_in("0.9.1+", r"Not enough resources to allocate"),
        only_in("0.24+", r"--device-ids index \d+ is out of range"),
        only_in(
            "0.4.3-0.10",
            r"please set tensor_parallel_size (?:\(\d+\) )?to less than max local gpu count",
        ),
        only_in("0.11.1+", r"local rank \d+ is out of bounds"),
        only_in("0.5.5+", r"Cannot provide a placement group"),
        r"invalid device ordinal",
        r"Duplicate GPU detected",
        r"Multiple Ranks are using the same GPU",
        detail=Detail.TOO_FEW_GPUS,
    ),
    from_vllm("all", r"AssertionError: \d{1,9} is not divisible by \d", weight=GENERAL),
    # With Ray, vLLM then waits.
    from_vllm(
        "all",
        r"number of required \w{1,8} exceeds the total number",
        only_in("0.5.5+", r"Waiting for creating a placement group"),
        weight=HINT,
        detail=Detail.TOO_FEW_GPUS,
    ),
    raised_in=("verify_with_parallel_config", "ensure_divisibility"),
)

ROWS.add(
    Cause.PORT_IN_USE,
    signature(
        "torch, ZeroMQ",
        r"server socket has failed to (?:listen|bind).{0,300}?address already in use",
        r"EADDRINUSE",
        r"ZMQError: Address already in use",
        detail=Detail.INTERNAL_PORT,
    ),
    signature(
        "the kernel", r"\[Errno [49]8\] (?:Address already in use|error while attempting to bind)"
    ),
    signature("Docker", r"port is already allocated", r"bind: address already in use"),
    # Old releases bind their port last.
    ends_a_server=True,
)

ROWS.add(
    Cause.DISK_FULL,
    signature(
        "the kernel",
        # With its number in brackets it is NCCL's, and about /dev/shm.
        r"No space left on device(?! \(28\))",
        r"Disk quota exceeded",
        r"database or disk is full",
    ),
    signature("the Hub", r"Not enough free disk space", weight=HINT),
)

ROWS.add(
    Cause.ENVIRONMENT,
    from_vllm("0.14+", r"UVA is not available", detail=Detail.UVA),
    signature(
        "oneCCL",
        r"ze_fd_manager\.cpp:\d+ \w{1,40}: (?:condition|EXCEPTION)",
        r"opendir failed: could not open",
        detail=Detail.CCL,
    ),
    signature(
        "OpenMP, OpenBLAS, tokenizers",
        r"libgomp: Thread creation failed",
        r"OMP: Error #34",
        r"blas_thread_init: pthread_create failed",
        r"ThreadPoolBuildError",
        weight=GENERAL,
        detail=Detail.THREADS,
    ),
    signature(
        "Docker, a shell",
        r"exec: (?:vllm|python3?):? (?:executable file )?not found",
        r"vllm: (?:command )?not found",
        r"failed to run command vllm: No such file",
        detail=Detail.NO_VLLM,
    ),
    from_vllm("0.17+", r"Timed out waiting for engine core", weight=ECHO, detail=Detail.TIMEOUT),
)

# Failures with known advice but no name of their own, and some that only look like a named one.
ROWS.add(
    Cause.OTHER,
    signature(
        "Jetson",
        r"NVMLError_NotSupported",
        weight=GENERAL,
        detail=Detail.NVML,
        advice="this GPU does not answer NVML, as on a Jetson: use the vLLM image for your JetPack",
    ),
    signature("Jetson", r"UnboundLocalError", within=("current_memory_usage",), detail=Detail.NVML),
    signature(
        "NCCL",
        r"NCCL WARN Cuda failure \d? invalid argument",
        detail=Detail.NCCL_ARGUMENT,
        advice="unset NCCL_BUFFSIZE if it is set: with it, NCCL can fail as if /dev/shm were full",
    ),
    signature("NCCL", r"Error while attaching to shared memory segment"),
)

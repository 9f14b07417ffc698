"""The code that runs has failed: its installation, one of its kernels, or vLLM itself."""

import signal

from vllm_up._logs.signature import GENERAL, Rows, from_vllm, only_in, signature
from vllm_up._situation import Cause, Detail

ROWS = Rows()

ROWS.add(
    Cause.KERNEL,
    signature(
        "NCCL",
        r"Disable NVLS",
        r"nvls\.cc:\d+ (?:\(\w{1,60}\) )?NCCL WARN (?!.{0,20}out of memory)",
        r"ncclCuMemHostEnable",
    ),
    signature("ROCm", r"skinny_gemms\.\w{2,3}:\d"),
    signature("xformers, FlashAttention", r"CUDA error \(/", weight=GENERAL),
    from_vllm(
        "0.11.1+",
        r"No valid attention backend found",
        r"is not valid for this configuration(?! \()",
        detail=Detail.BACKEND,
    ),
)

ROWS.add(
    Cause.GPU_FAULT,
    signature(
        "CUDA, ROCm, Intel's driver",
        r"illegal memory access was encountered",
        r"illegal instruction was encountered",
        r"unspecified launch failure",
        r"error: misaligned address",
        r"device-side assert triggered",
        r"CUDA_ERROR_ILLEGAL_ADDRESS",
        r"BLAS_STATUS_EXECUTION_FAILED",
        r"Memory access fault by GPU",
        r"HSA_STATUS_ERROR_(?:EXCEPTION|MEMORY|ILLEGAL)",
        r"UR_RESULT_ERROR_DEVICE_LOST",
        weight=GENERAL,
    ),
    signature(
        "the driver",
        r"uncorrectable (?:ECC|NVLink) error",
        r"GPU has fallen off the bus",
        r"HW Exception by GPU",
        detail=Detail.HARDWARE,
        advice="this points at the GPU itself: reset it or reboot, and replace it if that recurs",
    ),
    ends_a_server=True,
)

ROWS.add(
    Cause.HANG,
    from_vllm("0.6.5+", r"RPC call to \w{1,60} timed out", weight=GENERAL, detail=Detail.RPC),
    signature(
        "NCCL's watchdog, Ray",
        r"Watchdog caught collective operation timeout",
        r"watchdog got stuck",
        r"RayChannelTimeoutError",
        r"failed to pass monitoredBarrier",
        only_in("0.4-0.10", r"Engine iteration timed out"),
        weight=GENERAL,
    ),
    ends_a_server=True,
)

ROWS.add(
    Cause.BROKEN_INSTALL,
    from_vllm(
        "0.6.4+",
        r"failed to be inspected",
        weight=GENERAL,
        wraps=True,
        explains=True,
        detail=Detail.INSPECTION,
    ),
    signature(
        "a shell",
        r"Illegal instruction \(core dumped\)",
        r"Signals\.SIGILL",
        detail=Detail.CPU,
        advice="this build needs instructions that the CPU lacks: use one that was built for it",
    ),
    signal=signal.SIGILL,
)

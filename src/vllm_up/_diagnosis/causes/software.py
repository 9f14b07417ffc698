"""The code that runs has failed: its installation, one of its kernels, or vLLM itself."""

import signal

from vllm_up._diagnosis import fixes
from vllm_up._diagnosis.causes.cause import Holds, cause
from vllm_up._diagnosis.signature import GENERAL, from_vllm, only_in, signature

_FEWER_GRAPHS = ("skip_compile_cache", "use_piecewise_graphs", "try_eager")

KERNEL = cause(
    "kernel",
    "a kernel or backend does not work on this GPU",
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
        detail="backend",
        advice="leave the attention backend to vLLM, and pass --kv-cache-dtype=auto",
    ),
    advice=fixes.do_without_the_kernel,
    remedies=("turn_off_component",),
    last_resorts=("use_piecewise_graphs", "leave_compiled_code"),
    holds=Holds.NEVER,
    inspects=True,
    may_be_our_flag=True,
    may_be_our_fork=True,
    may_be_kept_code=True,
)

GPU_FAULT = cause(
    "gpu_fault",
    "a kernel crashed on the GPU",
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
        detail="hardware",
        advice="this points at the GPU itself: reset it or reboot, and replace it if that recurs",
    ),
    advice=fixes.avoid_the_fault,
    remedies=("turn_off_component", *_FEWER_GRAPHS),
    holds=Holds.NEVER,
    ends_a_server=True,
    exit_code=None,
    may_be_our_fork=True,
    may_be_kept_code=True,
)

HANG = cause(
    "hang",
    "the engine stopped making progress",
    from_vllm(
        "0.6.5+",
        r"RPC call to \w{1,60} timed out",
        weight=GENERAL,
        detail="rpc",
    ),
    signature(
        "NCCL's watchdog, Ray",
        r"Watchdog caught collective operation timeout",
        r"watchdog got stuck",
        r"RayChannelTimeoutError",
        only_in("0.4-0.10", r"Engine iteration timed out"),
        weight=GENERAL,
    ),
    advice=fixes.get_it_moving,
    remedies=("turn_off_component",),
    holds=Holds.NEVER,
    ends_a_server=True,
    exit_code=None,
    may_be_our_fork=True,
    may_be_kept_code=True,
)

BROKEN_INSTALL = cause(
    "broken_install",
    "the installed packages do not fit together",
    from_vllm("0.6.4+", r"failed to be inspected", weight=GENERAL, wraps=True, detail="inspection"),
    signature(
        "a shell",
        r"Illegal instruction \(core dumped\)",
        r"Signals\.SIGILL",
        detail="cpu",
        advice="this build needs instructions that the CPU lacks: use one that was built for it",
    ),
    advice=fixes.mend_the_install,
    remedies=("turn_off_component",),
    holds=Holds.NEVER,
    inspects=True,
    not_only_vllm=True,
    signal=signal.SIGILL,
)

ENGINE_BUG = cause(
    "engine_bug",
    "vLLM's own code failed",
    advice=fixes.report_the_bug,
    remedies=_FEWER_GRAPHS,
    holds=Holds.NEVER,
    inspects=True,
    may_be_our_flag=True,
    not_only_vllm=True,
    exit_code=None,
    may_be_our_fork=True,
    may_be_kept_code=True,
)

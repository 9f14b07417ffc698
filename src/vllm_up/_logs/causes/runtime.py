"""What vLLM runs on has failed: /dev/shm, the links between GPUs, or a compiler."""

import signal

from vllm_up._logs.scan import N
from vllm_up._logs.signature import ECHO, GENERAL, HINT, Rows, from_vllm, only_in, signature
from vllm_up._situation import Cause, Detail

_SHM_FRAMES = (r"multiprocessing/shared_memory\.py", r"multiprocessing/synchronize\.py")
_COMPILER_FRAMES = (r"vllm/compilation/", r"torch/_inductor/", r"triton/(?:compiler|runtime)/")
_ASK = "set NCCL_DEBUG=WARN to see NCCL's own reason, and unset any NCCL_BUFFSIZE of yours"

ROWS = Rows()

ROWS.add(
    Cause.SHM,
    from_vllm(
        "0.27+",
        r"Insufficient space in /dev/shm"
        rf"(?:.{{0,200}}?(?P<required_mib>{N}) MiB required(?:, (?P<free_mib>{N}) MiB free)?)?",
    ),
    # To NCCL 2.18. Under Ray the driver may wait for ever for the worker that died of this.
    signature("NCCL", r"SIGBUS received", r"Fatal Python error: Bus error", fatal=True),
    signature(
        "NCCL, torch",
        r"failed to extend /dev/shm/",
        r"Error while creating shared memory segment",
        r"posix_fallocate failed: No space",
        r"unable to (?:write to|allocate shared memory\(shm\) for) file </torch_",
        r"No space left on device(?:\(28\))?: /(?:dev/shm|psm_)",
        r"Caught signal 7",
    ),
    signature("Python", r"\[Errno 28\]", within=_SHM_FRAMES),
    signature("a shell", r"Bus error", weight=GENERAL),
    signature(
        "Docker",
        only_in("0.9+", r"Failed core proc\(s\): \{[^}]{0,400}?: -7[,}]", value="{core: -7}"),
        only_in("0.4.2+", r"exit code:? \(?(?:-7|135)(?!\d)", value="-7"),
        r"exited with (?:exit )?(?:code|status) (?:-7|135)(?!\d)",
        weight=ECHO,
    ),
    signature(
        "NCCL", r"unhandled system error", weight=ECHO, detail=Detail.NCCL_VAGUE, advice=_ASK
    ),
    signature("Ray", r"exceeds memory available in /dev/shm", weight=HINT),
    ends_a_server=True,
    raised_in=("check_shm_free_space",),
    signal=signal.SIGBUS,
)

ROWS.add(
    Cause.P2P,
    signature(
        "CUDA, NCCL",
        r"peer access is not supported",
        r"peer mapping resources exhausted",
        r"cudaErrorPeerAccess",
        r"failed to peer with device",
        r"p2p\.cc:\d+ (?:\(\w{1,60}\) )?NCCL WARN (?!.{0,20}out of memory)",
        r"hipIpcGetMemHandle failed",
    ),
    signature(
        "vLLM's all-reduce",
        r"custom_all_reduce(?:_hip)?\.cuh?:\d+ (?!\d|out of memory)",
        detail=Detail.ALL_REDUCE,
        advice="if PYTORCH_CUDA_ALLOC_CONF has expandable_segments:True, take that out",
    ),
    signature(
        "NCCL",
        r"unhandled cuda error",
        r"NCCL error.{0,200}?(?:internal error|invalid usage)",
        weight=ECHO,
        detail=Detail.NCCL_VAGUE,
        advice=_ASK,
    ),
    raised_in=(r"device_communicators/custom_all_reduce(?:_utils)?\.py",),
)

ROWS.add(
    Cause.COMPILE,
    signature(
        "Triton",
        r"ptxas(?:-blackwell)? fatal",
        r"PTXASError",
        r"Command \[[\w/.-]{0,200}ptxas",
        r"Triton PTX codegen error",
        detail=Detail.PTXAS,
        advice="set TRITON_PTXAS_PATH=/usr/local/cuda/bin/ptxas, and "
        "TRITON_PTXAS_BLACKWELL_PATH to the same: Triton's own ptxas may be too old for this "
        "GPU\nor upgrade torch and Triton",
    ),
    signature(
        "Triton, Inductor",
        r"Failed to find C compiler",
        r"No working C\+\+ compiler",
        r"Python\.h: No such file",
        r"cannot find -lcuda",
        r"Command \[[\w/.-]{0,80}(?:gcc|cc|g\+\+),",
        detail=Detail.COMPILER,
        advice="install a C compiler and Python's headers, which Triton needs even in eager "
        "mode: `apt-get install build-essential python3-dev`",
    ),
    signature(
        "FlashInfer",
        r"Could not find nvcc",
        r"nvcc(?:: (?:command )?not found|: No such file| fatal)",
        r"No such file or directory: (?:[\w/.-]{0,80}nvcc|ninja)",
        r"CUDA_HOME environment variable is not set",
        detail=Detail.NVCC,
        advice="install a CUDA toolkit as new as torch's, and ninja, and set CUDA_HOME; "
        "or install flashinfer-jit-cache, which has the kernels built",
    ),
    signature(
        "a damaged compile cache",
        r"UnpicklingError",
        r"EOFError: Ran out",
        r"JSONDecodeError",
        r"BadZipFile",
        r"SyntaxError",
        r"FileNotFoundError",
        r"file too short",
        within=_COMPILER_FRAMES,
        weight=GENERAL,
        detail=Detail.DAMAGED_CACHE,
    ),
    signature(
        "a damaged compile cache",
        r"Bytes object is corrupted",
        r"torch_compile_cache",
        r"torchinductor_",
        line=r"corrupt|(?:NotFound|Unpickling|EOF|Decode|Import)Error",
        weight=GENERAL,
        detail=Detail.DAMAGED_CACHE,
    ),
    signature(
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
    raised_in=(
        r"triton/(?:backends/\w{1,20}/compiler|compiler/\w{1,40}|runtime/build)\.py",
        r"torch/_inductor/(?:compile_fx|codecache|async_compile|cpp_builder)\.py",
        r"torch/utils/cpp_extension\.py",
        r"flashinfer/jit/",
    ),
)

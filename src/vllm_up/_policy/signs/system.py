"""Signs of a fault around the engine: /dev/shm, links, compilers, drivers, ports and disks."""

from vllm_up._engine.release import said
from vllm_up._engine.scan import N
from vllm_up._policy.signs.notation import ECHO, GENERAL, HINT, own, sign

SHM_FRAMES = (r"multiprocessing/shared_memory\.py", r"multiprocessing/synchronize\.py")
SHM = (
    own(
        "0.27+",
        r"Insufficient space in /dev/shm"
        rf"(?:.{{0,200}}?(?P<required_mib>{N}) MiB required(?:, (?P<free_mib>{N}) MiB free)?)?",
    ),
    # To NCCL 2.18. Under Ray the driver may wait for ever for the worker that died of this.
    sign("NCCL", r"SIGBUS received", r"Fatal Python error: Bus error", fatal=True),
    sign(
        "NCCL, torch",
        r"failed to extend /dev/shm/",
        r"Error while creating shared memory segment",
        r"posix_fallocate failed: No space",
        r"unable to (?:write to|allocate shared memory\(shm\) for) file </torch_",
        r"No space left on device(?:\(28\))?: /(?:dev/shm|psm_)",
        r"Caught signal 7",
    ),
    sign("Python", r"\[Errno 28\]", within=SHM_FRAMES),
    sign("a shell", r"Bus error", weight=GENERAL),
    sign(
        "Docker",
        said("0.9+", r"Failed core proc\(s\): \{[^}]{0,400}?: -7[,}]", value="{core: -7}"),
        said("0.4.2+", r"exit code:? \(?(?:-7|135)(?!\d)", value="-7"),
        r"exited with (?:exit )?(?:code|status) (?:-7|135)(?!\d)",
        weight=ECHO,
    ),
    sign("NCCL", r"unhandled system error", weight=ECHO, detail="nccl_vague"),
    sign("Ray", r"exceeds memory available in /dev/shm", weight=HINT),
)

P2P = (
    sign(
        "CUDA, NCCL",
        r"peer access is not supported",
        r"peer mapping resources exhausted",
        r"cudaErrorPeerAccess",
        r"failed to peer with device",
        r"transport/p2p\.cc:\d+ NCCL WARN (?!.{0,20}out of memory)",
        r"hipIpcGetMemHandle failed",
    ),
    sign(
        "vLLM's all-reduce",
        r"custom_all_reduce(?:_hip)?\.cuh?:\d+ (?!\d|out of memory)",
        detail="all_reduce",
    ),
    sign("NCCL", r"unhandled cuda error", weight=ECHO, detail="nccl_vague"),
)

COMPILER_FRAMES = (r"vllm/compilation/", r"torch/_inductor/", r"triton/(?:compiler|runtime)/")
COMPILE = (
    sign(
        "Triton",
        r"ptxas(?:-blackwell)? fatal",
        r"PTXASError",
        r"Command \[[\w/.-]{0,200}ptxas",
        r"Triton PTX codegen error",
        detail="ptxas",
    ),
    sign(
        "Triton, Inductor",
        r"Failed to find C compiler",
        r"No working C\+\+ compiler",
        r"Python\.h: No such file",
        r"cannot find -lcuda",
        r"Command \[[\w/.-]{0,80}(?:gcc|cc|g\+\+),",
        detail="compiler",
    ),
    sign(
        "FlashInfer",
        r"Could not find nvcc",
        r"nvcc(?:: (?:command )?not found|: No such file| fatal)",
        r"No such file or directory: (?:[\w/.-]{0,80}nvcc|ninja)",
        r"CUDA_HOME environment variable is not set",
        detail="nvcc",
    ),
    sign(
        "a damaged compile cache",
        r"UnpicklingError",
        r"EOFError: Ran out",
        r"JSONDecodeError",
        r"BadZipFile",
        r"SyntaxError",
        r"FileNotFoundError",
        r"file too short",
        within=COMPILER_FRAMES,
        weight=GENERAL,
        detail="damaged_cache",
    ),
    sign(
        "a damaged compile cache",
        r"Bytes object is corrupted",
        r"torch_compile_cache",
        r"torchinductor_",
        line=r"corrupt|(?:NotFound|Unpickling|EOF|Decode|Import)Error",
        weight=GENERAL,
        detail="damaged_cache",
    ),
    sign(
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

DRIVER = (
    sign(
        "torch",
        said("0.6.2+", r"Failed to infer device type"),
        said("0.6-0.8", r"CUDA_VISIBLE_DEVICES is set to empty string"),
        said("0.5.5-0.32", r"Current node has no \w{1,8} available"),
        r"Device string must not be empty",
        r"No HIP GPUs are available",
        r"No CUDA GPUs are available",
        r"Found no NVIDIA driver",
        r"-capable device is detected",
        r"libcuda\.so(?:\.1)?: cannot open shared object",
        r"could not select device driver",
        detail="no_gpu",
    ),
    sign(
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
    sign(
        "CUDA, ROCm",
        r"no kernel image is available",
        r"HIP error: invalid device function",
        r"hipErrorNoBinaryForGpu",
        r"Torch not compiled with CUDA enabled",
        r"libcudart\.so[.\d]{0,6}: cannot open shared object",
        detail="build",
    ),
    sign(
        "CUDA",
        r"Unexpected error from cudaGetDeviceCount\(\)(?!.{0,200}out of memory)",
        r"CUDA driver initialization failed",
        r"CUDA unknown error",
        r"system not yet initialized",
        r"busy or unavailable",
        r"Failed to initialize NVML",
        weight=GENERAL,
    ),
    own(
        "0.7-0.11.0",
        r"No platform detected",
        r"running on UnspecifiedPlatform",
        weight=HINT,
        detail="no_gpu",
    ),
)

PORT_IN_USE = (
    sign(
        "torch, ZeroMQ",
        r"server socket has failed to (?:listen|bind).{0,300}?address already in use",
        r"EADDRINUSE",
        r"ZMQError: Address already in use",
        detail="internal_port",
    ),
    sign(
        "the kernel", r"\[Errno [49]8\] (?:Address already in use|error while attempting to bind)"
    ),
    sign("Docker", r"port is already allocated", r"bind: address already in use"),
)

DISK_FULL = (
    sign(
        "the kernel",
        # With its number in brackets it is NCCL's, and about /dev/shm.
        r"No space left on device(?! \(28\))",
        r"Disk quota exceeded",
        r"database or disk is full",
    ),
    sign("the Hub", r"Not enough free disk space", weight=HINT),
)

# Failures with a known cure but no name of their own, and some that only look like a named one.
OTHER = (
    own("0.14+", r"UVA is not available", detail="uva"),
    sign("Jetson", r"NVMLError_NotSupported", weight=GENERAL, detail="nvml"),
    sign("Jetson", r"UnboundLocalError", within=("current_memory_usage",), detail="nvml"),
    sign("NCCL", r"NCCL WARN Cuda failure \d? invalid argument", detail="nccl_argument"),
    sign("NCCL", r"Error while attaching to shared memory segment"),
    own(
        "0.11.1+",
        r"No valid attention backend found",
        r"is not valid for this configuration(?! \()",
        detail="backend",
    ),
    own("0.17+", r"Timed out waiting for engine core", weight=ECHO, detail="timeout"),
)

"""The names of what can go wrong. Their values stand in JSON and in stored files, and stay."""

import enum


class Word(str, enum.Enum):
    """A member that prints as its value, as those of `StrEnum` do from Python 3.11."""

    __str__ = str.__str__


class Cause(Word):
    """Why a start or a server failed. `_logs/causes/` tells it, and `_policy/` responds to it."""

    summary: str

    def __new__(cls, value: str, summary: str = "") -> "Cause":
        member = str.__new__(cls, value)
        member._value_, member.summary = value, summary
        return member

    FREE_MEMORY = "free_memory", "less memory is free than vLLM was told to take"
    KV_TOO_SMALL = "kv_too_small", "the KV cache cannot hold one request of the full context"
    CONTEXT_MISMATCH = (
        "context_mismatch",
        "the API server offers a longer context than the engine holds",
    )
    SPARE_CACHE = "spare_cache", "the cache is larger than --up-requests needs"
    NO_KV_MEMORY = "no_kv_memory", "no memory is left for the KV cache"
    OOM_WEIGHTS = "oom_weights", "memory ran out while the weights were loading"
    OOM_PROFILE = "oom_profile", "memory ran out in a trial run of the largest batch"
    OOM_GRAPHS = "oom_graphs", "memory ran out while CUDA graphs were being captured"
    OOM_KV_ALLOC = "oom_kv_alloc", "memory ran out while the KV cache was being allocated"
    OOM_UNKNOWN = "oom_unknown", "GPU memory ran out"
    MEMORY_CHANGED = (
        "memory_changed",
        "another process freed memory while vLLM was measuring its own",
    )
    MAMBA_SLOTS = (
        "mamba_slots",
        "the cache has fewer slots of recurrent state than there may be sequences",
    )
    HOST_OOM = "host_oom", "the host or the container ran out of RAM"
    SHM = "shm", "/dev/shm is too small"
    P2P = "p2p", "the GPUs cannot reach each other directly"
    COMPILE = "compile", "the model or one of its kernels could not be compiled"
    KERNEL = "kernel", "a kernel or backend does not work on this GPU"
    GPU_FAULT = "gpu_fault", "a kernel crashed on the GPU"
    HANG = "hang", "the engine stopped making progress"
    BROKEN_INSTALL = "broken_install", "the installed packages do not fit together"
    ENGINE_BUG = "engine_bug", "vLLM's own code failed"
    CONTEXT_OVER_MODEL = "context_over_model", "the context is longer than the model's own limit"
    DTYPE = "dtype", "this GPU or model cannot use the number format"
    AUTH = "auth", "the Hub refused access to the model"
    MODEL_NOT_FOUND = "model_not_found", "the model was not found"
    HUB = "hub", "the Hub did not answer"
    MODEL_FILES = "model_files", "a file of the model is damaged or missing"
    WEIGHTS_MISMATCH = (
        "weights_mismatch",
        "the weights do not fit the model that config.json describes",
    )
    UNSUPPORTED_MODEL = "unsupported_model", "this vLLM cannot run this model"
    REMOTE_CODE = "remote_code", "the model needs code from its own repository"
    BAD_ARGS = "bad_args", "vLLM refused its arguments"
    DRIVER = "driver", "vLLM has no GPU that it can use"
    PARALLEL_LAYOUT = "parallel_layout", "the model cannot be split over the GPUs as asked"
    PORT_IN_USE = "port_in_use", "something else has taken vLLM's address"
    DISK_FULL = "disk_full", "a disk is full"
    ENVIRONMENT = "environment", "something around vLLM is not as it needs it"
    NODE_LOST = "node_lost", "another node has ended, or cannot be reached"
    FORKING = "forking", "the start failed in a way that forking could explain"
    KEPT_CODE = "kept_code", "compiled code that the launcher had kept may be damaged"
    KILLED = "killed", "a process of vLLM's was ended from outside"
    OTHER = "other", "vLLM failed for a reason that the launcher cannot name"


GPU_OUT_OF_MEMORY = (
    Cause.OOM_WEIGHTS,
    Cause.OOM_PROFILE,
    Cause.OOM_GRAPHS,
    Cause.OOM_KV_ALLOC,
    Cause.OOM_UNKNOWN,
)


class Detail(Word):
    """Which kind of its cause a failure is, where the remedy or the advice depends on that."""

    ABSENT = "absent"
    ADAPTER = "adapter"
    ALL_REDUCE = "all_reduce"
    BACKEND = "backend"
    BFLOAT16 = "bfloat16"
    BUILD = "build"
    BUSY = "busy"
    BY_SIGNAL = "by_signal"
    CACHED = "cached"
    CACHED_GRAPHS = "cached_graphs"
    CAPTURED = "captured"
    CCL = "ccl"
    CLASH = "clash"
    CLEARED = "cleared"
    COMPILED = "compiled"
    COMPILER = "compiler"
    CONNECTOR = "connector"
    CONTEXT = "context"
    CPU = "cpu"
    CUT_OFF = "cut_off"
    DAMAGED_CACHE = "damaged_cache"
    DRAFT = "draft"
    EXCLUSIVE = "exclusive"
    EXPIRED = "expired"
    FITTED = "fitted"
    FLOAT16 = "float16"
    FORK = "fork"
    FP4 = "fp4"
    GRAPHS = "graphs"
    GUARD = "guard"
    HANG = "hang"
    HARDWARE = "hardware"
    IMPORT = "import"
    # The plugin reported it while the engine could still go on.
    IN_PLACE = "in_place"
    INSPECTION = "inspection"
    INTERNAL_PORT = "internal_port"
    JETSON = "jetson"
    KV_DTYPE = "kv_dtype"
    LIMITS = "limits"
    MEDIA = "media"
    NCCL_ARGUMENT = "nccl_argument"
    NCCL_VAGUE = "nccl_vague"
    NETWORK = "network"
    NO_ENCODER = "no_encoder"
    NO_FRAMES = "no_frames"
    NO_GPU = "no_gpu"
    # A saved log does not show which flags vLLM had.
    NO_LINE = "no_line"
    NO_MAIN = "no_main"
    NO_USER = "no_user"
    NO_VLLM = "no_vllm"
    NOT_READY = "not_ready"
    NVCC = "nvcc"
    NVML = "nvml"
    NPU = "npu"
    OFFLINE = "offline"
    OLD_DRIVER = "old_driver"
    OPERATOR = "operator"
    PATH = "path"
    PORT_URI = "port_uri"
    PTXAS = "ptxas"
    QUANTIZATION = "quantization"
    RAN = "ran"
    RAY = "ray"
    READ_ONLY = "read_only"
    ROCM = "rocm"
    RPC = "rpc"
    SAMPLER = "sampler"
    SIGKILL = "sigkill"
    SILENT = "silent"
    SLURM = "slurm"
    SWAP = "swap"
    TAIL_ONLY = "tail_only"
    TEGRA = "tegra"
    THREADS = "threads"
    TIMEOUT = "timeout"
    TLS = "tls"
    TOKENIZERS = "tokenizers"
    TOO_FEW_GPUS = "too_few_gpus"
    TOO_NEW = "too_new"
    TRITON_CACHE = "triton_cache"
    UNFINISHED = "unfinished"
    # A saved log shows signs of unified memory.
    UNIFIED = "unified"
    UNNAMED = "unnamed"
    UNREACHABLE = "unreachable"
    UUID = "uuid"
    UVA = "uva"
    VANISHED = "vanished"
    VIDEO_GROUP = "video_group"
    VOCABULARY = "vocabulary"
    WARM_UP = "warm_up"
    WEIGHTS_IN_FP8 = "weights_in_fp8"
    WRAPPED = "wrapped"
    WSL = "wsl"
    XET = "xet"
    XPU = "xpu"

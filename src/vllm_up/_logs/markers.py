"""The lines of vLLM's log that name no cause: its phases, its figures, and how a start ends."""

import enum
from dataclasses import dataclass

from vllm_up._logs.scan import N, Rule
from vllm_up._logs.signature import VllmMessage, only_in
from vllm_up._situation import Detail


class Marker(enum.Enum):
    # The first lines of a start.
    BEGIN = enum.auto()
    # What vLLM was started with.
    SETTINGS = enum.auto()
    # What the model can be asked to do.
    TASKS = enum.auto()
    # A figure, and no more.
    FIGURE = enum.auto()
    # The start has gone on, within its phase.
    PROGRESS = enum.auto()
    ON_CPU = enum.auto()
    ON_ARM = enum.auto()
    # FlashInfer's autotuner has begun or taken a step, and has ended.
    TUNING = enum.auto()
    TUNED = enum.auto()
    # A minute without a word from the workers. Ten seconds with requests, without a token or with.
    WAITING = enum.auto()
    NO_TOKENS = enum.auto()
    TOKENS = enum.auto()
    # Graphs that an earlier start had compiled were taken from vLLM's cache.
    CACHED_GRAPHS = enum.auto()
    # The ranks have found each other.
    CONNECTED = enum.auto()
    TRACEBACK = enum.auto()
    FRAME = enum.auto()
    EXCEPTION = enum.auto()
    # The next exception follows from the last.
    CHAINED = enum.auto()
    # The next exception is one that vLLM has caught.
    CAUGHT = enum.auto()
    # vLLM's own word that it has failed. These wrap the cause, and never are it.
    FATAL = enum.auto()
    # The API server's warning of the same, which only a server that was serving has to heed.
    CORE_GONE = enum.auto()
    # The last word of the top process, which has no more to say.
    FINAL_ERROR = enum.auto()
    INTERRUPTED = enum.auto()
    # A server is closing. During a start it also follows a failure, so there it tells nothing.
    SHUTDOWN = enum.auto()
    # The engine core sends its workers SIGTERM, since one of them has gone.
    ENDING_WORKERS = enum.auto()
    # The launcher's own name for the cause.
    LAUNCHER_SAID = enum.auto()
    # A file in /dev/shm that NCCL made.
    SEGMENT = enum.auto()
    # A traceback that shows which way the log runs.
    FORWARDS = enum.auto()
    BACKWARDS = enum.auto()


@dataclass(frozen=True)
class Phase:
    name: str


_BLOCKS = rf"(?:(?P<kv_blocks>{N}), # CPU blocks: (?P<cpu_blocks>\d{{1,18}}))?"
# From 0.34 a provisional length comes first. It stands, unless a second line shortens it again.
_FITTED = r"from (?P<max_model_len>\d{1,18}) to (?P<fitted_len>\d{1,18})"

# The lines that open each phase, in the usual order. A bare pattern is not vLLM's own.
_PHASES: dict[str, tuple[VllmMessage | str, ...]] = {
    "engine": (
        only_in(
            "all", r"Initializing an? (?:V(?P<generation>[01]) )?LLM engine", generation="0.7.1+"
        ),
    ),
    "connect": (only_in("0.4+", r"vLLM is using nccl=="),),
    "load": (
        only_in("0.5.3-0.33", r"Starting to load model"),
        only_in("0.9.1+", r"Loading model from scratch"),
        only_in("to 0.11.0", r"Using model weights format"),
        only_in("0.7.3+", r"Time spent downloading weights"),
        only_in("0.5.3+", r"checkpoint shards: \d"),
    ),
    "profile": (
        only_in("0.4-0.7", rf"Loading model weights took (?:(?P<weights_gib>{N}) GB)?"),
        only_in(
            "0.8+",
            r"Model loading took(?<!part of model loading took) "
            rf"(?:(?P<weights_gib>{N}) Gi?B)?",
        ),
        only_in("0.6.5+", r"Dynamo bytecode transform time"),
    ),
    "cache": (
        only_in("0.9.1+", rf"Available KV cache memory: (?:(?P<available_gib>{N}) GiB)?"),
        only_in("to 0.6", rf"# GPU blocks: {_BLOCKS}"),
        only_in("0.7-0.10", rf"# cuda blocks: {_BLOCKS}"),
        only_in("0.7-0.10", rf"# rocm blocks: {_BLOCKS}"),
        only_in("0.8+", r"KV cache size: (?:(?P<kv_tokens>\d[\d,]{0,23}) tokens)?"),
        only_in("0.34+", r"Memory after warmup"),
    ),
    "graphs": (
        only_in(
            "all", r"Capturing (?:the model for CUDA graphs|cudagraphs|(?:\w{1,12} )?CUDA graph)"
        ),
        only_in("to 0.6.3", r"CUDA graphs can take additional"),
        only_in("0.18-0.33", r"Profiling CUDA graph memory"),
    ),
    "warm-up": (only_in("all", r"Graph capturing finished"),),
    "server": (
        only_in("0.6.5+", r"init engine \(profile"),
        only_in("0.7.3+", r"Starting vLLM (?:API )?server"),
    ),
    "listening": (r"Application startup complete", only_in("all", r"Avg prompt throughput")),
}
PHASES = tuple(_PHASES)

_MARKERS: dict[Marker, tuple[VllmMessage | str, ...]] = {
    Marker.BEGIN: (
        only_in("0.9+", r"non-default args:"),
        only_in("0.4-0.24", r"API server version \d"),
        r"usage: (?:vllm|api_server\.py) ",
        r"vllm-up: starting vLLM, attempt",
    ),
    Marker.SETTINGS: (
        only_in("0.9+", r"non-default args:"),
        only_in("all", r"LLM engine (?:\([^)]{1,80}\) )?with config:"),
        only_in("0.20+", r"Explicitly set \("),
    ),
    Marker.TASKS: (only_in("0.19+", r"Supported tasks:"),),
    Marker.FIGURE: (
        # Some kernels log a length of their own under this name, with no comma after it.
        only_in("all", rf"max_seq_len=(?P<max_model_len>{N})(?=,)"),
        only_in(
            "0.5.3-0.10", r"The model has a long context length \((?P<max_model_len>\d{1,18})\)"
        ),
        only_in(
            "all",
            r"tensor_parallel_size(?<!draft_tensor_parallel_size)[=:]"
            r"(?P<tensor_parallel_size>\d{1,4})",
        ),
        only_in("0.6.4-0.10", r"gpu_memory_utilization(?:[=:]|\()(?P<utilization>[01]\.\d{1,18})"),
        only_in(
            "0.10.2, 0.26+", r"Desired GPU memory utilization is \((?P<utilization>[01]\.\d{1,18}),"
        ),
        only_in("0.6.4-0.10", rf"total_gpu_memory[=(](?P<total_gib>{N}) GiB"),
        only_in("0.6.5-0.10", rf"reserved for KV Cache is (?P<available_gib>{N}) GiB"),
        only_in("0.6.4", rf"kv_cache_size=(?P<available_gib>{N}) GiB"),
        only_in("all", r"kv_cache_dtype=fp(?P<kv_cache_bits>8)"),
        only_in("all", r"Using fp(?P<kv_cache_bits>8)\w{0,8} data type to store kv cache"),
        only_in("0.20+", rf"Checkpoint size: (?P<checkpoint_gib>{N}) GiB"),
        only_in(
            "0.5.3+",
            r"Chunked prefill is enabled with max_num_batched_tokens=(?P<batched_tokens>\d{1,18})",
        ),
        only_in(
            "0.6.3+",
            r"Maximum concurrency for (?P<max_model_len>\d[\d,]{0,23}) tokens"
            rf"(?: per request: (?P<concurrency>{N})x)?",
        ),
        only_in(
            "0.11.1+",
            r"Using LongRoPE scaling factors\. This enables longer contexts "
            r"\(\d{1,18} tokens vs original (?P<long_rope_above>\d{1,18}) tokens",
        ),
        # Some models change their own length in nearly these words, whatever the memory.
        only_in("0.14+", rf"max_model_len: reduced {_FITTED}"),
        only_in("0.34+", rf"auto reduced max_model_len {_FITTED}"),
    ),
    Marker.PROGRESS: (
        only_in(
            "0.10.1+",
            r"Resolved architecture(?:: Llama(?P<llama_generation>4)For)?",
            "Llama4ForCausalLM",
        ),
        only_in("0.9.2+", r"Using max model len (?P<max_model_len>\d{1,18})"),
        only_in("0.14+", r"distributed_init_method=(?:tcp|file):"),
    ),
    Marker.ON_CPU: (
        only_in("all", r"device_config=cpu"),
        only_in("0.32+", r"for KV cache on node"),
    ),
    Marker.ON_ARM: (r"aarch64",),
    Marker.TUNING: (r"Autotuning process starts", r"\[AutoTuner\]: Tuning"),
    Marker.TUNED: (r"Autotuning process ends",),
    Marker.WAITING: (
        only_in("0.11+", r"No available shared memory broadcast block"),
        only_in("0.5.5+", r"Waiting for creating a placement group"),
    ),
    Marker.NO_TOKENS: (
        r"throughput: 0\.0 tokens/s, Avg generation throughput: 0\.0 tokens/s, Running: [1-9]",
    ),
    Marker.TOKENS: (r"throughput: (?!0\.0 )\d", r"Running: 0 reqs"),
    Marker.CACHED_GRAPHS: (
        only_in("0.8+", r"Directly load the compiled graph"),
        only_in("0.11.1+", r"Directly load AOT compilation"),
    ),
    Marker.CONNECTED: (
        only_in("0.8+", r"is assigned as DP rank"),
        only_in("0.4-0.10", r"attention backend\."),
        only_in("0.8+", r"Loading weights took"),
    ),
    Marker.TRACEBACK: (r"Traceback \(most recent call last\)",),
    # At the end of a log it takes the rest, where a message may break off.
    Marker.EXCEPTION: (
        r"Error:(?:.{0,60}\Z)?",
        r"Exception:",
        r"Timeout:",
        r"NVMLError_",
        r"Value error,",
        r"Assertion failed,",
        r"AssertionError",
        r"NotImplementedError",
        r"MemoryError",
        r"what\(\):",
        r"CUDA error \(",
        r"Segfault encountered",
    ),
    Marker.CHAINED: (r"was the direct cause of the following", r"During handling of the above"),
    Marker.CAUGHT: (
        only_in("0.23+", r"was found but failed to import"),
        r"Exception ignored in",
    ),
    Marker.FATAL: (
        only_in("0.8.5+", r"EngineCore failed to start"),
        only_in("0.8.5+", r"EngineCore encountered a fatal error"),
        only_in("0.7-0.8.4", r"EngineCore hit an exception"),
        only_in("0.6.5+", r"WorkerProc failed to start"),
        only_in("0.8.5+", r"WorkerProc initialization failed"),
        only_in("0.7+", r"WorkerProc hit an exception"),
        only_in("0.20+", r"RayWorkerProc failed"),
        # Python's resource tracker says the same of itself, and is then started again.
        only_in("0.8.5+", r"died unexpectedly(?<!tracker: process died unexpectedly)"),
        only_in("0.4.2-0.10", r"Exception in worker \w{1,40} while processing method"),
        only_in("0.4-0.32", r"Error executing method"),
        only_in("0.7-0.8.4", r"fatal signal from worker processes"),
        only_in("0.5.5-0.8.4", r"LLMEngine (?:is already dead|has failed), terminating server"),
        only_in("0.4.1-0.10", r"Engine background task failed"),
        r"Engine process \(pid \d+\) died",
        only_in("all", r"EngineDeadError"),
    ),
    Marker.CORE_GONE: (only_in("0.23+", r"engine core exited unexpectedly"),),
    Marker.FINAL_ERROR: (
        only_in("0.8.4+", r"Engine core initialization failed"),
        only_in("0.6.2-0.10", r"Engine process failed to start"),
    ),
    Marker.INTERRUPTED: (
        r"KeyboardInterrupt",
        r"vllm-up: stopped before",
        r"models\.registry\] died with <Signals\.SIG(?:TERM|INT|HUP)",
        r"CANCELLED AT \d{4}-",
    ),
    Marker.ENDING_WORKERS: (only_in("0.23+", r"workers still running after grace period"),),
    Marker.SHUTDOWN: (
        only_in("0.18-0.22", r"Shutdown initiated"),
        only_in("0.23+", r"trigger received signal"),
        only_in("0.23+", r"shutdown triggered"),
        only_in("0.6.2+", r"Shutting down FastAPI"),
        r"INFO: Shutting down",
    ),
    Marker.LAUNCHER_SAID: (
        r"vllm-up: (?:attempt \d{1,3} failed|giving up|vLLM ended while serving): "
        r"[^()]{1,120}\(\w{1,24}\)",
    ),
    Marker.SEGMENT: (r"/dev/shm/nccl-",),
    Marker.FORWARDS: (r"most recent call last\): File",),
}

# Words that show what vLLM runs on or under, which becomes a detail of any failure.
_PLATFORMS = {
    Detail.XPU: (
        r"XPU out of memory",
        r"xpu_worker\.py",
        r"intel_extension_for_pytorch/",
        r"detected platform xpu",
        r"device_config=xpu",
        r"CCL_(?:WARN|ERROR)\|",
    ),
    Detail.ROCM: (
        r"HIP out of memory",
        r"HIP error:",
        r"platforms/rocm\.py",
        r"detected platform rocm",
    ),
    Detail.NPU: (r"vllm_ascend/", r"device_config=npu"),
    Detail.TEGRA: (r"NvMapMem", r"NvRmMem", r"aarch64-linux-gnu/(?:tegra|nvidia)/"),
    Detail.UNIFIED: (r"NVIDIA_GB10", r"cuda capability 12\.1", r"arch=sm121"),
    Detail.FP4: (r"NvFp4 MoE backend", r"quantization=modelopt_fp4"),
    Detail.SLURM: (r"slurmstepd",),
    Detail.RAY: (r"executor/ray_",),
}

_ROWS: tuple[tuple[VllmMessage | str, Marker | Phase], ...] = (
    *((row, Phase(name)) for name, rows in _PHASES.items() for row in rows),
    *((row, marker) for marker, rows in _MARKERS.items() for row in rows),
)
VLLM_MESSAGES = {row: meaning for row, meaning in _ROWS if isinstance(row, VllmMessage)}


def _rule(row: VllmMessage | str, meaning: Marker | Phase) -> Rule[Marker | Phase]:
    pattern = row if isinstance(row, str) else row.pattern
    repeats = (isinstance(meaning, Phase) or meaning is Marker.TOKENS) and "(?P" not in pattern
    is_error = meaning is Marker.EXCEPTION
    in_context = is_error or meaning in (Marker.SETTINGS, Marker.TASKS)
    return Rule(pattern, meaning, repeats=repeats, in_context=in_context, may_go_on=is_error)


RULES: tuple[Rule[Marker | Phase | Detail], ...] = (
    *(_rule(row, meaning) for row, meaning in _ROWS),
    *(Rule(pattern, detail) for detail, patterns in _PLATFORMS.items() for pattern in patterns),
    # Python's own form, with that of its handler for fatal signals, and a notebook's.
    Rule(r"\.py, line \d{1,9},? in[\w<]", Marker.FRAME, in_context=True),
    Rule(r"\.py:\d{1,9}, in[\w<]", Marker.FRAME, in_context=True),
    Rule(r"Traceback \(most", Marker.BACKWARDS, after=r"line \d{1,9}, in [\w<>]{1,80}"),
)

"""The lines of vLLM's log that name no cause: its phases, its figures, and how a start ends."""

import enum
from dataclasses import dataclass

from vllm_up._engine.scan import N, Rule


class Mark(enum.Enum):
    # The first lines of a start.
    BEGIN = enum.auto()
    # A figure, and no more.
    FIGURE = enum.auto()
    # The start has gone on, within its phase.
    PROGRESS = enum.auto()
    ON_CPU = enum.auto()
    # The ranks have found each other.
    CONNECTED = enum.auto()
    TRACEBACK = enum.auto()
    FRAME = enum.auto()
    EXCEPTION = enum.auto()
    # The next exception is one that vLLM has caught.
    CAUGHT = enum.auto()
    # vLLM's own word that it has failed. These wrap the cause, and never are it.
    FATAL = enum.auto()
    # The same from the top process, which has no more to say.
    LAST_WORDS = enum.auto()
    INTERRUPTED = enum.auto()
    # A server is closing. During a start it also follows a failure, so there it tells nothing.
    SHUTDOWN = enum.auto()
    # The launcher's own name for the cause.
    VERDICT = enum.auto()
    # A file in /dev/shm that NCCL made.
    SEGMENT = enum.auto()
    # A traceback that shows which way the log runs.
    FORWARDS = enum.auto()
    BACKWARDS = enum.auto()


@dataclass(frozen=True)
class Phase:
    name: str


# The lines that open each phase, from 0.3.2 on, in the usual order.
_PHASES = {
    "engine": (r"Initializing an? (?:V(?P<generation>[01]) )?LLM engine",),
    "connect": (r"vLLM is using nccl==",),
    "load": (
        r"Starting to load model",
        r"Loading model from scratch",
        r"Using model weights format",
        r"Time spent downloading weights",
        r"checkpoint shards: \d",
    ),
    "profile": (
        rf"Loading model weights took (?:(?P<weights_gib>{N}) GB)?",
        rf"Model loading took (?:(?P<weights_gib>{N}) Gi?B)?",
        r"Dynamo bytecode transform time",
    ),
    "cache": (
        rf"Available KV cache memory: (?:(?P<available_gib>{N}) GiB)?",
        rf"# GPU blocks: (?:(?P<kv_blocks>{N}), # CPU blocks: (?P<cpu_blocks>\d{{1,18}}))?",
        rf"# cuda blocks: (?:(?P<kv_blocks>{N}), # CPU blocks: (?P<cpu_blocks>\d{{1,18}}))?",
        rf"# rocm blocks: (?:(?P<kv_blocks>{N}), # CPU blocks: (?P<cpu_blocks>\d{{1,18}}))?",
        r"KV cache size: (?:(?P<kv_tokens>\d[\d,]{0,23}) tokens)?",
        r"Memory after warmup",
    ),
    "graphs": (
        r"Capturing (?:the model for CUDA graphs|cudagraphs|(?:\w{1,12} )?CUDA graph)",
        r"CUDA graphs can take additional",
        r"Profiling CUDA graph memory",
    ),
    "warm-up": (r"Graph capturing finished",),
    "server": (r"init engine \(profile", r"Starting vLLM (?:API )?server"),
    "listening": (r"Application startup complete", r"Avg prompt throughput"),
}
PHASES = tuple(_PHASES)

_MARKS = {
    Mark.BEGIN: (
        r"non-default args:",
        r"API server version \d",
        r"usage: (?:vllm|api_server\.py) ",
        r"vllm-up: starting vLLM, attempt",
    ),
    Mark.FIGURE: (
        rf"max_seq_len=(?P<max_model_len>{N})",
        r"The model has a long context length \((?P<max_model_len>\d{1,18})\)",
        r"tensor_parallel_size[=:](?P<tensor_parallel_size>\d{1,4})",
        r"gpu_memory_utilization(?:[=:]|\()(?P<utilization>[01]\.\d{1,18})",
        r"Desired GPU memory utilization is \((?P<utilization>[01]\.\d{1,18}),",
        rf"total_gpu_memory[=(](?P<total_gib>{N}) GiB",
        rf"reserved for KV Cache is (?P<available_gib>{N}) GiB",
        rf"kv_cache_size=(?P<available_gib>{N}) GiB",
        r"kv_cache_dtype=fp(?P<kv_cache_bits>8)",
        r"Using fp(?P<kv_cache_bits>8)\w{0,8} data type to store kv cache",
        rf"Checkpoint size: (?P<checkpoint_gib>{N}) GiB",
        r"Chunked prefill is enabled with max_num_batched_tokens=(?P<batched_tokens>\d{1,18})",
        r"Maximum concurrency for (?P<max_model_len>\d[\d,]{0,23}) tokens"
        rf"(?: per request: (?P<concurrency>{N})x)?",
        # From 0.34 a provisional length comes first, and says that it is.
        r"max_model_len(?:: reduced)? from (?P<max_model_len>\d{1,18}) to (?P<fitted_len>\d{1,18})"
        r"(?!.{0,100}final length is set)",
    ),
    Mark.PROGRESS: (
        r"Resolved architecture",
        r"Using max model len (?P<max_model_len>\d{1,18})",
        r"distributed_init_method=(?:tcp|file):",
    ),
    Mark.ON_CPU: (r"device_config=cpu",),
    Mark.CONNECTED: (r"is assigned as DP rank", r"attention backend\.", r"Loading weights took"),
    Mark.TRACEBACK: (r"Traceback \(most recent call last\)",),
    # At the end of a log it takes the rest, where a message may break off.
    Mark.EXCEPTION: (r"Error:(?:.{0,60}\Z)?", r"Exception:", r"Value error,", r"AssertionError"),
    Mark.CAUGHT: (r"was found but failed to import", r"Exception ignored in"),
    Mark.FATAL: (
        r"EngineCore (?:failed to start|encountered a fatal error|hit an exception)",
        r"WorkerProc (?:failed to start|initialization failed|hit an exception)",
        r"died unexpectedly",
        r"Exception in worker \w{1,40} while processing method",
        r"Error executing method",
        r"fatal signal from worker processes",
        r"EngineDeadError",
    ),
    Mark.LAST_WORDS: (r"Engine core initialization failed", r"Engine process failed to start"),
    Mark.INTERRUPTED: (r"KeyboardInterrupt", r"vllm-up: stopped before"),
    Mark.SHUTDOWN: (
        r"trigger received signal",
        r"shutdown triggered",
        r"Shutting down FastAPI",
        r"INFO: Shutting down",
    ),
    Mark.VERDICT: (r"vllm-up: (?:attempt \d{1,3} failed|giving up): [^()]{1,120}\(\w{1,24}\)",),
    Mark.SEGMENT: (r"/dev/shm/nccl-",),
    Mark.FORWARDS: (r"most recent call last\): File",),
}

RULES: tuple[Rule[Mark | Phase], ...] = (
    *(
        Rule(pattern, Phase(name), repeats="(?P" not in pattern)
        for name, patterns in _PHASES.items()
        for pattern in patterns
    ),
    *(Rule(pattern, mark) for mark, patterns in _MARKS.items() for pattern in patterns),
    Rule(r"\.py, line \d{1,9}, in", Mark.FRAME, repeats=True),
    Rule(r"Traceback \(most", Mark.BACKWARDS, after=r"line \d{1,9}, in [\w<>]{1,80}"),
)

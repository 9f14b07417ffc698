"""The lines of vLLM's log that name no cause: its phases, its figures, and how a start ends."""

import enum
from dataclasses import dataclass

from vllm_up._engine.release import Wording, said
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


_BLOCKS = rf"(?:(?P<kv_blocks>{N}), # CPU blocks: (?P<cpu_blocks>\d{{1,18}}))?"
# From 0.34 a provisional length comes first, and says that it is.
_FITTED = (
    r"from (?P<max_model_len>\d{1,18}) to (?P<fitted_len>\d{1,18})(?!.{0,100}final length is set)"
)

# The lines that open each phase, in the usual order. A bare pattern is not vLLM's own.
_PHASES: dict[str, tuple[Wording | str, ...]] = {
    "engine": (
        said("all", r"Initializing an? (?:V(?P<generation>[01]) )?LLM engine", generation="0.7.1+"),
    ),
    "connect": (said("0.4+", r"vLLM is using nccl=="),),
    "load": (
        said("0.5.3-0.33", r"Starting to load model"),
        said("0.9.1+", r"Loading model from scratch"),
        said("to 0.11.0", r"Using model weights format"),
        said("0.7.3+", r"Time spent downloading weights"),
        said("0.5.3+", r"checkpoint shards: \d"),
    ),
    "profile": (
        said("0.4-0.7", rf"Loading model weights took (?:(?P<weights_gib>{N}) GB)?"),
        said(
            "0.8+",
            r"Model loading took(?<!part of model loading took) "
            rf"(?:(?P<weights_gib>{N}) Gi?B)?",
        ),
        said("0.6.5+", r"Dynamo bytecode transform time"),
    ),
    "cache": (
        said("0.9.1+", rf"Available KV cache memory: (?:(?P<available_gib>{N}) GiB)?"),
        said("to 0.6", rf"# GPU blocks: {_BLOCKS}"),
        said("0.7-0.10", rf"# cuda blocks: {_BLOCKS}"),
        said("0.7-0.10", rf"# rocm blocks: {_BLOCKS}"),
        said("0.8+", r"KV cache size: (?:(?P<kv_tokens>\d[\d,]{0,23}) tokens)?"),
        said("0.34+", r"Memory after warmup"),
    ),
    "graphs": (
        said("all", r"Capturing (?:the model for CUDA graphs|cudagraphs|(?:\w{1,12} )?CUDA graph)"),
        said("to 0.6.3", r"CUDA graphs can take additional"),
        said("0.18-0.33", r"Profiling CUDA graph memory"),
    ),
    "warm-up": (said("all", r"Graph capturing finished"),),
    "server": (
        said("0.6.5+", r"init engine \(profile"),
        said("0.7.3+", r"Starting vLLM (?:API )?server"),
    ),
    "listening": (r"Application startup complete", said("all", r"Avg prompt throughput")),
}
PHASES = tuple(_PHASES)

_MARKS: dict[Mark, tuple[Wording | str, ...]] = {
    Mark.BEGIN: (
        said("0.9+", r"non-default args:"),
        said("0.4-0.24", r"API server version \d"),
        r"usage: (?:vllm|api_server\.py) ",
        r"vllm-up: starting vLLM, attempt",
    ),
    Mark.FIGURE: (
        # Some kernels log a length of their own under this name, with no comma after it.
        said("all", rf"max_seq_len=(?P<max_model_len>{N})(?=,)"),
        said("0.5.3-0.10", r"The model has a long context length \((?P<max_model_len>\d{1,18})\)"),
        said(
            "all",
            r"tensor_parallel_size(?<!draft_tensor_parallel_size)[=:]"
            r"(?P<tensor_parallel_size>\d{1,4})",
        ),
        said("0.6.4-0.10", r"gpu_memory_utilization(?:[=:]|\()(?P<utilization>[01]\.\d{1,18})"),
        said(
            "0.10.2, 0.26+", r"Desired GPU memory utilization is \((?P<utilization>[01]\.\d{1,18}),"
        ),
        said("0.6.4-0.10", rf"total_gpu_memory[=(](?P<total_gib>{N}) GiB"),
        said("0.6.5-0.10", rf"reserved for KV Cache is (?P<available_gib>{N}) GiB"),
        said("0.6.4", rf"kv_cache_size=(?P<available_gib>{N}) GiB"),
        said("all", r"kv_cache_dtype=fp(?P<kv_cache_bits>8)"),
        said("all", r"Using fp(?P<kv_cache_bits>8)\w{0,8} data type to store kv cache"),
        said("0.20+", rf"Checkpoint size: (?P<checkpoint_gib>{N}) GiB"),
        said(
            "0.5.3+",
            r"Chunked prefill is enabled with max_num_batched_tokens=(?P<batched_tokens>\d{1,18})",
        ),
        said(
            "0.6.3+",
            r"Maximum concurrency for (?P<max_model_len>\d[\d,]{0,23}) tokens"
            rf"(?: per request: (?P<concurrency>{N})x)?",
        ),
        # Some models change their own length in nearly these words, whatever the memory.
        said("0.14+", rf"max_model_len: reduced {_FITTED}"),
        said("0.34+", rf"auto reduced max_model_len {_FITTED}"),
    ),
    Mark.PROGRESS: (
        said("0.10.1+", r"Resolved architecture"),
        said("0.9.2+", r"Using max model len (?P<max_model_len>\d{1,18})"),
        said("0.14+", r"distributed_init_method=(?:tcp|file):"),
    ),
    Mark.ON_CPU: (said("all", r"device_config=cpu"),),
    Mark.CONNECTED: (
        said("0.8+", r"is assigned as DP rank"),
        said("0.4-0.10", r"attention backend\."),
        said("0.8+", r"Loading weights took"),
    ),
    Mark.TRACEBACK: (r"Traceback \(most recent call last\)",),
    # At the end of a log it takes the rest, where a message may break off.
    Mark.EXCEPTION: (r"Error:(?:.{0,60}\Z)?", r"Exception:", r"Value error,", r"AssertionError"),
    Mark.CAUGHT: (said("0.23+", r"was found but failed to import"), r"Exception ignored in"),
    Mark.FATAL: (
        said("0.8.5+", r"EngineCore failed to start"),
        said("0.8.5+", r"EngineCore encountered a fatal error"),
        said("0.7-0.8.4", r"EngineCore hit an exception"),
        said("0.6.5+", r"WorkerProc failed to start"),
        said("0.8.5+", r"WorkerProc initialization failed"),
        said("0.7+", r"WorkerProc hit an exception"),
        said("0.20+", r"RayWorkerProc failed"),
        said("0.8.5+", r"died unexpectedly"),
        said("0.4.2-0.10", r"Exception in worker \w{1,40} while processing method"),
        said("0.4-0.32", r"Error executing method"),
        said("0.7-0.8.4", r"fatal signal from worker processes"),
        said("all", r"EngineDeadError"),
    ),
    Mark.LAST_WORDS: (
        said("0.8.4+", r"Engine core initialization failed"),
        said("0.6.2-0.10", r"Engine process failed to start"),
    ),
    Mark.INTERRUPTED: (r"KeyboardInterrupt", r"vllm-up: stopped before"),
    Mark.SHUTDOWN: (
        said("0.23+", r"trigger received signal"),
        said("0.23+", r"shutdown triggered"),
        said("0.6.2+", r"Shutting down FastAPI"),
        r"INFO: Shutting down",
    ),
    Mark.VERDICT: (r"vllm-up: (?:attempt \d{1,3} failed|giving up): [^()]{1,120}\(\w{1,24}\)",),
    Mark.SEGMENT: (r"/dev/shm/nccl-",),
    Mark.FORWARDS: (r"most recent call last\): File",),
}

_ROWS: tuple[tuple[Wording | str, Mark | Phase], ...] = (
    *((row, Phase(name)) for name, rows in _PHASES.items() for row in rows),
    *((row, mark) for mark, rows in _MARKS.items() for row in rows),
)
WORDINGS = {row: meaning for row, meaning in _ROWS if isinstance(row, Wording)}


def _rule(row: Wording | str, meaning: Mark | Phase) -> Rule[Mark | Phase]:
    pattern = row if isinstance(row, str) else row.pattern
    return Rule(pattern, meaning, repeats=isinstance(meaning, Phase) and "(?P" not in pattern)


RULES: tuple[Rule[Mark | Phase], ...] = (
    *(_rule(row, meaning) for row, meaning in _ROWS),
    Rule(r"\.py, line \d{1,9}, in", Mark.FRAME, repeats=True),
    Rule(r"Traceback \(most", Mark.BACKWARDS, after=r"line \d{1,9}, in [\w<>]{1,80}"),
)

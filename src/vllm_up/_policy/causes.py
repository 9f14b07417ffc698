"""The table of causes: how each shows in the log, what cures it, and what to tell the user.

docs/causes.md is written from it, and says how to add a cause.
"""

from collections.abc import Callable
from dataclasses import dataclass

from vllm_up._engine.log import Sign, make_rules
from vllm_up._errors import EXIT_NO_FIT, EXIT_NO_RETRY
from vllm_up._policy import advice
from vllm_up._policy.case import Case
from vllm_up._policy.plan import Plan
from vllm_up._policy.remedies import batches, cache, context, graphs, permitted, surroundings
from vllm_up._policy.signs import asked, memory, system
from vllm_up._policy.signs.frames import FRAMES

Remedy = Callable[[Case], Plan | None]


@dataclass(frozen=True)
class Cause:
    name: str
    summary: str
    signs: tuple[Sign, ...]
    fix: str | Callable[[Case], str]
    # Gentlest first, surest last. The last resorts come only when none of those is left.
    remedies: tuple[Remedy, ...] = ()
    last_resorts: tuple[Remedy, ...] = ()
    # The surest remedy is all of them together.
    adds_up: bool = False
    # The command that failed may be run again.
    may_repeat: bool = False
    # None keeps vLLM's own.
    exit_code: int | None = EXIT_NO_FIT
    # Rows that share a sign are told apart by its traceback, in the order of the table: by the
    # frames that are theirs alone, then by those that others run under too. Else by the phase.
    frames: tuple[str, ...] = ()
    outer_frames: tuple[str, ...] = ()
    phases: tuple[str, ...] = ()


def _final(
    name: str,
    summary: str,
    signs: tuple[Sign, ...],
    fix: str | Callable[[Case], str],
    *remedies: Remedy,
) -> Cause:
    """A cause that is not a lack of memory."""
    return Cause(name, summary, signs, fix, remedies, exit_code=EXIT_NO_RETRY)


_GRAPH_REMEDIES = (
    graphs.give_up_spare_cache,
    graphs.shrink_graphs,
    context.take_margins_back,
    graphs.go_eager,
)
# Warm-up runs the model without graphs too.
_WARM_UP_RESORTS = (cache.drop_spare_cache,)
_FOR_CACHE = (batches.shrink_batches_for_cache, graphs.go_eager_for_cache)
_LESS_WEIGHT = (permitted.drop_media, permitted.offload_weights)

CAUSES = (
    Cause(
        "free_memory",
        "less memory is free than vLLM was told to take",
        memory.FREE_MEMORY,
        advice.free_the_memory,
        (cache.cap_again,),
    ),
    Cause(
        "kv_too_small",
        "the KV cache cannot hold one request of the full context",
        memory.KV_TOO_SMALL,
        advice.make_room_for_context,
        (
            cache.raise_by_shortfall,
            graphs.trade_graphs_for_cache,
            permitted.use_more_gpus,
            permitted.use_fp8_cache,
            context.shorten_context,
        ),
        (*_FOR_CACHE, *_LESS_WEIGHT),
    ),
    Cause(
        "no_kv_memory",
        "no memory is left for the KV cache",
        memory.NO_KV_MEMORY,
        advice.make_room_for_cache,
        (
            graphs.trade_graphs_for_cache,
            cache.raise_for_any_cache,
            permitted.use_more_gpus,
            *_FOR_CACHE,
        ),
        _LESS_WEIGHT,
        adds_up=True,
    ),
    Cause(
        "oom_weights",
        "memory ran out while the weights were loading",
        (*memory.OOM_WEIGHTS, *memory.OUT_OF_MEMORY),
        advice.make_room_for_model,
        (permitted.use_more_gpus, *_LESS_WEIGHT),
        frames=(
            "load_model",
            "load_weights",
            "initialize_model",
            "create_weights",
            "process_weights_after_loading",
            "model_executor/model_loader",
        ),
        # A model's layers are made in their constructors.
        outer_frames=(r"model_executor/[\w/]{1,80}\.py(?:, line |:)\d+,? in (?:\w+\.)?_*init",),
        phases=("load",),
    ),
    Cause(
        "oom_profile",
        "memory ran out in a trial run of the largest batch",
        (*memory.OOM_SAMPLER, *memory.OUT_OF_MEMORY),
        advice.make_room_for_batches,
        (
            batches.give_up_cache_for_warm_up,
            permitted.drop_failed_encoder,
            batches.shrink_failed_batch,
        ),
        (cache.drop_spare_cache, permitted.use_more_gpus, permitted.drop_media),
        adds_up=True,
        frames=(
            "profile_run",
            "dummy_sampler_run",
            "dummy_pooler_run",
            "determine_num_available_blocks",
            "profile_num_available_blocks",
        ),
        outer_frames=("determine_available_memory",),
        phases=("profile",),
    ),
    Cause(
        "oom_graphs",
        "memory ran out while CUDA graphs were being captured",
        memory.OUT_OF_MEMORY,
        advice.make_room_beside_cache,
        _GRAPH_REMEDIES,
        _WARM_UP_RESORTS,
        frames=(
            "capture_model",
            "capture_cudagraphs",
            "profile_cudagraph_memory",
            "compile_or_warm_up_model",
            "warm_up_model",
            r"torch/cuda/graphs\.py",
        ),
        phases=("graphs", "warm-up"),
    ),
    Cause(
        "oom_kv_alloc",
        "memory ran out while the KV cache was being allocated",
        memory.OUT_OF_MEMORY,
        advice.make_cache_smaller,
        (cache.drop_spare_cache, context.take_margins_back, cache.shrink_cache),
        frames=(
            r"initialize_kv_cache(?!s)",
            "allocate_kv_cache",
            "allocate_gpu_cache",
            "init_cache_engine",
            "extend_kv_cache",
            r"worker/cache_engine\.py",
        ),
        outer_frames=("initialize_from_config", "initialize_cache"),
        phases=("cache",),
    ),
    Cause(
        "oom_unknown",
        "GPU memory ran out",
        memory.OUT_OF_MEMORY,
        advice.make_room_somewhere,
        _GRAPH_REMEDIES,
        _WARM_UP_RESORTS,
    ),
    Cause(
        "memory_changed",
        "another process freed memory while vLLM was measuring its own",
        memory.MEMORY_CHANGED,
        advice.start_again,
        (surroundings.try_again,),
        may_repeat=True,
    ),
    Cause(
        "mamba_slots",
        "the cache has fewer slots of recurrent state than there may be sequences",
        memory.MAMBA_SLOTS,
        advice.fit_the_slots,
        (batches.fit_mamba_slots,),
    ),
    Cause(
        "host_oom",
        "the host or the container ran out of RAM",
        memory.HOST_OOM,
        advice.make_room_in_ram,
        (surroundings.use_less_ram,),
    ),
    _final(
        "shm", "/dev/shm is too small", system.SHM, advice.enlarge_shm, surroundings.use_less_shm
    ),
    _final(
        "p2p",
        "the GPUs cannot reach each other directly",
        system.P2P,
        advice.do_without_p2p,
        surroundings.drop_custom_all_reduce,
        surroundings.drop_p2p,
    ),
    _final(
        "compile",
        "the model or one of its kernels could not be compiled",
        system.COMPILE,
        advice.do_without_compiling,
        surroundings.skip_compile_cache,
        graphs.skip_compiling,
    ),
    _final(
        "context_over_model",
        "the context is longer than the model's own limit",
        asked.CONTEXT_OVER_MODEL,
        advice.keep_to_the_limit,
        context.use_model_limit,
    ),
    _final(
        "dtype",
        "this GPU or model cannot use the number format",
        asked.DTYPE,
        advice.change_the_dtype,
        permitted.use_float16,
    ),
    _final(
        "auth",
        "the Hub refused access to the model",
        asked.AUTH,
        "accept the model's licence on its page, and set HF_TOKEN to a token of that account"
        "\nin Docker: `-e HF_TOKEN`, before the image's name",
    ),
    _final(
        "model_not_found",
        "the model was not found",
        asked.MODEL_NOT_FOUND,
        "check the model's name and --revision, or that its folder holds config.json and weights"
        "\na private model looks like a missing one until HF_TOKEN is set",
    ),
    _final(
        "unsupported_model",
        "this vLLM cannot run this model",
        asked.UNSUPPORTED_MODEL,
        "use the vLLM and Transformers releases that the model's card names, or another checkpoint",
    ),
    _final(
        "remote_code",
        "the model needs code from its own repository",
        asked.REMOTE_CODE,
        "pass --trust-remote-code if you trust its authors: their code then runs on this machine",
    ),
    _final("bad_args", "vLLM refused its arguments", asked.BAD_ARGS, advice.mend_the_line),
    _final(
        "driver",
        "vLLM has no GPU that it can use",
        system.DRIVER,
        "see that `nvidia-smi` or `rocm-smi` works where vLLM runs, in the container too",
    ),
    _final(
        "parallel_layout",
        "the model cannot be split over the GPUs as asked",
        asked.PARALLEL_LAYOUT,
        advice.split_otherwise,
    ),
    _final(
        "port_in_use",
        "something else has taken vLLM's address",
        system.PORT_IN_USE,
        advice.free_the_port,
    ),
    _final(
        "disk_full",
        "a disk is full",
        system.DISK_FULL,
        "see `df -h`, and free or enlarge the disk that the error names"
        "\nor move weights by HF_HOME, compiled code by VLLM_CACHE_ROOT, and the rest by TMPDIR",
    ),
    Cause(
        "other",
        "vLLM failed for a reason that the launcher cannot name",
        system.OTHER,
        advice.find_the_cause,
        (graphs.try_eager,),
        exit_code=None,
    ),
)

# Frames that tell which kind of out-of-memory error it is.
DETAIL_FRAMES = {
    "dummy_sampler_run": "sampler",
    "dummy_pooler_run": "sampler",
    r"sampler\.py": "sampler",
    "compile_or_warm_up_model": "warm_up",
    "embed_multimodal": "media",
    "get_multimodal_embeddings": "media",
    "init_device": "context",
}

BY_NAME = {cause.name: cause for cause in CAUSES}
SIGNS = tuple(dict.fromkeys(sign for cause in CAUSES for sign in cause.signs))
_OWN_FRAMES = (frame for cause in CAUSES for frame in (*cause.frames, *cause.outer_frames))
RULES = make_rules(SIGNS, dict.fromkeys((*_OWN_FRAMES, *DETAIL_FRAMES, *FRAMES)))

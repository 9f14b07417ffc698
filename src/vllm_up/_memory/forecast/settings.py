"""What the line, the GPU and vLLM's release decide about a model's cache. Pure."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from vllm_up._engine import features
from vllm_up._engine.features import Releases
from vllm_up._engine.release import Engine
from vllm_up._machine.checkpoint import UnknownError, parse_object
from vllm_up._memory import defaults
from vllm_up._memory.forecast.families import text_part
from vllm_up._memory.forecast.fields import Fields
from vllm_up._memory.forecast.shape import Kind, Shape
from vllm_up._request import grammar
from vllm_up._request.request import Request
from vllm_up._situation import Situation

DTYPE_BYTES = {"half": 2, "float16": 2, "bfloat16": 2, "float": 4, "float32": 4}
_CACHE_BYTES = {
    **DTYPE_BYTES,
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "fp8_ds_mla"), 1),
}
_SPECULATION = ("--speculative-config", "--speculative-model", "--spec-model", "--spec-method")
_UNSIZED_FLAGS = ("--kv-cache-dtype-skip-layers", "--hf-config-path")
# Gemma 4 cannot split a video between batches, so vLLM makes a batch as large as one.
_GEMMA4_VIDEO_TOKENS = 2496


@dataclass(frozen=True)
class Settings:
    has: Callable[[Releases], bool]
    on_cpu: bool
    tensor_ranks: int
    context_ranks: int
    # The layers of each pipeline stage.
    stages: tuple[range, ...]
    model_bytes: int
    cache_bytes: int
    # Sparse latent attention in DeepSeek's own 8-bit layout, which has scales and 16-bit RoPE.
    packs_latents: bool
    block_tokens: int
    # Tokens that are scheduled and not yet settled. A window's blocks are held that much longer.
    in_flight_tokens: int
    # Whether layers with a window give back the blocks that have left it.
    frees_windows: bool
    caches_prefixes: bool
    # What the line says of a recurrent state: "" for nothing.
    state_dtype: str
    memory_dtype: str
    state_mode: str


def json_flag(request: Request, flag: str) -> dict[str, Any]:
    """The value of a flag that takes a JSON object, whole or key by key."""
    whole: dict[str, Any] = {}
    by_key: dict[str, Any] = {}
    for use in (use for use in request.uses if use.flag == flag):
        text = use.values[0] if use.values else ""
        if not use.key:
            whole = parse_object(text, f"the value of {flag}") if text else {"": None}
            continue
        *path, last = use.key.split(".")
        place = by_key
        for name in path:
            if not isinstance(place.get(name), dict):
                place[name] = {}
            place = place[name]
        try:
            place[last] = json.loads(text)
        except (ValueError, RecursionError):
            place[last] = text
    if "" in whole:
        raise UnknownError(f"the launcher reads {flag} only as a JSON string")
    return by_key or whole


def overridden(config: Mapping[str, Any], request: Request) -> Fields:
    overrides = json_flag(request, "--hf-overrides")
    if rope := json_flag(request, "--rope-scaling"):
        overrides["rope_scaling"] = rope
    return Fields(_merged(config, overrides))


def _merged(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(config)
    if "rope_parameters" in overrides:
        merged.pop("rope_scaling", None)
    for name, value in overrides.items():
        old = merged.get(name)
        # vLLM updates a nested config, and replaces any other object.
        nested = name.endswith("_config") and name != "quantization_config"
        both = isinstance(old, dict) and isinstance(value, dict)
        merged[name] = _merged(old or {}, value) if nested and both else value
    return merged


def require_no_draft(request: Request) -> None:
    draft = json_flag(request, "--speculative-config")
    by_lookup = str(draft.get("method")).startswith(("ngram", "suffix"))
    if any(map(request.has, _SPECULATION)) and not by_lookup:
        raise UnknownError("the launcher cannot size the draft model of speculative decoding")


def model_bytes(request: Request) -> int:
    """The size of a number in the model. With `auto`, even a float32 checkpoint runs in 16 bits."""
    dtype = request.text(grammar.DTYPE) or "auto"
    return 2 if dtype == "auto" else bytes_of(dtype)


def bytes_of(dtype: str) -> int:
    if dtype not in _CACHE_BYTES:
        raise UnknownError(f"the launcher cannot size values of type {dtype[:40]!r}")
    return _CACHE_BYTES[dtype]


def quantization(config: Fields) -> Fields:
    names = ("quantization_config", "compression_config")
    whole = config.part(*names)
    return whole if whole.values else text_part(config).part(*names)


def batch_limits(situation: Situation, config: Fields, context: int) -> tuple[int, int]:
    """The most tokens and sequences in a batch."""
    request = situation.request
    tokens, sequences = defaults.batch(situation)
    if request.text("--performance-mode") == "throughput":
        tokens, sequences = 2 * tokens, 2 * sequences
    chunked = request.switch(grammar.CHUNKED_PREFILL)
    is_short = context <= defaults.V0_CHUNKS_ABOVE
    if chunked is False or (situation.uses_v0 and not chunked and is_short):
        tokens = max(tokens, context)
    sees_video = text_part(config).get("use_bidirectional_attention") == "vision"
    takes_video = sees_video and not request.switch(grammar.TEXT_ONLY)
    if takes_video and situation.engine.has(features.BATCH_HOLDS_A_VIDEO):
        tokens = max(tokens, _GEMMA4_VIDEO_TOKENS)
    tokens = request.count(grammar.BATCHED_TOKENS) or tokens
    return tokens, request.count(grammar.MAX_NUM_SEQS) or min(sequences, tokens)


def pipeline_stages(request: Request, depth: int) -> tuple[range, ...]:
    """The layers of each pipeline stage, as in vLLM's `get_pp_indices`."""
    count = request.count("--pipeline-parallel-size") or 1
    if count > depth:
        raise UnknownError(f"{depth} layers cannot fill {count} pipeline stages")
    sizes = [depth // count] * count
    # The last stage has the output head, so the spare layers go to those before it.
    for spare in range(depth % count):
        sizes[count - 2 - spare] += 1
    if count > 1 and (given := request.env.get("VLLM_PP_LAYER_PARTITION")):
        parts = [part.strip() for part in given.split(",")]
        sizes = [int(part) for part in parts if part.isdecimal() and len(part) < 5]
        if len(sizes) != count or sum(sizes) != depth:
            raise UnknownError("VLLM_PP_LAYER_PARTITION does not match the layers and stages")
    return tuple(range(sum(sizes[:stage]), sum(sizes[: stage + 1])) for stage in range(count))


def read_settings(situation: Situation, config: Fields, shape: Shape, context: int) -> Settings:
    request, engine = situation.request, situation.engine
    has = (engine if engine.version else Engine(release=features.LARGEST_CACHES)).has
    _require_known_layout(situation, shape)
    cache_dtype = _cache_dtype(situation, config)
    packs = shape.has(Kind.INDEXER) and _packs_latents(situation, cache_dtype)
    stages = pipeline_stages(request, shape.depth)
    batches = 1
    if has(features.HOLDS_BATCHES_IN_FLIGHT):
        overlaps = not situation.on_cpu and request.switch("--async-scheduling") is not False
        batches = len(stages) + 1 if overlaps else len(stages)
    # Only hybrids are sized by it.
    if (caches_prefixes := request.switch("--enable-prefix-caching")) is None:
        caches_prefixes = has(features.HYBRIDS_CACHE_PREFIXES)

    def given(flag: str) -> str:
        return (request.text(flag) or "").removeprefix("auto")

    return Settings(
        has=has,
        on_cpu=situation.on_cpu,
        tensor_ranks=request.tensor_ranks,
        context_ranks=request.count("--decode-context-parallel-size") or 1,
        stages=stages,
        model_bytes=model_bytes(request),
        cache_bytes=model_bytes(request) if cache_dtype == "auto" else bytes_of(cache_dtype),
        packs_latents=packs,
        block_tokens=request.count("--block-size") or _default_block_tokens(situation, shape),
        in_flight_tokens=batches * batch_limits(situation, config, context)[0],
        frees_windows=_frees_windows(situation, shape),
        caches_prefixes=caches_prefixes,
        state_dtype=given("--mamba-cache-dtype"),
        memory_dtype=given("--mamba-ssm-cache-dtype"),
        state_mode=given("--mamba-cache-mode"),
    )


def _default_block_tokens(situation: Situation, shape: Shape) -> int:
    if situation.on_cpu:
        return 128
    return 64 if shape.has(Kind.LATENT) else 16


def _require_known_layout(situation: Situation, shape: Shape) -> None:
    request = situation.request
    require_no_draft(request)
    unsized = [flag for flag in _UNSIZED_FLAGS if request.has(flag)]
    if (request.count("--prefill-context-parallel-size") or 1) > 1:
        unsized.append("--prefill-context-parallel-size")
    if shape.recurrent and request.has("--speculative-config"):
        unsized.append("--speculative-config")
    if shape.has(Kind.LATENT) and request.env.get("VLLM_MLA_DISABLE", "0") != "0":
        unsized.append("VLLM_MLA_DISABLE")
    if unsized:
        raise UnknownError(f"the launcher cannot size the cache under {unsized[0]}")
    needed = features.LATENT_CACHE if shape.has(Kind.LATENT) else shape.needs
    if (needed and not situation.engine.has(needed)) or (shape.recurrent and situation.uses_v0):
        raise UnknownError("the launcher cannot size this model's cache on so old a vLLM")


def _cache_dtype(situation: Situation, config: Fields) -> str:
    """The type of the cache. With `auto`, a checkpoint with scales for it gets a quantized one."""
    given = situation.request.text(grammar.KV_CACHE_DTYPE)
    if given not in (None, "auto"):
        return given or ""
    outer = quantization(config)
    inner = outer.part("quantization") if outer.get("quantization") else outer
    scheme = inner.get("kv_cache_scheme") or inner.get("kv_cache_quant_algo")
    by_modelopt = "modelopt" in outer.text("quant_method") + outer.part("producer").text("name")
    needed = features.MODELOPT_CACHE_SCHEME if by_modelopt else features.ANY_CACHE_SCHEME
    if not scheme or not situation.engine.has(needed):
        return "auto"
    if isinstance(scheme, dict):
        return "fp8" if scheme.get("num_bits") == 8 else "nvfp4"
    return "auto" if str(scheme).lower() == "none" else str(scheme).lower()


def _packs_latents(situation: Situation, cache_dtype: str) -> bool:
    """Whether latents have DeepSeek's own 8-bit layout. That depends on the backend and the GPU."""
    has = situation.engine.has
    major = next((gpu.capability[0] for gpu in situation.gpus if gpu.capability), None)
    if cache_dtype == "fp8_ds_mla":
        return True
    if not cache_dtype.startswith("fp8"):
        return cache_dtype == "auto" and major == 12 and has(features.PACKS_LATENTS_ON_SM120)
    if backend := situation.request.text(grammar.ATTENTION):
        return backend.upper() != "FLASHINFER_MLA_SPARSE"
    return not (major == 10 and has(features.PLAIN_LATENTS_ON_SM100))


def _frees_windows(situation: Situation, shape: Shape) -> bool:
    request, has = situation.request, situation.engine.has
    kinds = {layer.kind for layer in shape.layers}
    if situation.uses_v0 or request.switch("--disable-sliding-window"):
        return False
    if kinds == {Kind.SLIDING}:
        return has(features.FREES_SLIDING_WINDOWS)
    if Kind.CHUNKED in kinds:
        # Where the release could not be read, the larger figure is the safe one.
        default = "1" if has(features.FREES_CHUNKS_BY_DEFAULT) and situation.engine.version else "0"
        allowed = request.env.get("VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE", default)
        if allowed == "0" or not has(features.FREES_CHUNKS):
            return False
    disabled = request.switch("--disable-hybrid-kv-cache-manager")
    has_windows = Kind.SLIDING in kinds or Kind.CHUNKED in kinds
    if disabled is None and has_windows and request.has(grammar.KV_TRANSFER):
        raise UnknownError("the cache of a model with windows depends on the KV connector")
    return has(features.HYBRID_CACHE) and not disabled

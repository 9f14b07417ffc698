"""The weights on each GPU, from the size of the files, or else from the config. Pure."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_up._machine.checkpoint import Checkpoint, UnknownError
from vllm_up._memory.forecast.families import text_part
from vllm_up._memory.forecast.fields import MAX_HEADS, MAX_LAYERS, Fields
from vllm_up._memory.forecast.settings import (
    DTYPE_BYTES,
    model_bytes,
    quantization,
    require_no_draft,
)
from vllm_up._memory.forecast.shape import HIDDEN_SIZE
from vllm_up._request import grammar
from vllm_up._situation import Situation
from vllm_up._units import GIB

EXPERTS = ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts")
# By the names that safetensors gives them.
_NUMBER_BYTES = {"F16": 2, "BF16": 2, "F32": 4}
_MAX_VOCABULARY = 1 << 24

ESTIMATE_NOTE = "the weights are estimated from config.json, without any vision or audio encoder"
# Scales and zero points come on top of the quantized numbers.
_SCALES = 1.06
_TWO_MATRICES = (
    "gpt2",
    "gpt_neox",
    "gpt_bigcode",
    "opt",
    "falcon",
    "phi",
    "starcoder2",
    "nemotron",
)
_OTHER_LAYERS = ("layers_block_type", "hybrid_override_pattern", "mamba_d_state", "block_configs")


def vocabulary(text: Fields) -> int:
    return text.optional("vocab_size", "padded_vocab_size", most=_MAX_VOCABULARY) or 0


def stage_weights(
    situation: Situation,
    checkpoint: Checkpoint,
    config: Fields,
    text: Fields,
    stages: Sequence[range],
) -> tuple[int, ...]:
    """The bytes on one GPU of each pipeline stage."""
    request = situation.request
    if checkpoint.file_bytes is None:
        raise UnknownError(f"{checkpoint.source} does not show all of the weights' files")
    require_no_draft(request)
    if request.replicas > 1 and any(map(text.get, EXPERTS)):
        raise UnknownError("the launcher cannot tell how data parallelism divides the experts")
    table = vocabulary(text) * (text.optional(*HIDDEN_SIZE) or 0) * model_bytes(request)
    tied = is_tied(config, text)
    total = checkpoint.file_bytes * _conversion(situation, checkpoint, config)
    tables = 1 if tied and not checkpoint.stores_head else 2
    if tables * table >= total:
        # The tables are quantized too, or the files are not this config's.
        table = 0
    body = (total - tables * table) * _online_quantization(situation, config)
    # With one stage the first is the last, and a tied table serves as both.
    ends = [0.0] * len(stages)
    ends[0] += table
    ends[-1] += 0 if tied and len(stages) == 1 else table
    ranks = request.tensor_ranks
    in_ram = situation.on_cpu or situation.unified
    offloaded = 0 if in_ram else (request.number(grammar.CPU_OFFLOAD) or 0) * GIB
    return tuple(
        int(max(0, body * len(stage) / stages[-1].stop / ranks - offloaded) + end / ranks)
        for stage, end in zip(stages, ends, strict=True)
    )


def is_tied(config: Fields, text: Fields) -> bool:
    said = (part.get("tie_word_embeddings") for part in (text, config))
    by_default = text.text("model_type").startswith(("gemma", "cohere"))
    return bool(next((value for value in said if value is not None), by_default))


def _conversion(situation: Situation, checkpoint: Checkpoint, config: Fields) -> float:
    """How the weights grow or shrink as they are loaded in the type that the model runs in."""
    if quantization(config).values:
        return 1
    stored = _stored_bytes(checkpoint, config)
    return model_bytes(situation.request) / stored if stored else 1


def _stored_bytes(checkpoint: Checkpoint, config: Fields) -> int:
    """The size of a number in the files, or 0 if they hold no plain floats."""
    if checkpoint.stored_dtype:
        return _NUMBER_BYTES.get(checkpoint.stored_dtype, 0)
    named = config.text("dtype", "torch_dtype") or text_part(config).text("dtype", "torch_dtype")
    return DTYPE_BYTES.get(named, 2)


def in_four_bits(checkpoint: Checkpoint) -> Checkpoint | None:
    """The checkpoint as AWQ or GPTQ would store it. None if it is quantized, or of unknown size."""
    config = Fields(checkpoint.config)
    try:
        text, stored = text_part(config), _stored_bytes(checkpoint, config)
        if quantization(config).values or not stored or not checkpoint.file_bytes:
            return None
        # The embeddings and the output head stay in 16 bits.
        copies = 1 if is_tied(config, text) and not checkpoint.stores_head else 2
        tables = copies * vocabulary(text) * text.count(*HIDDEN_SIZE)
    except UnknownError:
        return None
    body = max(0, checkpoint.file_bytes / stored - tables)
    quantized = {**checkpoint.config, "quantization_config": {"quant_method": "awq", "bits": 4}}
    return replace(checkpoint, config=quantized, file_bytes=int(2 * tables + body / 2 * _SCALES))


def _online_quantization(situation: Situation, config: Fields) -> float:
    method = situation.request.text("--quantization")
    if method in (None, "None") or quantization(config).values:
        return 1
    if method == "fp8":
        return 1 / model_bytes(situation.request)
    # ModelOpt's older checkpoints are quantized already, and say so in a file of their own.
    if (method or "").startswith("modelopt"):
        return 1
    raise UnknownError("the launcher cannot size weights that are quantized as they load")


def with_estimated_weights(checkpoint: Checkpoint) -> Checkpoint | None:
    """The checkpoint with a size from its config alone, or None if that does not tell."""
    config = Fields(checkpoint.config)
    try:
        text = text_part(config)
        hidden = text.count(*HIDDEN_SIZE)
        copies = 1 if is_tied(config, text) or checkpoint.is_encoder else 2
        tables = vocabulary(text) * hidden * copies
        body = _layers(text, hidden, is_gated=not checkpoint.is_encoder) * _number_bytes(config)
    except UnknownError:
        return None
    return replace(
        checkpoint, file_bytes=int(2 * tables + body), stored_dtype="BF16", stores_head=False
    )


def _layers(text: Fields, hidden: int, *, is_gated: bool) -> int:
    if any(map(text.get, _OTHER_LAYERS)):
        raise UnknownError("its layers are of other kinds")
    depth = text.count("num_hidden_layers", "n_layer", most=MAX_LAYERS)
    matrices = 3 if is_gated and text.text("model_type") not in _TWO_MATRICES else 2
    inner = text.optional("intermediate_size", "n_inner", "ffn_dim")
    if not (experts := text.optional(*EXPERTS)):
        wide = inner or (text.count("intermediate_size") if matrices == 3 else 4 * hidden)
        return depth * (_attention(text, hidden) + matrices * hidden * wide)
    expert = text.count("moe_intermediate_size", "intermediate_size")
    shared = text.optional("shared_expert_intermediate_size")
    if not shared:
        shared = expert * (text.optional("n_shared_experts") or 0)
    dense = min(depth, text.optional("first_k_dense_replace") or 0)
    step = text.optional("interleave_moe_layer_step", "decoder_sparse_step") or 1
    sparse = (depth - dense) // step
    widths = sparse * (experts * expert + shared) + (depth - sparse) * (inner or 0)
    return depth * _attention(text, hidden) + matrices * hidden * widths


def _attention(text: Fields, hidden: int) -> int:
    heads = text.count("num_attention_heads", "n_head", most=MAX_HEADS)
    if latent := text.optional("kv_lora_rank"):
        rope, plain, value = map(text.count, ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"))
        rank = text.optional("q_lora_rank")
        queries = (rank or hidden) * heads * (rope + plain) + hidden * (rank or 0)
        keys = hidden * (latent + rope) + latent * heads * (plain + value)
        return queries + keys + heads * value * hidden
    size = text.optional("head_dim") or hidden // heads
    return 2 * hidden * size * (heads + (text.optional("num_key_value_heads") or heads))


def _number_bytes(config: Fields) -> float:
    if not (how := quantization(config)).values:
        return 2
    groups = how.part("config_groups")
    first = groups.part(*groups.values).part("weights")
    named = f"{how.text('quant_method')} {how.text('quant_algo')}".lower()
    bits = how.optional("bits", "w_bit", most=32) or first.optional("num_bits", most=32)
    if not bits and ("fp4" in named or how.get("load_in_4bit")):
        bits = 4
    if not bits and "fp8" in named:
        bits = 8
    if not bits:
        raise UnknownError("its quantization does not say how many bits a number has")
    return bits / 8 * (_SCALES if bits < 8 else 1)

"""The size of a model's weights from its config alone, where no file shows it. Pure."""

from dataclasses import replace

from vllm_up._machine.checkpoint import Checkpoint, UnknownError
from vllm_up._memory.forecast.families import text_part
from vllm_up._memory.forecast.fields import MAX_HEADS, MAX_LAYERS, Fields
from vllm_up._memory.forecast.settings import quantization
from vllm_up._memory.forecast.shape import HIDDEN_SIZE
from vllm_up._memory.forecast.weights import EXPERTS, is_tied, vocabulary

NOTE = "the weights are estimated from config.json, without any vision or audio encoder"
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


def with_estimated_weights(checkpoint: Checkpoint) -> Checkpoint | None:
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

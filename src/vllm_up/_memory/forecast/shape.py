"""What each layer of a model keeps for a request, from its config. Pure."""

import enum
from dataclasses import dataclass

from vllm_up._engine.features import Releases
from vllm_up._machine.checkpoint import UnknownError
from vllm_up._memory.forecast.dialects import EACH_LAYER
from vllm_up._memory.forecast.families import Language, State
from vllm_up._memory.forecast.fields import MAX_HEADS, MAX_LAYERS, MAX_TOKENS, Fields


class Kind(enum.Enum):
    FULL = "full"
    SLIDING = "sliding window"
    CHUNKED = "chunked"
    # Multi-head latent attention, and the keys by which its sparse form picks tokens.
    LATENT = "latent"
    INDEXER = "indexer"
    STATE = "recurrent state"


@dataclass(frozen=True)
class Layer:
    index: int
    kind: Kind
    kv_heads: int = 1
    # The numbers that one head stores for one token, keys and values together.
    width: int = 0
    window: int = 0


@dataclass(frozen=True)
class Recurrent:
    """The numbers in one layer's state, before tensor parallelism divides them."""

    kind: State
    convolution: int
    memory: int = 0
    # Mamba 2 keeps a part for each group, and gives every rank at least one group.
    groups: int = 0
    per_group: int = 0
    # The type that the config asks for `memory`, if any.
    dtype: str = ""


@dataclass(frozen=True)
class Shape:
    depth: int
    heads: int
    # Only those that keep something. A layer with two kinds of cache is here twice.
    layers: tuple[Layer, ...]
    recurrent: Recurrent | None = None
    # The releases that are known to store them so, if not all.
    needs: Releases | None = None

    def has(self, kind: Kind) -> bool:
        return any(layer.kind is kind for layer in self.layers)

    def splits_over(self, ranks: int) -> bool:
        kv_heads = {layer.kv_heads for layer in self.layers}
        even = all(max(count, ranks) % min(count, ranks) == 0 for count in kv_heads)
        return self.heads % ranks == 0 and even


_KINDS: dict[str, tuple[Kind, ...]] = {
    **dict.fromkeys(("full_attention", "attention", "*"), (Kind.FULL,)),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), (Kind.STATE,)),
    **dict.fromkeys(("mlp", "moe", "-", "E"), ()),
    "sliding_attention": (Kind.SLIDING,),
    "chunked_attention": (Kind.CHUNKED,),
    "hybrid": (Kind.FULL, Kind.STATE),
}
_KV_HEADS = ("n_head_kv", "num_kv_heads", "num_key_value_heads", "multi_query_group_num")
HIDDEN_SIZE = ("hidden_size", "n_embd", "n_embed")


def read_shape(language: Language) -> Shape:
    fields, family = language.fields, language.family
    depth = _depth(fields)
    heads = fields.count("num_attention_heads", "n_head", most=MAX_HEADS)
    # Gemma's last layers read the cache of earlier ones.
    own = depth - (fields.optional("num_kv_shared_layers") or 0)
    layers = [
        _layer(language, index, kind, heads)
        for index, kinds in enumerate(_layer_kinds(language, depth))
        for kind in kinds
        if index < own
    ]
    if family.latent and fields.get("index_topk"):
        width = fields.count("index_head_dim")
        layers += [Layer(index, Kind.INDEXER, width=width) for index in _indexed(fields, depth)]
    if all(layer.kind is Kind.STATE for layer in layers):
        raise UnknownError("the launcher cannot size a model without attention layers")
    has_state = any(layer.kind is Kind.STATE for layer in layers)
    recurrent = _recurrent(language) if has_state else None
    return Shape(depth, heads, tuple(layers), recurrent, family.needs)


def _depth(fields: Fields) -> int:
    listed = fields.get("layers_block_type")
    if isinstance(listed, list) and 0 < len(listed) <= MAX_LAYERS:
        return len(listed)
    return fields.count("num_hidden_layers", "n_layer", "num_layers", most=MAX_LAYERS)


def _layer_kinds(language: Language, depth: int) -> list[tuple[Kind, ...]]:
    fields, family = language.fields, language.family
    if family.latent and not family.state:
        return [(Kind.FULL,)] * depth
    if set(fields.per_layer("attn_type_list", depth) or ()) - {"1"}:
        raise UnknownError("the launcher cannot size the layers in attn_type_list")
    names = (
        (None if family.latent else fields.per_layer("layer_types", depth))
        or fields.per_layer("layers_block_type", depth)
        or fields.per_layer("hybrid_override_pattern", depth)
        or _implied_names(language, depth)
    )
    if language.model_type.startswith("gemma4"):
        names[-1] = "full_attention"
    if strange := set(names) - _KINDS.keys():
        raise UnknownError(f"the launcher cannot size layers of type {min(strange)[:60]!r}")
    return [_KINDS[name] for name in names]


def _implied_names(language: Language, depth: int) -> list[str]:
    if language.model_type == "falcon_h1":
        return ["hybrid"] * depth
    other = "linear_attention" if language.family.state else "sliding_attention"
    if language.model_type == "llama4_text":
        other = "chunked_attention"
    full = _full_layers(language, depth)
    return ["full_attention" if index in full else other for index in range(depth)]


def _full_layers(language: Language, depth: int) -> list[int]:
    fields, family = language.fields, language.family
    for name in ("attn_layer_indices", "full_attn_idxs"):
        if family.state and isinstance(listed := fields.get(name), list):
            return [index for index in range(depth) if index in listed]
    if isinstance(listed := fields.part("linear_attn_config").get("kda_layers"), list):
        return [index for index in range(depth) if index + 1 not in listed]
    if family.lists_layers or (family.state and not family.period):
        raise UnknownError("config.json does not give layer_types")
    if language.model_type == "llama4_text" and (
        ropes := fields.per_layer("no_rope_layers", depth)
    ):
        return [index for index, rope in enumerate(ropes) if rope == "0"]
    if family.period:
        # EXAONE spells the period out, as in "LLLG".
        spelled = len(fields.text("sliding_window_pattern"))
        names = ("sliding_window_pattern", "full_attention_interval", "no_rope_layer_interval")
        period = spelled or fields.optional(*names) or family.period
        return list(range(period - 1, depth, period))
    if fields.get("use_sliding_window"):
        if language.model_type not in ("qwen2", "qwen3"):
            raise UnknownError("config.json sets use_sliding_window without layer_types")
        return list(range(fields.optional("max_window_layers", most=MAX_LAYERS) or 0))
    return []


def sliding_window(fields: Fields) -> int | None:
    if not fields.values.get("use_sliding_window", True):
        return None
    return fields.optional("sliding_window", "interleaved_sliding_window", most=MAX_TOKENS)


def _layer(language: Language, index: int, kind: Kind, heads: int) -> Layer:
    fields = language.fields
    if kind is Kind.STATE:
        return Layer(index, kind)
    if language.family.latent:
        width = fields.count("kv_lora_rank") + fields.count("qk_rope_head_dim")
        return Layer(index, Kind.LATENT, width=width)
    fields = _fields_of_layer(language, index, kind)
    window = None
    if kind is Kind.SLIDING:
        window = sliding_window(fields)
        if "sliding_window" not in fields.values and fields.get("layer_types"):
            raise UnknownError("config.json does not give sliding_window")
    elif kind is Kind.CHUNKED:
        window = fields.optional("attention_chunk_size", most=MAX_TOKENS)
    size = fields.optional("head_dim", "kv_channels") or fields.count(*HIDDEN_SIZE) // heads
    kv_heads = _kv_heads(language, fields, heads)
    if not size or kv_heads > heads:
        raise UnknownError("the numbers of heads in config.json do not go together")
    width = size + (fields.optional("value_dim") or size)
    return Layer(index, kind if window else Kind.FULL, kv_heads, width, window or 0)


def _fields_of_layer(language: Language, index: int, kind: Kind) -> Fields:
    fields, own = language.fields, {}
    if differences := fields.get(EACH_LAYER):
        own = differences[index]
    elif fields.get("per_layer_config"):
        # The keys are indices, which may be padded with zeros.
        listed = fields.part("per_layer_config")
        if not listed.values or not language.model_type.startswith("gemma4"):
            raise UnknownError("the launcher cannot size a model with per_layer_config")
        own = dict(listed.part(*(str(index).zfill(digits) for digits in (1, 2, 3))).values)
    elif kind is Kind.FULL and language.model_type.startswith("gemma4"):
        own = {"head_dim": fields.get("global_head_dim")}
        if fields.get("attention_k_eq_v") and fields.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = fields.get("num_global_key_value_heads")
    return Fields({**fields.values, **own}) if own else fields


def _kv_heads(language: Language, fields: Fields, heads: int) -> int:
    shares = fields.values.get("multi_query", True) and not fields.get("new_decoder_architecture")
    if shares and language.model_type in ("falcon", "gpt_bigcode"):
        return 1
    if language.family.implies_kv_heads:
        return fields.optional(*_KV_HEADS) or heads
    return fields.count("num_key_value_heads", *_KV_HEADS)


def _indexed(fields: Fields, depth: int) -> list[int]:
    """The layers that pick their tokens themselves, and do not reuse an earlier layer's choice."""
    listed = fields.per_layer("indexer_types", depth)
    if listed := listed or fields.per_layer("index_topk_pattern", depth):
        return [index for index, name in enumerate(listed) if name not in ("shared", "S")]
    period = fields.optional("index_topk_freq") or 1
    name = "index_skip_topk_offset"
    offset = (fields.optional(name) or 0) if name in fields.values else 2
    return [index for index in range(depth) if max(index - offset + 1, 0) % period == 0]


def _recurrent(language: Language) -> Recurrent:
    """One layer's state, by vLLM's `model_executor/layers/mamba/mamba_utils.py`."""
    fields, kind = language.fields, language.family.state
    if kind is State.GATED_DELTA:
        key_size = fields.count("linear_key_head_dim")
        keys = fields.count("linear_num_key_heads") * key_size
        values = fields.count("linear_num_value_heads") * fields.count("linear_value_head_dim")
        past = fields.count("linear_conv_kernel_dim") - 1
        dtype = fields.text("mamba_ssm_dtype") if "qwen3_5" in language.model_type else ""
        return Recurrent(kind, (2 * keys + values) * past, values * key_size, dtype=dtype)
    if kind is State.KIMI_DELTA:
        linear = fields.part("linear_attn_config")
        size, past = linear.count("head_dim"), linear.count("short_conv_kernel_size") - 1
        inner = linear.count("num_heads") * size
        return Recurrent(kind, 3 * inner * past, inner * size, dtype="float32")
    if kind is State.SHORT_CONVOLUTION:
        past = fields.count("conv_L_cache") - 1
        return Recurrent(kind, fields.count("conv_dim", "hidden_size") * past)
    if kind is State.LIGHTNING:
        memory = fields.count("num_attention_heads") * fields.count("head_dim") ** 2
        return Recurrent(kind, 0, memory)
    if kind is State.MAMBA1:
        inner = fields.count("mamba_expand") * fields.count("hidden_size")
        past = fields.count("mamba_d_conv") - 1
        return Recurrent(kind, inner * past, inner * fields.count("mamba_d_state"))
    if kind is None:
        raise UnknownError(
            f"the launcher cannot size the recurrent layers of {language.model_type}"
        )
    if language.model_type == "nemotron_h":
        inner = fields.count("mamba_num_heads") * fields.count("mamba_head_dim")
        dtype = fields.text("mamba_ssm_cache_dtype") or "float32"
    else:
        given = fields.optional("mamba_d_ssm")
        inner = given or fields.count("mamba_expand") * fields.count("hidden_size")
        dtype = ""
    size = fields.count("mamba_d_state", "ssm_state_size")
    past = fields.count("mamba_d_conv", "conv_kernel") - 1
    groups = fields.count("mamba_n_groups", "n_groups")
    return Recurrent(kind, inner * past, inner * size, groups, 2 * size * past, dtype)

"""Configs that describe an ordinary cache in words of their own, put into the usual ones. Pure.

Each rule follows the model's file in vLLM's `model_executor/models/`.
"""

from collections.abc import Callable
from typing import Any

from vllm_up._machine.checkpoint import UnknownError
from vllm_up._memory.forecast.fields import MAX_HEADS, MAX_LAYERS, Fields

# Under this name a rule lists, for each layer, the fields in which it differs.
EACH_LAYER = "each layer"
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"


def translate(model_type: str, fields: Fields) -> dict[str, Any]:
    rule = _RULES.get(model_type)
    return {EACH_LAYER: None, **(rule(fields) if rule else {})}


def _depth(fields: Fields) -> int:
    return fields.count("num_hidden_layers", most=MAX_LAYERS)


def _mosaic(fields: Fields) -> dict[str, Any]:
    attention = fields.part("attn_config")
    if attention.text("attn_type") == "multiquery_attention":
        raise UnknownError("the launcher cannot size MPT's multi-query attention")
    return {
        "num_hidden_layers": fields.get("n_layers"),
        "num_attention_heads": fields.get("n_heads"),
        "hidden_size": fields.get("d_model"),
        "num_key_value_heads": attention.get("kv_n_heads"),
    }


def _minicpm3(fields: Fields) -> dict[str, Any]:
    """The sizes of whole keys and values, into which vLLM expands this model's latents."""
    return {
        "head_dim": fields.count("qk_nope_head_dim") + fields.count("qk_rope_head_dim"),
        "num_key_value_heads": fields.get("num_attention_heads"),
        "kv_lora_rank": None,
    }


def _longcat(fields: Fields) -> dict[str, Any]:
    """Twice the layers, since each of them attends twice."""
    return {"num_hidden_layers": 2 * fields.count("num_layers", most=MAX_LAYERS)}


def _step3p5(fields: Fields) -> dict[str, Any]:
    kv_heads = fields.count("num_attention_groups", "num_key_value_heads")
    return {"num_key_value_heads": kv_heads, "per_layer_config": None}


def _jamba(fields: Fields) -> dict[str, Any]:
    period, offset = fields.count("attn_layer_period"), fields.optional("attn_layer_offset") or 0
    kinds = [_FULL if index % period == offset else _LINEAR for index in range(_depth(fields))]
    return {"layer_types": kinds}


def _minimax(fields: Fields) -> dict[str, Any]:
    if (listed := fields.per_layer("attn_type_list", _depth(fields))) is None:
        return {}
    kinds = [{"0": _LINEAR, "1": _FULL}.get(kind, kind) for kind in listed]
    return {"layer_types": kinds, "attn_type_list": None}


def _kimi_linear(fields: Fields) -> dict[str, Any]:
    if fields.get("linear_attn_config"):
        return {}
    kinds = fields.per_layer("layer_types", _depth(fields)) or ()
    linear = {
        "kda_layers": [number for number, kind in enumerate(kinds, 1) if kind == _LINEAR] or None,
        "head_dim": fields.get("linear_head_dim"),
        "num_heads": fields.get("linear_num_heads"),
        "short_conv_kernel_size": fields.get("linear_conv_kernel_dim"),
    }
    return {"linear_attn_config": linear}


def _mimo(fields: Fields) -> dict[str, Any]:
    if (pattern := fields.per_layer("hybrid_layer_pattern", _depth(fields))) is None:
        raise UnknownError("config.json does not give hybrid_layer_pattern")

    def sizes(prefix: str) -> dict[str, int]:
        keys = fields.count(f"{prefix}head_dim")
        return {
            "num_key_value_heads": fields.count(f"{prefix}num_key_value_heads"),
            "head_dim": keys,
            "value_dim": fields.optional(f"{prefix}v_head_dim") or keys,
        }

    return {
        "layer_types": [_SLIDING if kind == "1" else _FULL for kind in pattern],
        "sliding_window": fields.get("sliding_window_size"),
        EACH_LAYER: [sizes("swa_" if kind == "1" else "") for kind in pattern],
    }


def _nemotron_nas(fields: Fields) -> dict[str, Any]:
    """Each layer's own heads: a search has removed or thinned the attention of some."""
    blocks, depth = fields.get("block_configs"), _depth(fields)
    if not isinstance(blocks, list) or len(blocks) != depth:
        raise UnknownError("block_configs in config.json does not cover every layer")
    heads = fields.count("num_attention_heads", most=MAX_HEADS)
    parts = [Fields({"block": block}).part("block").part("attention") for block in blocks]
    groups = [0 if part.get("no_op") else part.count("n_heads_in_group") for part in parts]
    return {
        "layer_types": [_FULL if size else "mlp" for size in groups],
        "block_configs": None,
        EACH_LAYER: [{"num_key_value_heads": size and heads // size} for size in groups],
    }


_RULES: dict[str, Callable[[Fields], dict[str, Any]]] = {
    "dbrx": _mosaic,
    "jamba": _jamba,
    "kimi_linear": _kimi_linear,
    "longcat_flash": _longcat,
    "mimo_v2": _mimo,
    "mimo_v2_flash": _mimo,
    "minicpm3": _minicpm3,
    "minimax": _minimax,
    "minimax_m1": _minimax,
    "minimax_text_01": _minimax,
    "mpt": _mosaic,
    "nemotron-nas": _nemotron_nas,
    "step3_text": lambda _fields: {"num_key_value_heads": 1},
    "step3p5": _step3p5,
}

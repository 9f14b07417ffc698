"""The model types whose cache is understood, and what their configs leave unsaid.

A type that is not listed is unknown, however ordinary its config looks: each new way of storing
the cache has come with fields that look ordinary. The defaults are those of the config classes in
transformers 5.25, which a config.json may rely on.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_up._engine import features
from vllm_up._engine.features import Releases
from vllm_up._machine.checkpoint import UnknownError
from vllm_up._memory.forecast.dialects import translate
from vllm_up._memory.forecast.fields import Fields


class State(enum.Enum):
    """What a hybrid's other layers keep in place of keys and values."""

    GATED_DELTA = "gated delta net"
    KIMI_DELTA = "Kimi delta attention"
    LIGHTNING = "lightning attention"
    MAMBA1 = "Mamba"
    MAMBA2 = "Mamba 2"
    SHORT_CONVOLUTION = "short convolution"


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Without `layer_types`, every nth layer has full attention and the others do not.
    period: int | None = None
    # A config without a number of KV heads has as many as attention heads.
    implies_kv_heads: bool = False
    # The config must list its layers: the rule that would fill them in is not known here.
    lists_layers: bool = False
    latent: bool = False
    state: State | None = None
    # A release without this stores the family's cache in another way.
    needs: Releases | None = None


def _each(names: str, family: Family) -> dict[str, Family]:
    return dict.fromkeys(names.split(), family)


_GEMMA = {"head_dim": 256, "num_key_value_heads": 4, "sliding_window": 4096}
_LONG = {"max_position_embeddings": 131072}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA4 = {**_GEMMA, **_LONG, "sliding_window": 512, "global_head_dim": 512}

FAMILIES: dict[str, Family] = {
    **_each(
        "llama apertus arcee aria_text baichuan bloom cohere deepseek falcon "
        "flex_olmo gpt2 gpt_bigcode gpt_neox gptj granite granitemoe granitemoeshared "
        "granite4_vision_text hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text hyperclovax "
        "internlm internlm2 jais2 minicpm olmo olmo2 olmoe opt orion persimmon phi phi3 phi3_v "
        "aquila granite_docling_text minicpmo minicpmv molmo mpt qwen solar xverse Yi",
        Family(implies_kv_heads=True),
    ),
    **_each(
        "bailing_moe chameleon chatglm cosmos3_edge_text dbrx exaone ernie4_5_moe ernie4_5_moe_vl "
        "ernie4_5_vl_moe_text glm4_moe glm4v glm4v_text glm4v_moe glm4v_moe_text glm_ocr_text "
        "iquestcoder mimo minicpm3 mixtral nemotron nemotron-nas param2moe phi4mm phi4_multimodal "
        "phimoe sarvam_moe stablelm starcoder2 step3_text",
        Family(),
    ),
    **_each(
        "ernie4_5 glm glm4 hy_v3 internlm3 minimax_m2 ministral3 molmo2_text "
        "paddleocr_vl paddleocr_vl_text qwen3_vl_text seed_oss solar_open",
        Family({"head_dim": 128}),
    ),
    **_each(
        "qwen2 qwen2_moe qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text qwen2_5_omni_text "
        "qwen3_moe qwen3_vl_moe_text qwen3_omni_moe_text smollm3 dots_ocr",
        Family(_QWEN),
    ),
    "qwen3": Family({**_QWEN, "head_dim": 128}),
    "mistral": Family({**_LONG, "num_key_value_heads": 8, "sliding_window": 4096}),
    "ministral": Family({"sliding_window": 4096}),
    "gemma": Family({"head_dim": 256, "max_position_embeddings": 8192}),
    **_each("gemma2 vaultgemma", Family({**_GEMMA, "max_position_embeddings": 8192}, period=2)),
    "gemma3_text": Family({**_GEMMA, **_LONG, "num_attention_heads": 8}, period=6),
    "gemma3n_text": Family(
        {"head_dim": 256, "sliding_window": 512, "num_kv_shared_layers": 15}, period=5
    ),
    "gemma4_text": Family(_GEMMA4, period=6),
    "gemma4_unified_text": Family(
        {**_GEMMA4, "sliding_window": 1024, "max_position_embeddings": 262144}, period=6
    ),
    "gpt_oss": Family({"head_dim": 64, "sliding_window": 128}, period=2),
    **_each("cohere2 exaone4 exaone_moe olmo3", Family({"sliding_window": 4096}, period=4)),
    **_each(
        "afmoe beam cohere2_moe cwm flint kolibri1 laguna mellum muse_glimmer_text step3p5",
        Family({"head_dim": 128}, lists_layers=True),
    ),
    **_each("granite_swa granitemoe_swa", Family(lists_layers=True)),
    **_each("mimo_v2 mimo_v2_flash", Family(needs=features.UNEVEN_KEYS_AND_VALUES)),
    "dots1": Family({"use_sliding_window": False}),
    "llama4_text": Family({"head_dim": 128, "attention_chunk_size": 8192}, period=4),
    **_each(
        "axk1 deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe_lite glm_moe_dsa kimi_k2 "
        "longcat_flash mistral4 pangu_ultra_moe sarvam_mla",
        Family(latent=True),
    ),
    **_each(
        "qwen3_next qwen3_5_text qwen3_5_moe_text",
        Family({"head_dim": 256}, period=4, state=State.GATED_DELTA),
    ),
    "olmo_hybrid": Family(period=4, state=State.GATED_DELTA),
    "jamba": Family(state=State.MAMBA1),
    **_each("minimax minimax_m1 minimax_text_01", Family(state=State.LIGHTNING)),
    "kimi_linear": Family(latent=True, state=State.KIMI_DELTA),
    "nemotron_h": Family({"head_dim": 128}, lists_layers=True, state=State.MAMBA2),
    **_each("bamba falcon_h1 granitemoehybrid", Family(lists_layers=True, state=State.MAMBA2)),
    **_each("lfm2 lfm2_moe", Family(lists_layers=True, state=State.SHORT_CONVOLUTION)),
}

# Vision models such as LLaVA store only what differs from these sizes of their language model.
_SEVEN_BILLION = {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_size": 4096,
    "vocab_size": 32000,
}
_NESTED_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {**_SEVEN_BILLION, "max_position_embeddings": 2048},
    "mistral": _SEVEN_BILLION,
    "qwen2": {**_SEVEN_BILLION, "vocab_size": 151936, "max_position_embeddings": 32768},
    "gemma3_text": {"vocab_size": 262208},
}
# The type of a language model that does not name its own, by the type of the whole.
_INNER_TYPES = {
    **dict.fromkeys(("idefics3", "llava", "llava_next", "smolvlm"), "llama"),
    **dict.fromkeys(("deepseek_vl_v2", "kimi_vl"), "deepseek_v2"),
    "step3_vl": "step3_text",
}
_TEXT_PARTS = ("text_config", "llm_config", "language_config")
# Fields that change the cache in ways that are not worked out here.
_UNSIZED = ("block_configs", "compress_ratios", "cross_attention_layers", "rswa_window", "use_cla")


@dataclass(frozen=True)
class Language:
    """The language model in a config, with its defaults filled in."""

    model_type: str
    family: Family
    fields: Fields


def text_part(config: Fields) -> Fields:
    outer = config.part("thinker_config") if config.get("thinker_config") else config
    inner = outer.part(*_TEXT_PARTS)
    return inner if inner.values else outer


def read_language(config: Fields) -> Language:
    text = text_part(config)
    model_type = text.text("model_type") or _implied_type(config)
    if (family := FAMILIES.get(model_type)) is None:
        which = f"model type {model_type[:60]!r}" if model_type else "a config without a model_type"
        raise UnknownError(f"the launcher cannot size the cache of {which}")
    nested = {} if text is config else _NESTED_DEFAULTS.get(model_type, {})
    text = Fields({**nested, **family.defaults, **text.values})
    text = Fields({**text.values, **translate(model_type, text)})
    # DeepSeek's small vision models are of the same type as its large ones, without the latents.
    if family.latent and text.get("qk_nope_head_dim") == text.get("qk_rope_head_dim") == 0:
        family = replace(family, latent=False)
    for name in _UNSIZED + (() if family.latent else ("kv_lora_rank", "index_topk")):
        if text.get(name):
            raise UnknownError(f"the launcher cannot size the cache of a model with {name}")
    if _is_encoder(config, text):
        raise UnknownError("the launcher cannot size an encoder, which keeps no cache")
    return Language(model_type, family, text)


def _is_encoder(config: Fields, text: Fields) -> bool:
    # PaliGemma reads its prompt in both directions, and then decodes like any other.
    both_ways = text.get("use_bidirectional_attention") in (True, "all")
    return text.get("is_causal") is False or (both_ways and config.get("model_type") != "paligemma")


def _implied_type(config: Fields) -> str:
    """The type of a part that does not name its own, by the whole's type or architecture."""
    if whole := config.text("model_type"):
        return _INNER_TYPES.get(whole, f"{whole}_text")
    names = config.get("architectures")
    name = str(names[0]).removesuffix("ForCausalLM") if isinstance(names, list) and names else ""
    return next((known for known in FAMILIES if known.replace("_", "") == name.lower()), "")

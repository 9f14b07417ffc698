"""The context that vLLM derives from a config, as in its `_get_and_verify_max_len`. Pure."""

from collections.abc import Mapping
from typing import Any

from vllm_up._engine import features
from vllm_up._machine.checkpoint import UnknownError
from vllm_up._memory.forecast.families import text_part
from vllm_up._memory.forecast.fields import MAX_TOKENS, Fields
from vllm_up._memory.forecast.settings import overridden
from vllm_up._memory.forecast.shape import sliding_window
from vllm_up._request.grammar import MAX_MODEL_LEN
from vllm_up._situation import Situation
from vllm_up._situation.situation import LLAMA_4, UNTUNED_LLAMA_4, Threshold, long_rope

_LENGTH_NAMES = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
# The lengths of these already include their factor.
_SCALED_ALREADY = ("su", "longrope", "llama3")
_YARN = ("yarn", "deepseek_yarn", "deepseek_llama_scaling")
_MAX_FACTOR = 1 << 16


def read_lengths(situation: Situation, config: Fields, text: Fields) -> tuple[int, int | None]:
    """The context that the line gets, and the longest that vLLM accepts, if that is known."""
    request = situation.request
    given = request.count(MAX_MODEL_LEN)
    mistyped = request.has(MAX_MODEL_LEN) and not given and not situation.asks_for_auto
    if mistyped or (given or 0) > MAX_TOKENS:
        raise UnknownError(f"{MAX_MODEL_LEN} is not a usable number of tokens")
    try:
        default, limit = _derive(situation, config, text)
    except UnknownError:
        if given is None:
            raise
        return given, None
    if given and request.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() in ("1", "true"):
        return given, max(given, limit)
    return given or default, limit


def read_threshold(situation: Situation, config: Mapping[str, Any]) -> Threshold | None:
    """The context at or below which this model answers differently. Raises UnknownError."""
    whole = overridden(config, situation.request)
    text = text_part(whole)
    if whole.text("model_type") == "llama4" or text.text("model_type") == "llama4_text":
        has_rope = text.get("no_rope_layers")
        is_untuned = isinstance(has_rope, list) and has_rope and all(has_rope)
        return UNTUNED_LLAMA_4 if is_untuned else LLAMA_4
    rope = next(filter(_is_long_rope, _ropes(text)), None)
    # Older releases choose the factors by each request's own length.
    if rope is None or not situation.engine.has(features.LONG_ROPE_STAYS_SHORT):
        return None
    name = "original_max_position_embeddings"
    original = text.optional(name, most=MAX_TOKENS) or rope.optional(name, most=MAX_TOKENS)
    return long_rope(original) if original else None


def _derive(situation: Situation, config: Fields, fields: Fields) -> tuple[int, int]:
    """What vLLM takes where the line names no length, and the most that it accepts."""
    engine, model_type = situation.engine, fields.text("model_type") or config.text("model_type")
    named = [length for name in _LENGTH_NAMES if (length := fields.optional(name, most=MAX_TOKENS))]
    limit = fields.optional("model_max_length", most=MAX_TOKENS) or min(named, default=0)
    if not limit:
        raise UnknownError("config.json does not give the model's context; pass --max-model-len")
    if situation.request.switch("--disable-sliding-window"):
        limit = min(limit, sliding_window(fields) or limit)
    ropes = [] if "gemma3" in model_type else _ropes(fields)
    factor = 1.0
    for rope in ropes:
        kind = rope.text("rope_type", "type")
        is_scaled_yarn = kind in _YARN and engine.has(features.YARN_LENGTH_IS_SCALED)
        if kind in _SCALED_ALREADY or is_scaled_yarn:
            continue
        factor = rope.get("factor") or factor
        if kind == "yarn":
            limit = rope.optional("original_max_position_embeddings", most=MAX_TOKENS) or limit
    if type(factor) not in (int, float) or not 0 < factor <= _MAX_FACTOR:
        raise UnknownError("config.json has no usable value for the RoPE factor")
    limit = int(limit * factor)
    if not 0 < limit <= MAX_TOKENS:
        raise UnknownError("config.json gives no usable context")
    # vLLM keeps a LongRoPE model at its original length unless it is asked for more.
    original = None
    if any(map(_is_long_rope, ropes)) and engine.has(features.LONG_ROPE_STAYS_SHORT):
        original = fields.optional("original_max_position_embeddings", most=MAX_TOKENS)
    return min(original or limit, limit), limit


def _is_long_rope(rope: Fields) -> bool:
    return rope.text("rope_type", "type") in ("su", "longrope")


def _ropes(fields: Fields) -> list[Fields]:
    """One set of RoPE parameters, or one for each type of layer."""
    rope = fields.part("rope_scaling", "rope_parameters")
    parts = [Fields(value) for value in rope.values.values() if isinstance(value, dict)]
    return parts or [rope]

"""The context at or below which vLLM builds a model otherwise, so that its answers change."""

import re
from collections.abc import Mapping
from dataclasses import replace

from vllm_up._machine.checkpoint import Checkpoint, UnknownError
from vllm_up._situation.situation import LLAMA_4, Situation, Threshold, long_rope


def with_threshold(situation: Situation, checkpoint: Checkpoint | None) -> Situation:
    """The situation with the threshold that the model's config shows, or without one its name."""
    if checkpoint is None:
        is_named = re.search(r"(?i)llama.?4.(?:scout|maverick)", situation.request.model or "")
        return replace(situation, threshold=LLAMA_4) if is_named else situation
    # Only now, so that a start without a local model does not pay for the forecast's imports.
    from vllm_up._memory.forecast.length import read_threshold

    try:
        return replace(situation, threshold=read_threshold(situation, checkpoint.config))
    except (UnknownError, RecursionError):
        return situation


def threshold_under(
    situation: Situation, context: int | None, figures: Mapping[str, float]
) -> Threshold | None:
    """The threshold that a cut of this context could cross. vLLM's log adds to the config."""
    threshold = situation.threshold
    if original := figures.get("long_rope_above"):
        threshold = long_rope(int(original))
    elif figures.get("llama_generation"):
        threshold = threshold or LLAMA_4
    if threshold == LLAMA_4 and _fixes_temperature_tuning(situation):
        return None
    return threshold if threshold and 0 < threshold.tokens < (context or 0) else None


def least_with_same_answers(situation: Situation, threshold: Threshold | None) -> int:
    """The shortest context that `threshold` allows. The user's own minimum takes its place."""
    is_lifted = situation.request.options.min_context is not None
    return 0 if threshold is None or is_lifted else threshold.tokens + 1


def _fixes_temperature_tuning(situation: Situation) -> bool:
    """Whether the line itself sets what Llama 4 otherwise derives from the context."""
    line = " ".join(situation.request.args).replace("_", "-")
    pattern = r"--override-generation-config(?:(?! --).)*attn-temperature-tuning"
    return re.search(pattern, line, re.DOTALL) is not None

"""The weights on each GPU, from the size of the files. Pure."""

from collections.abc import Sequence

from vllm_up._machine.checkpoint import Checkpoint, UnknownError
from vllm_up._memory.forecast.families import text_part
from vllm_up._memory.forecast.fields import Fields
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
    named = config.text("dtype", "torch_dtype") or text_part(config).text("dtype", "torch_dtype")
    stored = DTYPE_BYTES.get(named, 2)
    if checkpoint.stored_dtype:
        stored = _NUMBER_BYTES.get(checkpoint.stored_dtype, 0)
    return model_bytes(situation.request) / stored if stored else 1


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

"""The settings that `--up-keep` protects, and those that only `--up-allow` permits."""

from dataclasses import dataclass

from vllm_up._request import grammar


@dataclass(frozen=True)
class Lever:
    name: str
    flags: tuple[str, ...]
    needs_permission: bool = False
    # Some models and GPUs cannot do it, and say so in many ways, even after the weights are loaded.
    may_be_refused: bool = False


LEVERS = (
    Lever("context", (grammar.MAX_MODEL_LEN,)),
    Lever("graphs", (grammar.ENFORCE_EAGER, grammar.MAX_GRAPH_SIZE, grammar.GRAPH_SIZES)),
    Lever("concurrency", (grammar.MAX_NUM_SEQS, grammar.BATCHED_TOKENS)),
    Lever("utilization", (grammar.UTILIZATION, grammar.KV_CACHE_BYTES)),
    # It has variables and a mount in place of flags.
    Lever("shm", ()),
    # Its flags and variables are those of `_logs/components.py`.
    Lever("kernels", ()),
    Lever("fp8-kv", (grammar.KV_CACHE_DTYPE,), needs_permission=True, may_be_refused=True),
    Lever("float16", (grammar.DTYPE,), needs_permission=True),
    Lever(
        "text-only",
        (grammar.TEXT_ONLY, grammar.MEDIA_LIMITS),
        needs_permission=True,
        may_be_refused=True,
    ),
    Lever("cpu-offload", (grammar.CPU_OFFLOAD,), needs_permission=True, may_be_refused=True),
    Lever("more-gpus", (grammar.TENSOR_PARALLEL,), needs_permission=True, may_be_refused=True),
    Lever("other-gpus", (), needs_permission=True),
    # Of the components' switches, those that compute other numbers.
    Lever("other-kernels", (), needs_permission=True),
)
LEVER_OF = {flag: lever for lever in LEVERS for flag in lever.flags}
KEEPABLE = tuple(lever.name for lever in LEVERS if not lever.needs_permission)
PERMISSIONS = tuple(lever.name for lever in LEVERS if lever.needs_permission)

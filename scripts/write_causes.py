"""Writes the tables of docs/causes.md from the launcher's own, so that the two cannot differ."""

import argparse
import itertools
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from vllm_up._engine.release import show_extent
from vllm_up._policy.causes import CAUSES, Cause, Remedy
from vllm_up._policy.remedies import batches, cache, context, graphs, permitted, surroundings

PAGE = Path(__file__).parents[1] / "docs/causes.md"
BEGIN, END = "<!-- scripts/write-causes writes from here -->", "<!-- to here -->"

# What each remedy does. Which causes have it, and in what order, comes from the table.
_REMEDIES: dict[Remedy, str] = {
    batches.fit_mamba_slots: "sequences down to vLLM's figure",
    batches.give_up_cache_for_warm_up: "give up spare cache, once there is a cache",
    batches.shrink_batches_for_cache: "fewer batched tokens and sequences",
    batches.shrink_failed_batch: "fewer sequences if the sampler failed, else fewer batched tokens "
    "(on V0, chunked prefill or else a shorter context)",
    cache.cap_again: "cap again, from the figures in vLLM's message",
    cache.drop_spare_cache: "give up cache that the context does not need",
    cache.raise_by_shortfall: "raise the fraction by the shortfall, if that much is free and up "
    "to your own",
    cache.raise_for_any_cache: "raise the fraction",
    cache.shrink_cache: "a smaller cache",
    context.shorten_context: "a context 1% under the longest that fits",
    context.take_margins_back: "take back margins that were spent on context",
    context.use_model_limit: "the model's own limit",
    graphs.give_up_spare_cache: "give up spare cache for the graphs",
    graphs.go_eager: "eager mode",
    graphs.go_eager_for_cache: "eager mode, where graphs count against the fraction",
    graphs.shrink_graphs: "graphs for batches up to 64 only (on V0, fewer sequences)",
    graphs.skip_compiling: "eager mode",
    graphs.trade_graphs_for_cache: "take back cache that was given up for graphs",
    graphs.try_eager: "one retry in eager mode, if the engine core had begun",
    permitted.drop_failed_encoder: "`text-only` if the media encoder failed",
    permitted.drop_media: "`text-only`",
    permitted.offload_weights: "`cpu-offload`",
    permitted.use_float16: "`float16`",
    permitted.use_fp8_cache: "`fp8-kv`",
    permitted.use_more_gpus: "`more-gpus`",
    surroundings.drop_custom_all_reduce: "`--disable-custom-all-reduce`, together with the next "
    "after a hang",
    surroundings.drop_p2p: "`NCCL_P2P_DISABLE=1`",
    surroundings.skip_compile_cache: "`VLLM_DISABLE_COMPILE_CACHE=1` if that cache looks damaged",
    surroundings.try_again: "the same command once memory is steady, up to three times",
    surroundings.use_less_ram: "a low `MAX_JOBS`, smaller swap and media caches, and a smaller KV "
    "cache where that is in RAM",
    surroundings.use_less_shm: "the [next step](how-it-works.md#devshm-and-nccl)",
}
# What the launcher sees for itself, and no sign in a log.
_WITNESSED = {
    "host_oom": "the launcher's memory guard on unified memory, the cgroup's OOM counter, SIGKILL",
    "kv_too_small": "a length that `auto` chose below the floor",
    "other": "any failure that nothing else names",
    "p2p": "[a hang](#hangs)",
    "port_in_use": "the launcher's check before the start",
    "shm": "SIGBUS",
}


class PageError(Exception):
    """The page cannot be written until a person has added something."""


def rewrite(page: str, causes: Sequence[Cause] = CAUSES) -> str:
    head, begin, rest = page.partition(BEGIN)
    _old, end, tail = rest.partition(END)
    if not begin or not end:
        raise PageError(f"the page needs the lines {BEGIN} and {END}")
    signs = _table(
        ("Cause", "Means", "Messages of vLLM", "Also told by"),
        ((f"`{c.name}`", _capital(c.summary), _releases(c), _sources(c)) for c in causes),
    )
    alike = itertools.groupby(causes, lambda cause: (_remedies(cause), _exit_code(cause)))
    remedies = _table(
        ("Cause", "Remedy, in order", "Else exits with"),
        ((", ".join(f"`{cause.name}`" for cause in group), *cells) for cells, group in alike),
    )
    return f"{head}{BEGIN}\n\n## Causes\n\n{signs}\n\n## Remedies\n\n{remedies}\n\n{END}{tail}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _releases(cause: Cause) -> str:
    spans = [wording.releases for sign in cause.signs for wording in sign.wordings]
    return show_extent(spans) if spans else "-"


def _sources(cause: Cause) -> str:
    sources = [source for sign in cause.signs for source in sign.source.split(", ")]
    printers = ", ".join(dict.fromkeys(filter(None, sources)))
    return "; ".join(filter(None, [printers, _WITNESSED.get(cause.name)])) or "-"


def _remedies(cause: Cause) -> str:
    for remedy in (*cause.remedies, *cause.last_resorts):
        if remedy not in _REMEDIES:
            raise PageError(f"say what {remedy.__name__} does, in scripts/write_causes.py")
    first, last = (
        "; ".join(_REMEDIES[remedy] for remedy in remedies)
        for remedies in (cause.remedies, cause.last_resorts)
    )
    return _capital(first or "none") + (f". When none of those is left: {last}" if last else "")


def _exit_code(cause: Cause) -> str:
    return str(cause.exit_code or "vLLM's code")


def _capital(text: str) -> str:
    return text if text.startswith("vLLM") else text[0].upper() + text[1:]


def main() -> int:
    argparse.ArgumentParser(prog="scripts/write-causes", description=__doc__).parse_args()
    try:
        PAGE.write_text(rewrite(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    except (PageError, OSError) as error:
        print(f"write-causes: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

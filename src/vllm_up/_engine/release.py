"""What an installed vLLM does, by its release and its files. Pure."""

import enum
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from vllm_up._request import grammar

Release = tuple[int, ...]

# scripts/check-release has held the launcher's tables to the releases from one to the other.
OLDEST_RELEASE: Release = (0, 3, 2)
NEWEST_RELEASE: Release = (0, 35, 0)

# Assumed of an installation that tells nothing: it checks free memory, so the cap is needed.
UNKNOWN_RELEASE: Release = (0, 20, 0)

# Text that first appears in a release. Source and vendor builds call themselves `0.1.dev123`, or
# carry changes ahead of their number, so these date them. Newest first.
_LANDMARKS: tuple[tuple[Release, str, str], ...] = (
    ((0, 34, 0), "v1/worker/extensible_kv_cache.py", ""),
    ((0, 27, 0), "distributed/device_communicators/shm_broadcast.py", "Insufficient space in"),
    ((0, 24, 0), "utils/cpu_resource_utils.py", "def get_cgroup_memory_limit"),
    ((0, 20, 0), "envs.py", "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS: bool = True"),
    ((0, 14, 0), "engine/arg_utils.py", "human_readable_int_or_auto"),
    ((0, 13, 0), "config/parallel.py", "is larger than the number of"),
    ((0, 11, 1), "engine/arg_utils.py", "--max-cudagraph-capture-size"),
    ((0, 11, 0), "engine/arg_utils.py", "--mm-processor-cache-type"),
    ((0, 10, 2), "engine/arg_utils.py", "--kv-cache-memory-bytes"),
    ((0, 9, 1), "v1/worker/gpu_worker.py", "Free memory on device"),
    ((0, 9, 0), "engine/arg_utils.py", "--cuda-graph-sizes"),
    ((0, 8, 5), "v1/engine/core.py", "EngineCore failed to start"),
    ((0, 8, 0), "envs.py", "VLLM_USE_V1: bool = True"),
    ((0, 6, 4), "envs.py", "VLLM_USE_V1"),
    ((0, 4, 3), "envs.py", "VLLM_LOGGING_LEVEL"),
    ((0, 4, 2), "envs.py", "VLLM_TARGET_DEVICE"),
    ((0, 4, 1), "engine/arg_utils.py", "--num-gpu-blocks-override"),
    ((0, 3, 0), "worker/worker.py", ""),
)

# A flag that each release in between brought. These say nothing of how a build treats memory, and
# a vendor may have carried one back, so they date only a build that has no number.
_NEW_FLAGS: dict[Release, str] = {
    (0, 35, 0): "--encoder-cache-size",
    (0, 33, 0): "--watchdog-config",
    (0, 32, 0): "--enable-shm-tensor-arena",
    (0, 31, 0): "--logging-config",
    (0, 30, 0): "--dp-sync-interval",
    (0, 29, 0): "--max-num-queued-reqs",
    (0, 28, 0): "--mm-processor-device",
    (0, 26, 0): "--max-num-scheduled-tokens",
    (0, 25, 0): "--model-class-overrides",
    (0, 22, 0): "--spec-method",
    (0, 21, 0): "--mm-encoder-attn-dtype",
    (0, 19, 0): "--reasoning-config",
    (0, 18, 0): "--shutdown-timeout",
    (0, 17, 0): "--performance-mode",
    (0, 16, 0): "--kernel-config",
    (0, 15, 0): "--mm-encoder-only",
    (0, 12, 0): "--optimization-level",
    (0, 10, 0): "--async-scheduling",
    (0, 7, 1): "--override-generation-config",
}

# The first release with each optional flag, and the first without. Used where the installation's
# own `engine/arg_utils.py` cannot be read.
_FLAG_RELEASES: dict[str, tuple[Release, Release]] = {
    grammar.KV_CACHE_BYTES: ((0, 10, 2), (99,)),
    grammar.MAX_GRAPH_SIZE: ((0, 11, 1), (99,)),
    grammar.GRAPH_SIZES: ((0, 9, 0), (0, 13)),
    grammar.CHUNKED_PREFILL: ((0, 4, 2), (99,)),
    grammar.CPU_OFFLOAD: ((0, 5, 3), (99,)),
    grammar.SWAP_SPACE: ((0, 2), (0, 18)),
    grammar.MEDIA_CACHE: ((0, 10, 1), (99,)),
    grammar.TEXT_ONLY: ((0, 17), (99,)),
}


class Regime(enum.Enum):
    """How vLLM turns `--gpu-memory-utilization` into a cache size. See docs/how-it-works.md."""

    BLIND = "ignores other processes"
    SUBTRACTS = "subtracts other processes' use"
    CHECKS = "refuses a fraction that is not free"
    CHECKS_WITH_GRAPHS = "refuses a fraction that is not free; graphs are inside it"
    MEASURES = "sizes the cache from what is free after warm-up"

    @property
    def graphs_on_top(self) -> bool:
        return self in (Regime.BLIND, Regime.SUBTRACTS, Regime.CHECKS)

    @property
    def checks(self) -> bool:
        return self in (Regime.CHECKS, Regime.CHECKS_WITH_GRAPHS)

    @property
    def default_fraction(self) -> float:
        return {Regime.CHECKS_WITH_GRAPHS: 0.92, Regime.MEASURES: 1.0}.get(self, 0.9)


@dataclass(frozen=True)
class Engine:
    # As the installation spells it, or None if it could not be read.
    version: str | None = None
    release: Release = UNKNOWN_RELEASE
    optional_flags: frozenset[str] = frozenset()
    has_auto_length: bool = False
    nccl: Release | None = None
    torch: str | None = None

    def has_flag(self, flag: str) -> bool:
        return flag in self.optional_flags or flag not in _FLAG_RELEASES

    @property
    def cpu_build(self) -> bool:
        return "cpu" in (self.version or "")


@dataclass(frozen=True, eq=False)
class Wording:
    """A pattern for a message of vLLM's own. scripts/check-release looks for it in each wheel."""

    # As `covers` reads them.
    releases: str
    pattern: str
    # The releases that print a figure, where those are fewer.
    figures: Mapping[str, str]
    # The pattern matches only when the message's values are this.
    value: str = ""


def said(releases: str, pattern: str, value: str = "", **figures: str) -> Wording:
    return Wording(releases, pattern, figures, value)


def covers(releases: str, release: Release) -> bool:
    """`releases` reads like `all`, `0.9.1+`, `to 0.17` or `0.4-0.6.3, 0.8`. 0.8 takes in 0.8.5."""
    return any(
        first <= release and release[: len(last)] <= last for first, last in _spans(releases)
    )


def show_extent(several: Iterable[str]) -> str:
    """From the first to the last of all these releases, in the same notation."""
    firsts, lasts = zip(*(span for releases in several for span in _spans(releases)), strict=True)
    ends = min(firsts), max(lasts, key=lambda end: (*end, math.inf))
    first, last = (".".join(map(str, end)) for end in ends)
    if not last:
        return f"{first}+" if first else "all"
    return last if first == last else f"{first}-{last}" if first else f"to {last}"


def _spans(releases: str) -> list[tuple[Release, Release]]:
    """An open end is empty."""
    spans = []
    for span in releases.replace("all", "-").replace("to ", "-").replace("+", "-").split(", "):
        ends = [tuple(map(int, end.split("."))) if end else () for end in span.split("-")]
        spans.append((ends[0], ends[-1]))
    return spans


def parse_release(version: str | None) -> Release | None:
    match = re.match(r"v?(\d+)\.(\d+)(?:\.(\d+))?", version or "")
    return tuple(int(part or 0) for part in match.groups()) if match else None


def describe_engine(
    version: str | None, nccl: str | None, read_source: Callable[[str], str | None]
) -> Engine:
    """`read_source` gives the text of a file in the vllm package, or None."""
    stated = parse_release(version) or ()
    # vLLM's own numbers stay below 1; NVIDIA's images are numbered by date.
    if not (0, 2) <= stated < (20,):
        stated = ()
    release = stated
    for since, name, text in _LANDMARKS:
        if since <= stated:
            break
        if (source := read_source(name)) is not None and text in source:
            release = since
            break
    if (arguments := read_source("engine/arg_utils.py")) is not None:
        declared = set(re.findall(r"[\"'](--[\w-]+)[\"']", arguments))
        if not stated:
            release = max([release, *(new for new, flag in _NEW_FLAGS.items() if flag in declared)])
        flags = declared.intersection(_FLAG_RELEASES)
        has_auto = "human_readable_int_or_auto" in arguments
        # 0.4.0 and 0.4.1 have the flag, but not yet the feature.
        if release and release < _FLAG_RELEASES[grammar.CHUNKED_PREFILL][0]:
            flags.discard(grammar.CHUNKED_PREFILL)
    else:
        flags = {flag for flag, (first, gone) in _FLAG_RELEASES.items() if first <= release < gone}
        has_auto = release >= (0, 14)
    return Engine(
        version, release or UNKNOWN_RELEASE, frozenset(flags), has_auto, parse_release(nccl)
    )

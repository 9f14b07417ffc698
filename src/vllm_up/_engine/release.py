"""What an installed vLLM does, by its release and its files. Pure."""

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass

from vllm_up._request import grammar

Release = tuple[int, ...]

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
    ((0, 11, 1), "engine/arg_utils.py", "--max-cudagraph-capture-size"),
    ((0, 10, 2), "engine/arg_utils.py", "--kv-cache-memory-bytes"),
    ((0, 9, 1), "v1/worker/gpu_worker.py", "Free memory on device"),
    ((0, 8, 0), "envs.py", "VLLM_USE_V1: bool = True"),
    ((0, 5, 5), "scripts.py", "def serve"),
    ((0, 3, 0), "worker/worker.py", ""),
)

# The first release with each optional flag, and the first without. Used where the installation's
# own `engine/arg_utils.py` cannot be read.
_FLAG_RELEASES: dict[str, tuple[Release, Release]] = {
    grammar.KV_CACHE_BYTES: ((0, 10, 2), (99,)),
    grammar.MAX_GRAPH_SIZE: ((0, 11, 1), (99,)),
    grammar.GRAPH_SIZES: ((0, 9, 0), (0, 11, 1)),
    grammar.CHUNKED_PREFILL: ((0, 4, 2), (99,)),
    grammar.CPU_OFFLOAD: ((0, 5, 5), (99,)),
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
        flags = {flag for flag in _FLAG_RELEASES if re.search(f"[\"']{flag}[\"']", arguments)}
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

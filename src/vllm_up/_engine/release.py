"""What an installed vLLM does, by its release and its files. Pure."""

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from vllm_up._engine import features
from vllm_up._engine.features import Release, Releases, parse_release
from vllm_up._request import grammar

_MENDED_FILES = ("engine/core", "worker/gpu_worker")
# Where vLLM reads free memory for its check, and how a build shows that it asks the host for it.
_SNAPSHOT_FILES = ("utils.py", "utils/__init__.py", "utils/mem_utils.py", "v1/worker/gpu_worker.py")
_MEM_AVAILABLE = r"virtual_memory\(\)\.available|MemAvailable"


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
    release: Release = features.UNKNOWN_RELEASE
    optional_flags: frozenset[str] = frozenset()
    has_auto_length: bool = False
    nccl: Release | None = None
    torch: str | None = None
    # Whether its files show the API server learning of a fitted length. None without those files.
    reads_fitted_length: bool | None = None
    # What it takes VLLM_USE_RUST_FRONTEND for, where that is not set.
    default_frontend: str = field(default="0", compare=False)
    # Of an installation on this machine: the flags and variables that its files name, its Python,
    # and that one's import path.
    declared: frozenset[str] = field(default=frozenset(), repr=False, compare=False)
    python: str | None = field(default=None, compare=False)
    path: tuple[str, ...] = field(default=(), repr=False, compare=False)
    python_version: str = field(default="", compare=False)
    # The folder of the package.
    folder: str | None = field(default=None, compare=False)
    # Its files show the check of free memory, and the sizing of the cache, where the plugin looks.
    may_be_mended: bool = False
    # A vendor has carried the reading of MemAvailable back to it.
    reads_mem_available: bool = False

    def has(self, feature: Releases) -> bool:
        return self.release in feature

    def has_flag(self, flag: str) -> bool:
        return flag in self.optional_flags or flag not in features.OPTIONAL_FLAGS

    def has_variable(self, name: str) -> bool:
        if name not in features.OPTIONAL_VARIABLES:
            return True
        is_read = any(each.startswith("VLLM_") for each in self.declared)
        return name in self.declared if is_read else self.has(features.OPTIONAL_VARIABLES[name])

    @property
    def shares_fitted_length(self) -> bool:
        if self.reads_fitted_length is None:
            return self.has(features.SHARES_FITTED_LENGTH)
        return self.reads_fitted_length

    @property
    def has_safe_auto_length(self) -> bool:
        """It takes `--max-model-len auto`, and then refuses what is longer than it chose."""
        return self.has_auto_length and self.shares_fitted_length

    @property
    def is_dated(self) -> bool:
        """Whether its number or its files tell its release. A source build calls itself 0.1.dev."""
        is_guess = self.release == features.UNKNOWN_RELEASE and not self.declared
        return not is_guess or parse_release(self.version) == self.release

    @property
    def cpu_build(self) -> bool:
        return "cpu" in (self.version or "")


def describe_engine(
    version: str | None, nccl: str | None, read_source: Callable[[str], str | None]
) -> Engine:
    """Dates an installation and reads what it can do.

    `read_source` gives the text of a file in the vllm package, or None.
    """
    stated = parse_release(version) or ()
    # vLLM's own numbers stay below 1; NVIDIA's images are numbered by date.
    if not (0, 2) <= stated < (20,):
        stated = ()
    release = stated
    for since, name, text in features.LANDMARKS:
        if since <= stated:
            break
        if (source := read_source(name)) is not None and text in source:
            release = since
            break
    variables = read_source("envs.py") or ""
    declared = set(re.findall(r"[\"'](VLLM_\w+)[\"']:", variables))
    frontend = re.search(r'"VLLM_USE_RUST_FRONTEND", "(\w+)"\)', variables)
    if (arguments := read_source("engine/arg_utils.py")) is not None:
        declared |= set(re.findall(r"[\"'](--[\w-]+)[\"']", arguments))
        if not stated:
            release = max(
                [release, *(new for new, flag in features.NEW_FLAGS.items() if flag in declared)]
            )
        flags = declared.intersection(features.OPTIONAL_FLAGS)
        has_auto = "human_readable_int_or_auto" in arguments
        # 0.4.0 and 0.4.1 have the flag, but not yet the feature.
        if release and release not in features.OPTIONAL_FLAGS[grammar.CHUNKED_PREFILL]:
            flags.discard(grammar.CHUNKED_PREFILL)
    else:
        flags = {flag for flag, releases in features.OPTIONAL_FLAGS.items() if release in releases}
        has_auto = release in features.AUTO_LENGTH
    reads_fitted_length = None
    if (client := read_source("v1/engine/core_client.py")) is not None:
        reads_fitted_length = re.search(r"model_config\.max_model_len = ", client) is not None
    core, worker = (read_source(f"v1/{name}.py") or "" for name in _MENDED_FILES)
    may_be_mended = "update_max_model_len" in core and "request_memory(" in worker
    reads_mem_available = release not in features.PAGE_CACHE_IS_FREE and any(
        re.search(_MEM_AVAILABLE, read_source(name) or "") for name in _SNAPSHOT_FILES
    )
    return Engine(
        version,
        release or features.UNKNOWN_RELEASE,
        frozenset(flags),
        has_auto,
        parse_release(nccl),
        reads_fitted_length=reads_fitted_length,
        default_frontend=frontend[1] if frontend else "0",
        declared=frozenset(declared),
        may_be_mended=may_be_mended,
        reads_mem_available=reads_mem_available,
    )

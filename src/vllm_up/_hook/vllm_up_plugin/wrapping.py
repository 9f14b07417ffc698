"""What the plugin wraps in vLLM, and the wrapping. `scripts/check-release` reads these tables.

Each function is wrapped once its module is imported. Importing a worker's module here could start
CUDA too early, and a forked process does not load its plugins again.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import (
    admission,
    channel,
    collector,
    core,
    kernels,
    program,
    queues,
    server,
    tokenizer,
    uploads,
    worker,
)


class Target(NamedTuple):
    module: str
    # A function, or `Class.method`. A release that lacks it is left as it is.
    name: str
    # It is called with the original, and then the original's arguments.
    wrapper: Callable[..., Any]
    # The parameters that the wrapper expects of the original: the first ones, and any further on.
    first: tuple[str, ...]
    later: tuple[str, ...] = ()


def _connect(original: Any, client: Any, *args: Any, **kwargs: Any) -> None:
    """Starts a program's engine in processes of its own."""
    with program.starting([*args, *kwargs.values()]) as is_mended:
        if is_mended:
            # An engine that is forked will not load the plugin again.
            install()
            server.connect(original, client, *args, **kwargs)
        else:
            original(client, *args, **kwargs)


def _start_inside(original: Any, client: Any, *args: Any, **kwargs: Any) -> None:
    """Starts an engine in the program's process, where both have the one length."""
    with program.starting([*args, *kwargs.values()]), server.asking():
        install()
        original(client, *args, **kwargs)


_WORKER, _CORE = "vllm.v1.worker.gpu_worker", "vllm.v1.engine.core"
_CLIENT = "vllm.v1.engine.core_client"
_CONFIG = ("vllm_config",)
MENDING = (
    Target(_WORKER, "request_memory", worker.check, ("init_snapshot", "cache_config")),
    Target(_WORKER, "Worker.determine_available_memory", worker.profile, ("self",)),
    Target(
        _WORKER,
        "measure_kv_cache_blocks",
        worker.measure_blocks,
        ("kv_cache",),
        ("requested_memory",),
    ),
    Target(_CORE, "EngineCore._initialize_kv_caches", core.note_engine, ("self",)),
    # The first of these is from 0.36, and the second before.
    Target(_CORE, "plan_kv_cache", core.size, _CONFIG, ("available_memory",)),
    Target(_CORE, "get_kv_cache_configs", core.size, _CONFIG, ("available_memory",)),
    Target(
        _CORE,
        "finalize_extensible_kv_cache",
        core.size_after_warm_up,
        _CONFIG,
        ("kv_cache_config", "compilation_times"),
    ),
    Target(_CLIENT, "MPClient.__init__", server.connect, ("self",)),
    Target("vllm.v1.core.sched.scheduler", "Scheduler.__init__", admission.widen, ("self",)),
)
RING = Target(
    "vllm.distributed.device_communicators.shm_broadcast",
    "ShmRingBuffer.__init__",
    queues.shrink,
    ("self", "n_reader", "max_chunk_bytes", "max_chunks", "name"),
)
ARGUMENTS = Target(
    "vllm.engine.arg_utils", "EngineArgs.create_engine_config", program.configure, ("self",)
)
CLIENTS = (
    Target(_CLIENT, "MPClient.__init__", _connect, ("self",)),
    Target(_CLIENT, "InprocClient.__init__", _start_inside, ("self",)),
)
_COLLECTOR = (
    Target(_WORKER, "Worker.compile_or_warm_up_model", collector.release, ("self",)),
    Target(_WORKER, "init_worker_distributed_environment", collector.hold, _CONFIG),
)
_KERNELS = (
    Target("vllm.compilation.decorators", "_try_load_aot_compiled_fn", kernels.before_loading, ()),
    Target(
        "vllm.compilation.compiler_interface",
        "InductorStandaloneAdaptor.initialize_cache",
        kernels.after_choosing,
        ("self",),
    ),
)
_TOKENIZER = (
    Target("vllm.v1.engine.utils", "wait_for_engine_startup", tokenizer.fill_meanwhile, ()),
    Target(
        "vllm.renderers.base",
        "maybe_make_thread_pool",
        tokenizer.make_empty_pool,
        ("tokenizer", "copies"),
    ),
)
_UPLOADS = Target(
    "vllm.model_executor.model_loader.default_loader",
    "safetensors_weights_iterator",
    uploads.clone,
    ("hf_weights_files",),
)
# Without one of these a start is only slower.
SPEEDING = (*_COLLECTOR, *_KERNELS, *_TOKENIZER, _UPLOADS)
# The launcher sets each variable where that part is wanted. A function gets its first wrapper.
_PARTS = {
    program.VARIABLE: (ARGUMENTS, *CLIENTS),
    channel.VARIABLE: MENDING,
    queues.VARIABLE: (RING,),
    collector.VARIABLE: _COLLECTOR,
    kernels.VARIABLE: _KERNELS,
    tokenizer.VARIABLE: _TOKENIZER,
    uploads.VARIABLE: (_UPLOADS,),
}


def install() -> None:
    targets = [each for name, part in _PARTS.items() if name in os.environ for each in part]
    for target in targets:
        if module := sys.modules.get(target.module):
            _wrap(module, target)
    if finder := next((it for it in sys.meta_path if isinstance(it, _AfterImport)), None):
        finder.targets = targets
    elif targets:
        sys.meta_path.insert(0, _AfterImport(targets))


def takes(target: Target, names: Sequence[str]) -> bool:
    """Whether a function with these parameters is the one that the wrapper expects."""
    return tuple(names[: len(target.first)]) == target.first and set(target.later) <= set(names)


def _wrap(module: Any, target: Target) -> None:
    with channel.stepping_aside(target.name):
        owner_name, _, name = target.name.rpartition(".")
        owner = getattr(module, owner_name, None) if owner_name else module
        original = getattr(owner, name, None)
        if original is None or hasattr(original, "wrapped_by_vllm_up"):
            return
        if not takes(target, list(inspect.signature(original).parameters)):
            channel.say(f"warning: vLLM's {target.name} has changed, and is left as it is")
            return

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return target.wrapper(original, *args, **kwargs)

        wrapped.wrapped_by_vllm_up = True  # type: ignore[attr-defined]
        setattr(owner, name, wrapped)


class _AfterImport:
    """A finder that leaves the finding to the others, and wraps what they have loaded."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self.targets = targets
        # Another such finder may ask all the others too.
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        targets = [each for each in self.targets if each.module == name]
        if not targets or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec: Any = next(filter(None, specs), None)
        finally:
            self._finding.discard(name)
        if (load := getattr(spec and spec.loader, "exec_module", None)) is None:
            return spec

        def load_and_wrap(module: Any) -> None:
            load(module)
            # One loader may serve many modules.
            if module.__name__ == name:
                for each in targets:
                    _wrap(module, each)

        spec.loader.exec_module = load_and_wrap
        return spec

"""Checks all that the launcher's plugin wraps in vLLM, reads there, or calls."""

import ast
import configparser
import re
from pathlib import Path

from vllm_up._engine import features
from vllm_up._engine.features import Releases
from vllm_up._helper import HOOK_FOLDER
from vllm_up._hook.vllm_up_plugin.wrapping import (
    ARGUMENTS,
    CLIENTS,
    MENDING,
    SPEEDING,
    Target,
    takes,
)

from .subject import Finding, Findings, Subject, unless
from .wheel import Wheel

# The engine core and the workers.
_PLUGIN_LOADERS = ("v1/engine/core.py", "v1/worker/worker_base.py")
# The releases of those wrapped functions that not every release has.
_RELEASES = {
    "plan_kv_cache": Releases("0.36+"),
    "get_kv_cache_configs": Releases("to 0.35"),
    "measure_kv_cache_blocks": features.EXTENSIBLE_CACHE,
    "finalize_extensible_kv_cache": features.EXTENSIBLE_CACHE,
    "_try_load_aot_compiled_fn": Releases("0.19+"),
    "maybe_make_thread_pool": Releases("0.35+"),
}
_ALL, _WORKER = features.EVERY_RELEASE, r"v1/worker/gpu_worker\.py"
_RUNNERS = r"v1/worker/(?:gpu_model_runner|gpu/model_runner)\.py"
_EXTENSIBLE = r"v1/worker/extensible_kv_cache\.py"
# What the wrappers use: in which releases, in which files, and as patterns that each must hold.
_USES = (
    (
        _ALL,
        r"model_executor/model_loader/default_loader\.py",
        (r'"consolidated\*\.safetensors"', "list_filtered_repo_files"),
    ),
    (_ALL, r"model_executor/model_loader/weight_utils\.py", ("snapshot_download", '"weight_map"')),
    (Releases("0.35+"), r"tokenizers/hf\.py", ("def _borrow_from_pool", r"except queue\.Empty")),
    (Releases("0.35+"), r"compilation/decorators\.py", ('"inductor_cache"',)),
    (_ALL, r"v1/engine/core\.py", ('"update_max_model_len"', "def collective_rpc")),
    (_ALL, r"config/model\.py", ("original_max_model_len", "def get_num_layers")),
    (_ALL, r"config/__init__\.py", ("set_current_vllm_config",)),
    (_ALL, r"utils/mem_utils\.py", ("def measure", "free_memory", "total_memory")),
    (_ALL, r"v1/worker/worker_base\.py", (r"self\.worker\b",)),
    (_ALL, r"v1/engine/core_client\.py", (r"self\.vllm_config = ",)),
    (_ALL, _WORKER, ("MemorySnapshot", "def get_kv_cache_(?:spec|layer_configs)")),
    (_ALL, _WORKER, (r"self\.init_snapshot = ", r"self\.requested_memory = ")),
    (
        _ALL,
        _WORKER,
        (r"self\.available_kv_cache_memory_bytes = ", r"self\.peak_activation_memory = "),
    ),
    (_ALL, _RUNNERS, ("def profile_run", r"self\.max_num_tokens = ", r"self\.max_num_reqs = ")),
    (_ALL, r"v1/kv_cache_interface\.py", ("def max_memory_usage_bytes",)),
    (_ALL, r"v1/core/kv_cache_utils\.py", ("def get_max_concurrency_for_kv_cache_config",)),
    (
        features.ADMITS_WITHOUT_WINDOWS,
        r"v1/core/sched/scheduler\.py",
        (r"kv_cache_manager\.can_fit_full_sequence", r"self\.kv_cache_config = "),
    ),
    (_ALL, r"config/cache\.py", ("num_gpu_blocks_override",)),
    (Releases("0.18+"), _WORKER, (r"self\.cudagraph_memory_estimate = ",)),
    (
        features.EXTENSIBLE_CACHE,
        r"config/cache\.py",
        ("def resolved_gpu_memory_utilization", "enable_extensible_kv_cache"),
    ),
    (
        features.EXTENSIBLE_CACHE,
        r"v1/worker/worker_base\.py",
        (r"CompilationTimes\(NamedTuple", "num_kv_blocks"),
    ),
    (
        features.EXTENSIBLE_CACHE,
        _EXTENSIBLE,
        ("reserved_headroom_bytes", "torch_reserve_growth_bytes"),
    ),
    (features.EXTENSIBLE_CACHE, _EXTENSIBLE, ("bytes_per_block", "physical_bytes")),
)


def check_plugin(subject: Subject) -> Findings:
    wheel, engine = subject.wheel, subject.engine
    if engine.has(features.PLUGINS_BEFORE_CONFIG):
        loads = "load_general_plugins" in wheel.text("engine/arg_utils.py")
        yield unless(loads, "plugins are no longer loaded with the engine's arguments")
        yield check_target(wheel, ARGUMENTS)
    assumed = engine.has(features.MAY_BE_MENDED)
    now = "no longer" if assumed else "now"
    yield unless(engine.may_be_mended == assumed, f"the launcher {now} adds its plugin")
    if not assumed:
        return
    yield from check_loading(wheel)
    for target in (*MENDING, *CLIENTS, *SPEEDING):
        if subject.is_among(_RELEASES.get(target.name, _ALL)):
            yield check_target(wheel, target)
    for releases, files, patterns in _USES:
        texts = [wheel.text(path) for path in wheel.paths(files)] or [""]
        for pattern in patterns if subject.is_among(releases) else ():
            is_there = all(re.search(pattern, text) for text in texts)
            yield unless(is_there, f"{files} no longer holds {pattern}".replace("\\", ""))


def check_loading(wheel: Wheel) -> Findings:
    entry_points = configparser.ConfigParser()
    entry_points.read(Path(HOOK_FOLDER).glob("*.dist-info/entry_points.txt"))
    (group,) = entry_points.sections()
    loads = wheel.paths(r"plugins/__init__\.py", f'"{group}"')
    yield unless(loads, f"the plugin group {group} is no longer loaded")
    for path in _PLUGIN_LOADERS:
        calls = (node for node in wheel.nodes(path) if isinstance(node, ast.Call))
        yield unless(
            any(ast.unparse(call.func) == "load_general_plugins" for call in calls),
            f"{path} no longer loads plugins",
        )


def check_target(wheel: Wheel, target: Target) -> Finding:
    function = definition(wheel, target.module, target.name)
    if function is None:
        return f"{target.module} has no {target.name} for the plugin to wrap"
    names = [arg.arg for arg in (*function.args.args, *function.args.kwonlyargs)]
    return unless(takes(target, names), f"{target.name} now takes {', '.join(names)}")


def _path_of(module: str) -> str:
    return module.removeprefix("vllm.").replace(".", "/") + ".py"


def definition(wheel: Wheel, module: str, name: str) -> ast.FunctionDef | None:
    """Of a function or `Class.method`, which the module may have imported."""
    first, _, method = name.partition(".")
    for node in wheel.tree(_path_of(module)).body:
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return node
        if isinstance(node, ast.ClassDef) and node.name == first:
            methods = (line for line in node.body if isinstance(line, ast.FunctionDef))
            return next((each for each in methods if each.name == method), None)
        if isinstance(node, ast.ImportFrom) and first in (each.name for each in node.names):
            package = [module.rsplit(".", node.level)[0]] if node.level else []
            return definition(wheel, ".".join([*package, node.module or ""]), name)
    return None

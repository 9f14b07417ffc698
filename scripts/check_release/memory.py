"""Checks how a release budgets memory, and the batch sizes that it starts from."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from vllm_up._engine.release import Regime
from vllm_up._machine.readings import Gpu, Machine
from vllm_up._memory.defaults import (
    MOST_SEQS,
    SMALL_SEQS,
    SMALL_TOKENS,
    V0_LEAST_TOKENS,
    least_seqs,
)
from vllm_up._memory.shm_need import connects_eagerly

from .parser import CONFIG_FILES
from .subject import Findings, Subject, assignment, evaluate, unless
from .wheel import Wheel

_GPU_WORKER = "v1/worker/gpu_worker.py"
_NOT_EXTENSIBLE = "--no-enable-extensible-kv-cache"
_GRAPH_ESTIMATE = "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS"


def check_memory(subject: Subject) -> Findings:
    wheel = subject.wheel
    for args in ((), (_NOT_EXTENSIBLE,)):
        assumed, found = subject.situation(*args).regime, _regime(wheel, *args)
        shown = found.value if found else "does something else"
        yield unless(found is assumed, f"assumed that it {assumed.value}, but it {shown}")
        fraction, usual = _default_fraction(wheel, *args), assumed.default_fraction
        yield unless(fraction == usual, f"the default fraction is {fraction}, not {usual}")
    yield from _check_traits(subject)


def _regime(wheel: Wheel, *args: str) -> Regime | None:
    variables, worker = wheel.text("envs.py"), wheel.text(_GPU_WORKER)
    if not worker or "VLLM_USE_V1: bool = False" in variables:
        return Regime.BLIND if "gpu_memory_utilization" in wheel.text("worker/worker.py") else None
    if "enable_extensible_kv_cache" in worker and not args:
        return Regime.MEASURES
    if re.search(r"free_memory < (?:self\.)?requested", worker + wheel.text("v1/worker/utils.py")):
        has_graphs = f"{_GRAPH_ESTIMATE}: bool = True" in variables and _GRAPH_ESTIMATE in worker
        return Regime.CHECKS_WITH_GRAPHS if has_graphs else Regime.CHECKS
    # All that the device has in use and torch has not, whoever holds it.
    return Regime.SUBTRACTS if "peak_memory += non_torch_allocations" in worker else None


def _default_fraction(wheel: Wheel, *args: str) -> float | None:
    defaults = {}
    for node in wheel.nodes(CONFIG_FILES, "gpu_memory_utilization"):
        name, value = assignment(node)
        if (number := evaluate(value)) is not None:
            defaults[name.lower()] = number
        match node:
            case ast.If(ast.Attribute(_, "enable_extensible_kv_cache"), [ast.Return(value)]):
                if not args and isinstance(number := evaluate(value), float):
                    return number
    return defaults.get("gpu_memory_utilization", defaults.get("default_gpu_memory_utilization"))


def _check_traits(subject: Subject) -> Findings:
    """Each row: what a release may do, whether the launcher thinks so, and whether it does."""
    wheel, situation = subject.wheel, subject.situation()
    unified = replace(situation, machine=Machine(gpus=(Gpu("", integrated=True),)))
    lazy_nccl = replace(situation, engine=replace(subject.engine, nccl=(2, 26)))
    rows = [
        (
            "size the CPU backend's cache by the fraction",
            not subject.situation("--device=cpu").ignores_fraction,
            wheel.paths(r"v1/worker/cpu_worker\.py", "gpu_memory_utilization"),
        ),
        (
            "count the page cache as free on unified memory",
            unified.regime.checks != unified.reads_mem_free or unified.regime is Regime.MEASURES,
            wheel.paths(r"utils/mem_utils\.py", "free_memory = psutil.virtual_memory().available"),
        ),
        (
            "set NCCL_CUMEM_ENABLE=0 itself",
            connects_eagerly(lazy_nccl),
            any(
                re.search(r"""environ\[["']NCCL_CUMEM_ENABLE["']\] = ["']0""", wheel.text(path))
                for path in wheel.paths(".*", "NCCL_CUMEM_ENABLE")
            ),
        ),
    ]
    for trait, assumed, found in rows:
        yield unless(assumed == bool(found), f"it {'does not' if assumed else 'does'} {trait}")


def check_batches(subject: Subject) -> Findings:
    """Checks that no default is below the size that the launcher lowers from."""
    wheel, tokens, seqs = subject.wheel, "max_num_batched_tokens", "max_num_seqs"
    if subject.situation().uses_v0:
        rows = [
            (tokens, "", _plain_defaults(wheel, r"config\.py", tokens), V0_LEAST_TOKENS),
            (
                seqs,
                "",
                _plain_defaults(wheel, r"engine/arg_utils\.py", seqs),
                SMALL_SEQS,
            ),
        ]
    else:
        rows = [
            (tokens, "", _server_defaults(wheel, tokens, "gpu"), SMALL_TOKENS),
            (seqs, "", _server_defaults(wheel, seqs, "gpu"), SMALL_SEQS),
        ]
        cpu_seqs = least_seqs(subject.situation("--device=cpu"))
        for name, least in ((tokens, SMALL_TOKENS), (seqs, cpu_seqs)):
            if on_cpu := _server_defaults(wheel, name, "cpu"):
                rows.append((name, " on a CPU", on_cpu, least))
    for name, where, defaults, least in rows:
        if not defaults:
            yield f"the defaults of {name} cannot be found"
            continue
        lowest, most = min(defaults), MOST_SEQS
        yield unless(lowest >= least, f"{name}{where} may default to {lowest}, below {least}")
        if name == seqs:
            yield unless(max(defaults) <= most, f"{name} may default to more than {most}")


def _plain_defaults(wheel: Wheel, files: str, name: str) -> list[float]:
    values = (value for target, value in map(assignment, wheel.nodes(files)) if target == name)
    parts = (part for value in values if value for part in ast.walk(value))
    numbers = [evaluate(part) for part in parts if isinstance(part, ast.Constant)]
    constants = map(assignment, wheel.nodes(files))
    numbers += [
        evaluate(value) for target, value in constants if target == f"_DEFAULT_{name.upper()}"
    ]
    return [number for number in numbers if number]


def _server_defaults(wheel: Wheel, name: str, platform: str) -> list[float]:
    numbers = []
    for on, node in _by_platform(wheel.tree("engine/arg_utils.py"), "gpu"):
        target, value = assignment(node)
        if on == platform and target == f"default_{name}":
            if isinstance(value, ast.Dict):
                pairs = zip(value.keys, value.values, strict=True)
                value = next((v for key, v in pairs if key and "SERVER" in ast.unparse(key)), None)
            numbers.append(evaluate(value))
    return [number for number in numbers if number]


def _by_platform(node: ast.AST, platform: str) -> Iterator[tuple[str, ast.AST]]:
    """Each statement, with the platform of the innermost `if current_platform.is_cpu():`."""
    test = ast.unparse(node.test) if isinstance(node, ast.If) else ""
    named = re.fullmatch(r"current_platform\.is_(cpu|tpu|xpu)\(\)", test)
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            inner = named[1] if named and child in getattr(node, "body", ()) else platform
            yield inner, child
            yield from _by_platform(child, inner)

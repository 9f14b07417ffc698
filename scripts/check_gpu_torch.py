"""The checks of scripts/check-gpu that need torch alone: no vLLM, no model and no network."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from check_gpu_bench import FAILED, LAUNCHER, PASSED, Bench, Result, SkipError, small_shm

from vllm_up._units import GIB, show_bytes

SCRIPT = str(Path(__file__).with_name("check_torch.py"))


def _ask(bench: Bench, question: str, lead: Sequence[str] = ()) -> Any:
    """None if it fails or hangs."""
    command = [*lead, *bench.python, SCRIPT, question]
    try:
        done = subprocess.run(command, env=bench.env, capture_output=True, text=True, timeout=180)
        return json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired, IndexError, ValueError):
        return None


def check_probe(bench: Bench) -> Result:
    if (seen := _ask(bench, "memory")) is None:
        raise SkipError("torch did not answer")
    agrees = len(seen) == len(bench.gpus)
    for index, (free, total) in enumerate(seen[: len(bench.gpus)]):
        our_total, our_free = bench.memory(bench.snapshot, index)
        bench.figures += [
            (f"GPU {index}, total", show_bytes(our_total), f"torch: {show_bytes(total)}"),
            (f"GPU {index}, free", show_bytes(our_free), f"torch: {show_bytes(free)}"),
        ]
        agrees &= abs(our_total - total) <= total / 100
        # torch has made a CUDA context by now. On unified memory it counts the page cache as used.
        agrees &= bench.unified or -GIB / 4 <= our_free - free <= GIB
    told = f"sees {len(bench.gpus)}; the figures below {'agree' if agrees else 'differ'}"
    return Result(PASSED if agrees else FAILED, f"torch sees {len(seen)} GPU(s)", told)


def check_context_size(bench: Bench) -> Result:
    before = bench.memory(bench.own("doctor"), 0)[1]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*bench.python, SCRIPT, "context"], env=bench.env, **pipes) as holder:
        if not (told := holder.stdout.readline().strip()).isdigit():
            raise SkipError("torch did not answer")
        size = before - bench.memory(bench.own("doctor"), 0)[1] - int(told)
    allowed = 4 * GIB if bench.unified else GIB
    figures = (f"takes {show_bytes(max(0, size))}", f"allows up to {show_bytes(allowed)}")
    return Result(PASSED if size <= allowed else FAILED, *figures)


def check_nccl(bench: Bench) -> Result:
    if len(bench.gpus) < 2:
        raise SkipError("needs two GPUs")
    inside = small_shm()
    used = [_ask(bench, "nccl", lead) for lead in (inside, [*inside, LAUNCHER, "run", "--"])]
    if used == [None, None] and _ask(bench, "nccl") is None:
        raise SkipError("NCCL does not work here with a large /dev/shm either")
    told = ("fails" if size is None else f"works, in {show_bytes(size)}" for size in used)
    return Result(FAILED if used[1] is None else PASSED, *told)


def check_fork_guards(bench: Bench) -> Result:
    if (seen := _ask(bench, "fork")) is None:
        raise SkipError("torch did not answer")
    is_safe = bool(seen["after"]) and (seen["works"] or bool(seen["before"]))
    plain = f"a fork {'can' if seen['works'] else 'cannot'} use the GPU before CUDA starts"
    told = f"before: {seen['before'] or 'would fork'}; after: {seen['after'] or 'would fork'}"
    return Result(PASSED if is_safe else FAILED, plain, told)


TORCH_CHECKS = {
    "The probe against torch": check_probe,
    "The size of a CUDA context": check_context_size,
    "NCCL alone on 64 MiB of /dev/shm": check_nccl,
    "The guards of --up-fast": check_fork_guards,
}

"""Provokes failures on this machine's GPU, and reports what plain vLLM and vllm-up do about them.

Run it by scripts/check-gpu. It takes about ten minutes, and one check takes all that is free of a
discrete GPU. On unified memory every start has a small cache of a fixed size.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from check_gpu_bench import (
    FAILED,
    MODEL,
    PASSED,
    SKIPPED,
    START_BYTES,
    Bench,
    Result,
    SkipError,
    small_shm,
)
from check_gpu_start import UnsafeError, available_bytes
from check_gpu_torch import TORCH_CHECKS

from vllm_up._request.secrets import find_secrets, mask
from vllm_up._serve.reporter import printable
from vllm_up._units import GIB, show_bytes

# It holds the memory until its input is closed, so it cannot outlive the check.
HOLD = """
import sys, torch
held = torch.zeros(int(sys.argv[1]), dtype=torch.uint8, device="cuda:0")
print("held", flush=True)
sys.stdin.read()
"""


def check_neighbour(bench: Bench) -> Result:
    size, flags = int(0.3 * bench.free_bytes), ["--gpu-memory-utilization=0.9"]
    if bench.unified:
        spare = available_bytes() - bench.floor_bytes - 2 * START_BYTES
        size = min(bench.total_bytes // 10, 4 * GIB, spare)
        # The fraction is only checked: the cache's size decides what is taken.
        flags = ["--gpu-memory-utilization=0.98", "--enforce-eager", *bench.cache(2)]
    elif tuple(bench.engine["release"]) >= (0, 34):
        # These releases adapt to a neighbour by themselves, unless the cache's size is given.
        flags += bench.cache(2)
    with _neighbour(bench, size):
        _total, free = bench.memory(bench.own("doctor"), 0)
        result, figures, _output = bench.compare(flags)
    if "free_gib" in figures:
        theirs = f"vLLM: {figures['free_gib']:.2f} GiB"
        bench.figures.append(("Free beside the neighbour", show_bytes(free), theirs))
    return result


@contextlib.contextmanager
def _neighbour(bench: Bench, size: int) -> Iterator[None]:
    # On a small board the host's own processes are neighbour enough.
    if size <= 0:
        yield
        return
    with subprocess.Popen(
        [*bench.python, "-c", HOLD, str(size)],
        env=bench.env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as holder:
        if b"held\n" not in (holder.stdout or ()):
            raise SkipError(f"torch could not hold {show_bytes(size)}")
        yield


def check_context(bench: Bench) -> Result:
    flags = [*bench.modest(0.7), f"--max-model-len={bench.forecast['context']}"]
    forecast = bench.own("plan", bench.model, "--dtype=float16", *flags)["forecast"]
    result, figures, output = bench.compare(flags)
    if "estimated_max_len" in figures:
        theirs = f"vLLM: {figures['estimated_max_len']:.0f}"
        bench.figures.append(("Longest context", str(forecast["max_context"]), theirs))
    loaded = re.search(r"(?:Model loading|Loading model weights) took ([\d.]+)", output)
    if loaded and (weights := forecast["weights_bytes_per_gpu"]):
        bench.figures.append(("Weights", f"{weights / GIB:.2f} GiB", f"vLLM: {loaded[1]} GiB"))
    return result


def check_shm(bench: Bench) -> Result:
    if len(bench.gpus) < 2:
        raise SkipError("needs two GPUs")
    inside = small_shm()
    flags = [*bench.modest(), "--tensor-parallel-size=2"]
    if bench.own("plan", bench.model, *flags)["forecast"]["fits"] is False:
        flags[-1] = "--pipeline-parallel-size=2"
    return bench.compare(flags, inside)[0]


def check_stop(bench: Bench) -> Result:
    def stop(*, plain: bool) -> tuple[bool, str, str]:
        with bench.start(bench.modest(), plain=plain) as start:
            if not start.reaches(lambda: re.search(r"Initializing an? .*LLM engine", start.output)):
                return False, "never began to load", start.output
            taken_s, left = start.stop()
            code = start.process.poll()
        told = "still runs" if code is None else f"exits with {code}"
        told += f" after {taken_s:.1f} s, leaving {left} process(es)"
        # Docker kills after ten seconds.
        return not left and taken_s < 10, told, start.output

    plain = stop(plain=True)[1]
    ended, told, output = stop(plain=False)
    return Result(PASSED, plain, told) if ended else Result(FAILED, plain, told, output)


def check_fast(bench: Bench) -> Result:
    """Each kind twice, in turns, since the first start of all also fills the page cache."""
    body = {"model": bench.model, "prompt": "one two", "max_tokens": 16, "temperature": 0}
    seconds, texts, saved = {}, [], {}
    for plain in (True, False, True, False):
        began = time.monotonic()
        with bench.start([*bench.modest(), *["--up-fast=on"] * (not plain)], plain=plain) as start:
            if not start.reaches(start.listens) or not (answer := start.complete(body)):
                if plain:
                    raise SkipError("plain vLLM does not answer")
                return Result(FAILED, "answers", "does not answer", start.output)
            seconds[plain] = time.monotonic() - began
            texts.append(json.loads(answer)["choices"][0]["text"])
            if not plain and start.reaches(lambda: start.events("ready")):
                saved = start.events("ready")[0]["saved"] | {"log": start.output}
                saved["has_failed"] = bool(start.events("attempt_failed"))
    is_same = len(set(texts)) == 1 and not saved.get("has_failed")
    told = f"{'the same text' if is_same else 'DIFFERS'} after {seconds[False]:.1f} s"
    told += f", with {saved.get('forks')} forks{'; ' + saved['note'] if saved.get('note') else ''}"
    plain_told = f"answers after {seconds[True]:.1f} s"
    return Result(PASSED if is_same else FAILED, plain_told, told, "" if is_same else saved["log"])


CHECKS = {
    "An ordinary start against --up-fast": check_fast,
    "A neighbour holds GPU memory": check_neighbour,
    "The context does not fit the cache": check_context,
    "Two GPUs on 64 MiB of /dev/shm": check_shm,
    "SIGTERM while loading": check_stop,
}


def report(bench: Bench, results: dict[str, Result]) -> str:
    def table(*rows: Sequence[str]) -> str:
        head, *body = rows
        lines = (head, ["---"] * len(head), *body)
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

    def folded(title: str, text: str) -> str:
        return f"<details><summary>{title}</summary>\n\n```\n{text}\n```\n\n</details>"

    engine = bench.engine or {"version": "absent", "torch": "unknown"}
    names = ", ".join(gpu["name"] for gpu in bench.gpus)
    parts = [
        "## vllm-up on a GPU",
        f"vllm-up {bench.snapshot['launcher']}, vLLM {engine['version']}, torch "
        f"{engine['torch']}, on {names}, with {shlex.quote(bench.model)}.",
        table(
            ("Check", "Result", "Plain vLLM", "vllm-up"),
            *((name, it.outcome, it.plain, it.launcher) for name, it in results.items()),
        ),
        table(("Figure", "vllm-up", "Compared with"), *bench.figures),
        *(
            folded(name, "\n".join(line[:400] for line in _private(it.log).splitlines()[-40:]))
            for name, it in results.items()
            if it.log
        ),
        folded("vllm-up doctor --json", json.dumps(bench.snapshot)),
    ]
    return printable(_private("\n\n".join(parts)))


def _private(text: str) -> str:
    home = os.environ.get("HOME", "").rstrip("/")
    text = mask(text, find_secrets((), os.environ))
    return text.replace(f"{home}/", "~/") if home else text


def main() -> int:
    parser = argparse.ArgumentParser("scripts/check-gpu", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a small model (default: %(default)s)")
    parser.add_argument("--torch-only", action="store_true", help="only what needs no vLLM")
    options = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, _frame: sys.exit(128 + number))
    results = {}
    with tempfile.TemporaryDirectory(prefix="vllm-up-", ignore_cleanup_errors=True) as folder:
        bench = Bench(options.model, Path(folder), with_vllm=not options.torch_only)
        for name, check in (TORCH_CHECKS | ({} if options.torch_only else CHECKS)).items():
            print(f"{name}: ", end="", file=sys.stderr, flush=True)
            try:
                results[name] = check(bench)
            except (SkipError, UnsafeError) as error:
                results[name] = Result(f"{SKIPPED}: {error}")
            print(results[name].outcome, file=sys.stderr)
    print(report(bench, results))
    return int(any(result.outcome == FAILED for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())

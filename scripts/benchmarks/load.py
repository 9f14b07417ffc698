"""Requests a second on real vLLM, with and without the launcher.

A shared machine drifts by more than any difference, so both servers are up at once and take short
turns.
"""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rigs.process import fetch
from rigs.real import MODEL
from scripts.benchmarks.real import Starts
from scripts.benchmarks.timing import Row, cpu_s, ratios, spread

FLAGS = ("--kv-cache-memory-bytes=250M", "--max-model-len=4096")
PAIRS, CLIENTS, TURN_S = 15, 4, 3
# vLLM's workers spin for a second after their last request.
REST_S = 1.5


def measure(launcher: str, folder: Path) -> Iterator[Row]:
    ours, plain = Starts(launcher, folder), Starts(launcher, folder)
    rates: dict[Starts, list[float]] = {ours: [], plain: []}
    with ours.start(FLAGS, ours=True) as run, plain.start(FLAGS, ours=False) as other:
        ours.wait(run)
        plain.wait(other)
        run.seen_s("vllm-up: ready")
        before_s = cpu_s(run.process.pid)
        for number in range(PAIRS):
            for side in (plain, ours) if number % 2 else (ours, plain):
                time.sleep(REST_S)
                rates[side].append(_requests_per_s(side.port))
        share = (cpu_s(run.process.pid) - before_s) / (PAIRS * TURN_S)
    paired = ratios(rates[ours], rates[plain])
    result = f"{spread(paired, 'x')} of {statistics.median(rates[plain]):.1f}"
    result += f"; the launcher took {share:.2%} of a core"
    yield "vLLM's requests a second", result


def _requests_per_s(port: int) -> float:
    body = {"model": MODEL, "prompt": "Hello", "max_tokens": 1}
    fetch(port, "/v1/completions", body)
    began = time.monotonic()

    def client(_number: int) -> int:
        count = 0
        while time.monotonic() - began < TURN_S:
            count += bool(fetch(port, "/v1/completions", body))
        return count

    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(client, range(CLIENTS))) / (time.monotonic() - began)

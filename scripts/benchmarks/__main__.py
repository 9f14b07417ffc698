"""Runs the chosen benchmarks, and prints a Markdown table for each."""

import functools
import itertools
import os
import platform
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from rigs.installs import install
from rigs.null_gpu.environments import NEWEST
from scripts.benchmarks import emulated, gpu_start, load, never_worse, overhead, real

PARTS = ("overhead", "gpu-start", "real", "load", "emulated", "never-worse")
MEASURES = ("Measure", "Result")


@click.command()
@click.option("--rounds", type=click.IntRange(1), default=5, help="Of the starts of real vLLM.")
@click.option("--release", default=NEWEST, help="Of vLLM, for gpu-start.")
@click.option("--only", default="", metavar="PATTERN", help="The rows of gpu-start to measure.")
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
def main(rounds: int, release: str, only: str, parts: Sequence[str]) -> None:
    """Nothing else should run on the machine meanwhile."""
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    with tempfile.TemporaryDirectory(prefix="vllm-up-") as name:
        folder = Path(name)
        launcher = functools.cache(lambda: install("wheel", folder / "installed"))
        for part in parts or PARTS:
            (folder / part).mkdir(exist_ok=True)
            if part == "overhead":
                show(MEASURES, overhead.measure(launcher(), folder / part))
            elif part == "gpu-start":
                rows = gpu_start.measure(launcher(), folder / part, rounds, release, only)
                show(gpu_start.HEAD, rows)
            elif part == "real":
                show(real.HEAD, real.measure(launcher(), folder / part, rounds))
            elif part == "load":
                show(MEASURES, load.measure(launcher(), folder / part))
            elif part == "emulated":
                show(emulated.HEAD, emulated.measure(folder / part))
            else:
                show(MEASURES, never_worse.measure())


def show(head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print()
    for row in itertools.chain([head, ["---"] * len(head)], rows):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()

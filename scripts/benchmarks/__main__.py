"""Runs the chosen benchmarks, and prints a Markdown table for each."""

import functools
import os
import platform
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from rigs.installs import install
from scripts.benchmarks import emulated, load, never_worse, overhead, real

PARTS = ("overhead", "real", "load", "emulated", "never-worse")
MEASURES = ("Measure", "Result")


@click.command()
@click.option("--rounds", type=click.IntRange(1), default=5, help="Of the starts of real vLLM.")
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
def main(rounds: int, parts: Sequence[str]) -> None:
    """Nothing else should run on the machine meanwhile."""
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    with tempfile.TemporaryDirectory(prefix="vllm-up-") as name:
        folder = Path(name)
        launcher = functools.cache(lambda: install("wheel", folder / "installed"))
        for part in parts or PARTS:
            (folder / part).mkdir(exist_ok=True)
            if part == "overhead":
                show(MEASURES, overhead.measure(launcher(), folder / part))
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
    for row in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()

"""Counts the simulated launches in which the launcher serves less than plain vLLM."""

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

from rigs.differential import compare

CASES = 10_000


def measure() -> Iterator[Sequence[str]]:
    with ProcessPoolExecutor() as pool:
        worse = [story for story in pool.map(_if_worse, range(CASES), chunksize=100) if story]
    print(*worse, sep="\n\n", file=sys.stderr)
    yield (
        "Not ready, or with less context, cache, batches, graphs or kernels",
        f"{len(worse)} of {CASES:,}",
    )


def _if_worse(seed: int) -> str | None:
    found = compare(seed)
    return found.story if found.is_worse else None

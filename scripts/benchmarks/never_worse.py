"""Counts the simulated launches in which the launcher serves less than plain vLLM."""

import functools
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

from rigs.differential import UNIFIED_SHARE, compare

# How many launches, and how often unified memory is drawn. The first row has few such launches.
ROWS = {"All machines": (10_000, UNIFIED_SHARE), "Unified memory alone": (2_000, 1.0)}


def measure() -> Iterator[Sequence[str]]:
    for name, (cases, unified_share) in ROWS.items():
        check = functools.partial(_if_worse, unified_share=unified_share)
        with ProcessPoolExecutor() as pool:
            worse = list(filter(None, pool.map(check, range(cases), chunksize=100)))
        print(*(story for _lost, story in worse), sep="\n\n", end="\n\n", file=sys.stderr)
        kinds = Counter(lost for lost, _story in worse).most_common()
        counts = [f"{len(worse)} of {cases:,}", *(f"{count} lost {lost}" for lost, count in kinds)]
        yield f"{name}: worse than plain vLLM", "; ".join(counts)


def _if_worse(seed: int, unified_share: float) -> tuple[str, str] | None:
    """What was lost, and the launch's story."""
    found = compare(seed, unified_share)
    return (", ".join(found.losses), found.story) if found.is_worse else None

"""Which simulated failing starts each launcher rescues, and at what cost."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence

from rigs.failing_starts import CURABLE
from rigs.hardware import A100, A6000, GEMMA_31B, H100, L4, LLAMA_8B, MIXTRAL_AWQ, SMALL
from rigs.paper import Paper
from vllm_up._request.options import split_options

HEAD = (
    "Simulated starts",
    "Launcher",
    "Rescued",
    "Attempts",
    "Context kept",
    "Where the ladder works",
)
# As the existing retry wrappers do.
LADDER_TRIES, LADDER_STEP = 3, 0.85

# The attempts that a rescue took, and the context that was then served.
Rescue = tuple[int, int] | None


def measure() -> Iterator[Sequence[str]]:
    by_cause = [(Paper(**world), line) for _cause, line, world, *_ in CURABLE]
    for name, starts in (("One for each remedy", by_cause), ("A grid", _grid())):
        failing = [start for start in starts if plain(*start) is None]
        easy = [start for start in failing if ladder(*start)]
        for label, launcher in (("plain vLLM", plain), ("fixed ladder", ladder), ("vllm-up", ours)):
            yield (
                name,
                label,
                *_score(launcher, failing),
                ", ".join(filter(None, _score(launcher, easy))),
            )


def _score(
    launcher: Callable[[Paper, str], Rescue], starts: Sequence[tuple[Paper, str]]
) -> list[str]:
    """How many were rescued, and their mean attempts and share of the model's context."""
    results = [(launcher(paper, line), paper.facts["model"]["context"]) for paper, line in starts]
    rescued = [(found[0], found[1] / context) for found, context in results if found]
    count = f"{len(rescued)} of {len(starts)}"
    if not rescued:
        return [count, "", ""]
    attempts, kept = map(statistics.mean, zip(*rescued, strict=True))
    return [count, f"{attempts:.1f}", f"{kept:.0%}"]


def plain(paper: Paper, line: str) -> Rescue:
    return ladder(paper, line, tries=0)


def ladder(paper: Paper, line: str, tries: int = LADDER_TRIES) -> Rescue:
    """The line as it is, and then `tries` more, each with less utilization and fewer sequences."""
    words = list(split_options(line.split())[1])
    flag = "--gpu-memory-utilization"
    fraction = float(words[words.index(flag) + 1]) if flag in words else 0.9
    for step in range(tries + 1):
        scale = LADDER_STEP**step
        lower = [f"{flag}={fraction * scale:.3f}", f"--max-num-seqs={int(256 * scale)}"]
        if served := paper.start(words + lower * bool(step), earlier=step).served:
            return step + 1, served["max_model_len"]
    return None


def ours(paper: Paper, line: str) -> Rescue:
    launch = paper.launch(line)
    return launch.served and (len(launch.plans), launch.served["max_model_len"])


def _grid() -> Iterator[tuple[Paper, str]]:
    """Every combination, those in which the weights cannot fit included."""
    versions = ("0.6.6", "0.8.5", "0.19.0", "0.30.0", "0.35.0")
    models = (SMALL, LLAMA_8B, MIXTRAL_AWQ, GEMMA_31B)
    cards = (L4, A6000, A100, H100)
    for version, model, card, used in itertools.product(versions, models, cards, (0, 0.15, 0.4)):
        yield Paper(version, model, (card.using(used * card.total_mib / 1024),)), ""

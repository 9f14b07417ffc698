"""A seeded grid of lines that are short of memory, on vLLM's CUDA wheels and emulated GPUs."""

import json
import random
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from rigs.null_gpu.emulation import Emulation
from rigs.null_gpu.environments import RELEASES
from rigs.process import Running, fetch
from rigs.real import START_TIMEOUT_S, context

HEAD = ("vLLM", "Model", "Neighbour, GiB", "Flags", "With `auto`", "vllm-up", "Attempts", "By hand")
HEAD += ("`plan`",)
SEED = 20
MODELS = ("8b", "8b", "moe", "mla", "windows", "hybrid", "vision", "awq")
NEIGHBOURS_GIB = (0, 1, 2, 3)
FLAGS = ("", "", "", "--max-num-batched-tokens=65536", "--max-num-seqs=2048")
FRACTION, AUTO = "--gpu-memory-utilization", "--max-model-len=auto"
# The search by hand raises the fraction in these steps, until vLLM fails or gains nothing.
STEP = 0.003


@dataclass(frozen=True)
class Line:
    model: str
    neighbour_gib: int
    flags: tuple[str, ...]


def lines(seed: int) -> Iterator[Line]:
    """Each asks for its model's whole context. All but the first do without compiling, for time."""
    draw = random.Random(seed)
    for index, model in enumerate(MODELS):
        flags = [draw.choice(FLAGS), "--enforce-eager" if index else ""]
        yield Line(model, draw.choice(NEIGHBOURS_GIB), tuple(filter(None, flags)))


def measure(folder: Path, seed: int = SEED) -> Iterator[Sequence[str]]:
    def rows(index: int) -> list[Sequence[str]]:
        release = RELEASES[index]
        (folder / release).mkdir(exist_ok=True)
        gpus = Emulation(release, folder / release, folder / f"caches-{release}")
        return [_compare(gpus, line) for line in lines(seed + index)]

    with ThreadPoolExecutor() as pool:
        for found in pool.map(rows, range(len(RELEASES))):
            yield from found


def _compare(gpus: Emulation, line: Line) -> Sequence[str]:
    machine = ("--neighbour", str(line.neighbour_gib))
    words = gpus.line(line.model, *line.flags)
    if "--enforce-eager" not in line.flags:
        # A start that compiles has less cache, so none of those that are compared does.
        _served(gpus, gpus.launch(machine, words))
    run = gpus.launch(machine, words)
    ours = _served(gpus, run)
    ready = run.ready() if ours else {"attempt": len(run.events("attempt")), "flags": []}
    with_auto = _plain(gpus, machine, (*words, AUTO))
    best = _by_hand(gpus, machine, words, ready["flags"], with_auto) if ours else None
    foreseen = gpus.start(machine, "vllm-up", "plan", "--json", *words)
    foreseen.wait(START_TIMEOUT_S)
    planned = json.loads(foreseen.stdout)["forecast"]["max_context"]
    figures = (with_auto, ours, ready["attempt"], best)
    shown = [f"{figure:,}" if figure else "fails" for figure in figures]
    flags = " ".join(f"`{flag}`" for flag in line.flags if flag != "--enforce-eager")
    head = (gpus.release, line.model, str(line.neighbour_gib), flags)
    # `plan` forecasts the line's own batches.
    return (*head, *shown, "" if planned is None or flags else f"{planned:,}")


def _by_hand(
    gpus: Emulation, machine: Sequence[str], words: Sequence[str], ours: list[str], auto: int | None
) -> int | None:
    """The longest context with the launcher's batches, from its fraction upwards."""
    given = dict(flag.partition("=")[::2] for flag in ours)
    batches = [flag for flag in ours if flag.startswith("--max-num")]
    if FRACTION not in given:
        # This release takes all that is free by itself.
        return _plain(gpus, machine, (*words, *batches, AUTO)) if batches else auto
    best, fraction = None, float(given[FRACTION])
    while fraction < 1:
        fraction = round(fraction + STEP, 3)
        found = _plain(gpus, machine, (*words, *batches, AUTO, f"{FRACTION}={fraction}"))
        if not found or found == best:
            break
        best = found
    return best or _plain(gpus, machine, (*words, *batches, AUTO, f"{FRACTION}={given[FRACTION]}"))


def _plain(gpus: Emulation, machine: Sequence[str], words: Sequence[str]) -> int | None:
    run = gpus.serve_plainly(machine, words)
    offered = _served(gpus, run)
    # Up to 0.19 the API server offers more than the engine holds.
    fitted = re.findall(r"reduced (?:max_model_len )?from \d+ to (\d+)", run.output)
    return offered and (int(fitted[-1]) if fitted else offered)


def _served(gpus: Emulation, run: Running) -> int | None:
    """The context of a server that has come up and answers, which is then ended."""
    try:
        if run.has_ended():
            return None
        fetch(gpus.port, "/v1/completions", {"prompt": [5] * 5, "max_tokens": 2})
        return context(gpus.port)
    finally:
        run.end()

"""Real vLLM on the CPU. The limit is plain vLLM, given the right flags in advance."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from rigs.hardware import GIB
from rigs.installs import ROOT
from rigs.process import fetch, free_port
from rigs.real import ENV, MODEL, VLLM
from scripts.benchmarks.timing import Row, Timed, ratios, spread

SMALL_CACHE = ("--kv-cache-memory-bytes=250M", "--max-model-len=8192")
_WORKED = "to add to your line: "


class Starts:
    def __init__(self, launcher: str, folder: Path) -> None:
        subprocess.run([ROOT / "scripts/install-vllm", "cpu", VLLM.parent], check=True)
        self.launcher, self.port = launcher, free_port()
        self.env = {**os.environ, **ENV, "PATH": f"{VLLM}:{os.environ['PATH']}"}
        self.env |= {"VLLMUP_LOG_FORMAT": "text", "VLLMUP_STATE_DIR": str(folder)}
        self.found: dict[str, list[float]] = defaultdict(list)

    def serve(self, name: str, flags: Sequence[str], *, ours: bool) -> list[str]:
        """Notes the time until the server answers. Gives the flags that the launcher added."""
        with self.start(flags, ours=ours) as run:
            self.wait(run)
            self.found[name].append(run.elapsed_s)
            if ours:
                run.seen_s("vllm-up: ready")
                self.found[f"{name} own"].append(_own_share_s(run))
        print(f"{name}: {self.found[name][-1]:.1f} s", file=sys.stderr)
        told = (line.partition(_WORKED)[2] for _, line in run.lines)
        return [flag for flags in told for flag in flags.split()]

    def fail(self, name: str, flags: Sequence[str]) -> None:
        with self.start(flags, ours=False) as run:
            run.seen_s("Engine core initialization failed")
            run.process.wait()
            self.found[name].append(run.elapsed_s)

    def start(self, flags: Sequence[str], *, ours: bool) -> Timed:
        line = ["vllm", "serve", MODEL, "--host=127.0.0.1", f"--port={self.port}"]
        line += ["--enforce-eager", "--dtype=float32", *flags]
        return Timed([self.launcher] * ours + line, self.env)

    def wait(self, run: Timed) -> None:
        while not self._answers():
            if run.process.poll() is not None:
                run.seen_s("a server")
            time.sleep(0.05)

    def _answers(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(fetch(self.port, "/version"))
        return False


def measure(launcher: str, folder: Path, rounds: int) -> Iterator[Row]:
    starts = Starts(launcher, folder)
    # This downloads the model, warms the page cache, and learns the right flags.
    right = [*SMALL_CACHE, *starts.serve("first", [*SMALL_CACHE, "--up-fresh"], ours=True)]
    steps: list[Callable[[], object]] = [
        lambda: starts.serve("healthy", right, ours=True),
        lambda: starts.serve("second", SMALL_CACHE, ours=True),
        lambda: starts.serve("limit", right, ours=False),
        lambda: starts.serve("retry", [*SMALL_CACHE, "--up-fresh"], ours=True),
        lambda: starts.fail("failure", SMALL_CACHE),
    ]
    _in_turns(steps, rounds)
    held = max(8 * GIB, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 6)
    hold = f"import time; held = b'x' * {held}; print('held', flush=True); time.sleep(86400)"
    with Timed([sys.executable, "-c", hold], os.environ) as neighbour:
        neighbour.seen_s("held")
        cap = starts.serve("first capped", [], ours=True)
        steps = [
            lambda: starts.serve("capped limit", cap, ours=False),
            lambda: starts.serve("capped", [], ours=True),
        ]
        _in_turns(steps, rounds)
    yield from _rows(starts.found)


def _in_turns(steps: Sequence[Callable[[], object]], rounds: int) -> None:
    """Every other round runs backwards, so that a drift of the machine favours neither side."""
    for number in range(rounds):
        for step in reversed(steps) if number % 2 else steps:
            step()


def _own_share_s(run: Timed) -> float:
    """The time in which no engine was at work: before the first, and after a certain failure."""
    retried = any("attempt 2 of" in line for _, line in run.lines)
    between_s = run.seen_s("attempt 2 of") - run.seen_s("failed to start") if retried else 0
    return run.seen_s("vllm-up: starting vLLM") + between_s


def _rows(found: dict[str, list[float]]) -> Iterator[Row]:
    found["by hand"] = list(map(sum, zip(found["failure"], found["limit"], strict=True)))
    for name, ours, theirs in (
        ("Time to ready, healthy", "healthy", "limit"),
        ("Time to ready, cured by measuring", "capped", "capped limit"),
        ("Time to ready, second start", "second", "limit"),
        ("Time to ready, one failed attempt", "retry", "limit"),
        ("The same, against rerunning by hand", "retry", "by hand"),
    ):
        paired = ratios(found[ours], found[theirs])
        own_s, base_s = statistics.median(found[f"{ours} own"]), statistics.median(found[theirs])
        result = f"{spread(paired, 'x')} of {base_s:.1f} s; the launcher's share is {own_s:.2f} s"
        yield name, result

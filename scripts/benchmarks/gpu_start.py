"""vLLM's CUDA wheel on emulated H100s, from the spawn to the first answer, against plain vLLM."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rigs.file_hub import NAME, FileHub
from rigs.installs import ROOT
from rigs.null_gpu.models import model_folder, write_shards
from rigs.process import descendants, free_port, is_running, titled, wait_for
from scripts.benchmarks.timing import Timed, cpu_s, in_turns, ratios, spread, wait_for_answer

HEAD = ("Start", "Seconds", "Plain", "Ratio", "The launcher's CPU seconds", "Cache, tokens")
_BEGUN = "the command begins"
# With the nanoseconds of CPU that the rig has taken, in the process that becomes the command.
_ANNOUNCE = f'echo {_BEGUN} $(cat /proc/$$/schedstat); exec "$@"'
_BYTES_PER_S = 100e6
_TIGHT = "--gpu-memory-utilization=0.26"


@dataclass(frozen=True)
class Cost:
    seconds: float
    top_cpu_s: float
    cache_tokens: int


Step = Callable[[], Cost]


class Side:
    """Plain vLLM or the launcher. Each has a home of its own, and so its own caches."""

    def __init__(self, release: str, folder: Path, launcher: str | None) -> None:
        self._release, self._folder, self._launcher = release, folder, launcher
        self._home, self._port = Path(tempfile.mkdtemp(dir=folder)), free_port()

    def serve(self, *line: str, cards: int = 1) -> Cost:
        with self._start(line, cards) as run:
            return self._cost(run, run.seen_s(_BEGUN))

    def serve_cold(self, *line: str) -> Cost:
        return Side(self._release, self._folder, self._launcher).serve(*line)

    def download(self, hub: FileHub) -> tuple[Cost, float]:
        """Also when the first weight was asked for."""
        hub.downloads.clear()
        models = self._home / "models"
        with self._start([NAME], 1, HF_HOME=str(models), **hub.env) as run:
            began_s = run.seen_s(_BEGUN)
            began, cost = time.monotonic() - run.elapsed_s + began_s, self._cost(run, began_s)
        shutil.rmtree(models)
        assert len(hub.weights_taken) == len(set(hub.weights_taken)), hub.downloads
        return cost, next(at for at, name in hub.downloads if name in hub.weights_taken) - began

    def restart(self, *line: str) -> Cost:
        """From a kill of the engine core."""
        with self._start([*line, "--up-restarts=1"], 1) as run:
            before = self._cost(run, 0)
            # A server seldom dies in its first seconds, in which the parent prepares.
            time.sleep(3)
            (core,) = titled(descendants(run.process.pid), b"VLLM::EngineCore")
            os.kill(core, signal.SIGKILL)
            killed_s = run.elapsed_s
            # A client keeps asking, and its first failed request ends the old server.
            wait_for(lambda: not is_running(core))
            after = self._cost(run, killed_s)
        return Cost(after.seconds, after.top_cpu_s - before.top_cpu_s, after.cache_tokens)

    def served_tokens(self, *line: str) -> int:
        with self._start(line, 1) as run:
            self._cost(run, 0)
            run.seen_s("ready on")
        return int(re.findall(r"--max-model-len[= ](\d+)", run.text)[-1])

    def _start(self, line: Sequence[str], cards: int, **more: str) -> Timed:
        rig = [f"{ROOT}/scripts/null-gpu", "--release", self._release, "--card=h100"]
        rig += [f"--count={cards}", "sh", "-c", _ANNOUNCE, "-"]
        command = ["vllm", "serve", *line, "--host=127.0.0.1", f"--port={self._port}"]
        env = {name: value for name, value in os.environ.items() if name != "XDG_CACHE_HOME"}
        env |= {"HOME": str(self._home), "TMPDIR": str(self._home), **more}
        env |= {"VLLMUP_LOG_FORMAT": "text", "VLLMUP_FRESH": "1"}
        return Timed([*rig, *filter(None, [self._launcher]), *command], env)

    def _cost(self, run: Timed, began_s: float) -> Cost:
        wait_for_answer(run, self._port)
        tokens = re.findall(r"KV cache size: ([\d,]+) tokens", run.text)[-1].replace(",", "")
        rig_s = int(re.findall(rf"{_BEGUN} (\d+)", run.text)[0]) / 1e9
        return Cost(run.elapsed_s - began_s, cpu_s(run.process.pid) - rig_s, int(tokens))


def measure(
    launcher: str, folder: Path, rounds: int, release: str, only: str
) -> Iterator[Sequence[str]]:
    ours, plain = Side(release, folder, launcher), Side(release, folder, None)
    qwen, asked_s = _dummy("qwen-8b"), []
    write_shards("1b", folder / "repository")
    hub = FileHub(folder / "repository", _BYTES_PER_S)

    def both(step: Callable[[Side], Cost]) -> tuple[Step, Step]:
        return lambda: step(ours), lambda: step(plain)

    def changed_context() -> tuple[Step, Step]:
        lengths = {ours: itertools.count(30000, 16), plain: itertools.count(30000, 16)}
        return both(lambda side: side.serve(*qwen, f"--max-model-len={next(lengths[side])}"))

    def download(side: Side) -> Cost:
        cost, first_s = side.download(hub)
        asked_s.extend([first_s] if side is ours else [])
        return cost

    def too_long() -> tuple[Step, Step]:
        # With less, since plain vLLM has less room in the start that compiles.
        right = f"--max-model-len={ours.served_tokens(*qwen, _TIGHT) // 2}"
        return lambda: ours.serve(*qwen, _TIGHT), lambda: plain.serve(*qwen, _TIGHT, right)

    def warm(model: str, *flags: str, cards: int = 1) -> tuple[Step, Step]:
        return both(lambda side: side.serve(*_dummy(model), *flags, cards=cards))

    # Each with the rounds that warm its caches. A later one of plain vLLM's may compile again.
    rows: dict[str, tuple[int, Callable[[], tuple[Step, Step]]]] = {
        "Warm": (1, lambda: warm("qwen-8b")),
        "Warm, Llama 8B": (1, lambda: warm("8b")),
        "Two cards": (1, lambda: warm("qwen-8b", "--tensor-parallel-size=2", cards=2)),
        "A changed context": (1, changed_context),
        "Nothing compiled": (0, lambda: both(lambda side: side.serve_cold(*qwen))),
        "An empty Hub cache": (1, lambda: both(download)),
        "A context that does not fit": (1, too_long),
        "A restart in place": (
            1,
            lambda: (lambda: ours.restart(*qwen), lambda: plain.serve(*qwen)),
        ),
    }
    with contextlib.closing(hub):
        for title in filter(re.compile(only).search, rows):
            warm_ups, prepare = rows[title]
            steps = dict(zip((title, "plain"), prepare(), strict=True))
            in_turns(steps, warm_ups)
            found = in_turns(steps, rounds)
            yield title, *_cells(found[title], found["plain"])
    if asked_s:
        yield "Until its first weight is asked for", spread(asked_s, "", 1), "", "", "", ""


def _dummy(model: str) -> tuple[str, ...]:
    return str(model_folder(model)), "--load-format=dummy"


def _cells(ours: Sequence[Cost], plain: Sequence[Cost]) -> list[str]:
    seconds = [[cost.seconds for cost in side] for side in (ours, plain)]
    own_cpu_s = statistics.median(cost.top_cpu_s for cost in ours)
    caches = dict.fromkeys([ours[-1].cache_tokens, plain[-1].cache_tokens])
    return [
        *(f"{statistics.median(side):.1f}" for side in seconds),
        spread(ratios(*seconds), ""),
        f"{own_cpu_s:.2f}",
        " against ".join(f"{tokens:,}" for tokens in caches),
    ]

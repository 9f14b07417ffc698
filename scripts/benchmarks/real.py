"""Real vLLM on the CPU, from the spawn to the first answer, against plain vLLM with right flags."""

import contextlib
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rigs.docker import Docker, run_options
from rigs.installs import ROOT
from rigs.process import descendants, free_port
from rigs.real import ENV, FLAGS, VLLM, VOLUMES, derive_real_base, download, from_hub
from scripts.benchmarks.timing import Timed, in_turns, ratios, spread, wait_for_answer

HEAD = ("Start", "Seconds", "Plain", "Ratio", "CPU seconds", "Memory, GiB")
SMALL_CACHE = ("--kv-cache-memory-bytes=250M", "--max-model-len=8192")
RIGHT = ("--kv-cache-memory-bytes=250M", "--max-model-len=5440")
THREE = (*RIGHT, "--tensor-parallel-size=3")
# Each with the plain start that it is held against.
ROWS = {
    "Healthy": "plain",
    "Three workers": "plain, three workers",
    "The cache is too small": "plain",
    "A failure after the load, and a retry": "plain",
    "The second fresh container": "plain, in a container",
}
# The parents of a forked start end once the launcher has seen the server ready.
_SETTLE_S = 1.5


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_s: float
    memory_gib: float


class Starts:
    def __init__(self, launcher: str, folder: Path) -> None:
        subprocess.run([ROOT / "scripts/install-vllm", "cpu", VLLM.parent], check=True)
        self.launcher, self.port = launcher, free_port()
        self.env = {**os.environ, **ENV, "PATH": f"{VLLM}:{os.environ['PATH']}"}
        self.env |= {"VLLMUP_LOG_FORMAT": "text", "VLLMUP_STATE_DIR": str(folder)}
        self.env["VLLMUP_FRESH"] = "1"

    def start(self, flags: Sequence[str], *, ours: bool, **env: str) -> Timed:
        line = ["vllm", "serve", *from_hub(), f"--port={self.port}", *FLAGS, *flags]
        return Timed([self.launcher] * ours + line, self.env | env)

    def serve(self, flags: Sequence[str], *, ours: bool, **env: str) -> Cost:
        with self.start(flags, ours=ours, **env) as run:
            return self.cost(run, lambda: run.process.pid)

    def cost(self, run: Timed, top: Callable[[], int]) -> Cost:
        self.wait(run)
        seconds, cpu_s = run.elapsed_s, sum(map(_cpu_s, [pid := top(), *descendants(pid)]))
        time.sleep(_SETTLE_S)
        return Cost(seconds, cpu_s, sum(map(_memory_gib, [pid, *descendants(pid)])))

    def wait(self, run: Timed) -> None:
        wait_for_answer(run, self.port)


class Containers:
    """Like vLLM's own image, this one ships no bytecode, and loses what it writes with `--rm`."""

    def __init__(self, docker: Docker, starts: Starts, folder: Path) -> None:
        self._docker, self._starts, self._image = docker, starts, derive_real_base(docker)
        self._vllm, models = folder / "vllm", folder / "models"
        shutil.copytree(VLLM.parent, self._vllm, symlinks=True)
        download(models / "hub")
        volumes = [volume for volume in VOLUMES if not volume.startswith(f"{VLLM.parent}:")]
        volumes += [f"{self._vllm}:{VLLM.parent}", f"{models}:/root/.cache/huggingface"]
        self._options = run_options({**ENV, "HF_HUB_OFFLINE": "1"}, volumes)
        self._env = {**docker.env, "XDG_DATA_HOME": str(folder / "data")}

    def serve(self, *, ours: bool) -> Cost:
        for bytecode in list(self._vllm.rglob("__pycache__")):
            shutil.rmtree(bytecode)
        port = self._starts.port
        name = f"vllm-up-benchmark-{port}-{time.monotonic_ns()}"
        line = ["docker", "run", "--rm", f"--name={name}", "--shm-size=8g", *self._options]
        line += [self._image, *from_hub(), f"--port={port}", *FLAGS, *RIGHT]
        with Timed([self._starts.launcher] * ours + line, self._env) as run:
            return self._starts.cost(run, lambda: self._docker.inspect(name)["State"]["Pid"])


def measure(launcher: str, folder: Path, rounds: int) -> Iterator[Sequence[str]]:
    starts = Starts(launcher, folder)
    with contextlib.closing(Docker(folder)) as docker:
        docker.open()
        containers = Containers(docker, starts, folder)
        # These download the model, warm the page cache, and are the first container.
        starts.serve(RIGHT, ours=True)
        containers.serve(ours=True)
        steps: dict[str, Callable[[], Cost]] = {
            "Healthy": lambda: starts.serve(RIGHT, ours=True),
            "plain": lambda: starts.serve(RIGHT, ours=False),
            "The cache is too small": lambda: starts.serve(SMALL_CACHE, ours=True),
            # With a list of plugins of the user's, nothing is fitted in place.
            "A failure after the load, and a retry": lambda: starts.serve(
                SMALL_CACHE, ours=True, VLLM_PLUGINS=""
            ),
            "Three workers": lambda: starts.serve(THREE, ours=True, OMP_NUM_THREADS="1"),
            "plain, three workers": lambda: starts.serve(THREE, ours=False, OMP_NUM_THREADS="1"),
            "The second fresh container": lambda: containers.serve(ours=True),
            "plain, in a container": lambda: containers.serve(ours=False),
        }
        found = in_turns(steps, rounds)
    for ours, plain in ROWS.items():
        yield ours, *_cells(found[ours], found[plain])


def _cells(ours: Sequence[Cost], plain: Sequence[Cost]) -> list[str]:
    def medians(field: str) -> list[str]:
        sides = ([getattr(cost, field) for cost in side] for side in (ours, plain))
        return [f"{statistics.median(side):.1f}" for side in sides]

    paired = ratios([cost.seconds for cost in ours], [cost.seconds for cost in plain])
    beside = (" against ".join(medians(field)) for field in ("cpu_s", "memory_gib"))
    return [*medians("seconds"), spread(paired, ""), *beside]


def _cpu_s(pid: int) -> float:
    """With that of the children that it has reaped."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return 0


def _memory_gib(pid: int) -> float:
    """The proportional share, so that a page which processes share counts once."""
    with contextlib.suppress(OSError, IndexError):
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        return int(rollup.partition("\nPss:")[2].split()[0]) / 2**20
    return 0

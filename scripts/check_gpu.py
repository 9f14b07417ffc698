"""Provokes failures on this machine's GPU, and reports what plain vLLM and vllm-up do about them.

Run it by scripts/check-gpu. It takes about ten minutes, and one check takes all that is free of a
discrete GPU. On unified memory every start has a small cache of a fixed size.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from check_gpu_start import Start, UnsafeError, available_bytes, free_port

from vllm_up._report.reporter import printable
from vllm_up._request.invocation import is_python, place_model
from vllm_up._request.secrets import find_secrets, mask
from vllm_up._units import GIB, show_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAUNCHER = str(Path(sys.executable).with_name("vllm-up"))
ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "INFO",
    "PYTHONUNBUFFERED": "1",
    # Kernel builds on every core have run boards out of memory.
    "MAX_JOBS": "2",
    "VLLMUP_LOG_FORMAT": "json",
}
# What vLLM's processes and a small model take together.
START_BYTES = 4 * GIB
ASK_TORCH = """
import json, torch
print(json.dumps([torch.cuda.mem_get_info(gpu) for gpu in range(torch.cuda.device_count())]))
"""
# It holds the memory until its input is closed, so it cannot outlive the check.
HOLD = """
import sys, torch
held = torch.zeros(int(sys.argv[1]), dtype=torch.uint8, device="cuda:0")
print("held", flush=True)
sys.stdin.read()
"""
SMALL_SHM = 'mount -t tmpfs -o size=64m,mode=1777 tmpfs /dev/shm && exec "$@"'
PASSED, FAILED, SKIPPED = "passed", "FAILED", "skipped"


class SkipError(Exception):
    """This machine cannot provoke the failure."""


@dataclass(frozen=True)
class Result:
    outcome: str
    plain: str = ""
    launcher: str = ""
    # The end of the launcher's log, where it failed.
    log: str = ""


class Bench:
    def __init__(self, model: str, folder: Path) -> None:
        self.model, self.folder = model, folder
        given = {
            name: value for name, value in os.environ.items() if not name.startswith("VLLMUP_")
        }
        given.pop("VLLM_API_KEY", None)
        self.env = {**given, **ENV, "TMPDIR": str(folder), "VLLMUP_STATE_DIR": str(folder)}
        self.snapshot = self.own("doctor")
        self.gpus, self.engine = self.snapshot["machine"]["gpus"], self.snapshot["engine"]
        if not self.gpus or not self.engine:
            sys.exit("check-gpu needs a GPU, and vLLM on PATH; `vllm-up doctor` says what is amiss")
        self.unified = self.gpus[0]["integrated"]
        self.total_bytes, self.free_bytes = self.memory(self.snapshot, 0)
        if not self.total_bytes:
            sys.exit("the GPU's memory cannot be measured; report `vllm-up doctor --json` instead")
        self.floor_bytes = max(GIB, self.total_bytes // 10) if self.unified else 0
        self.forecast = self.own("plan", model, "--dtype=float16")["forecast"]
        if not self.forecast["kv_bytes_per_gpu"]:
            sys.exit(f"{model} cannot be sized: {'; '.join(self.forecast['notes'])}")
        # What is measured, the launcher's figure, and whose the other is and what it says.
        self.figures: list[tuple[str, str, str]] = []
        self._starts = 0

    def own(self, command: str, *args: str) -> Any:
        done = subprocess.run(
            [LAUNCHER, command, "--json", *args], env=self.env, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"vllm-up {command} failed: {done.stderr.strip()}")
        return json.loads(done.stdout)

    @staticmethod
    def memory(snapshot: Any, index: int) -> tuple[int, int]:
        gpu, ram = snapshot["machine"]["gpus"][index], snapshot["machine"]["ram"]
        if gpu["integrated"] and ram:
            return ram["total_bytes"], ram["available_bytes"]
        return gpu["total_bytes"] or 0, gpu["free_bytes"] or 0

    @property
    def python(self) -> list[str]:
        """vLLM's interpreter, which has torch."""
        program = self.snapshot["program"][0]
        if is_python(program):
            return [program]
        script = Path(program).resolve()
        words = script.read_text(errors="replace").partition("\n")[0][2:].split()
        named = [word for word in words if is_python(word)]
        return named[:1] or [shutil.which("python3", path=script.parent) or "python3"]

    def cache(self, contexts: float) -> list[str]:
        if "--kv-cache-memory-bytes" in self.engine["optional_flags"]:
            return [f"--kv-cache-memory-bytes={int(contexts * self.forecast['kv_bytes_per_gpu'])}"]
        blocks = int(contexts * self.forecast["context"] / 16)
        return ["--block-size=16", f"--num-gpu-blocks-override={blocks}"]

    def modest(self, contexts: float = 2) -> list[str]:
        """Flags for a quick start that takes little."""
        fraction = min(START_BYTES, self.free_bytes / 2) / self.total_bytes
        flags = ["--enforce-eager", f"--gpu-memory-utilization={fraction:.3f}"]
        return [*flags, *self.cache(contexts)]

    @contextlib.contextmanager
    def start(
        self, flags: Sequence[str], *, plain: bool, inside: Sequence[str] = ()
    ) -> Iterator[Start]:
        if self.unified and available_bytes() < self.floor_bytes + START_BYTES:
            raise UnsafeError(f"the host has only {show_bytes(available_bytes())} available")
        program, port = self.snapshot["program"], free_port()
        args = [self.model, "--host=127.0.0.1", f"--port={port}", "--dtype=float16", *flags]
        line = [*program, *place_model(program, args, serve_takes_model_flag=True)]
        command = [*inside, *line] if plain else [*inside, LAUNCHER, "--up-fresh", *line]
        self._starts += 1
        log = self.folder / f"start{self._starts}.log"
        start = Start(command, self.env, log, port, self.floor_bytes)
        try:
            yield start
        finally:
            start.end()

    def compare(self, flags: Sequence[str], inside: Sequence[str] = ()) -> tuple[Result, Any, str]:
        """Both starts of one line. Also gives the figures of vLLM's failure, and its output."""
        with self.start(flags, plain=True, inside=inside) as start:
            came_up = start.reaches(start.listens)
            code = start.process.poll()
        explained = self.own("explain", str(start.log))
        plain = "hangs" if code is None else f"exits with {code} ({explained['cause']})"
        with self.start(flags, plain=False, inside=inside) as start:
            served, told = self._serves(start)
        log = "" if served else start.output
        result = Result(PASSED if served else FAILED, "comes up" if came_up else plain, told, log)
        return result, explained["figures"], start.output

    def _serves(self, start: Start) -> tuple[bool, str]:
        if not start.reaches(lambda: start.events("ready")):
            last = start.events("gave_up")
            return False, f"gives up ({last[0]['cause']})" if last else "does not come up"
        ready = start.events("ready")[0]
        changes = [f"`{change['setting']}={change['to']}`" for change in start.events("change")]
        told = f"ready on attempt {ready['attempt']} after {ready['elapsed_s']:.0f} s"
        told += f" with {', '.join(changes) or 'nothing changed'}"
        body = {"model": self.model, "prompt": "one two " * 500, "max_tokens": 16, "n": 8}
        if start.ask("/v1/completions", body) is None:
            return False, f"{told}, but a request fails"
        return True, f"{told}; answers"


def check_probe(bench: Bench) -> Result:
    try:
        asked = subprocess.run(
            [*bench.python, "-c", ASK_TORCH],
            env=bench.env,
            capture_output=True,
            text=True,
            timeout=180,
        )
        seen = json.loads(asked.stdout.splitlines()[-1])
    except (OSError, subprocess.TimeoutExpired, IndexError, ValueError):
        raise SkipError("torch did not answer") from None
    agrees = len(seen) == len(bench.gpus)
    for index, (free, total) in enumerate(seen[: len(bench.gpus)]):
        our_total, our_free = bench.memory(bench.snapshot, index)
        bench.figures += [
            (f"GPU {index}, total", show_bytes(our_total), f"torch: {show_bytes(total)}"),
            (f"GPU {index}, free", show_bytes(our_free), f"torch: {show_bytes(free)}"),
        ]
        agrees &= abs(our_total - total) <= total / 100
        # torch has made a CUDA context by now. On unified memory it counts the page cache as used.
        agrees &= bench.unified or -GIB / 4 <= our_free - free <= GIB
    told = f"sees {len(bench.gpus)}; the figures below {'agree' if agrees else 'differ'}"
    return Result(PASSED if agrees else FAILED, f"torch sees {len(seen)} GPU(s)", told)


def check_neighbour(bench: Bench) -> Result:
    size, flags = int(0.3 * bench.free_bytes), ["--gpu-memory-utilization=0.9"]
    if bench.unified:
        spare = available_bytes() - bench.floor_bytes - 2 * START_BYTES
        size = min(bench.total_bytes // 10, 4 * GIB, spare)
        # The fraction is only checked: the cache's size decides what is taken.
        flags = ["--gpu-memory-utilization=0.98", "--enforce-eager", *bench.cache(2)]
    elif tuple(bench.engine["release"]) >= (0, 34):
        # These releases adapt to a neighbour by themselves, unless the cache's size is given.
        flags += bench.cache(2)
    with _neighbour(bench, size):
        _total, free = bench.memory(bench.own("doctor"), 0)
        result, figures, _output = bench.compare(flags)
    if "free_gib" in figures:
        theirs = f"vLLM: {figures['free_gib']:.2f} GiB"
        bench.figures.append(("Free beside the neighbour", show_bytes(free), theirs))
    return result


@contextlib.contextmanager
def _neighbour(bench: Bench, size: int) -> Iterator[None]:
    # On a small board the host's own processes are neighbour enough.
    if size <= 0:
        yield
        return
    with subprocess.Popen(
        [*bench.python, "-c", HOLD, str(size)],
        env=bench.env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as holder:
        if b"held\n" not in (holder.stdout or ()):
            raise SkipError(f"torch could not hold {show_bytes(size)}")
        yield


def check_context(bench: Bench) -> Result:
    flags = [*bench.modest(0.7), f"--max-model-len={bench.forecast['context']}"]
    forecast = bench.own("plan", bench.model, "--dtype=float16", *flags)["forecast"]
    result, figures, output = bench.compare(flags)
    if "estimated_max_len" in figures:
        theirs = f"vLLM: {figures['estimated_max_len']:.0f}"
        bench.figures.append(("Longest context", str(forecast["max_context"]), theirs))
    loaded = re.search(r"(?:Model loading|Loading model weights) took ([\d.]+)", output)
    if loaded and (weights := forecast["weights_bytes_per_gpu"]):
        bench.figures.append(("Weights", f"{weights / GIB:.2f} GiB", f"vLLM: {loaded[1]} GiB"))
    return result


def check_shm(bench: Bench) -> Result:
    if len(bench.gpus) < 2:
        raise SkipError("needs two GPUs")
    inside = ["unshare", "-m" if os.geteuid() == 0 else "-Urm", "sh", "-c", SMALL_SHM, "-"]
    # As in a container, the launcher is not to mount a larger one.
    inside += ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin"]
    if not shutil.which("unshare") or subprocess.call([*inside, "true"], stderr=subprocess.DEVNULL):
        raise SkipError("needs the right to make a mount namespace")
    flags = [*bench.modest(), "--tensor-parallel-size=2"]
    if bench.own("plan", bench.model, *flags)["forecast"]["fits"] is False:
        flags[-1] = "--pipeline-parallel-size=2"
    return bench.compare(flags, inside)[0]


def check_stop(bench: Bench) -> Result:
    def stop(*, plain: bool) -> tuple[bool, str, str]:
        with bench.start(bench.modest(), plain=plain) as start:
            if not start.reaches(lambda: re.search(r"Initializing an? .*LLM engine", start.output)):
                return False, "never began to load", start.output
            taken_s, left = start.stop()
            code = start.process.poll()
        told = "still runs" if code is None else f"exits with {code}"
        told += f" after {taken_s:.1f} s, leaving {left} process(es)"
        # Docker kills after ten seconds.
        return not left and taken_s < 10, told, start.output

    plain = stop(plain=True)[1]
    ended, told, output = stop(plain=False)
    return Result(PASSED, plain, told) if ended else Result(FAILED, plain, told, output)


CHECKS = {
    "The probe against torch": check_probe,
    "A neighbour holds GPU memory": check_neighbour,
    "The context does not fit the cache": check_context,
    "Two GPUs on 64 MiB of /dev/shm": check_shm,
    "SIGTERM while loading": check_stop,
}


def report(bench: Bench, results: dict[str, Result]) -> str:
    def table(*rows: Sequence[str]) -> str:
        head, *body = rows
        lines = (head, ["---"] * len(head), *body)
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

    def folded(title: str, text: str) -> str:
        return f"<details><summary>{title}</summary>\n\n```\n{text}\n```\n\n</details>"

    names = ", ".join(gpu["name"] for gpu in bench.gpus)
    parts = [
        "## vllm-up on a GPU",
        f"vllm-up {bench.snapshot['launcher']}, vLLM {bench.engine['version']}, torch "
        f"{bench.engine['torch']}, on {names}, with {shlex.quote(bench.model)}.",
        table(
            ("Check", "Result", "Plain vLLM", "vllm-up"),
            *((name, it.outcome, it.plain, it.launcher) for name, it in results.items()),
        ),
        table(("Figure", "vllm-up", "Compared with"), *bench.figures),
        *(
            folded(name, "\n".join(line[:400] for line in _private(it.log).splitlines()[-40:]))
            for name, it in results.items()
            if it.log
        ),
        folded("vllm-up doctor --json", json.dumps(bench.snapshot)),
    ]
    return printable(_private("\n\n".join(parts)))


def _private(text: str) -> str:
    home = os.environ.get("HOME", "").rstrip("/")
    text = mask(text, find_secrets((), os.environ))
    return text.replace(f"{home}/", "~/") if home else text


def main() -> int:
    parser = argparse.ArgumentParser("scripts/check-gpu", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a small model (default: %(default)s)")
    model = parser.parse_args().model
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, _frame: sys.exit(128 + number))
    results = {}
    with tempfile.TemporaryDirectory(prefix="vllm-up-", ignore_cleanup_errors=True) as folder:
        bench = Bench(model, Path(folder))
        for name, check in CHECKS.items():
            print(f"{name}: ", end="", file=sys.stderr, flush=True)
            try:
                results[name] = check(bench)
            except (SkipError, UnsafeError) as error:
                results[name] = Result(f"{SKIPPED}: {error}")
            print(results[name].outcome, file=sys.stderr)
    print(report(bench, results))
    return int(any(result.outcome == FAILED for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())

"""The machine that scripts/check-gpu runs on, and the two kinds of start that it compares."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from check_gpu_start import Start, UnsafeError, available_bytes
from local_server import free_port

from vllm_up._request.invocation import is_python, place_model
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
    def __init__(self, model: str, folder: Path, *, with_vllm: bool) -> None:
        self.model, self.folder = model, folder
        given = {
            name: value for name, value in os.environ.items() if not name.startswith("VLLMUP_")
        }
        given.pop("VLLM_API_KEY", None)
        self.env = {**given, **ENV, "TMPDIR": str(folder), "VLLMUP_STATE_DIR": str(folder)}
        self.snapshot = self.own("doctor")
        self.gpus, self.engine = self.snapshot["machine"]["gpus"], self.snapshot["engine"]
        if not self.gpus or (with_vllm and not self.engine):
            sys.exit("check-gpu needs a GPU, and vLLM on PATH; `vllm-up doctor` says what is amiss")
        self.unified = self.gpus[0]["integrated"]
        self.total_bytes, self.free_bytes = self.memory(self.snapshot, 0)
        if not self.total_bytes:
            sys.exit("the GPU's memory cannot be measured; report `vllm-up doctor --json` instead")
        self.floor_bytes = max(GIB, self.total_bytes // 10) if self.unified else 0
        self.forecast = self.own("plan", model, "--dtype=float16")["forecast"] if with_vllm else {}
        if with_vllm and not self.forecast["kv_bytes_per_gpu"]:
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
        """vLLM's interpreter, or the first on PATH, which has to have torch."""
        program = (self.snapshot["program"] or ["python3"])[0]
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
        if start.complete(body) is None:
            return False, f"{told}, but a request fails"
        return True, f"{told}; answers"


def small_shm() -> list[str]:
    """The words that run a command with 64 MiB of /dev/shm."""
    inside = ["unshare", "-m" if os.geteuid() == 0 else "-Urm", "sh", "-c", SMALL_SHM, "-"]
    # As in a container, the launcher is not to mount a larger one.
    inside += ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin"]
    if not shutil.which("unshare") or subprocess.call([*inside, "true"], stderr=subprocess.DEVNULL):
        raise SkipError("needs the right to make a mount namespace")
    return inside

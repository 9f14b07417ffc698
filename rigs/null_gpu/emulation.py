"""Runs commands through scripts/null-gpu, for the tests and the benchmarks."""

import os

from rigs.installs import ROOT
from rigs.process import Running, free_port
from rigs.real import START_TIMEOUT_S


class Emulation:
    """Commands on emulated GPUs. Each has cards, a /dev/shm and a launcher's state of its own."""

    def __init__(self, release, folder, caches):
        self.release, self.folder, self.port, self.running = release, folder, free_port(), []
        self.env = {
            **os.environ,
            "OMP_NUM_THREADS": "1",
            "TRITON_CACHE_DIR": str(caches / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
            "VLLM_CACHE_ROOT": str(caches / "vllm"),
            "VLLMUP_LOG_FORMAT": "json",
        }

    def start(self, machine, *command):
        """`machine` is options of scripts/null-gpu."""
        stem = self.folder / f"run{len(self.running)}"
        options = ("--release", self.release, "--ledger", f"{stem}-cards", "--shm", "4g", *machine)
        env = {**self.env, "VLLMUP_STATE_DIR": f"{stem}-state"}
        self.running.append(Running([ROOT / "scripts/null-gpu", *options, *command], env, stem))
        return self.running[-1]

    def serve_plainly(self, machine, line):
        """Starts vLLM alone, and waits until it is up or has ended."""
        run = self.start(machine, *line)
        run.wait_until(lambda: "startup complete" in run.output, START_TIMEOUT_S, every_s=0.5)
        return run

    def launch(self, machine, line):
        """Starts vLLM under the launcher, and waits until it is ready or has ended."""
        run = self.start(machine, "vllm-up", *line)
        run.wait_until(lambda: run.events("ready"), START_TIMEOUT_S, every_s=0.5)
        return run

    def line(self, model, *flags):
        address = ("--host", "127.0.0.1", "--port", str(self.port))
        return ("vllm", "serve", f"model:{model}", "--load-format", "dummy", *address, *flags)

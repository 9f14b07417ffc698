import os

import pytest

from rigs.installs import ROOT
from rigs.null_gpu import environments
from rigs.process import Running, free_port, unavailable, unshare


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

    def line(self, model, *flags):
        address = ("--host", "127.0.0.1", "--port", str(self.port))
        return ("vllm", "serve", f"model:{model}", "--load-format", "dummy", *address, *flags)


@pytest.fixture
def gpus(release, tmp_path, tmp_path_factory):
    if not environments.IS_SUPPORTED:
        unavailable(environments.UNSUPPORTED)
    if not environments.is_installed(release):
        unavailable(f"vLLM {release} is not installed for emulated GPUs; scripts/test installs it")
    unshare("-m")
    # Compiling is most of a cold start, so the tests of one release share what is compiled.
    emulation = Emulation(release, tmp_path, tmp_path_factory.getbasetemp() / f"caches-{release}")
    yield emulation
    for running in emulation.running:
        running.end()

"""Real vLLM on the CPU, as scripts/install-vllm leaves it."""

import functools
import os
import sys
from pathlib import Path

import huggingface_hub

from rigs.docker import BASE, PREFIX
from rigs.installs import ROOT
from rigs.process import Running, fetch, free_port, unavailable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM = ROOT / f".venv-vllm/cpu{os.environ.get('TEST_VLLM_RELEASE', '')}/bin"
START_TIMEOUT_S = 600
# For any real vLLM: it keeps to this machine, and writes the bytecode that its install left out.
LOCAL = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}
ENV = {
    **LOCAL,
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLMUP_LOG_FORMAT": "json",
}

FLAGS = ("--host", "127.0.0.1", "--enforce-eager", "--dtype=float32")
# vLLM and its interpreter are mounted, which saves copying some GB into an image.
VOLUMES = [
    f"{folder}:{folder}:ro" for folder in {VLLM.parent, Path(sys.base_prefix)} - {Path("/usr")}
]
HUB = {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
HUB |= {"SSL_CERT_FILE": "/etc/ca.crt", "REQUESTS_CA_BUNDLE": "/etc/ca.crt"}


def require_vllm():
    if not (VLLM / "vllm").exists():
        unavailable("real vLLM is not installed; scripts/test installs it")


@functools.cache
def revision():
    """That of the files: a mirror may name a newer commit as the head than it holds."""
    return Path(huggingface_hub.hf_hub_download(MODEL, "config.json")).parent.name


def from_hub():
    return MODEL, f"--revision={revision()}"


def download(cache=None):
    how = {"revision": revision(), "allow_patterns": ["*.json", "*.txt", "model.safetensors"]}
    return Path(huggingface_hub.snapshot_download(MODEL, cache_dir=cache, **how))


def derive_real_base(docker):
    lines = (f"ENV PATH={VLLM}:/usr/bin:/bin", 'ENTRYPOINT ["vllm", "serve"]')
    return docker.derive(f"{PREFIX}/real", BASE, *lines)


def answer(port):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"model": MODEL, "messages": question, "temperature": 0, "max_tokens": 16}
    return fetch(port, "/v1/chat/completions", body)["choices"][0]["message"]["content"]


def logprobs(port):
    """Texts and their logprobs, greedy and sampled with a seed."""
    asked = {"prompt": "The three largest cities of Europe are", "max_tokens": 12, "logprobs": 3}
    ways = ({"temperature": 0}, {"temperature": 0.9, "seed": 7})
    choices = (fetch(port, "/v1/completions", asked | way)["choices"][0] for way in ways)
    return [(choice["text"], choice["logprobs"]) for choice in choices]


def context(port):
    return fetch(port, "/v1/models")["data"][0]["max_model_len"]


class Bench:
    def __init__(self, folder):
        self.folder, self.port, self.running = folder, free_port(), []

    def start(self, *command, env=None):
        env = {**os.environ, **ENV, "PATH": f"{VLLM}:{os.environ['PATH']}", **(env or {})}
        # No start is to remember an earlier one.
        env["VLLMUP_STATE_DIR"] = str(self.folder / f"state{len(self.running)}")
        self.running.append(Running(command, env, self.folder / f"run{len(self.running)}"))
        return self.running[-1]

    def serve(self, *program, flags=(), model=None, env=None):
        address = ("--host", "127.0.0.1", "--port", str(self.port))
        flags = ("--enforce-eager", "--dtype=float32", *flags)
        return self.start(*program, *([model] if model else from_hub()), *address, *flags, env=env)

    def plain_failure(self, *flags):
        plain = self.serve(VLLM / "vllm", "serve", flags=flags)
        assert plain.wait(START_TIMEOUT_S) == 1
        assert "Engine core initialization failed" in plain.output
        return plain.output

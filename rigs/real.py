"""Real vLLM on the CPU, as scripts/install-vllm leaves it."""

from rigs.installs import ROOT
from rigs.process import fetch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM = ROOT / ".venv-vllm/cpu/bin"
START_TIMEOUT_S = 600
ENV = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "VLLMUP_LOG_FORMAT": "json",
}


def answer(port):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"model": MODEL, "messages": question, "temperature": 0, "max_tokens": 16}
    return fetch(port, "/v1/chat/completions", body)["choices"][0]["message"]["content"]


def context(port):
    return fetch(port, "/v1/models")["data"][0]["max_model_len"]

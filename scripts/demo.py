"""Starts one line twice: plain vLLM fails, and vllm-up brings it up. Run it by scripts/demo."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from local_server import ask, free_port, listens

from vllm_up._engine.locate import read_engine
from vllm_up._machine.measure import measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
ROOT = Path(__file__).resolve().parents[1]
PLAIN_TIMEOUT_S = 1800
GET_CONFIG = f"import huggingface_hub as hub; print(hub.hf_hub_download({MODEL!r}, 'config.json'))"
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
ON_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "GLOO_SOCKET_IFNAME": "lo",
    # Parts of the sampler would be compiled, which needs a C++ compiler.
    "TORCH_COMPILE_DISABLE": "1",
    # No worker process, and so no queues: Docker's 64 MiB of /dev/shm is enough.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    port = free_port()
    line, env = failing_line(port)
    with tempfile.NamedTemporaryFile(prefix="vllm-up-demo-", suffix=".log", delete=False) as log:
        print(f"vLLM's own output goes to {log.name}")
    path = Path(log.name)

    print(f"\n$ {shlex.join(['vllm', *line[1:]])}", flush=True)
    show_plain_failure(line, env, path, port)

    print(f"\n$ vllm-up {shlex.join(['vllm', *line[1:]])}", flush=True)
    launcher = subprocess.Popen(
        [Path(sys.executable).with_name("vllm-up"), *line],
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    with launcher, path.open("a") as file:
        try:
            assert launcher.stdout
            for text in launcher.stdout:
                file.write(text)
                if text.startswith("vllm-up:"):
                    print(text, end="", flush=True)
                if re.match(r"vllm-up: (flags that worked|ready.*nothing changed)", text):
                    show_answer(port)
                    return
            sys.exit(f"vLLM did not come up; see {path}")
        finally:
            launcher.terminate()
            file.write(launcher.communicate()[0])


def failing_line(port: int) -> tuple[list[str], dict[str, str]]:
    """A line whose cache holds about 5,600 tokens, for a model whose context is 8,192."""
    env = {**os.environ, **QUIET, "VLLMUP_LOG_FORMAT": "text", "VLLMUP_FRESH": "1", "NO_COLOR": "1"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    has_gpu = bool(measure(env, gpus=True).gpus) or Path("/dev/kfd").exists()
    vllm = shutil.which("vllm")
    if vllm is None:
        kind = "gpu" if has_gpu else "cpu"
        venv = ROOT / ".venv-vllm" / kind
        if subprocess.run([ROOT / "scripts/install-vllm", kind, venv]).returncode:
            sys.exit("vLLM could not be installed")
        vllm = str(venv / "bin/vllm")
    engine = read_engine([vllm], env)
    on_cpu = not has_gpu or engine.cpu_build or env.get("VLLM_TARGET_DEVICE") == "cpu"
    line = [vllm, "serve", MODEL, "--host", "127.0.0.1", "--port", str(port), "--enforce-eager"]
    line += ["--revision", revision(engine.python, env)]
    line += ["--dtype", "float32" if on_cpu else "float16", "--max-model-len", "8192"]
    if "--kv-cache-memory-bytes" in engine.optional_flags:
        line += ["--kv-cache-memory-bytes", "250M" if on_cpu else "125M"]
    else:
        line += ["--block-size", "16", "--num-gpu-blocks-override", "350"]
    return line, {**ON_CPU, **env} if on_cpu else env


def revision(python: str | None, env: dict[str, str]) -> str:
    """That of the files: a mirror may name a newer commit as the head than it holds."""
    command = [python or sys.executable, "-c", GET_CONFIG]
    path = subprocess.run(command, env=env, capture_output=True, text=True).stdout.strip()
    # What is wrong with the Hub is then for vLLM and the launcher to say.
    return Path(path).parent.name or "main"


def show_plain_failure(line: list[str], env: dict[str, str], log: Path, port: int) -> None:
    with log.open("w") as file:
        plain = subprocess.Popen(line, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + PLAIN_TIMEOUT_S
        while plain.poll() is None and not listens(port) and time.monotonic() < deadline:
            time.sleep(0.5)
    finally:
        if plain.poll() is None:
            os.killpg(plain.pid, signal.SIGKILL)
    if plain.wait() == -signal.SIGKILL:
        print("(this vLLM did not fail on the line, so there may be nothing to rescue)")
        return
    errors = [text for text in log.read_text(errors="replace").splitlines() if "Error: " in text]
    print(*errors[-1:], f"(exit code {plain.returncode})", sep="\n")


def show_answer(port: int) -> None:
    chat = {"model": MODEL, "messages": [{"role": "user", "content": QUESTION}]}
    chat |= {"temperature": 0, "max_tokens": 40}
    key = os.environ.get("VLLM_API_KEY")
    status, text = ask(port, "/v1/chat/completions", chat, timeout_s=300, api_key=key)
    if status != 200:
        sys.exit(f"vLLM answered {status}: {text}")
    answer = json.loads(text)["choices"][0]["message"]["content"]
    print(f"\nQuestion: {QUESTION}\nAnswer:   {answer}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)

"""What saves time on real vLLM leaves it the same server. `scripts/benchmark` has the seconds."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from rigs.file_hub import NAME, FileHub
from rigs.null_gpu.environments import JETSON, NEWEST
from rigs.null_gpu.models import write_shards
from rigs.process import descendants, titled, wait_for
from rigs.real import START_TIMEOUT_S
from tests.gpu.releases import on
from tests.gpu.servers import ANSWER_TOKENS, complete, launch
from vllm_up._helper import HOOK_FOLDER

pytestmark = [pytest.mark.real, pytest.mark.gpu]
H100 = ("--card", "h100")


def cache_tokens(run):
    return re.findall(r"KV cache size: ([\d,]+) tokens", run.output)[-1]


@on(JETSON, NEWEST)
def test_kernels_are_compiled_once_and_plain_vllm_gets_the_same_key_and_cache(gpus, tmp_path):
    for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT"):
        del gpus.env[name]
    home = tmp_path / "home"
    gpus.env |= {"HOME": str(home), "XDG_CACHE_HOME": str(home), "TMPDIR": str(tmp_path)}
    # A socket's path has to be short.
    gpus.env["VLLM_RPC_BASE_PATH"] = "/tmp"
    launch(gpus, H100, gpus.line("tiny-qwen", "--max-model-len=4096")).end()
    kernels, line = set(tmp_path.rglob("*.cubin")), gpus.line("tiny-qwen", "--max-model-len=4000")
    assert kernels

    changed = launch(gpus, H100, line)
    changed.end()
    assert "Dynamo bytecode transform" in changed.output
    assert set(tmp_path.rglob("*.cubin")) == kernels

    ours = launch(gpus, H100, (*line, "--up-restarts=1"))
    os.kill(titled(descendants(ours.pid), b"VLLM::EngineCore")[0], signal.SIGKILL)
    wait_for(lambda: len(ours.events("ready")) == 2, START_TIMEOUT_S, every_s=0.5)
    assert complete(gpus, 5) == ANSWER_TOKENS
    ours.end()
    saved = [(it["saved"]["forks"], it["saved"]["compiled_code"]) for it in ours.events("ready")]
    assert saved == [(1, True), (2, True)]
    assert not re.search("vllm-up: warning|Failed to reload cubin", ours.output)

    shutil.rmtree(home / "vllm/vllm-up")
    plain = gpus.serve_plainly(H100, line)
    assert complete(gpus, 5) == ANSWER_TOKENS
    assert "Directly load AOT compilation" in plain.output
    assert cache_tokens(plain) == cache_tokens(ours)


@on(NEWEST)
def test_workers_that_vllm_binds_are_forked_and_each_weight_comes_once(gpus, tmp_path):
    write_shards("tiny", tmp_path / "repository")
    hub = FileHub(tmp_path / "repository", bytes_per_s=8e6)
    gpus.env |= {**hub.env, "HF_HOME": str(tmp_path / "models")}
    line = ("vllm", "serve", NAME, "--host=127.0.0.1", f"--port={gpus.port}", "--enforce-eager")
    cpu = str(min(os.sched_getaffinity(0)))
    binding = ("--numa-bind", "--numa-bind-nodes", "0", "0", "--numa-bind-cpus", cpu, cpu)
    try:
        run = gpus.start((*H100, "--count=2"), "vllm-up", *line, "-tp=2", *binding)
        run.wait_until(lambda: hub.weights_taken, START_TIMEOUT_S)
        assert "non-default args" not in run.output
        ready = run.ready(START_TIMEOUT_S)
    finally:
        hub.close()

    assert hub.weights_taken == sorted(name for name in hub.sizes if name.endswith(".safetensors"))
    assert (ready["attempt"], ready["saved"]["note"]) == (1, None)
    assert ready["saved"]["forks"] >= 3
    for worker in (workers := titled(descendants(run.pid), b"VLLM::Worker")):
        assert os.sched_getaffinity(worker) == {int(cpu)}
        assert Path(f"/proc/{worker}/numa_maps").read_text().split()[1] == "bind:0"
    assert (len(workers), complete(gpus, 5)) == (2, ANSWER_TOKENS)


@on(NEWEST)
def test_cloned_weights_and_a_tokenizer_copied_later_are_the_same(gpus):
    gpus.env |= {"VLLMUP_CLONE_WEIGHTS": "1", "VLLMUP_COPY_TOKENIZER_LATER": "1"}
    gpus.env["PYTHONPATH"] = HOOK_FOLDER
    program = Path(__file__).with_name("through_plugin.py")

    run = gpus.start(H100, "python", program, "model:tiny")

    assert run.wait(START_TIMEOUT_S) == 0, run.output[-3000:]

"""vLLM's CUDA wheels on emulated GPUs: lines that fail plainly, and serve under the launcher."""

import re
from pathlib import Path

import pytest

from rigs.hardware import GIB, KIB, THOR
from rigs.null_gpu.environments import JETSON, NEWEST, environment
from rigs.null_gpu.models import MODELS
from rigs.process import fetch, get, wait_for
from rigs.real import START_TIMEOUT_S, context
from tests.gpu.releases import on

pytestmark = [pytest.mark.real, pytest.mark.gpu]

WHOLE_CONTEXT = MODELS["8b"].max_position_embeddings
ANSWER_TOKENS = 4
# With vLLM's own processes, this leaves 80 GiB.
BUSY_THOR = ("--card", "thor", "--neighbour", "1.9")
THOR_FLAGS = ("--enforce-eager", "--gpu-memory-utilization", "0.8")
TWO_L4S = ("--card", "l4", "--count", "2", "--shm", "64m")
TWO_L4S_FLAGS = ("--enforce-eager", "--tensor-parallel-size", "2")


def plain_failure(gpus, machine, line):
    plain = gpus.start(machine, *line)

    def is_over():
        return plain.process.poll() is not None or "startup complete" in plain.output

    wait_for(is_over, START_TIMEOUT_S, every_s=0.5)
    assert plain.process.poll() == 1, plain.output[-6000:]
    return plain.output


def launch(gpus, machine, line):
    run = gpus.start(machine, "vllm-up", *line)
    wait_for(lambda: run.events("ready") or run.process.poll() is not None, START_TIMEOUT_S, 0.5)
    run.ready()
    return run


def complete(gpus, tokens):
    body = {"prompt": [5] * tokens, "max_tokens": ANSWER_TOKENS, "ignore_eos": True}
    return fetch(gpus.port, "/v1/completions", body)["usage"]["completion_tokens"]


def served_context(gpus, run):
    """The context that the launcher reported, once the server is seen to keep to it."""
    lengths = [e["to"] for e in run.events("change") if e["setting"] == "--max-model-len"]
    reported = int(lengths[-1]) if lengths and lengths[-1] != "auto" else WHOLE_CONTEXT
    assert context(gpus.port) == reported
    assert complete(gpus, 5) == ANSWER_TOKENS
    fetch(gpus.port, "/v1/completions", {"prompt": [5] * (reported + 1)}, status=400)
    assert complete(gpus, reported - ANSWER_TOKENS) == ANSWER_TOKENS
    assert get(gpus.port, "/health")[0] == 200
    return reported


def available_gib(run):
    """As the host of a unified memory sees it."""
    meminfo = Path(f"/proc/{run.pid}/root/proc/meminfo").read_text()
    return int(re.search(r"MemAvailable: *(\d+)", meminfo)[1]) * KIB / GIB


def causes(run):
    return [event["cause"] for event in run.events("attempt_failed")]


@on(JETSON)
def test_a_thor_with_80_gib_free_serves_its_whole_context_at_0_8(gpus):
    # This wheel's ptxas is older than Thor. Thor's images have CUDA 13's, as the newest has.
    (ptxas,) = environment(NEWEST).glob("lib/*/site-packages/triton/**/ptxas-blackwell")
    gpus.env["TRITON_PTXAS_BLACKWELL_PATH"] = str(ptxas)
    line = gpus.line("8b", *THOR_FLAGS)
    output = plain_failure(gpus, BUSY_THOR, line)
    free = re.search(r"\(([\d.]+)/122.82 GiB\) on startup is less than desired GPU memory", output)
    assert 79 < float(free[1]) < 81

    run = launch(gpus, BUSY_THOR, line)

    assert causes(run) == []
    assert served_context(gpus, run) == WHOLE_CONTEXT
    assert 0.1 < available_gib(run) / THOR.total_gib < 0.2


@on(NEWEST)
def test_two_cards_on_64_mib_of_shm_serve_at_once(gpus):
    line = gpus.line("tiny", *TWO_L4S_FLAGS)
    assert "Insufficient space in /dev/shm" in plain_failure(gpus, TWO_L4S, line)

    run = launch(gpus, TWO_L4S, line)

    assert causes(run) == []
    assert "VLLMUP_QUEUE_CHUNK_BYTES" in run.ready()["env"]
    assert served_context(gpus, run) == WHOLE_CONTEXT


@on(JETSON, NEWEST)
def test_out_of_memory_in_graph_capture_keeps_the_context_and_some_graphs(gpus):
    # A tiny model compiles quickly, and costly nodes give it the graphs of a large one.
    gpus.env["NULLGPU_GRAPH_NODE_KIB"] = "2500" if gpus.release == JETSON else "16000"
    line = gpus.line("tiny")
    output = plain_failure(gpus, (), line)
    assert "CUDA error: out of memory" in output
    assert re.search(r"torch/cuda/graphs.py.*, in (capture_end|instantiate)", output)

    run = launch(gpus, (), line)

    assert causes(run) == ["oom_graphs"]
    assert "Graph capturing finished" in run.output
    assert served_context(gpus, run) == WHOLE_CONTEXT


@on(JETSON, NEWEST)
def test_a_context_that_does_not_fit_is_cut_to_what_the_cache_holds(gpus):
    line = gpus.line("8b", "--enforce-eager")
    assert "larger than the available KV cache memory" in plain_failure(gpus, (), line)

    run = launch(gpus, (), line)

    held = int(re.findall(r"KV cache size: ([\d,]+) tokens", run.output)[-1].replace(",", ""))
    # The weights leave room for about 6 GiB of cache, at 128 KiB a token.
    assert 45_000 < 0.95 * held < served_context(gpus, run) <= held < WHOLE_CONTEXT


@on(NEWEST)
def test_a_thor_keeps_its_context_on_a_release_that_needs_no_rescue(gpus):
    """With its extensible cache, vLLM takes the fraction for a limit."""
    run = launch(gpus, BUSY_THOR, gpus.line("8b", *THOR_FLAGS))

    assert causes(run) == []
    assert served_context(gpus, run) == WHOLE_CONTEXT
    assert 0.1 < available_gib(run) / THOR.total_gib < 0.2


@on(JETSON)
def test_two_cards_keep_their_context_on_a_release_that_does_not_check_shm(gpus):
    """What would fill 64 MiB there is NCCL's buffers, which the emulator lacks."""
    run = launch(gpus, TWO_L4S, gpus.line("tiny", *TWO_L4S_FLAGS))

    assert causes(run) == []
    assert served_context(gpus, run) == WHOLE_CONTEXT

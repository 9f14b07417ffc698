"""vLLM's CUDA wheels on emulated GPUs: lines that fail plainly, and serve under the launcher."""

import re

import pytest

from rigs.hardware import THOR
from rigs.null_gpu.environments import JETSON, NEWEST
from tests.gpu.releases import on
from tests.gpu.servers import (
    WHOLE_CONTEXT,
    available_gib,
    causes,
    launch,
    plain_failure,
    served_context,
    use_newer_ptxas,
)

pytestmark = [pytest.mark.real, pytest.mark.gpu]

# With vLLM's own processes, this leaves 80 GiB.
BUSY_THOR = ("--card", "thor", "--neighbour", "1.9")
THOR_FLAGS = ("--enforce-eager", "--gpu-memory-utilization", "0.8")
TWO_L4S = ("--card", "l4", "--count", "2", "--shm", "64m")
TWO_L4S_FLAGS = ("--enforce-eager", "--tensor-parallel-size", "2")


@on(JETSON)
def test_a_thor_with_80_gib_free_serves_its_whole_context_at_0_8(gpus):
    use_newer_ptxas(gpus)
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

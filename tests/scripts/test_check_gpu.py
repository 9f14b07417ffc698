"""scripts/check-gpu, on the simulated engine and driver. It has not run on a real GPU."""

import os
import re
import signal
import sys
from dataclasses import replace

import pytest

from rigs.hardware import GIB, L4, ORIN_NANO, SPARK, model
from rigs.installs import ROOT
from rigs.models import LLAMA, write_model
from rigs.process import is_running, wait_for
from rigs.simulation import SPAWNING

CONFIG = {**LLAMA, "num_hidden_layers": 8, "max_position_embeddings": 8192}
TINY = model(0.25, 32, 8192, peak_gib=0.2, graphs_gib=0.2)


def check(sim, version="0.29.0", env=None, **behaviour):
    sim.install(version, TINY, **behaviour)
    sim.script("vllm", SPAWNING)
    (sim.folder / "site/torch.py").symlink_to(ROOT / "rigs/sim/torch.py")
    folder = write_model(sim.folder / "model", CONFIG, 0.25)
    # It picks its own ports, which have to come from this worker's share.
    sim.env |= {name: value for name, value in os.environ.items() if "PYTEST_XDIST" in name}
    return sim.start(sys.executable, ROOT / "scripts/check_gpu.py", "--model", folder, env=env)


def rows(run):
    cells = [line[2:-2].split(" | ") for line in run.stdout.splitlines() if line.startswith("| ")]
    return {name: rest for name, *rest in cells}


def left_behind(sim):
    pids = [it["pid"] for name in ("starts", "cores", "neighbours") for it in sim.records(name)]
    return [*filter(is_running, pids), *(sim.folder / "tmp").iterdir(), *sim.folder.glob("hf/*")]


@pytest.mark.slow
def test_each_failure_is_provoked_and_rescued_and_nothing_is_left(sim):
    sim.plug([L4, L4])
    sim.limit_shm("1g", may_mount=True)

    run = check(sim, load_s=1)

    assert run.wait(120) == 0, run.output
    found = rows(run)
    for name, cause, change in (
        ("A neighbour holds GPU memory", "free_memory", "--gpu-memory-utilization"),
        ("The context does not fit the cache", "kv_too_small", "--max-model-len"),
        ("Two GPUs on 64 MiB of /dev/shm", "shm", "VLLMUP_QUEUE_CHUNK_BYTES"),
    ):
        assert found[name][:2] == ["passed", f"exits with 1 ({cause})"]
        assert re.fullmatch(f"ready on attempt .*`{change}=.*; answers", found[name][2])
    assert found["SIGTERM while loading"][2].startswith("exits with 143")
    assert found["The probe against torch"][0] == "passed"
    assert found["The size of a CUDA context"][:2] == ["passed", "takes 400 MiB"]
    assert found["The guards of --up-fast"][2] == "before: would fork; after: CUDA is initialised"
    assert re.match(
        r"the same text .* with 3 forks", found["An ordinary start against --up-fast"][2]
    )
    assert found["GPU 1, total"] == ["22.05 GiB", "torch: 22.05 GiB"]
    assert found["Weights"] == ["0.25 GiB", "vLLM: 0.25 GiB"]
    assert {"Free beside the neighbour", "Longest context"} <= found.keys()
    assert all("--host=127.0.0.1" in start["argv"] for start in sim.records("starts"))
    assert left_behind(sim) == []


def test_on_unified_memory_every_start_has_a_small_cache_and_a_failure_shows_no_secret(sim):
    sim.be(SPARK)

    run = check(
        sim, "0.35.0", {"HF_TOKEN": "open-sesame"}, error="Cannot access gated repo open-sesame"
    )

    assert run.wait(120) == 1, run.output
    assert rows(run)["The context does not fit the cache"][::2] == ["FAILED", "gives up (auth)"]
    assert "Cannot access gated repo ***" in run.stdout
    assert "sesame" not in run.output
    for start in sim.records("starts"):
        assert int(re.search(r"--kv-cache-memory-bytes=(\d+)", " ".join(start["argv"]))[1]) < GIB
    assert sim.records("neighbours")[-1]["size"] == 4 * GIB
    assert left_behind(sim) == []


def test_a_board_that_is_short_of_memory_gets_no_start(sim):
    sim.be(replace(ORIN_NANO, available_gib=4))

    run = check(sim)

    assert run.wait(60) == 0, run.output
    assert run.stdout.count("skipped: the host has only 4.00 GiB available") == 4
    assert sim.records("starts") == []
    assert max(neighbour["size"] for neighbour in sim.records("neighbours")) < GIB


def test_an_interrupted_check_leaves_nothing(sim):
    run = check(sim, "0.8.5", load_s=60)
    wait_for(lambda: sim.records("cores"))

    run.send(signal.SIGTERM)

    assert run.wait(60) == 143
    assert left_behind(sim) == []


def test_without_a_gpu_it_says_so(sim):
    sim.plug([])

    run = check(sim)

    assert run.wait() == 1
    assert run.output.startswith("check-gpu needs a GPU")

"""Several servers on one simulated GPU."""

import os
import signal

import pytest

from rigs.hardware import GIB, H100, L4, SPARK, model
from rigs.models import printed_json
from rigs.process import fetch, free_port, wait_for
from rigs.sim.vllm.ledger import held_bytes

SHAPE = model(3, 32, 32768, graphs_gib=1.2)


def serve(sim, name, *flags, **how):
    port = free_port()
    run = sim.launch(name, "--port", str(port), *flags, **how)
    run.port = port
    return run


def loading(sim, load_s=600, **how):
    """A launcher that has the GPU's turn. Those after it load at once."""
    sim.install(load_s=load_s)
    run = serve(sim, "org/first", "--up-memory=8G", **how)
    wait_for(lambda: "weights format" in run.stdout)
    sim.install()
    return run


@pytest.mark.parametrize("version", ["0.6.3", "0.8.5", "0.19.0", "0.30.0", "0.35.0"])
def test_three_started_at_once_each_hold_their_budget(sim, version):
    sim.plug([H100])
    sim.install(version, model=SHAPE, load_s=1)
    budgets = (12, 24, 40)

    runs = [serve(sim, f"org/m{gib}", f"--up-memory={gib}G") for gib in budgets]

    assert [run.ready(90)["attempt"] for run in runs] == [1, 1, 1]
    for run, gib in zip(runs, budgets, strict=True):
        assert 0.8 <= fetch(run.port, "/v1/models")["data"][0]["held"] / (gib * GIB) <= 1
        assert not run.events("warning")


def test_budgets_hold_on_unified_memory_too(sim):
    sim.be(SPARK)
    sim.install("0.35.0", model=SHAPE, load_s=1)

    runs = [serve(sim, f"org/m{index}", "--up-memory=30G") for index in range(3)]

    assert [run.ready(90)["attempt"] for run in runs] == [1, 1, 1]
    assert all(0.8 <= served["held"] / (30 * GIB) <= 1 for served in sim.records("ready"))


def test_a_reserve_stays_free(sim):
    sim.install("0.35.0")

    sim.serve("--up-reserve=6G").ready()

    assert 6 * GIB <= sim.served["left"] < 9 * GIB


def test_a_budget_that_is_too_small_is_named_and_never_exceeded(sim):
    sim.install(model=SHAPE)

    run = sim.serve("--up-memory=3G")

    assert run.wait() == 75
    assert "--up-memory" in run.events("gave_up")[0]["fix"]


def test_one_that_waits_says_for_whom_and_measures_afterwards(sim):
    with sim.paused():
        first = loading(sim, load_s=0)
        second = serve(sim, "org/second", "--up-attempts=1")
        wait_for(lambda: second.events("waiting"))

    assert second.ready()["attempt"] == 1
    assert "org/first" in second.events("waiting")[0]["holder"]
    assert first.ready()["timestamp"] < second.events("attempt")[0]["timestamp"]
    assert second.events("measured")[0]["memory"][0]["free_bytes"] < L4.free - 6 * GIB


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_a_dead_or_frozen_holder_blocks_nobody(sim, clock, number):
    first = loading(sim)
    second = serve(sim, "org/second", "--up-memory=8G")
    wait_for(lambda: second.events("waiting"))

    first.send(number)
    clock.skip_until(lambda: second.events("attempt"))

    assert second.ready(60)["attempt"] == 1
    first.send(signal.SIGCONT)


@pytest.mark.slow
def test_a_holder_whose_engine_is_stuck_blocks_nobody_for_long(sim):
    loading(sim)

    second = serve(sim, "org/second", "--up-memory=8G")

    assert second.ready(150)["attempt"] == 1
    assert "makes no progress" in second.events("waiting")[-1]["message"]


def test_a_holder_that_is_only_downloading_blocks_nobody_and_shows_its_progress(sim, clock):
    first = loading(sim)
    blobs = sim.folder / "hf/hub/models--org--first/blobs"
    blobs.mkdir(parents=True)
    second = serve(sim, "org/second", "--up-memory=8G")

    def download_until(condition):
        with (blobs / "weights.incomplete").open("ab", buffering=0) as file:
            return wait_for(lambda: file.write(b"x" * 8192) and condition())

    download_until(lambda: second.events("ready"))
    assert "only downloading" in second.events("waiting")[-1]["message"]
    clock.skip(10)
    assert download_until(lambda: first.events("heartbeat"))[-1]["downloaded_bytes"] > 0


def test_different_gpus_never_wait_for_each_other(sim):
    sim.plug([L4, L4])
    loading(sim, env={"CUDA_VISIBLE_DEVICES": "0"})

    second = serve(sim, "org/second", env={"CUDA_VISIBLE_DEVICES": "1"})

    second.ready()
    assert not second.events("waiting")


def test_different_hosts_never_wait_for_each_other(sim):
    loading(sim)
    sim.reboot()

    second = serve(sim, "org/second", "--up-memory=8G")

    second.ready()
    assert not second.events("waiting")


def test_a_stop_ends_the_wait(sim):
    loading(sim)
    second = serve(sim, "org/second")
    wait_for(lambda: second.events("waiting"))

    second.send(signal.SIGTERM)

    assert second.wait() == 143
    assert len(sim.records("starts")) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["asked", "killed"])
def test_a_signal_to_the_group_frees_the_gpu_as_llama_swap_expects(sim, number):
    sim.install()
    run = sim.start("setsid", "--wait", sim.launcher, *sim.line())
    run.ready()
    assert held_bytes(sim.folder)
    launcher = printed_json(sim.launch("status", "--json"))["pid"]

    os.killpg(launcher, number)

    wait_for(lambda: not held_bytes(sim.folder) and sim.is_idle())

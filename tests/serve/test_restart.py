"""A start on the heels of another."""

import signal
import socket

import pytest

from rigs.hardware import A6000, GEMMA_31B, GIB, L4, SPARK, model
from rigs.paper import Neighbour, Paper
from rigs.process import wait_for
from rigs.scripted import DOCKER_GRACE_S, first

KUBERNETES = {"KUBERNETES_SERVICE_HOST": "192.0.2.1"}


@pytest.mark.parametrize("version", ["0.30.0", "0.35.0"])
@pytest.mark.parametrize("machine", [(A6000,), SPARK], ids=["card", "board"])
def test_memory_that_returns_during_vllms_imports_costs_nothing(machine, version):
    paper = Paper(version, {**GEMMA_31B, "context": 131072}, machine)
    paper.launch()
    before = paper.launch().served

    launch = paper.launch("", Neighbour(before["held"] / GIB, import_s=0))

    assert launch.ready()["attempt"] == 1
    assert launch.events("measured")[0]["memory"][0]["free_bytes"] < before["held"]
    assert (launch.served["max_model_len"], launch.served["graphs"]) == (131072, before["graphs"])
    assert not launch.events("attempt_failed")


def test_nor_does_that_of_a_real_server_that_has_just_been_stopped(sim):
    sim.plug([A6000])
    version, shape = "0.30.0", {**GEMMA_31B, "context": 131072}
    # This learns the plan. A failed attempt that lingered could be taken for a neighbour.
    sim.install(version, shape)
    learner = sim.serve()
    learner.ready()
    learner.end()
    sim.install(version, shape, linger_s=6)
    old = sim.serve()
    old.ready()
    before = sim.served
    sim.install(version, shape, import_s=8, load_s=4)
    old.end()

    run = sim.serve()

    assert run.ready(60)["attempt"] == 1
    assert run.events("measured")[0]["memory"][0]["free_bytes"] < before["held"]
    assert (sim.served["max_model_len"], sim.served["graphs"]) == (131072, before["graphs"])
    assert not run.events("attempt_failed")


def test_a_port_that_the_old_server_is_about_to_close_is_waited_for(sim):
    sim.install(drain_s=6)
    old = sim.serve()
    old.ready()
    old.send(signal.SIGTERM)

    run = sim.serve()

    assert run.ready()["flags"] == []
    assert f"(pid {old.pid})" in run.events("waiting")[0]["message"]


def test_a_stop_ends_the_wait_for_a_port(sim):
    sim.install()
    with socket.create_server(("127.0.0.1", sim.port)):
        run = sim.serve()
        wait_for(lambda: run.events("waiting"))
        run.send(signal.SIGTERM)

        assert run.wait(DOCKER_GRACE_S) == 143


def test_a_start_on_a_free_machine_waits_for_nothing(sim):
    sim.install()

    run = sim.serve()

    run.ready()
    assert [event["event"] for event in run.events()] == ["measured", "caches", "attempt", "ready"]


@pytest.mark.parametrize(
    ("number", "env", "is_noticed"),
    [(signal.SIGKILL, KUBERNETES, True), (signal.SIGTERM, KUBERNETES, False)],
    ids=["killed", "stopped"],
)
def test_a_start_that_was_killed_with_its_container_gets_less_ram_next(
    sim, number, env, is_noticed
):
    sim.install(load_s=600)
    killed = sim.serve(env=env)
    first(sim, "cores")
    killed.send(number)
    killed.wait()
    wait_for(sim.is_idle)
    sim.install()

    run = sim.serve(env=env)

    assert ("MAX_JOBS" in run.ready()["env"]) == is_noticed
    assert sim.served["max_model_len"] == 32768
    assert sim.served["graphs"]
    run.end()
    assert sim.serve(env=env).ready()["env"] == {}


def test_a_launch_that_gave_up_on_a_full_shm_is_served_once_that_is_emptied(sim):
    sim.plug([L4] * 2)
    sim.limit_shm("2g")
    sim.install("0.35.0", model(3, 32, 32768))
    line = (sim.launcher, *sim.line("-tp", "2"))
    full = sim.start("sh", "-c", 'fallocate -l 2047M /dev/shm/full; exec "$@"', "-", *line)
    assert full.wait() == 78

    ready = sim.start(*line).ready()

    assert (ready["attempt"], ready["env"]) == (1, {})


def test_a_reserve_that_a_fixed_cache_would_not_leave_is_not_claimed(sim):
    sim.plug([A6000])
    sim.install()

    run = sim.serve("--kv-cache-memory-bytes", "36G", "--up-reserve", "20G")

    run.ready()
    wait_for(lambda: "left, though --up-reserve is 20.00 GiB" in run.stderr)
    assert "--up-reserve is not applied" in run.events("warning")[0]["message"]
    assert "is kept" not in run.stderr

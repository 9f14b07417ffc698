"""`--up-status-port`, and the heartbeat."""

import contextlib
import os
import signal
import socket
import time

import pytest

from rigs.hardware import LLAMA_8B, Card
from rigs.process import fetch, free_port, get, wait_for
from rigs.prometheus import samples_in, scrape


@pytest.fixture
def port():
    return free_port()


def serve(sim, port, *flags):
    return sim.serve("--host=127.0.0.1", f"--up-status-port={port}", *flags)


def test_it_answers_before_anything_is_measured(sim, port):
    sim.plug([Card("stuck", 1, 0, (8, 0), kind="hang")])
    sim.install()
    serve(sim, port)

    wait_for(lambda: get(port, "/livez")[0] == 200)

    assert fetch(port, "/status")["phase"] == "measure"
    assert get(port, "/readyz")[0] == 503
    assert get(port, "/health")[0] == 404
    assert get(port, "/livez", host="127.0.0.2")[0] is None


def test_it_follows_a_launch_and_shows_no_secret(sim, port):
    sim.install(model=LLAMA_8B)
    with sim.paused():
        run = serve(sim, port, "--api-key=very-secret")
        wait_for(lambda: '"phase": "load"' in get(port, "/status")[1])
        early = fetch(port, "/status")

    run.ready()

    late, metrics = fetch(port, "/status"), get(port, "/metrics")[1]
    assert (early["state"], late["state"], late["attempt"]) == ("starting", "ready", 2)
    assert late["elapsed_s"] > early["elapsed_s"]
    assert late["changes"][-1]["setting"] == "--max-model-len"
    assert "very-secret" not in str(late) + metrics
    samples = samples_in(metrics)
    assert samples["vllm_up_attempt",] == 2
    assert (samples["vllm_up_state", "ready"], samples["vllm_up_state", "starting"]) == (1, 0)
    assert get(port, "/readyz")[0] == 200


def test_clients_that_stall_hold_up_neither_a_probe_nor_a_stop(sim, port):
    sim.install(load_s=1)
    run = serve(sim, port)
    wait_for(lambda: get(port, "/livez")[0])
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).send(b"GET /sta")

        assert get(port, "/livez")[0] == 200
        run.ready()
        run.send(signal.SIGTERM)
        assert run.wait() == 0
    assert "Traceback" not in run.output


def test_a_port_that_cannot_be_had_is_one_error(sim, port):
    sim.install()
    assert serve(sim, sim.port).wait() == 2
    with socket.create_server(("127.0.0.1", port)):
        run = serve(sim, port)

        assert run.wait() == 78
    assert "--up-status-port" in run.events("error")[0]["message"]


def test_a_silent_phase_gets_a_heartbeat(sim, port, clock):
    sim.install(load_s=600)
    run = serve(sim, port)
    wait_for(lambda: '"phase": "load"' in get(port, "/status")[1])

    clock.skip(10)

    (beat,) = wait_for(lambda: run.events("heartbeat"))

    assert (beat["phase"], beat["downloaded_bytes"]) == ("load", None)
    assert beat["elapsed_s"] >= beat["silent_s"] >= 10
    assert f"{beat['elapsed_s']} s since the start" in beat["message"]


@pytest.mark.parametrize("mode", [(), ("--up-observe",)], ids=["active", "observe"])
def test_the_next_launcher_shows_a_death_that_no_scrape_could_have_seen(sim, port, mode):
    sim.install()
    first = serve(sim, port, *mode)
    first.ready()
    assert not [key for key in scrape(port) if "last_" in key[0]]
    before = time.time()
    os.kill(sim.served["core"], signal.SIGKILL)
    first.wait()
    assert serve(sim, port, *mode, "--no-such-flag").wait()

    with sim.paused():
        serve(sim, port, *mode)
        death = ("vllm_up_last_death_timestamp_seconds", first.events("engine_died")[0]["cause"])
        wait_for(lambda: death in scrape(port))
        metrics = scrape(port)

    assert (
        before < metrics[death] < metrics["vllm_up_last_failed_start_timestamp_seconds", "bad_args"]
    )


def test_a_stop_or_another_servers_death_shows_no_death(sim, port):
    sim.install()
    other = serve(sim, free_port())
    other.ready()
    os.kill(sim.served["core"], signal.SIGKILL)
    other.wait()
    (path,) = sim.state.glob("*.ends")

    for _ in range(2):
        run = serve(sim, port)
        run.ready()
        assert fetch(port, "/status")["last_death"] is None
        run.end()
        assert list(sim.state.glob("*.ends")) == [path]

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


def shown_next(sim, port):
    """The last ends that the next launcher shows."""
    sim.install()
    run = serve(sim, port)
    run.ready()
    status = fetch(port, "/status")
    return [status[name] and status[name]["cause"] for name in ("last_death", "last_failed_start")]


@pytest.mark.parametrize("taken", ["vllm", "status"])
def test_the_next_launcher_shows_a_start_that_found_a_port_taken(sim, port, clock, taken):
    sim.install()
    with socket.create_server(("127.0.0.1", sim.port if taken == "vllm" else port)):
        run = serve(sim, port)
        clock.skip_until(run.has_ended)

    assert shown_next(sim, port) == [None, "port_in_use"]


def test_the_next_launcher_shows_that_there_was_no_vllm_to_start(sim, port):
    flags = ("--host=127.0.0.1", f"--up-status-port={port}")

    assert sim.launch("/absent/vllm", *sim.line(*flags)[1:]).wait() == 127

    assert shown_next(sim, port) == [None, "broken_install"]


def test_a_line_that_cannot_be_read_is_a_failed_start_and_keeps_the_last_death(sim, port):
    sim.install()
    first = serve(sim, port)
    first.ready()
    os.kill(sim.served["core"], signal.SIGKILL)
    first.wait()

    assert serve(sim, port, "--config", "absent.yaml").wait() == 78

    assert shown_next(sim, port) == [first.events("engine_died")[0]["cause"], "bad_args"]


def test_a_stop_during_the_wait_for_the_port_is_no_failed_start(sim, port):
    sim.install()
    with socket.create_server(("127.0.0.1", sim.port)):
        run = serve(sim, port)
        wait_for(lambda: run.events("waiting"))
        run.end()

    assert shown_next(sim, port) == [None, None]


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

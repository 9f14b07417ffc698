"""VLLMUP_DISABLE=1 with a status port: vLLM is plain, and the probes still have their answers."""

import os
import signal
import socket
import sys
import time

import pytest

from rigs.process import children_of, fetch, free_port, get, titled, unshare, wait_for
from rigs.prometheus import scrape
from tests.process.test_own_faults import BROKEN_LAUNCHER

HOST = "--host=127.0.0.1"


@pytest.fixture
def port(sim):
    sim.install(drain_s=1)
    sim.env["VLLMUP_DISABLE"] = "1"
    return free_port()


def serves(sim):
    return wait_for(lambda: get(sim.port, "/health")[0] == 200)


def test_the_port_follows_a_plain_vllm_from_its_start_to_its_end(sim, port):
    with sim.paused():
        run = sim.serve(HOST, f"--up-status-port={port}")
        wait_for(lambda: get(port, "/livez")[0] == 200 and sim.records("starts"))
        assert get(port, "/readyz")[0] == 503
        assert fetch(port, "/status")["state"] == "starting"
        assert sim.launch("status", "--check").wait() == 1

    wait_for(lambda: get(port, "/readyz")[0] == 200)

    (start,) = sim.records("starts")
    assert (start["pid"], start["env"]) == (run.pid, sim.env)
    assert start["argv"] == list(sim.line(HOST)[1:])
    status, metrics = fetch(port, "/status"), scrape(port)
    assert (status["state"], status["mode"], status["model"]) == ("ready", "disabled", "org/model")
    assert metrics["vllm_up_mode", "disabled"] == metrics["vllm_up_state", "ready"] == 1
    assert sim.launch("status", "--check").wait() == 0
    run.send(signal.SIGTERM)
    assert run.wait() == 0
    wait_for(sim.is_idle)
    assert run.events() == []


@pytest.mark.parametrize("before", [(), ("nice", "-n", "1")], ids=["alone", "wrapper"])
def test_mistakes_in_other_options_do_not_count(sim, port, before):
    env = {"VLLMUP_STATUS_PORT": str(port), "VLLMUP_ATTEMPTS": "many"}

    sim.launch(*before, *sim.line(HOST, "--up-keep=nothing", "--up-unknown=1"), env=env)

    wait_for(lambda: get(port, "/readyz")[0] == 200)


def test_it_answers_beside_a_vllm_that_is_pid_1(sim, port):
    line = sim.line(HOST, f"--up-status-port={port}")

    run = sim.start(*unshare("--pid", "--mount-proc", "--kill-child"), sim.launcher, *line)

    wait_for(lambda: get(port, "/readyz")[0] == 200)
    assert sim.served["pid"] == 1
    run.send(signal.SIGKILL)


@pytest.mark.parametrize("value", ["nonsense", "own"])
def test_a_port_that_cannot_be_is_one_warning(sim, port, value):
    run = sim.serve(HOST, f"--up-status-port={sim.port if value == 'own' else value}")

    assert serves(sim)
    (warning,) = run.events()
    assert "--up-status-port" in warning["message"]


def test_a_taken_port_is_opened_once_it_is_free(sim, port):
    with socket.create_server(("127.0.0.1", port)):
        run = sim.serve(HOST, f"--up-status-port={port}")
        assert serves(sim)
        wait_for(lambda: run.events("warning"))

    wait_for(lambda: get(port, "/readyz")[0] == 200)


def test_another_server_on_vllms_port_does_not_make_it_ready(sim, port):
    """This release shares its port, so the second one loads beside the first."""
    half = "--gpu-memory-utilization=0.4"
    sim.start(*sim.line(HOST, half))
    assert serves(sim)

    with sim.paused():
        run = sim.serve(HOST, half, f"--up-status-port={port}")
        wait_for(lambda: get(port, "/livez")[0] == 200 and len(sim.records("cores")) == 2)

        assert get(port, "/readyz")[0] == 503
        assert fetch(port, "/status")["state"] == "starting"
        assert sim.launch("status", "--check", f"--pid={run.pid}").wait() == 1


def test_a_vllm_that_a_script_of_that_name_starts_becomes_ready(sim, port):
    real = (sim.folder / "bin/vllm").rename(sim.folder / "bin/real")
    sim.script("vllm", f'{real} "$@"\nexit $?\n', python="/bin/sh")

    sim.serve(HOST, f"--up-status-port={port}", start_new_session=True)

    wait_for(lambda: get(port, "/readyz")[0] == 200)


def test_only_readyz_waits_for_a_busy_vllm(sim, port):
    sim.install(health_s=600)
    sim.serve(HOST, f"--up-status-port={port}")
    wait_for(lambda: get(port, "/livez")[0] and sim.records("asked"))
    began = time.monotonic()

    assert [get(port, path)[0] for path in ("/livez", "/status", "/metrics")] == [200] * 3

    # One question to vLLM would last 8 s.
    assert time.monotonic() - began < 8
    assert len(sim.records("asked")) == 1


def test_vllm_outlives_the_process_that_answers(sim, port):
    run = sim.serve(HOST, f"--up-status-port={port}")
    wait_for(lambda: get(port, "/readyz")[0] == 200)
    (beside,) = titled(children_of(run.pid), b"vllm_up._serve.beside")

    os.kill(beside, signal.SIGKILL)

    assert fetch(sim.port, "/v1/completions", {})["choices"]


@pytest.mark.parametrize(
    ("owner", "name"),
    [("vllm_up._serve.status", "_read_all"), ("vllm_up._serve.beside", "start_beside")],
)
def test_a_fault_of_ours_does_not_stop_vllm(sim, port, owner, name):
    broken = (sys.executable, "-c", BROKEN_LAUNCHER.format(owner=owner, name=name))

    run = sim.start(*broken, *sim.line(HOST, f"--up-status-port={port}"))

    assert serves(sim)
    assert "bug" in run.events("warning")[0]["message"]


@pytest.mark.parametrize("where", ["variable", "run", "script"])
def test_a_script_under_run_has_its_status_port(sim, port, where):
    flag = f"--up-status-port={port}"
    own = [flag] if where == "script" else []
    (sim.folder / "serve.sh").write_text(" ".join(sim.line(HOST, *own)) + "\nexit $?\n")
    env = {
        "VLLMUP_ATTEMPTS": "many",
        "VLLMUP_STATUS_PORT": str(port) if where == "variable" else "",
    }
    before = [flag] if where == "run" else []

    run = sim.launch("run", *before, "--", "sh", "serve.sh", env=env, start_new_session=True)

    wait_for(lambda: get(port, "/readyz")[0] == 200)
    (start,) = sim.records("starts")
    assert start["argv"] == list(sim.line(HOST)[1:])
    assert children_of(run.pid) == [start["pid"]]
    assert (fetch(port, "/status")["mode"], run.events()) == ("disabled", [])
    run.end()
    wait_for(lambda: sim.is_idle() and not list(sim.folder.glob("tmp/vllm-up-*")))


@pytest.mark.parametrize("flags", [(), ("--up-status-port=nonsense",)])
def test_a_program_with_no_status_port_gets_its_own_path(sim, port, flags):
    run = sim.launch("run", *flags, "--", "printenv", "PATH")

    assert (run.wait(), run.stdout) == (0, sim.env["PATH"] + "\n")
    assert len(run.events("warning")) == len(flags)


def test_a_fault_in_the_shim_does_not_stop_the_program(sim, port):
    code = BROKEN_LAUNCHER.format(owner="vllm_up._commands.run", name="_make_shim")

    run = sim.start(sys.executable, "-c", code, "run", f"--up-status-port={port}", "--", "true")

    assert run.wait() == 0
    assert "bug" in run.events("warning")[0]["message"]

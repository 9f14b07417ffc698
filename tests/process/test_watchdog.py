"""A hung engine is found and ended. One that is only busy, resting or suspended is left alone."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import time

import pytest

from rigs.models import printed_json
from rigs.process import fetch, free_port, get, is_running, send_request, wait_for
from scripts.local_server import listens

TIMEOUT = "--up-hang-timeout=3"
# Well past the time at which a hang would have been ended.
LONG_S = 6
BY_ROUTE_AND_BY_METRICS = pytest.mark.parametrize("version", ["0.35.0", "0.19.0"])


def serving(sim, version, *flags, **how):
    sim.install(version)
    run = sim.serve(TIMEOUT, *flags, **how)
    run.ready()
    return run


def assert_left_alone(run):
    assert not run.events("hang_suspected")
    assert run.process.poll() is None


@BY_ROUTE_AND_BY_METRICS
@pytest.mark.parametrize("does", ["wait", "spin"])
def test_a_step_that_never_ends_is_a_hang(sim, version, does):
    run = serving(sim, version)

    send_request(sim.port, does=does, seconds=600)

    assert run.wait() == 1
    (died,) = run.events("engine_died")
    assert died["cause"] == "hang"
    assert not is_running(sim.served["core"])
    sign = "probe_timeout" if version == "0.35.0" else "no_steps"
    assert [event["sign"] for event in run.events("hang_suspected")] == [sign]
    status = printed_json(sim.launch("status", "--json"))
    assert (status["state"], status["cause"], status["fix"]) == ("failed", "hang", died["fix"])


@pytest.mark.parametrize(
    ("version", "frozen", "flags"),
    [("0.35.0", "pid", ()), ("0.19.0", "core", ("--disable-log-stats",))],
)
def test_a_stopped_process_is_a_hang_whatever_the_metrics_say(sim, version, frozen, flags):
    run = serving(sim, version, *flags)

    os.kill(sim.served[frozen], signal.SIGSTOP)

    assert run.wait() == 1
    assert run.events("engine_died")[0]["cause"] == "hang"
    assert any("--disable-log-stats" in each["message"] for each in run.events()) == bool(flags)


def test_a_suspected_hang_fails_the_probes_until_it_clears(sim):
    port = free_port()
    run = serving(sim, "0.35.0", "--up-hang-timeout=12", f"--up-status-port={port}")
    os.kill(sim.served["core"], signal.SIGSTOP)

    wait_for(lambda: run.events("hang_suspected"))

    with pytest.raises(AssertionError, match="not ready: hung"):
        fetch(port, "/readyz")
    assert sim.launch("status", "--check").wait() == 1
    os.kill(sim.served["core"], signal.SIGCONT)
    wait_for(lambda: run.events("hang_cleared"))
    assert sim.launch("status", "--check").wait() == 0
    assert fetch(port, "/status")["hangs"] == {"stopped_process": 1}


@BY_ROUTE_AND_BY_METRICS
def test_idle_busy_compiling_and_paused_engines_are_left_alone(sim, version):
    run = serving(sim, version)
    time.sleep(LONG_S / 2)
    # vLLM leaves these out of its metrics.
    assert {each["path"] for each in sim.records("asked")} <= {
        "/health",
        "/health_generate",
        "/metrics",
        "/v1/models",
    }

    send_request(sim.port, max_tokens=100_000)
    time.sleep(LONG_S / 2)
    send_request(sim.port, does="compile", seconds=LONG_S).join()
    fetch(sim.port, "/pause", {"paused": True})
    time.sleep(LONG_S)

    assert_left_alone(run)


def test_a_long_step_on_a_cpu_is_work(sim):
    run = serving(sim, "0.19.0", env={"VLLM_TARGET_DEVICE": "cpu"})

    send_request(sim.port, does="spin", seconds=LONG_S).join()

    assert not run.events("engine_died")


@pytest.mark.parametrize("who", ["launcher", "engine"])
def test_time_spent_suspended_does_not_count(sim, who):
    run = serving(sim, "0.35.0")
    send_request(sim.port, max_tokens=100_000)
    target, stop = (
        (run.pid, signal.SIGTSTP) if who == "launcher" else (-sim.served["pid"], signal.SIGSTOP)
    )

    os.kill(target, stop)
    time.sleep(LONG_S)
    os.kill(target, signal.SIGCONT)
    time.sleep(2)

    assert_left_alone(run)


def test_nor_does_it_make_a_long_step_on_a_cpu_look_idle(sim):
    run = serving(sim, "0.35.0", "--up-hang-timeout=6", env={"VLLM_TARGET_DEVICE": "cpu"})
    send_request(sim.port, does="spin", seconds=600)
    wait_for(lambda: any(each["path"] == "/health_generate" for each in sim.records("asked")))
    time.sleep(0.7)

    run.send(signal.SIGTSTP)
    time.sleep(9)
    run.send(signal.SIGCONT)
    time.sleep(3)

    assert_left_alone(run)


@pytest.mark.parametrize(
    ("version", "flags"), [("0.35.0", ("--up-hang-timeout=off",)), ("0.10.0", ())]
)
def test_nothing_is_ended_when_told_not_to_or_on_gauges_that_may_be_stale(sim, version, flags):
    run = serving(sim, version, *flags)

    send_request(sim.port, does="wait", seconds=LONG_S).join()

    assert_left_alone(run)


def test_it_asks_with_the_key_over_tls_on_a_socket_file(sim):
    key, certificate = sim.folder / "key.pem", sim.folder / "cert.pem"
    how = ["-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test", "-keyout", key]
    subprocess.run(["openssl", "req", *how, "-out", certificate], check=True, capture_output=True)
    tls = (f"--ssl-certfile={certificate}", f"--ssl-keyfile={key}")
    run = serving(sim, "0.35.0", "--uds=s.sock", "--api-key=very-secret", *tls)
    asked = {"path": "/health_generate", "key": "Bearer very-secret"}
    wait_for(lambda: asked in sim.records("asked"))

    os.kill(sim.served["core"], signal.SIGSTOP)

    assert run.wait() == 1
    assert "very-secret" not in run.stderr


def test_a_server_that_waits_for_our_own_reader_is_left_alone(sim):
    sim.install("0.19.0")
    read_fd, write_fd = os.pipe()
    run = sim.serve(TIMEOUT, stdout=write_fd)
    os.close(write_fd)
    run.ready()

    request = send_request(sim.port, does="log", seconds=0)
    time.sleep(LONG_S)

    assert request.is_alive()
    assert_left_alone(run)
    with os.fdopen(read_fd, "rb") as output:
        assert len(output.read(1 << 20)) == 1 << 20
    request.join()


@pytest.mark.parametrize(
    ("flags", "env"),
    [(("--profiler-config={}",), {}), ((), {"VLLM_SERVER_DEV_MODE": "1"})],
    ids=["profiler", "weights"],
)
def test_a_long_call_to_the_profiler_or_for_weights_is_left_alone(sim, flags, env):
    run = serving(sim, "0.35.0", *flags, env=env)
    send_request(sim.port, max_tokens=100_000)

    fetch(sim.port, "/stop_profile", {"seconds": LONG_S})

    assert_left_alone(run)
    assert "only a stopped process shows a hang" in run.events("warning")[0]["message"]
    assert "/health_generate" not in {each["path"] for each in sim.records("asked")}


def test_the_probes_stay_out_of_the_access_log_with_health(sim):
    flag = "--disable-access-log-for-endpoints"

    serving(sim, "0.35.0", flag, "/ping,/health")

    assert f"{flag}=/ping,/health,/metrics,/health_generate" in sim.records("starts")[0]["argv"]


def with_request_in_flight(sim, version, timeout_s, **request):
    sim.install(version, waits_for_requests=True)
    run = sim.serve(f"--up-hang-timeout={timeout_s}")
    run.ready()
    send_request(sim.port, **request)
    wait_for(lambda: re.search(r"running{.*} 1\.0", get(sim.port, "/metrics")[1]))
    return run


def test_a_server_that_hangs_while_it_drains_is_ended(sim):
    run = with_request_in_flight(sim, "0.19.0", 3, does="wait", seconds=600)

    run.send(signal.SIGTERM)

    assert run.wait() == 137
    assert "hung as it stopped" in run.events("warning")[-1]["message"]
    assert not is_running(sim.served["core"])


def test_a_drain_that_waits_for_a_slow_client_is_not_cut_short(sim):
    sim.install("0.19.0", waits_for_requests=True)
    run = sim.serve(TIMEOUT)
    run.ready()
    # More than the sockets' buffers hold.
    choices = 2_000_000
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", sim.port)) as client:
        client.request("POST", "/v1/completions", json.dumps({"n": choices}))
        with client.getresponse() as response:
            run.send(signal.SIGTERM)
            time.sleep(1.5 * LONG_S)

            assert response.read().count(b"three") == choices

    assert run.wait() == 0


@pytest.mark.parametrize("how", ["suspected", "stopped"])
def test_a_second_ctrl_c_ends_a_hung_server_before_its_timeout(sim, how):
    run = with_request_in_flight(sim, "0.35.0", 9 if how == "suspected" else 600, seconds=600)
    if how == "suspected":
        wait_for(lambda: run.events("hang_suspected"))
    else:
        os.kill(sim.served["core"], signal.SIGSTOP)

    run.send(signal.SIGINT)
    wait_for(lambda: not listens(sim.port))
    run.send(signal.SIGINT)

    assert run.wait() == 137
    assert "for 9 s" not in run.stderr


def test_repeated_stops_do_not_cut_a_healthy_drain_short(sim):
    run = with_request_in_flight(sim, "0.19.0", 3, max_tokens=400)

    while run.process.poll() is None:
        run.send(signal.SIGTERM)
        time.sleep(0.5)

    assert run.wait() == 0
    assert sim.records("drained") == [{"core_alive": True}]

"""`--up-observe`: vLLM runs as it would plain, and the launcher only says what it would do."""

import os
import signal
import socket
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from rigs.hardware import GEMMA_31B, GIB, L4, LLAMA_8B, SPARK, THOR, model
from rigs.process import fetch, free_port, get, is_running, send_request, wait_for
from rigs.prometheus import scrape
from rigs.simulation import SPAWNING
from rigs.situations import situation
from tests.process.test_own_faults import BROKEN_LAUNCHER
from vllm_up._logs.log import LogSummary
from vllm_up._policy.would import once_ready

OBSERVE = "--up-observe"


@pytest.fixture
def port():
    return free_port()


def observe(sim, port, *flags, **how):
    return sim.serve("--host=127.0.0.1", OBSERVE, f"--up-status-port={port}", *flags, **how)


def not_done(run):
    return [event["action"] for event in run.events("not_done")]


def test_vllm_gets_the_line_and_the_variables_that_it_would_get_plain(sim, port):
    """On a board that the launcher would cap, fork on, and give a /dev/shm and kept code."""
    sim.be(THOR)
    sim.limit_shm("64m", may_mount=True)
    sim.install("0.35.0", model=GEMMA_31B)
    sim.script("vllm", SPAWNING)
    env = {"VLLMUP_CACHE_DIR": "kept"}
    flags = ("--disable-access-log-for-endpoints=/health", "--max-model-len", "8192")
    plain = sim.start(*sim.line("--host=127.0.0.1", *flags), env=env)
    wait_for(lambda: sim.records("ready"))
    plain.end()
    (as_plain,) = sim.records("starts")
    sim.forget()

    run = observe(sim, port, *flags, env=env)

    ready, (start,) = run.ready(), sim.records("starts")
    assert (start["argv"], start["env"]) == (as_plain["argv"], as_plain["env"])
    process = Path(f"/proc/{start['pid']}")
    assert (process / "ns/mnt").readlink() == Path(f"/proc/{run.pid}/ns/mnt").readlink()
    assert (process / "oom_score_adj").read_text() == Path("/proc/self/oom_score_adj").read_text()
    assert str(sim.folder / "bin/vllm") in (process / "cmdline").read_text()
    assert not sim.state.exists()
    assert not (sim.folder / "kept").exists()
    (first,) = run.events("not_done")
    assert "--gpu-memory-utilization" in [change["setting"] for change in first["changes"]]
    assert first["message"].startswith("not done")
    assert run.events("change") == ready["flags"] == []
    status, metrics = fetch(port, "/status"), scrape(port)
    assert (status["mode"], status["changes"], status["context_tokens"]) == ("observe", [], 8192)
    assert status["not_done"] == [{"action": "change", "message": first["message"]}]
    assert metrics["vllm_up_mode", "observe"] == metrics["vllm_up_not_done", "change"] == 1


def test_a_failed_start_is_explained_and_neither_retried_nor_remembered(sim):
    sim.install(model=LLAMA_8B)

    run = sim.serve(OBSERVE)

    assert run.wait() == 1
    assert len(sim.records("starts")) == 1
    (retry,), (verdict,) = run.events("not_done"), run.events("gave_up")
    assert retry["action"] == "retry"
    assert (verdict["cause"], verdict["exit_code"]) == ("kv_too_small", 1)
    assert not sim.state.exists()
    real = sim.serve()
    real.ready()
    assert not real.events("recalled")
    assert {it["setting"] for it in retry["changes"]} == {
        it["setting"] for it in real.events("change")
    }


def test_a_death_keeps_vllms_exit_code_and_teaches_nothing(sim):
    sim.install()
    run = sim.serve(OBSERVE, "--up-restarts=3")
    run.ready()

    send_request(sim.port, scratch_bytes=3 * GIB)

    assert run.wait() == 0
    (died,) = run.events("engine_died")
    assert (died["cause"], died["exit_code"], died["restart_in_s"]) == ("oom_unknown", 0, None)
    assert not_done(run) == ["restart", "learn"]
    assert len(sim.records("starts")) == 1
    assert not sim.state.exists()


def test_a_hung_server_is_neither_ended_nor_taken_out_of_service(sim, port):
    sim.install("0.35.0")
    run = observe(sim, port, "--up-hang-timeout=3")
    run.ready()

    os.kill(sim.served["core"], signal.SIGSTOP)

    wait_for(lambda: not_done(run) == ["end"])
    assert "would be ended" in run.events("hang_suspected")[0]["message"]
    assert (fetch(port, "/status")["phase"], get(port, "/readyz")[0]) == ("hung", 200)
    os.kill(sim.served["core"], signal.SIGCONT)
    wait_for(lambda: run.events("hang_cleared"))
    assert fetch(sim.port, "/v1/completions", {})["choices"]
    run.send(signal.SIGTERM)
    assert run.wait() == 0
    assert not_done(run) == ["end"]


def test_a_start_that_stalls_or_ignores_a_stop_is_not_killed(sim, clock):
    sim.plug([L4] * 2)
    sim.install(p2p="hangs", ignores_sigterm_while_loading=True)
    run = sim.serve(OBSERVE, "-tp", "2", "--up-stall-timeout=1")
    wait_for(lambda: not_done(run) == ["end"])

    run.send(signal.SIGTERM)

    clock.skip_until(lambda: not_done(run) == ["end", "end"])
    (start,) = sim.records("starts")
    assert is_running(start["pid"])
    os.kill(start["pid"], signal.SIGKILL)
    assert run.wait() == 128 + signal.SIGKILL


def test_a_start_that_outlives_a_stop_becomes_ready_and_its_death_is_a_death(sim, port, clock):
    sim.install(ignores_sigterm_while_loading=True)
    with sim.paused():
        run = observe(sim, port)
        wait_for(lambda: sim.records("cores"))
        run.send(signal.SIGTERM)
        clock.skip_until(lambda: not_done(run) == ["end"])

    run.ready()

    assert get(port, "/readyz")[0] == 200
    os.kill(sim.served["core"], signal.SIGKILL)
    run.wait()
    assert run.events("engine_died")


def test_the_second_start_that_up_requests_would_take_is_reported(sim):
    sim.install()
    flags = ("--up-requests=1", "--max-model-len=8192")
    run = sim.serve(OBSERVE, *flags)
    run.ready()
    run.end()

    real = sim.serve(*flags)

    real.ready()
    (undone,), (done,) = run.events("not_done"), real.events("change")
    (change,) = undone["changes"]
    assert undone["action"] == "retry"
    assert change.items() <= done.items()


@pytest.mark.parametrize(
    ("line", "figures", "expected"),
    [
        ("--up-requests 2", {"concurrency": 61.5}, [[("cached requests", 61.5, 2)]]),
        ("--up-requests 2", {}, [[]]),
        ("--up-requests 100", {"concurrency": 61.5}, []),
        ("--up-requests 2 --num-gpu-blocks-override 9999", {"concurrency": 61.5}, []),
        ("", {"concurrency": 61.5}, []),
    ],
    ids=["spare", "quiet log", "none spare", "fixed cache", "not asked"],
)
def test_the_cache_that_the_plugin_would_leave_out_is_reported(line, figures, expected):
    case = situation(line, "0.35.0")
    case = replace(case, engine=replace(case.engine, may_be_mended=True))

    woulds = once_ready(case, LogSummary(figures=figures))

    assert [[(it.setting, it.old, it.new) for it in each.changes] for each in woulds] == expected


def test_it_is_named_to_a_launcher_that_shares_only_its_volume(sim):
    sim.be(SPARK)
    sim.install("0.35.0", model=model(30, 32, 32768))
    for name in ("hf", "own"):
        (sim.folder / name).mkdir()
    first = sim.serve("--host=127.0.0.1", OBSERVE, "--gpu-memory-utilization=0.8", "--up-memory=9G")
    first.ready()
    named = f"server org/model on 127.0.0.1:{sim.port} (pid {first.pid})"
    env = {"TMPDIR": str(sim.folder / "own")}

    for_memory = sim.launch("org/second", "--port", str(free_port()), env=env)
    for_memory.wait()
    for_port = sim.serve(OBSERVE, "--host=127.0.0.1", env=env)
    for_port.wait()

    # Its --up-memory is not applied, so it is not what holds the memory.
    assert f"{named} with `--up-requests N`" in for_memory.events("gave_up")[0]["fix"]
    assert named in for_port.events("not_done")[0]["message"]
    first.end()
    assert not list(sim.folder.glob("**/*.server"))


def test_the_memory_guard_only_speaks(sim):
    sim.be(THOR)
    sim.install("0.35.0", model=GEMMA_31B)

    run = sim.serve(OBSERVE, "--up-memory-floor=30G")

    run.ready()
    wait_for(lambda: "end" in not_done(run))
    assert fetch(sim.port, "/v1/completions", {})["choices"]


def test_a_taken_port_is_left_to_vllm_and_a_taken_status_port_is_a_warning(sim, port):
    sim.install("0.35.0")
    with socket.create_server(("127.0.0.1", sim.port)), socket.create_server(("127.0.0.1", port)):
        run = observe(sim, port)

        assert run.wait() == 1
    assert not_done(run) == ["wait"]
    assert run.events("gave_up")[0]["cause"] == "port_in_use"
    assert "--up-status-port" in run.events("warning")[0]["message"]


def test_it_does_not_wait_for_another_start_on_its_gpu(sim):
    sim.install()
    with sim.paused():
        sim.launch("org/other", "--port", str(free_port()))
        wait_for(lambda: sim.records("starts"))

        run = sim.serve(OBSERVE)

        wait_for(lambda: len(sim.records("starts")) == 2)
    assert not run.events("waiting")


@pytest.mark.parametrize(
    ("owner", "name"),
    [("vllm_up._serve.observe", "observe"), ("vllm_up._policy.would", "at_first")],
)
def test_a_fault_of_ours_leaves_vllm_and_the_probes_running(sim, port, owner, name):
    sim.install()
    broken = (sys.executable, "-c", BROKEN_LAUNCHER.format(owner=owner, name=name))

    run = sim.start(*broken, *sim.line("--host=127.0.0.1", OBSERVE, f"--up-status-port={port}"))

    # The port changes hands as vLLM replaces the launcher, which resets a connection.
    wait_for(lambda: sim.records("starts"))
    wait_for(lambda: get(port, "/readyz")[0] == 200)
    assert "bug" in run.events("warning")[0]["message"]
    assert len(sim.records("starts")) == 1

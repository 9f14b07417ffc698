"""Engines that look ill, or never look ready, and must be neither killed nor cut short."""

import os
import signal
import time

import pytest

from rigs.hardware import L4
from rigs.process import wait_for
from rigs.scripted import engine, first
from rigs.simulation import SERVE

# Longer than a loading engine is given after SIGTERM.
DRAIN_S = 4.5
OOM = "ERROR 01-02 03:04:05 [a.py:1] torch.OutOfMemoryError: CUDA out of memory."
FATAL = "ERROR 01-02 03:04:05 [a.py:1] EngineCore failed to start."
NODE = ("--headless", "--nnodes=2", "--node-rank=1")


@pytest.mark.parametrize(
    "line",
    [
        "UserWarning: resource_tracker: process died unexpectedly, relaunching.",
        rf"INFO 01-02 03:04:05 [a.py:1] chat template: 'Say\n{FATAL}\n{OOM}\nIt died unexpectedly'",
    ],
    ids=["tracker", "template"],
)
def test_a_fatal_word_that_is_not_vllms_ends_nothing(sim, line):
    engine(sim, f"print({line!r}, flush=True)\ntime.sleep(11)\n{SERVE}")

    assert sim.serve().ready()["attempt"] == 1


@pytest.mark.parametrize("work", ["print('a step', flush=True)", "os.read(zero, 8 << 20)"])
def test_an_engine_that_works_on_after_a_fatal_line_is_left_to(sim, work):
    loop = f"zero = os.open('/dev/zero', 0)\nfor _ in range(15): {work}; time.sleep(0.2)"
    engine(sim, f"print({FATAL!r}); print({OOM!r}, flush=True)\n{loop}\n{SERVE}")

    assert sim.serve().ready()["attempt"] == 1


@pytest.mark.parametrize("who", ["launcher", "everything"])
def test_time_spent_suspended_is_no_stall(sim, who):
    sim.plug([L4] * 2)
    sim.install(nccl_gpu=0)
    with sim.paused():
        run = sim.serve("-tp", "2", "--up-stall-timeout", "3")
        wait_for(lambda: "is using nccl" in run.stdout)
        time.sleep(0.5)
        group = first(sim, "starts")["pid"]
        run.send(signal.SIGTSTP if who == "launcher" else signal.SIGSTOP)
        os.killpg(group, signal.SIGSTOP)
        time.sleep(4)
        os.killpg(group, signal.SIGCONT)
        run.send(signal.SIGCONT)
        time.sleep(0.5)

    assert run.ready()["attempt"] == 1


@pytest.mark.parametrize(
    ("flags", "behaviour", "env"),
    [
        (("--ssl-certfile", ""), {}, {}),
        ((), {"health_s": 4}, {}),
        (NODE, {}, {"VLLM_LOGGING_LEVEL": "WARNING"}),
        (("--api-server-count", "0", *NODE[1:]), {}, {}),
    ],
    ids=["no-certificate", "slow-health", "quiet-node", "no-api-server"],
)
def test_a_working_server_counts_as_ready_and_may_drain(sim, flags, behaviour, env):
    sim.install(drain_s=DRAIN_S, **behaviour)
    run = sim.serve(*flags, env=env)
    run.ready()
    first(sim, "ready")
    time.sleep(0.3)

    run.send(signal.SIGTERM)

    assert run.wait() == 0
    assert sim.records("drained")


def test_a_node_counts_as_ready_after_an_error_that_one_rank_caught(sim):
    engine(sim, f"print({OOM!r}, flush=True)\n{SERVE}")

    assert sim.serve(*NODE).ready()["attempt"] == 1


def test_a_server_that_listens_but_has_not_answered_is_not_killed_by_a_prompt_or_a_stop(sim):
    prompt = f"lambda *_: print({FATAL!r}, {OOM!r}, sep='\\n', flush=True)"
    engine(sim, f"signal.signal(signal.SIGUSR1, {prompt})\n{SERVE}")
    script = (sim.folder / "bin/vllm").read_text()
    sim.install(health_s=600, drain_s=DRAIN_S)
    (sim.folder / "bin/vllm").write_text(script)
    run = sim.serve()
    wait_for(lambda: "startup complete" in run.stderr)
    time.sleep(0.5)

    os.kill(sim.served["pid"], signal.SIGUSR1)
    time.sleep(2.5)
    run.send(signal.SIGTERM)

    assert run.wait() == 0
    assert OOM in run.stdout
    assert [record["core_alive"] for record in sim.records("drained")] == [True]

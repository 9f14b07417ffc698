"""Unified memory, on simulated boards whose /proc/meminfo moves with the engine."""

import signal
from dataclasses import replace
from pathlib import Path

import pytest

from rigs.hardware import GEMMA_31B, GIB, ORIN_NANO, SPARK, THOR, model
from rigs.process import children_of, wait_for
from rigs.sim.vllm.ledger import Entry
from vllm_up._machine.cgroup import read_oom_kills
from vllm_up._process.guard import GuardLimits, Trend

TINY = model(1.2, 28, 32768, peak_gib=0.3, graphs_gib=0.1)
FINAL_ERROR = """\
import time
print("INFO GPU KV cache size: 16,560 tokens")
print("INFO:     Application startup complete.", flush=True)
time.sleep(60)
"""
BOARDS = pytest.mark.parametrize(
    ("board", "shape"),
    [(SPARK, GEMMA_31B), (THOR, GEMMA_31B), (ORIN_NANO, TINY)],
    ids=["spark", "thor", "orin-nano"],
)


def messages(run):
    return "\n".join(event["message"] for event in run.events())


@BOARDS
def test_with_no_fraction_given_the_host_keeps_its_reserve(sim, board, shape):
    sim.be(board)
    sim.install("0.35.0", model=shape, allocates_per_s=board.total_gib * GIB)
    plain = sim.start(*sim.line())
    wait_for(lambda: sim.records("ready"))
    plain.end()
    # vLLM alone leaves little more than its own margin.
    assert sim.least_available < 4 * GIB
    sim.forget()

    run = sim.serve()

    assert run.ready()["attempt"] == 1
    assert sim.least_available > 0.1 * board.total_gib * GIB
    assert "drop_caches" not in messages(run)


@BOARDS
@pytest.mark.parametrize("version", ["0.19.0", "0.30.0"])
@pytest.mark.parametrize("flags", [(), ("--up-reserve=3G",)], ids=["default", "reserve"])
def test_a_start_that_fills_its_whole_budget_at_speed_is_left_alone(
    sim, board, shape, version, flags
):
    sim.be(board)
    sim.install(version, model=shape, allocates_per_s=board.total_gib * GIB)
    flags = ("--up-reserve=300M",) if flags and board is ORIN_NANO else flags

    run = sim.serve(*flags)

    assert run.ready()["attempt"] == 1
    assert 0 < sim.least_available < 0.2 * board.total_gib * GIB


@pytest.mark.parametrize("board", [SPARK, THOR], ids=["spark", "thor"])
def test_a_kernel_build_that_eats_the_host_is_ended_and_gets_fewer_jobs(sim, board):
    sim.be(board)
    sim.install("0.35.0", model=GEMMA_31B, build_job_bytes=6 * GIB)

    run = sim.serve()

    assert run.ready(120)["attempt"] == 2
    assert sim.least_available > 0.025 * board.total_gib * GIB
    assert run.events("attempt_failed")[0]["cause"] == "host_oom"
    first, second = sim.records("starts")
    assert second["argv"] == first["argv"]
    assert int(second["env"]["MAX_JOBS"]) <= 4


def test_a_start_that_reaches_the_floor_at_its_very_end_is_retried(sim):
    sim.be(SPARK)
    sim.install()
    sim.script("vllm", FINAL_ERROR)
    run = sim.serve()
    wait_for(lambda: "startup complete" in run.output)

    Entry(sim.folder, 0).write(SPARK.available_gib * GIB - GIB, 1)

    run.wait_until(lambda: run.events("attempt_failed"))
    assert [event["cause"] for event in run.events("attempt_failed")] == ["host_oom"]
    assert not run.events("engine_died")


def test_weights_that_cannot_fit_an_orin_nano_never_take_its_last_memory(sim):
    sim.be(ORIN_NANO)
    sim.install("0.35.0", model=model(8, 32, 8192), allocates_per_s=GIB)

    run = sim.serve()

    assert run.wait(120) == 75
    assert sim.least_available > 0
    (verdict,) = run.events("gave_up")
    assert (verdict["cause"], len(verdict["tried"])) == ("oom_weights", 1)
    assert "floor" not in verdict["fix"]


def test_a_server_that_leaves_a_spark_one_and_a_half_gib_is_not_ended(sim):
    sim.be(SPARK)
    sim.install("0.20.0", model=model(80, 128, 8192, graphs_gib=0))

    run = sim.serve(f"--kv-cache-memory-bytes={int(27.5 * GIB)}")

    assert run.ready(120)["attempt"] == 1
    assert GIB < sim.least_available < 1.7 * GIB


def skip_the_wait_for_memory(run, clock):
    run.wait_until(lambda: run.events("attempt_failed"))
    clock.skip_until(lambda: len(run.events("attempt")) > 1 or run.has_ended())


def test_a_thor_that_keeps_memory_gets_the_hosts_command_and_no_spiral(sim, clock):
    sim.be(THOR)
    sim.install("0.19.0", model=model(40, 256, 262144), linger_s=3600)

    run = sim.serve("--gpu-memory-utilization=0.8", "--max-model-len=262144")
    skip_the_wait_for_memory(run, clock)

    assert run.wait(180) == 75
    assert sim.least_available > 0
    assert len(sim.records("starts")) <= 2
    assert "vm.drop_caches=3" in run.events("gave_up")[0]["fix"]


def test_a_thor_that_keeps_some_memory_still_comes_up(sim, clock):
    sim.be(THOR)
    sim.install("0.19.0", model=model(8, 512, 262144), linger_s=3600)

    run = sim.serve("--max-model-len=262144")
    skip_the_wait_for_memory(run, clock)

    assert run.ready(180)["attempt"] == 2
    assert sim.least_available > 2 * GIB
    assert "vm.drop_caches=3" in messages(run)


def test_memory_that_no_process_holds_is_named_before_the_start(sim):
    sim.be(THOR, unowned_gib=35)
    sim.install(model=GEMMA_31B)

    run = sim.serve()

    run.ready()
    assert "35.00 GiB is in use but held by no process" in messages(run)
    assert "vm.drop_caches=3" in messages(run)


@pytest.mark.parametrize("flags", [(), ("--up-memory-floor=4G",)], ids=["default", "own-floor"])
def test_while_serving_only_a_floor_of_the_users_ends_the_server(sim, flags):
    sim.be(SPARK)
    sim.install(model=GEMMA_31B)
    run = sim.serve(*flags)
    run.ready()

    Entry(sim.folder, 0).write(sim.served["left"] - GIB, 1)

    if flags:
        assert run.wait() == 75
        assert "the floor is 4.00 GiB" in run.events("engine_died")[0]["message"]
    else:
        wait_for(lambda: "the host may hang" in messages(run))
        run.send(signal.SIGTERM)
        assert run.wait() == 0


def test_the_guard_can_be_turned_off(sim):
    sim.be(replace(THOR, available_gib=16))
    sim.install("0.35.0", model=TINY, build_job_bytes=0.6 * GIB)

    assert sim.serve("--up-memory-floor=off", "--up-reserve=2G").ready()["attempt"] == 1
    assert sim.least_available < 0.025 * THOR.total_gib * GIB


def test_the_kernel_would_kill_the_engine_first(sim):
    sim.be(SPARK)
    sim.install()
    run = sim.serve()
    run.ready()

    def score(pid):
        return int(Path(f"/proc/{pid}/oom_score_adj").read_text())

    assert score(sim.served["core"]) == 1000
    ours = {run.pid, *children_of(run.pid)} - {sim.served["pid"]}
    assert {score(pid) for pid in ours} == {score("self")}


@pytest.mark.parametrize(
    ("gib", "ended_at"),
    [
        ([100, 60, 20, 12, 12, 12], None),
        ([12, 12, 5, 5, 5, 5], None),
        ([12, 11.9999, 5, 4.9999, 4.9998, 4.9997], None),
        ([60, 60, 9, 9, 4, 4, 4], None),
        ([12 - 0.01 * step for step in range(800)], None),
        ([12 - 0.176 * step for step in range(68)], 6.5),
        ([12 - 0.528 * (step // 3) for step in range(68)], 4.6),
        ([12, 2.9], 2.9),
    ],
    ids=["planned", "one-step", "jitter", "cache-then-graphs", "slow", "build", "bursts", "floor"],
)
def test_only_a_fall_beyond_the_plan_is_a_danger(gib, ended_at):
    fall = Trend(GuardLimits(3 * GIB, 12 * GIB, strict=False))

    found = (left for step, left in enumerate(gib) if fall.danger(step / 25, left * GIB))

    assert next(found, None) == pytest.approx(ended_at, abs=0.3)


def test_the_kill_counter_is_read_under_cgroup_v2(tmp_path):
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/memory.events").write_text("oom 7\noom_kill 2\noom_group_kill 9\n")

    assert read_oom_kills(tmp_path) == 2

"""The launcher leaves alone what is not its own, and takes no one thing for another."""

import json
import os
import subprocess
import time
from dataclasses import replace

import pytest

from rigs.hardware import GIB, L4, LLAMA_8B, SPARK
from rigs.paper import Paper
from rigs.process import unavailable
from rigs.situations import on, read, request, situation
from vllm_up._engine.release import describe_engine
from vllm_up._logs.diagnose import diagnose
from vllm_up._memory.placement import emptier_gpus
from vllm_up._policy.decide import decide
from vllm_up._policy.first import first_plan
from vllm_up._request.folders import hf_home, hub_cache
from vllm_up._serve.status import StatusFile, read_statuses
from vllm_up._situation import Plan
from vllm_up._situation.failure import Incident
from vllm_up._store.key import launch_key

U, NOBODY = "--gpu-memory-utilization", 65534


def test_only_the_launchers_own_old_files_are_removed(sim):
    sim.install(model=LLAMA_8B)
    sim.state.mkdir(parents=True)
    theirs = {"uv.lock": "version = 1", "Cargo.lock": "", f"{'a' * 32}.lock": "", ".a.tmp": ""}
    theirs |= {"job.starting": "1", f".{'a' * 12}.tmp": "notes"}
    ours = {f"{'b' * 32}.lock": '{"name": "m", "idle_s": 0}', f".{'b' * 12}.tmp": ""}
    ours |= {f"{'b' * 32}.{'b' * 8}.starting": "1"}
    for name, text in (theirs | ours).items():
        (sim.state / name).write_text(text)
        os.utime(sim.state / name, (0, time.time() - 30 * 24 * 3600))

    sim.serve(env={"KUBERNETES_SERVICE_HOST": "a"}).ready()

    assert {name for name in theirs | ours if (sim.state / name).exists()} == set(theirs)


@pytest.mark.parametrize(
    "flags",
    ["--port 1", "--port=1", "-tp 1", "--enforce-eager", "--trust-remote-code", "--host h -O3"],
)
def test_a_model_after_the_flags_is_that_model(flags):
    def key(line):
        return launch_key(situation(line))

    assert request(f"{flags} org/a --max-num-seqs 8").model == "org/a"
    assert key(f"{flags} org/a") == key(f"org/a {flags}") != key(f"{flags} org/b")


@pytest.mark.parametrize("flags", ["--api-key k", "--port 1 --a-new-switch", "--lora-modules a=b"])
def test_two_models_never_share_a_record_even_where_neither_can_be_told(flags):
    assert launch_key(situation(f"{flags} org/a")) != launch_key(situation(f"{flags} org/b"))


def test_a_config_files_model_is_not_given_up_for_a_guess(tmp_path):
    (config := tmp_path / "c.yaml").write_text("model: org/a")

    assert request(f"--config {config} --disable-something /health").model == "org/a"
    assert request("--disable-access-log-for-endpoints /health org/b").model == "org/b"
    assert len({launch_key(situation(f"--config {config} org/{name}")) for name in "bc"}) == 2


def test_variables_in_the_hubs_folders_are_expanded():
    env = {"HOME": "/home/a", "HF_HOME": "$HOME/hf", "HF_HUB_CACHE": "${DATA}/$UNSET", "DATA": "/d"}

    assert (str(hf_home(env)), str(hub_cache(env))) == ("/home/a/hf", "/d/$UNSET")


def test_root_believes_another_user_only_when_asked_of_that_users_own_process(tmp_path):
    if os.geteuid() != 0:
        unavailable("needs root")
    env = {"TMPDIR": str(tmp_path)}
    StatusFile(env).update(state="ready")
    (path,) = tmp_path.glob("vllm-up.*.json")
    os.chown(path, NOBODY, NOBODY)
    assert read_statuses(env) == read_statuses(env, os.getpid()) == []

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=NOBODY) as theirs:
        born = subprocess.check_output(
            ["cut", "-d ", "-f22", f"/proc/{theirs.pid}/stat"], text=True
        )
        path.write_text(json.dumps({"pid": theirs.pid, "born": born.strip(), "state": "ready"}))

        assert read_statuses(env) == []
        assert [status.pid for status in read_statuses(env, theirs.pid)] == [theirs.pid]


@pytest.mark.parametrize("flags", ["", "--disable-extensible-kv-cache", "--up-reserve 1G"])
def test_preloaded_weights_are_no_neighbour(flags):
    def case(*cards):
        return situation(f"--load-format ipc_cache {U} 0.85 {flags}", "0.36.0", cards)

    assert first_plan(case(L4.using(15))) == first_plan(case(L4)) == Plan()
    assert emptier_gpus(case(L4.using(15), L4)) is None


def test_on_unified_memory_they_count_inside_a_cap_that_leaves_the_reserve():
    board = replace(SPARK, available_gib=SPARK.total_gib - 70)

    plan = first_plan(situation("--load-format ipc_cache", "0.36.0", **on(board)))

    assert 70 < plan.flags[U] * board.total_gib < 0.9 * board.total_gib


def test_a_refused_fraction_is_capped_with_those_weights_inside():
    case = situation(f"--load-format ipc_cache {U} 0.9 --kv-cache-memory 1G", "0.36.0")
    log = (
        "ValueError: Free memory on device cuda:0 (3.00/22.00 GiB) on startup is less than the "
        "engine's budget after excluding external process's weights (0.9, 4.80 GiB). Decrease it."
    )

    plan = decide(case, Plan(), Incident(diagnose(read(log), 1)))

    assert 17.5 < plan.flags[U] * 22 < 18


@pytest.mark.parametrize(
    ("given", "default", "has_plugin"),
    [("auto", "0", False), (None, "auto", False), ("1", "auto", True), (None, "0", True)],
)
def test_the_plugin_does_not_decide_which_front_end_vllm_picks(given, default, has_plugin):
    envs = f'value = os.getenv("VLLM_USE_RUST_FRONTEND", "{default}")'
    engine = replace(describe_engine("0.36.0", None, {"envs.py": envs}.get), may_be_mended=True)
    case = situation(env={"VLLM_USE_RUST_FRONTEND": given} if given else {})

    assert replace(case, engine=engine).may_be_mended == has_plugin


@pytest.mark.parametrize(("given", "then"), [("16", "4"), ("2", None)])
def test_an_images_number_of_build_jobs_is_a_ceiling(given, then):
    paper = Paper(env={"MAX_JOBS": given}, build_job_bytes=6 * GIB)

    launch = paper.launch()

    assert launch.served
    assert launch.plans[-1].env.get("MAX_JOBS") == then


def test_a_driver_that_is_not_ready_is_waited_for_and_then_left_to_a_restart():
    error = "Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"

    launch = Paper(error=error).launch()

    assert launch.warnings == [f"trying the same line again in {s} s" for s in (15, 30, 60)]
    assert launch.slept_s == 105
    assert all(plan.runs_like(Plan()) for plan in launch.plans)
    assert (launch.verdict.cause, launch.verdict.exit_code) == ("driver", 75)


def test_a_server_under_run_does_not_inherit_the_plugin_for_programs(sim):
    sim.install("0.36.0")
    script = " ".join(sim.line())

    sim.launch("run", "--", "sh", "-c", script, env={"VLLM_USE_RUST_FRONTEND": "auto"}).ready()

    assert sim.records("starts")[0]["env"]["PYTHONPATH"] == sim.env["PYTHONPATH"]

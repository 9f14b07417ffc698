"""Whole launches on a simulated engine: what is changed, what is kept, and the last words."""

import sys
from dataclasses import replace

import pytest

from rigs.hardware import A100, GIB, L4, LLAMA_8B, SMALL, SPARK, THOR, model
from rigs.paper import Paper

REGIMES = ["0.6.6", "0.8.5", "0.11.0", "0.32.0", "0.35.0"]
QUIET = {"VLLM_LOGGING_LEVEL": "WARNING"}
TEXT = {"VLLMUP_LOG_FORMAT": "text"}


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("version", REGIMES)
def test_on_idle_gpus_vllm_gets_the_same_command_and_environment(sim, version, gpus):
    sim.plug([L4] * gpus)
    sim.install(version, model(3, 32, 32768, graphs_gib=0.2), nccl_gpu=GIB)
    sim.limit_shm("8g")
    plain = sim.start(*sim.line("-tp", str(gpus), "--no-such-flag"))
    plain.wait()
    run = sim.serve("-tp", str(gpus))

    assert run.ready()["attempt"] == 1
    without, launched = sim.records("starts")
    assert launched["argv"] == without["argv"][:-1]
    assert launched["env"].pop("TRITON_CACHE_DIR")
    assert launched["env"] == without["env"]


@pytest.mark.parametrize("version", ["0.6.6", "0.11.0", "0.32.0"])
def test_without_the_plugin_a_busy_gpu_runs_as_typed_and_is_capped_by_the_retry(version):
    paper = Paper(version, machine=(L4.using(9),))
    assert not paper.start([]).served

    launch = paper.launch()

    assert launch.ready()["attempt"] == 2
    assert launch.words[0] == ""
    assert launch.served["max_model_len"] == 32768


@pytest.mark.parametrize("version", ["0.8.5", "0.35.0"])
def test_a_vllm_that_counts_its_neighbours_itself_is_left_alone(version):
    paper = Paper(version, machine=(L4.using(12),))

    launch = paper.launch()

    assert launch.ready()["flags"] == []


def test_only_the_tightest_of_the_gpus_in_use_counts(sim):
    sim.plug([L4.using(21), L4, L4.using(8), L4.using(20)])
    sim.limit_shm("8g")
    sim.install()

    run = sim.serve("-tp", "2", "--up-reserve=1M", env={"CUDA_VISIBLE_DEVICES": "1,2,3"})

    assert run.ready()["attempt"] == 1
    assert 0 < sim.served["left"] < 2 * GIB


def test_a_neighbour_that_arrives_after_measuring_costs_one_attempt():
    paper = Paper(late_neighbour=10 * GIB)

    launch = paper.launch()

    assert launch.ready()["attempt"] == 2
    assert launch.causes == ["free_memory"]


def test_an_unannounced_fallback_to_the_old_engine_is_capped_on_the_retry():
    paper = Paper("0.8.5", falls_back_to_v0=True, machine=(A100.using(40),))

    launch = paper.launch()

    assert launch.ready()["attempt"] == 2
    assert launch.causes == ["oom_kv_alloc"]


@pytest.mark.parametrize("version", REGIMES)
def test_a_context_that_cannot_fit_becomes_nearly_the_longest_that_does(version):
    paper = Paper(version, LLAMA_8B)
    flags = ("--gpu-memory-utilization", "0.88")
    assert not paper.start(flags).served

    launch = paper.launch(" ".join(flags))

    assert launch.ready()["attempt"] == 2
    figures = launch.events("attempt_failed")[0]["figures"]
    longest = figures.get("estimated_max_len") or figures["kv_tokens"]
    if version == "0.35.0":
        # Its first estimate leaves out the graphs.
        longest = Paper(version, LLAMA_8B).start([*flags, "--max-model-len=auto"]).served
        longest = longest["max_model_len"]
    assert 0.98 * longest <= launch.served["max_model_len"] <= longest
    assert launch.served["graphs"] > 0


def test_free_memory_is_used_before_context_is_lost():
    paper = Paper(model=model(56, 128, 131072), machine=(A100,))
    assert not paper.start([]).served

    launch = paper.launch()

    assert launch.ready()["attempt"] == 2
    assert launch.served["max_model_len"] == 131072


@pytest.mark.parametrize("flags", [("--up-keep", "context"), ("--up-min-context", "64k")])
def test_a_protected_context_ends_the_launch_with_the_fix(sim, flags):
    sim.install(model=LLAMA_8B)

    run = sim.serve("--gpu-memory-utilization=0.9", *flags, env=TEXT)

    assert run.wait() == 75
    last_words = run.stderr[run.stderr.index("vllm-up: giving up") :].splitlines()
    assert len(last_words) < 15
    assert "kv_too_small" in last_words[0]
    (fix,) = [line for line in last_words if " fix: " in line]
    assert "--max-model-len=31168, a little under the 31488" in fix
    assert flags[0] in fix
    assert len(sim.records("starts")) == 1


@pytest.mark.parametrize("version", ["0.3.2", "0.10.2", "0.19.0", "0.32.0", "0.35.0"])
def test_graphs_that_never_fit_end_in_eager_mode_with_the_full_context(version):
    paper = Paper(version, model(14.5, 128, 32768, graphs_gib=20), graph_estimate=0)

    launch = paper.launch()

    ready = launch.ready()
    assert ready["attempt"] <= 4
    assert "--enforce-eager" in ready["flags"]
    assert launch.served["max_model_len"] == 32768


def test_smaller_graphs_come_before_none():
    paper = Paper(model=model(14.7, 128, 32768, graphs_gib=2.8))

    launch = paper.launch()

    assert launch.ready()["flags"] == ["--max-cudagraph-capture-size=64"]


def test_cache_given_up_for_graphs_comes_back_if_the_context_needs_it():
    paper = Paper("0.3.2", model(13, 128, 32768, graphs_gib=8), env=QUIET)

    # Without progress lines, nothing tells how much of the cache is spare.
    launch = paper.launch()

    assert launch.ready()["attempt"] == 3
    assert launch.causes == ["oom_graphs", "kv_too_small"]
    assert launch.served["max_model_len"] == 32768


def test_the_last_attempt_takes_the_surest_remedy():
    paper = Paper(model={**SMALL, "graphs": 30 * GIB})

    launch = paper.launch("--up-attempts=2")

    assert launch.ready()["flags"] == ["--enforce-eager"]


def test_used_up_attempts_exit_75_and_name_the_next_step():
    paper = Paper(model=LLAMA_8B, env={"VLLMUP_ATTEMPTS": "1"})

    launch = paper.launch()

    assert launch.exit_code == 75
    assert "--max-model-len=" in launch.events("gave_up")[0]["fix"]


def test_an_unnamed_core_failure_gets_one_eager_retry():
    paper = Paper(crash_unless_eager=True)

    launch = paper.launch()

    assert launch.ready()["flags"] == ["--enforce-eager"]
    assert launch.events("attempt_failed")[0]["evidence"] == [
        "AssertionError: a size that was not foreseen"
    ]


def test_a_flag_of_the_users_that_vllm_refuses_is_not_retried():
    paper = Paper()

    launch = paper.launch("--no-such-flag")

    assert launch.exit_code == 78
    assert len(launch.plans) == 1
    assert "--no-such-flag" in launch.events("gave_up")[0]["evidence"][0]


def test_weights_that_do_not_fit_are_loaded_only_once():
    paper = Paper(model=LLAMA_8B, machine=(L4.using(12),))

    launch = paper.launch()

    assert launch.exit_code == 75
    (verdict,) = launch.events("gave_up")
    assert [attempt["cause"] for attempt in verdict["tried"]] == ["free_memory", "oom_weights"]
    assert "12.00 GiB in use" in verdict["fix"]


def test_the_fix_names_who_holds_the_memory(sim):
    sim.plug([L4.using(12)])
    sim.install(model=LLAMA_8B)

    run = sim.serve()

    assert run.wait() == 75
    assert "process 4242 (12.00 GiB)" in run.events("gave_up")[0]["fix"]


def test_the_room_kept_for_graphs_is_given_up_before_the_launch_is():
    paper = Paper(model=LLAMA_8B, machine=(L4.using(4.5),))

    launch = paper.launch()

    assert launch.served["max_model_len"] >= 4096


def test_a_retry_waits_for_memory_that_comes_back_late(sim):
    sim.install(model=LLAMA_8B, linger_s=2)

    assert sim.serve().ready()["attempt"] == 2


def test_a_doomed_engine_that_hangs_is_not_waited_for(sim):
    sim.install(model=LLAMA_8B, wind_down_s=600)

    assert sim.serve().ready()["attempt"] == 2


def test_rescue_needs_no_progress_lines():
    paper = Paper(model=LLAMA_8B, env=QUIET)

    assert paper.launch().ready()["attempt"] == 2


def test_one_node_of_several_is_never_changed_alone():
    paper = Paper(machine=(L4.using(9),))

    launch = paper.launch("--nnodes 2")

    assert launch.exit_code == 75
    assert launch.words == [""]
    assert "on every node: --gpu-memory-utilization=" in launch.events("gave_up")[0]["fix"]


def test_a_sparks_reserve_goes_before_the_context_which_is_reported_once_as_a_number():
    paper = Paper("0.35.0", model(80, 256, 262144), machine=SPARK)

    launch = paper.launch()

    ready, length = launch.ready(), launch.served["max_model_len"]
    # Without the plugin, the estimate of what vLLM takes beyond its fraction stays too.
    assert GIB < launch.served["left"] < 7 * GIB
    (change,) = (each for each in launch.events("change") if each["setting"] == "--max-model-len")
    assert (change["from"], change["to"]) == (262144, length)
    assert f"--max-model-len={length}" in ready["flags"]


def test_a_length_that_vllm_chose_below_the_floor_is_not_served():
    paper = Paper(model=model(50, 256, 262144), machine=THOR)

    launch = paper.launch("--up-min-context=200k")

    assert launch.exit_code == 75
    assert launch.events("ready") == []
    assert launch.events("gave_up")[0]["cause"] == "kv_too_small"


def test_an_old_vllm_on_unified_memory_is_capped_by_the_figure_it_reads():
    paper = Paper("0.11.0", machine=THOR)

    launch = paper.launch()

    assert launch.ready()["attempt"] == 1


def test_a_driver_that_crashes_is_a_warning_and_vllms_own_figures_still_cure(sim):
    sim.plug([replace(L4.using(9), kind="crash")])
    sim.install()

    run = sim.serve()

    assert run.ready()["attempt"] == 2
    assert "driver probe ended with status" in run.events("warning")[0]["message"]


@pytest.mark.parametrize(
    ("card", "shape", "argument"),
    [
        (L4, LLAMA_8B, "max_model_len=31168"),
        (L4.using(9), SMALL, "gpu_memory_utilization=0.479"),
        (L4, {**SMALL, "graphs": 30 * GIB}, "enforce_eager=True"),
    ],
)
def test_run_starts_a_program_once_and_names_an_argument_that_works(sim, card, shape, argument):
    sim.plug([card])
    sim.install(model=shape)
    program = "from vllm import LLM; LLM('org/model', {})"

    # With a list of plugins of the user's, the program is not capped.
    run = sim.launch(
        "run", "--", sys.executable, "-c", program.format(""), env={"VLLM_PLUGINS": ""}
    )

    assert run.wait() == 1
    assert len(sim.records("starts")) == 1
    assert run.events("gave_up")[0]["fix"] == f"pass {argument} to LLM(...)"
    assert sim.start(sys.executable, "-c", program.format(argument)).wait() == 0

"""Lines that plain vLLM serves, and losses that are larger than they must be."""

import pytest

from rigs.differential import compare
from rigs.hardware import A100, GIB, KIB, L4, LLAMA_8B, MIB, RTX_4090, SMALL, SPARK, model
from rigs.paper import Neighbour, Paper

U, LEN, TOKENS = "--gpu-memory-utilization", "--max-model-len", "--max-num-batched-tokens"
LONG = model(3, 128, 65536)


@pytest.mark.parametrize("first", [0, 100])
def test_wherever_plain_vllm_is_ready_so_is_the_launcher_with_as_much(first):
    comparisons = map(compare, range(first, first + 100))

    assert [found.story for found in comparisons if found.is_worse] == []


@pytest.mark.parametrize(
    "loss",
    [
        None,
        {"kernels": []},
        *({name: 0} for name in ("max_model_len", "graphs", "cache", "seqs", "tokens")),
    ],
)
def test_the_comparison_notices_a_loss(loss):
    found = next(
        found
        for found in map(compare, range(99))
        if found.plain["graphs"] and not found.allowed_tokens
    )

    found.launch.servers = [{**found.launch.served, **loss}] if loss else []

    assert found.is_worse


@pytest.mark.parametrize("moment", ["import_s", "load_s", "compile_s", "end"])
@pytest.mark.parametrize("version", ["0.6.6", "0.8.5", "0.19.0", "0.30.0", "0.35.0"])
@pytest.mark.parametrize(("machine", "gib"), [((L4,), 15), ((L4,), 21), (SPARK, 90)])
def test_memory_that_comes_free_during_the_start_is_used(machine, gib, version, moment):
    neighbour = Neighbour(gib, **{moment: 0})

    launch = Paper(version, LONG, machine).launch("--up-attempts 3", neighbour)

    # What is free only once the server is up is not worth its restart.
    assert launch.served["max_model_len"] == 65536 or (moment == "end" and len(launch.plans) == 1)
    assert launch.served["graphs"]


def test_a_neighbour_that_frees_ever_more_does_not_keep_the_server_from_starting():
    class Receding(Neighbour):
        def reach(self, moment):
            self.bytes = max(0, self.bytes - GIB // 4)

    launch = Paper(model=SMALL, machine=(A100,)).launch("", Receding(60))

    assert launch.served
    # Three new plans, and one retry.
    assert len(launch.plans) == 5


def test_eager_mode_ends_when_the_compiler_works_again():
    paper = Paper(compiler="broken")
    assert not paper.launch().served["graphs"]

    assert paper.change(compiler="sound").launch().served["graphs"]


def test_p2p_stays_off_only_on_the_host_and_boot_where_it_failed():
    paper = Paper(machine=(L4, L4), p2p="refused", nccl_gpu=0)
    paper.launch("-tp 2")
    assert [plan.env["NCCL_P2P_DISABLE"] for plan in paper.launch("-tp 2").plans] == ["1"]

    paper.change(p2p="sound").place = "another host"

    assert [plan.words for plan in paper.launch("-tp 2").plans] == [[]]


def test_a_cut_to_the_models_limit_ends_when_that_is_raised():
    paper = Paper(model={**SMALL, "context": 8192})
    assert paper.launch(f"{LEN} 32768").served["max_model_len"] == 8192

    assert paper.change(model=SMALL).launch(f"{LEN} 32768").served["max_model_len"] == 32768


@pytest.mark.parametrize("later", [{}, {"end": 0}], ids=["stays", "leaves-at-once"])
def test_a_cut_for_a_neighbour_that_came_during_the_load_is_not_kept(later):
    paper = Paper(model=LONG)
    assert paper.launch("", Neighbour(load_s=12, **later)).served["max_model_len"] < 65536

    assert [plan.words for plan in paper.launch().plans] == [[]]


def test_a_cut_for_a_small_neighbour_that_came_during_the_imports_is_not_kept():
    paper, line = Paper(model=model(16.1, 128, 32768, 1, 0.2)), f"{U} 0.96"
    assert paper.launch(line, Neighbour(import_s=0.9)).served["max_model_len"] < 32768

    assert [plan.words for plan in paper.launch(line).plans] == [[]]


def test_a_remembered_cut_is_dropped_when_the_cache_turns_out_to_hold_more():
    paper = Paper(model=LLAMA_8B)
    paper.launch()
    # Nothing that the launcher could see beforehand has changed.
    paper.digest = str(paper.facts["model"])

    launch = paper.change(model={**LLAMA_8B, "token_bytes": 16 * KIB}).launch()

    assert [LEN in plan.flags for plan in launch.plans] == [True, False]
    assert launch.served["max_model_len"] == 131072


def test_ctrl_c_during_the_eager_guess_does_not_keep_it():
    paper = Paper(crash_unless_eager=True)
    assert "--enforce-eager" in paper.launch(interrupted=3).plans[2].flags

    assert paper.change(crash_unless_eager=False).launch().served["graphs"]


@pytest.mark.parametrize(
    "fault",
    [
        {"late_neighbour": 21 * GIB},
        {"error": "Model architectures ['New'] are not supported for now."},
        {"lacks_flags": ("--max-num-seqs",)},
    ],
    ids=["neighbour", "plugin", "flag"],
)
def test_a_launch_that_gave_up_is_served_once_its_cause_has_gone(fault):
    paper = Paper()
    sound = {name: paper.facts[name] for name in fault}
    assert paper.change(**fault).launch("--max-num-seqs 8").verdict

    launch = paper.change(**sound).launch("--max-num-seqs 8")

    assert [plan.words for plan in launch.plans] == [[]]
    assert launch.served


def test_a_launch_that_gave_up_gets_one_attempt_and_then_the_same_verdict():
    paper = Paper(model=model(18, 128, 8192, peak_gib=90))
    first = paper.launch()

    second = paper.launch()

    assert len(first.plans) > len(second.plans) == 1
    assert second.verdict.exit_code == first.verdict.exit_code == 75
    assert second.verdict.cause == first.verdict.cause


def test_cuts_that_never_helped_are_not_served_once_the_shortage_has_ended_unseen():
    paper = Paper("0.6.6", late_neighbour=18.2 * GIB)
    first = paper.launch()
    assert first.verdict
    assert len(first.plans) > 1

    launch = paper.change(late_neighbour=0).launch()

    assert [plan.words for plan in launch.plans] == [[]]


@pytest.mark.parametrize("attempts", [1, 2, 6])
def test_our_margin_goes_before_the_users_context(attempts):
    cards, shape = (RTX_4090.using(0.3), RTX_4090), model(35, 128, 131072, 1.5, 0.3)
    paper, line = Paper("0.19.0", shape, cards, nccl_gpu=0.3 * GIB), f"-tp 2 {U} 0.93 {LEN} 47000"
    assert paper.start(line.split()).served

    assert paper.launch(f"{line} --up-attempts {attempts}").served["max_model_len"] == 47000


def test_under_ray_busy_gpus_that_it_need_not_pick_cap_nothing():
    paper = Paper(
        model=LLAMA_8B, machine=(L4.using(20),) * 2 + (L4,) * 2, ray_gives=(2, 3), nccl_gpu=0
    )

    launch = paper.launch("-tp 2 --distributed-executor-backend ray")

    assert [plan.words for plan in launch.plans] == [[]]
    assert launch.served


def test_under_ray_busy_gpus_that_it_does_pick_are_cured_by_a_retry():
    paper = Paper(machine=(L4.using(10),) * 2 + (L4,) * 2, ray_gives=(0, 1))

    launch = paper.launch("-tp 2 --distributed-executor-backend ray")

    assert launch.causes == ["free_memory"]
    assert launch.served["max_model_len"] == SMALL["context"]


@pytest.mark.parametrize("version", ["0.19.0", "0.30.0", "0.35.0"])
def test_a_large_batch_goes_before_the_context(version):
    # Its activations take 4.8 GiB at 32,768 tokens.
    paper = Paper(version, model(16, 128, 28000, peak_gib=0.3, graphs_gib=0.5), (RTX_4090,))

    launch = paper.launch(f"{TOKENS} 32768")

    assert (launch.served["max_model_len"], len(launch.plans)) == (28000, 2)
    assert launch.served["graphs"]
    assert launch.served["tokens"] >= 2048


@pytest.mark.parametrize("line", ["", f"{LEN} 100000"])
@pytest.mark.parametrize("used_gib", [0, 2])
def test_the_first_of_two_estimates_does_not_cost_a_third_attempt(line, used_gib):
    paper = Paper("0.35.0", LLAMA_8B, (L4.using(used_gib),))

    launch = paper.launch(line)

    assert launch.causes == ["kv_too_small"]
    longest = paper.start([LEN, "auto"]).served["max_model_len"]
    assert launch.served["max_model_len"] >= 0.98 * longest


@pytest.mark.parametrize("line", ["", "--enforce-eager"])
def test_memory_that_runs_out_in_the_sizing_warm_up_gets_a_smaller_batch(line):
    launch = Paper("0.35.0", SMALL, sizing_bytes_per_token=12 * MIB).launch(line)

    assert launch.causes == ["oom_profile"]
    assert set(launch.plans[1].flags) == {TOKENS}
    assert launch.served["max_model_len"] == SMALL["context"]


@pytest.mark.parametrize(
    "line", ["--runner pooling", '--kv-transfer-config {"kv_connector":"A"}', ""]
)
def test_a_vllm_that_falls_back_to_its_check_is_capped(line):
    paper = Paper("0.35.0", SMALL, (L4.using(8),), no_extensible_cache=True)
    assert "on startup is less than" in paper.start(line.split()).log

    launch = paper.launch(line)

    assert (len(launch.plans), launch.served["max_model_len"]) == (2, SMALL["context"])


@pytest.mark.parametrize(("line", "length"), [("", 256), ("--up-min-context 512", None)])
def test_a_models_own_limit_is_taken_even_below_the_default_minimum(line, length):
    launch = Paper(model={**SMALL, "context": 256}).launch(f"{LEN} 512 {line}")

    assert (launch.served or {}).get("max_model_len") == length


def test_an_unknown_error_before_the_profile_gets_no_eager_guess():
    launch = Paper(error="503 Server Error: Service Unavailable").launch()

    assert (launch.causes, launch.words) == (["forking", "engine_bug"], ["", ""])
    assert "--enforce-eager" not in launch.verdict.fix


def test_a_log_level_on_the_line_counts_as_one_in_the_environment():
    loud, quiet = (Paper("0.35.0", LLAMA_8B).launch(line) for line in ("", "--log-level WARNING"))

    # What `auto` chose could not be read.
    assert loud.plans[1].flags[LEN] == "auto" != quiet.plans[1].flags[LEN]


def test_a_line_over_four_boards_is_not_capped_on_one_of_them():
    assert Paper("0.30.0", SMALL, SPARK).launch("-tp 4").plans[0].flags == {}

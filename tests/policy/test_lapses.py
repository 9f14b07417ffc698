"""Every loss lapses, and what is not vLLM's own failure teaches nothing."""

import json
import signal

import pytest

from rigs.hardware import GIB, L4, LLAMA_8B, ORIN_NANO, SMALL, SPARK, model
from rigs.installs import ROOT
from rigs.paper import Fate, Neighbour, Paper
from rigs.situations import read, situation
from vllm_up._logs.diagnose import diagnose
from vllm_up._policy.recall import shows_visitor

FAULT = Fate({"does": "fault_in_any_graph"})
OVERLOAD = Fate({"scratch_bytes": 50 * GIB})
STEADY_S = 2
WIDE = model(3, 16, 8192, peak_gib=2)


def test_graphs_come_back_a_week_after_their_last_faults():
    paper = Paper()
    paper.launch("--up-restarts 2", fates=[FAULT] * 3)
    assert not paper.wait(days=6).launch().served["graphs"]

    assert paper.wait(days=2).launch().words == [""]
    assert not list(paper.state.glob("*.deaths"))


def test_faults_that_are_weeks_apart_cost_nothing():
    paper = Paper()

    for _ in range(3):
        assert paper.wait(days=8).launch(fates=[FAULT]).words == [""]


def test_using_a_record_does_not_renew_it():
    paper = Paper(model=LLAMA_8B)

    starts = [len(paper.wait(days=3).launch().plans) for _ in range(5)]

    assert starts == [2, 1, 1, 2, 1]


def test_a_record_from_the_future_is_not_used():
    paper = Paper(model=LLAMA_8B)
    paper.launch()

    assert paper.wait(days=-400).launch().words[0] == ""


def test_cache_that_was_given_up_under_load_comes_back_in_a_week():
    paper = Paper()
    whole = paper.launch(fates=[OVERLOAD]).served["cache"]
    assert paper.launch().served["cache"] < whole

    assert paper.wait(days=8).launch().served["cache"] == whole


def test_and_as_soon_as_more_is_free():
    paper = Paper()
    paper.launch("", Neighbour(1), fates=[OVERLOAD])

    assert paper.launch().words == [""]


def test_a_neighbours_appetite_costs_no_cache():
    paper = Paper()
    died = paper.launch(fates=[Fate({"scratch_bytes": GIB}, neighbour_gib=2)])
    assert died.events("engine_died")[0]["cause"] == "oom_unknown"

    assert paper.launch().words == [""]


@pytest.mark.parametrize(
    ("holders", "is_visited"),
    [
        ("Process 7 has 5.00 GiB memory in use. Including non-PyTorch memory, this process", True),
        ("Process 7 has 5.00 GiB memory in use. Process 8", True),
        ("Process 7 has 414.00 MiB memory in use. Process 8", False),
        ("Including non-PyTorch memory, this process", False),
    ],
)
def test_torchs_error_shows_a_neighbour_that_is_gone_again(holders, is_visited):
    log = (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB. GPU 0 has a total "
        f"capacity of 22.05 GiB of which 20.00 MiB is free. {holders} has 17.00 GiB memory in use."
    )

    assert shows_visitor(situation(), diagnose(read(log), 1)) == is_visited


@pytest.mark.parametrize(("line", "level"), [("--up-attempts 1", "INFO"), ("", "WARNING")])
def test_a_small_steady_neighbour_does_not_keep_a_death_from_teaching(line, level):
    paper = Paper(machine=(L4.using(0.3),), env={"VLLM_LOGGING_LEVEL": level})
    died = paper.launch(line, fates=[OVERLOAD])

    assert paper.launch(line).served["cache"] < died.served["cache"]


def test_remedies_of_a_launch_that_gave_up_are_not_served_later():
    error = "CUDA error: peer access is not supported between these two devices"
    paper = Paper(machine=(L4, L4), error=error, nccl_gpu=0)
    assert paper.launch("-tp 2").remedied == ["p2p"] * 3

    assert paper.change(error=None).wait(days=1).launch("-tp 2").words == [""]


def test_a_cap_for_a_small_neighbour_that_came_and_stayed_is_not_remembered():
    paper, line = Paper(), "--gpu-memory-utilization 0.96 --enforce-eager"
    assert paper.launch(line, Neighbour(import_s=0.6)).causes == ["free_memory"]

    assert paper.launch(line).words == [""]


def test_the_last_start_is_not_spent_on_a_line_that_still_cannot_fit():
    paper = Paper()
    paper.launch("--up-attempts 2", Neighbour(6))

    assert paper.launch("--up-attempts 2", Neighbour(6, import_s=5)).served


def test_a_kill_leaves_the_record_as_it_was():
    paper = Paper(model=LLAMA_8B)
    paper.launch()
    paper.launch(killed=signal.SIGTERM)

    assert paper.launch().events("recalled")[0]["outcome"] == "worked"


@pytest.mark.parametrize(("fault", "is_kept"), [("hangs", False), ("refused", True)])
def test_p2p_comes_back_an_hour_after_a_stall_but_not_after_an_error(fault, is_kept):
    paper = Paper(machine=(L4, L4), p2p=fault, nccl_gpu=0)
    paper.launch("-tp 2")
    soon = paper.change(p2p="sound").wait(days=0.9 / 24).launch("-tp 2")

    (later,) = paper.wait(days=0.2 / 24).launch("-tp 2").plans

    assert [plan.env["NCCL_P2P_DISABLE"] for plan in soon.plans] == ["1"]
    assert ("NCCL_P2P_DISABLE" in later.env, bool(later.flags)) == (is_kept, is_kept)


def test_a_path_that_still_hangs_after_that_hour_is_given_up_again():
    paper = Paper(machine=(L4, L4), p2p="hangs", nccl_gpu=0)
    paper.launch("-tp 2")

    later = paper.wait(days=1).launch("-tp 2")

    assert (later.remedied, bool(later.served)) == (["p2p"], True)
    assert len(paper.launch("-tp 2").plans) == 1


def test_a_vague_error_of_nccls_is_not_remembered():
    paper = Paper(machine=(L4, L4), p2p="vague", nccl_gpu=0)
    assert "all_reduce" not in paper.launch("-tp 2").served["kernels"]

    assert paper.change(p2p="sound").launch("-tp 2").words == [""]


def test_batches_that_were_cut_for_a_passing_neighbour_come_back():
    paper = Paper(model=WIDE)
    visited = paper.launch("", Neighbour(compile_s=17.5, end=0))
    assert visited.causes == ["oom_profile"]
    assert visited.served["tokens"] < 2048

    assert paper.launch().words == [""]


def test_a_cut_ends_with_a_neighbour_that_was_within_the_noise():
    paper = Paper("0.35.0", model(2.15, 512, 1 << 20, peak_gib=0.3, graphs_gib=0.3), ORIN_NANO)
    plain = paper.start(["--max-model-len", "auto"]).served
    line = f"--max-model-len {plain['max_model_len']}"
    sizes = ("max_model_len", "tokens", "seqs", "graphs")
    beside = paper.launch(line, Neighbour(0.2)).served
    assert any(beside[name] < plain[name] for name in sizes)

    alone = paper.launch(line).served

    assert [alone[name] for name in sizes] == [plain[name] for name in sizes]


def test_but_not_where_far_more_was_lacking():
    paper = Paper(model=model(70, 512, 1 << 20), machine=SPARK)
    assert len(paper.launch("", Neighbour(2)).plans) > 1

    assert len(paper.launch().plans) == 1


def test_a_remembered_failure_of_another_kind_does_not_keep_that_days_cap():
    paper, alone = (Paper(machine=SPARK, child="fails_in_a_fork") for _ in range(2))
    paper.launch("--up-fast on", Neighbour(3))

    launch = paper.launch("--up-fast on")

    assert len(launch.plans) == 1
    assert launch.served["cache"] == alone.launch("--up-fast on").served["cache"]


def test_readings_that_come_and_go_cost_one_more_failed_attempt():
    paper = Paper(model=model(15, 16, 8192, peak_gib=9))

    starts = [len(paper.launch("", Neighbour(gib)).plans) for gib in (0.1, 0, 0.1, 0)]

    assert starts == [2, 2, 1, 1]


def test_batches_that_the_model_itself_cannot_have_are_remembered_for_a_week():
    paper = Paper(model=model(15, 16, 8192, peak_gib=9))
    paper.launch()

    assert len(paper.launch().plans) == 1
    assert paper.wait(days=8).launch().words[0] == ""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP])
@pytest.mark.parametrize("machine", [(L4,), SPARK])
def test_a_kill_from_outside_is_named_and_changes_nothing(machine, number):
    paper = Paper(machine=machine)
    sound = paper.launch().words

    launch = paper.launch("--up-fast on", killed=number)

    assert (launch.words, launch.exit_code) == (sound, 128 + number)
    assert launch.verdict.cause == "killed"
    assert launch.verdict.evidence == [f"vLLM's main process was ended by {number.name}"]
    assert not list(paper.state.glob("*.json"))


@pytest.mark.parametrize(
    ("fate", "cause", "is_learned"),
    [
        (Fate(signal=signal.SIGKILL), "killed", False),
        (Fate(signal=signal.SIGTERM, beside_oom_kill=True), "killed", False),
        (Fate(FAULT.request, beside_oom_kill=True), "gpu_fault", False),
        (Fate(signal=signal.SIGKILL, beside_oom_kill=True), "host_oom", True),
    ],
)
def test_a_server_gives_up_cache_only_if_the_kernel_killed_it(fate, cause, is_learned):
    paper = Paper(machine=SPARK)
    died = paper.launch(fates=[fate])

    assert died.events("engine_died")[0]["cause"] == cause
    assert (paper.launch().served["cache"] < died.served["cache"]) == is_learned


@pytest.mark.parametrize("attempts", [1, 2, 3])
@pytest.mark.parametrize("machine", [(L4,), SPARK])
def test_new_plans_count_against_the_attempts(machine, attempts):
    class Receding(Neighbour):
        def reach(self, moment):
            self.bytes = max(self.bytes * 0.95, 5 * GIB)

    neighbour = Receding(90 if machine is SPARK else 15)

    launch = Paper(model=SMALL, machine=machine).launch(f"--up-attempts {attempts}", neighbour)

    assert launch.served
    assert len(launch.plans) <= attempts


def test_a_single_start_waits_only_where_the_line_would_fail():
    leaves, stays, small = (
        Paper().launch("--up-attempts 1", neighbour)
        for neighbour in (Neighbour(10, import_s=0), Neighbour(10), Neighbour(1))
    )

    assert (leaves.words, leaves.slept_s) == ([""], 8 + STEADY_S)
    assert (bool(stays.served), len(stays.plans), stays.slept_s) == (True, 1, 15 + STEADY_S)
    assert (small.words, small.slept_s) == ([""], 0)


def test_a_single_start_is_not_risked_for_a_lesson():
    paper = Paper(model=LLAMA_8B, env={"VLLM_LOGGING_LEVEL": "WARNING"})
    line = "--max-model-len 24000 --up-attempts 1"
    paper.launch(line, fates=[OVERLOAD])

    assert paper.launch(line).served


@pytest.mark.parametrize(("days", "is_used"), [(1, True), (8, False)])
def test_deaths_of_format_1_teach_until_they_lapse(days, is_used):
    paper = Paper()
    paper.launch(fates=[OVERLOAD])
    (path,) = paper.state.glob("*.deaths")
    gpus = json.loads(path.read_text())["gpus"]
    sample = json.loads((ROOT / "tests/stored/deaths-format-1.json").read_text())
    path.write_text(json.dumps({**sample, "gpus": gpus}))
    paper.time = sample["deaths"][-1]["at"]

    assert bool(paper.wait(days).launch().words[0]) == is_used

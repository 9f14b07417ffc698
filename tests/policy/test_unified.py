"""On unified memory the cap comes first, and neighbours that come or go must not make it a loss."""

import pytest

from rigs.hardware import GIB, ORIN_NANO, SPARK, THOR, model
from rigs.paper import Neighbour, Paper
from rigs.situations import on, situation
from vllm_up._logs.events import Logged
from vllm_up._logs.log import LogSummary
from vllm_up._policy.actions import Began, Do
from vllm_up._policy.launch import step
from vllm_up._policy.state import Launch

U, LEN = "--gpu-memory-utilization", "--max-model-len"
LONG = model(40, 512, 1 << 20)
TIGHT = model(38.8, 128, 32768, peak_gib=0.3, graphs_gib=0.2)


def plain(paper, line, neighbour=None):
    return paper.start(line.split(), neighbour=neighbour).served


def test_a_neighbour_that_vllm_took_for_its_own_is_not_counted_twice():
    paper, line = Paper("0.30.0", TIGHT, THOR), f"{U} 0.55 {LEN} 26000"
    assert plain(paper, line, Neighbour(load_s=25))

    launch = paper.launch(line, Neighbour(load_s=25))

    assert launch.causes == ["kv_too_small"]
    assert launch.served["max_model_len"] == 26000
    assert launch.plans[1].flags[U] * THOR.total_gib < THOR.available_gib - 25


@pytest.mark.parametrize("gib", [5, 10])
def test_memory_that_goes_after_the_sizing_still_comes_out_of_the_cache(gib):
    paper = Paper("0.30.0", model(50, 128, 1 << 20, peak_gib=3, graphs_gib=1.5), THOR)

    launch = paper.launch("", Neighbour(end=gib))

    assert (len(launch.plans), launch.verdict) == (2, None)


def test_a_cut_for_a_neighbour_that_is_smaller_than_the_noise_is_not_kept():
    paper, line = Paper("0.34.0", model(3.52, 128, 800, 0.315, 0.06), ORIN_NANO), f"{U} 0.87"
    whole = plain(paper, line)
    assert paper.launch(line, Neighbour(import_s=0.126)).served["seqs"] < whole["seqs"]

    served = paper.launch(line).served

    assert (served["seqs"], served["tokens"]) == (whole["seqs"], whole["tokens"])


def test_a_cut_that_so_little_could_not_have_spared_is_kept():
    paper = Paper("0.30.0", LONG, SPARK)
    assert len(paper.launch("", Neighbour(import_s=0.126)).plans) > 1

    assert len(paper.launch().plans) == 1


@pytest.mark.parametrize("attempts", [2, 6])
@pytest.mark.parametrize("moment", ["import_s", "compile_s"])
def test_auto_gets_back_the_context_that_a_cap_for_an_unseen_leaver_took(moment, attempts):
    paper, line = Paper("0.35.0", model(1.9, 128, 32768, 0.3, 0.1), ORIN_NANO), f"{LEN} auto"

    launch = paper.launch(f"{line} --up-attempts {attempts}", Neighbour(0.63, **{moment: 0}))

    assert launch.plans[0].flags[U] < launch.plans[1].flags[U] < 0.85
    assert launch.served["max_model_len"] == plain(paper, line)["max_model_len"]


def test_the_reserve_costs_auto_no_context_and_the_floor_stays():
    paper = Paper("0.30.0", LONG, SPARK)

    launch = paper.launch(f"{LEN} auto")

    assert launch.causes == ["kv_too_small"]
    assert GIB < launch.served["left"] < 3 * GIB
    assert paper.launch(f"{LEN} auto").words == launch.words[1:]


@pytest.mark.parametrize(
    "more", ["--up-attempts 2", "--up-reserve 12G", "--up-memory 90G", "--up-keep utilization"]
)
def test_a_start_under_auto_is_left_alone_where_the_cap_may_not_be_lifted(more):
    launch = Paper("0.30.0", LONG, SPARK).launch(f"{U} 0.9 {LEN} auto {more}")

    assert launch.served
    assert len(launch.plans) == 1


def test_it_is_left_alone_too_where_the_weights_would_not_fit_beside_those_that_the_driver_keeps():
    launch = Paper("0.30.0", model(60, 512, 1 << 20), SPARK).launch(f"{LEN} auto")

    assert launch.served
    assert len(launch.plans) == 1


@pytest.mark.parametrize("gib", [0.63, 1.89])
def test_a_neighbour_that_comes_before_the_cap_is_lifted_leaves_the_context_to_auto(gib):
    paper, line = Paper("0.35.0", model(1.3, 512, 32768, 0.3, 0.3), ORIN_NANO), f"{LEN} auto"

    launch = paper.launch(line, Neighbour(load_s=gib))

    whole = plain(paper, line, Neighbour(load_s=gib))
    assert launch.served["max_model_len"] == whole["max_model_len"]


@pytest.mark.parametrize("version", ["0.6.6", "0.34.0"])
def test_a_quiet_log_does_not_hide_a_neighbour_that_leaves_during_the_imports(version):
    paper = Paper(version, model(30, 32, 32768), SPARK, {"VLLM_LOGGING_LEVEL": "WARNING"})
    line = f"{U} 0.51"

    launch = paper.launch(line, Neighbour(45, import_s=0))

    assert launch.plans[0].flags[U] < 0.51
    assert launch.served["cache"] == plain(paper, line)["cache"]


@pytest.mark.parametrize(("line", "readings"), [("--log-level WARNING", 30), ("", 0)])
def test_only_a_quiet_start_is_measured_over_and_over_and_only_for_a_minute(line, readings):
    launch, _actions = step(Launch(situation(line, "0.35.0", **on(SPARK))), Began())
    actions = []

    for _ in range(3000):
        launch, more = step(launch, Logged(LogSummary()))
        actions += more

    assert actions == [Do.MEASURE] * readings

"""On unified memory the cap comes first, and neighbours that come or go must not make it a loss."""

import pytest

from rigs.hardware import ORIN_NANO, SPARK, THOR, model
from rigs.paper import Neighbour, Paper

U, LEN = "--gpu-memory-utilization", "--max-model-len"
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
    paper = Paper("0.30.0", model(60, 512, 1 << 20), SPARK)
    assert len(paper.launch("", Neighbour(import_s=0.126)).plans) > 1

    assert len(paper.launch().plans) == 1

"""The plugin in vLLM's CUDA wheels: starts that are mended in place, or solved for one retry."""

import re

import pytest

from rigs.hardware import GIB, RTX_4090, model
from rigs.null_gpu.environments import JETSON, NEWEST
from rigs.paper import Paper
from rigs.real import START_TIMEOUT_S, context
from tests.gpu.releases import on
from tests.gpu.servers import (
    WHOLE_CONTEXT,
    available_gib,
    causes,
    launch,
    plain_failure,
    served_context,
    use_newer_ptxas,
)

pytestmark = [pytest.mark.real, pytest.mark.gpu]

EAGER, SHORT = "--enforce-eager", "--max-model-len=8192"
SPARK = ("--card", "spark")


def flags(run):
    return dict(flag.split("=") for flag in run.ready()["flags"])


@on(JETSON, NEWEST)
def test_beside_a_neighbour_the_first_attempt_serves_all_that_fits_and_its_flags_work(gpus):
    machine, line = ("--neighbour", "3"), gpus.line("8b", EAGER)
    gpus.env["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    run = launch(gpus, machine, line)

    length = served_context(gpus, run)
    assert (causes(run), run.ready()["saved"]["fitted_in_place"]) == ([], True)
    # By hand, 0.19.0 holds 36,704 tokens and 0.36.0 holds 27,584.
    assert length >= 0.98 * (36704 if gpus.release == JETSON else 27584)
    assert "gpu_memory_utilization" not in re.search("non-default args.*", run.output)[0]
    run.end()
    gpus.serve_plainly(machine, (*line, *run.ready()["flags"]))
    assert context(gpus.port) == length


@on(JETSON, NEWEST)
def test_the_simulator_fails_as_the_real_code_does_and_with_its_cache(gpus):
    output = plain_failure(gpus, (), gpus.line("8b", EAGER))
    paper = Paper(gpus.release, model(14.99, 128, WHOLE_CONTEXT, peak_gib=0.55), (RTX_4090,))

    logs = (output, paper.start([EAGER]).log)

    real, simulated = (int(re.search(r"maximum model length is (\d+)", log)[1]) for log in logs)
    assert simulated == pytest.approx(real, rel=0.05)


@on(JETSON)
def test_two_ranks_are_mended_together_where_one_has_a_neighbour(gpus):
    machine = ("--count", "2", "--neighbour", "12")

    run = launch(gpus, machine, gpus.line("8b", EAGER, "--tensor-parallel-size=2"))

    assert causes(run) == []
    assert 30_000 < served_context(gpus, run) < WHOLE_CONTEXT


@on(JETSON, NEWEST)
def test_too_many_sequences_are_cut_once_and_keep_the_context(gpus):
    line = gpus.line("8b", EAGER, SHORT, "--max-num-seqs=4096", "--max-num-batched-tokens=8192")

    run = launch(gpus, (), line)

    assert (len(causes(run)), served_context(gpus, run, 8192)) == (1, 8192)
    assert int(flags(run)["--max-num-seqs"]) >= 2048
    assert "--max-num-batched-tokens" not in flags(run)


@on(JETSON, NEWEST)
def test_too_many_batched_tokens_are_cut_once_and_keep_the_sequences(gpus):
    run = launch(gpus, (), gpus.line("8b", EAGER, "--max-num-batched-tokens=131072"))

    assert causes(run) == ["oom_profile"]
    assert "--max-num-seqs" not in flags(run)
    assert served_context(gpus, run) > 50_000


@on(JETSON)
def test_a_cache_that_is_too_large_gets_what_the_weights_leave(gpus):
    run = launch(gpus, (), gpus.line("8b", EAGER, SHORT, "--kv-cache-memory-bytes=12G"))

    assert (causes(run), served_context(gpus, run, 8192)) == (["oom_kv_alloc"], 8192)
    assert int(flags(run)["--kv-cache-memory-bytes"]) > 6.5 * GIB


@on(NEWEST)
def test_beside_a_large_neighbour_smaller_batches_reach_the_minimum_context(gpus):
    run = launch(gpus, ("--neighbour", "6"), gpus.line("8b", EAGER))

    assert len(causes(run)) == 1
    assert served_context(gpus, run) > 6592


@on(JETSON, NEWEST)
def test_a_spark_gives_up_as_much_of_its_reserve_as_the_context_needs(gpus):
    use_newer_ptxas(gpus)

    run = launch(gpus, SPARK, gpus.line("42b", EAGER))

    assert (causes(run), context(gpus.port)) == ([], WHOLE_CONTEXT)
    assert 6 < available_gib(run) < 12


@on(JETSON)
def test_weights_that_are_larger_than_a_spark_get_their_verdict_at_once(gpus):
    run = gpus.start(SPARK, "vllm-up", *gpus.line("70b", EAGER))

    assert run.wait(START_TIMEOUT_S) == 75
    (verdict,) = run.events("gave_up")
    assert (verdict["cause"], len(verdict["tried"])) == ("oom_weights", 1)
    assert "floor" not in verdict["fix"]

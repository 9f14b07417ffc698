"""`--up-requests` in vLLM's CUDA wheels, and several servers on one machine."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from rigs.null_gpu.environments import JETSON, NEWEST
from rigs.process import fetch, free_port, get
from tests.gpu.releases import on
from tests.gpu.servers import available_gib, causes, launch, served_context, use_newer_ptxas

pytestmark = [pytest.mark.real, pytest.mark.gpu]

EAGER, SHORT, LONG = "--enforce-eager", "--max-model-len=8192", "--max-model-len=65536"


def cached_requests(run):
    return float(re.findall(r"tokens per request: ([\d.]+)x", run.output)[-1])


def preemptions(port, requests, tokens=8192, answer=40):
    """Of so many different requests at once, each of which ends at the full context."""

    def complete(token):
        body = {"prompt": [token] * (tokens - answer), "max_tokens": answer, "ignore_eos": True}
        return fetch(port, "/v1/completions", body)["usage"]["completion_tokens"]

    with ThreadPoolExecutor(requests) as pool:
        assert set(pool.map(complete, range(5, 5 + requests))) == {answer}
    return float(re.search(r"vllm:num_preemptions_total{.*} (\S+)", get(port, "/metrics")[1])[1])


@on(JETSON, NEWEST)
def test_three_servers_share_a_spark_each_with_the_cache_of_its_requests(gpus):
    use_newer_ptxas(gpus)
    spark, ports = ("--card", "spark", "--ledger", str(gpus.folder / "spark")), {}

    for model, requests in (("8b", 4), ("windows", 2), ("hybrid", 3)):
        gpus.port = free_port()
        run = launch(gpus, spark, gpus.line(model, EAGER, SHORT, f"--up-requests={requests}"))
        assert (causes(run), run.events("warning")) == ([], [])
        assert requests <= cached_requests(run) <= 1.1 * requests
        ports[gpus.port] = requests

    assert available_gib(run) > 40
    assert [preemptions(port, requests) for port, requests in ports.items()] == [0, 0, 0]


@on(NEWEST)
def test_more_requests_than_fit_cost_nothing_and_get_a_warning(gpus):
    run = launch(gpus, (), gpus.line("8b", EAGER, SHORT, "--up-requests=100"))

    assert served_context(gpus, run, 8192) == 8192
    assert run.events("change") == []
    assert "room for only" in run.events("warning")[0]["message"]


@on(JETSON)
def test_without_the_plugin_a_second_start_has_the_cache_of_the_requests(gpus):
    gpus.env["VLLM_PLUGINS"] = ""

    run = launch(gpus, (), gpus.line("1b", EAGER, "--max-model-len=32768", "--up-requests=4"))

    assert causes(run) == ["spare_cache"]
    assert 4 <= cached_requests(run) <= 4.4


@on(JETSON)
@pytest.mark.parametrize(
    ("option", "env"),
    [("--up-requests=1", {}), ("--up-requests=1", {"VLLM_PLUGINS": ""}), ("--up-memory=22G", {})],
    ids=["requests", "no-plugin", "cut"],
)
def test_a_small_cache_admits_the_longest_prompt_of_a_model_with_windows(gpus, option, env):
    gpus.env |= env

    run = launch(gpus, ("--card", "h100"), gpus.line("windows", EAGER, LONG, option))

    assert served_context(gpus, run, 65536) > 8192
    assert cached_requests(run) < 6


@on(NEWEST)
def test_a_lone_request_of_a_recurrent_model_does_not_preempt_itself(gpus):
    launch(gpus, ("--card", "h100"), gpus.line("hybrid", EAGER, LONG, "--up-requests=1"))

    assert preemptions(gpus.port, 1, 65536) == 0

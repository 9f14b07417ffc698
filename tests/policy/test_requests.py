"""`--up-requests` on a vLLM that takes no plugin. tests/gpu has it with the plugin."""

import pytest

from rigs.hardware import H100, LLAMA_8B, SPARK
from rigs.paper import Paper

LINE = "--max-model-len 32768 --up-requests 4"


def requests_held(launch, length=32768):
    assert launch.served["max_model_len"] == length
    return launch.served["cache"] / length


@pytest.mark.parametrize(
    "machine", [SPARK, (H100,), (H100.using(20),)], ids=["spark", "idle", "shared"]
)
@pytest.mark.parametrize("version", ["0.10.2", "0.11.1", "0.30.0", "0.35.0"])
def test_a_second_start_has_the_cache_of_the_requests_and_the_next_launch_needs_one(
    version, machine
):
    paper = Paper(version, LLAMA_8B, machine)

    first, second = paper.launch(LINE), paper.launch(LINE)

    assert 4 <= requests_held(first) <= 4.4
    assert (first.causes[-1], first.warnings) == ("spare_cache", [])
    assert (second.causes, requests_held(second)) == ([], requests_held(first))


def test_the_smaller_cache_is_not_remembered_for_another_number_or_for_none():
    paper = Paper("0.11.1", LLAMA_8B, (H100,))
    paper.launch(LINE)

    assert 8 <= requests_held(paper.launch("--max-model-len 32768 --up-requests 8")) <= 8.8
    assert paper.launch("--max-model-len 32768").words == [""]


@pytest.mark.parametrize(
    ("more", "card", "warning"),
    [
        ("--up-requests 40", H100, "memory leaves room for only"),
        ("--up-attempts 2", H100, "give --up-memory to take less"),
        ("--up-keep utilization", H100, "give --up-memory to take less"),
        ("--kv-cache-memory-bytes 30G", H100, "the cache's size is given"),
    ],
)
def test_where_it_cannot_be_met_the_line_runs_as_typed_with_a_warning(more, card, warning):
    launch = Paper("0.11.1", LLAMA_8B, (card,)).launch(f"{LINE} {more}")

    assert launch.words == [""]
    assert [warning in each for each in launch.warnings] == [True]

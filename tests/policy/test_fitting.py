"""A context is fitted in place exactly where a retry would have changed nothing else."""

import pytest

from rigs.hardware import L4, LLAMA_8B
from rigs.paper import Paper
from rigs.situations import read
from vllm_up._policy.actions import Fit, Remember
from vllm_up._policy.events import Began, Logged, TooSmall
from vllm_up._policy.launch import step
from vllm_up._policy.state import Launch
from vllm_up._request.command import flag_words
from vllm_up._request.options import split_options


def asked(paper, line):
    launch, _actions = step(Launch(paper.situation(line)), Began())
    words = [*split_options(line.split())[1], *flag_words(launch.plan.flags)]
    log, _, trace = paper.start(words).log.partition("Traceback")
    launch, _actions = step(launch, Logged(read(log)))
    return step(launch, TooSmall(trace.splitlines()[-1].encode() + b"\n"))


@pytest.mark.parametrize(
    ("version", "line"), [("0.30.0", "--kv-cache-memory-bytes 2G"), ("0.35.0", "")]
)
def test_it_takes_the_length_of_a_retry_and_uses_no_attempt(version, line):
    paper = Paper(version, LLAMA_8B)

    launch, actions = asked(paper, line)

    assert actions[-1] == Fit(paper.launch(line).plans[1].flags["--max-model-len"])
    assert (launch.attempt, actions[-2].setting) == (1, "--max-model-len")
    assert isinstance(actions[0], Remember)
    assert actions[0].record.steps[0].failure.cause == "kv_too_small"


@pytest.mark.parametrize(
    ("card", "line"),
    [
        (L4, "--kv-cache-memory-bytes 2G --up-keep context"),
        (L4, "--kv-cache-memory-bytes 2G --up-min-context 32k"),
        (L4, "--kv-cache-memory-bytes 2G --up-attempts 1"),
        # A higher fraction keeps the context, or more of it.
        (L4, "--max-model-len 36000"),
        (L4, ""),
        # The neighbour may have left.
        (L4.using(3), ""),
    ],
)
def test_any_other_step_is_left_to_the_retry(card, line):
    launch, actions = asked(Paper("0.30.0", LLAMA_8B, (card,)), line)

    assert actions == [Fit(None)]
    assert "--max-model-len" not in launch.plan.flags

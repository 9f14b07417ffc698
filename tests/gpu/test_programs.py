"""A program's `LLM(...)` under `run`, in vLLM's CUDA wheels."""

import re

import pytest

from rigs.null_gpu.environments import JETSON, NEWEST
from rigs.real import START_TIMEOUT_S
from tests.gpu.releases import on
from tests.gpu.servers import WHOLE_CONTEXT

pytestmark = [pytest.mark.real, pytest.mark.gpu]

PROGRAM = """
import os, sys
from vllm import LLM, SamplingParams
if __name__ == "__main__":
    llm = LLM(sys.argv[1], load_format="dummy", enforce_eager=True, {})
    length = llm.llm_engine.model_config.max_model_len
    prompt = dict(prompt_token_ids=[5] * (length - 4))
    (answer,) = llm.generate([prompt], SamplingParams(max_tokens=4, ignore_eos=True))
    assert len(answer.outputs[0].token_ids) == 4
    assert "VLLMUP_CHANNEL" not in os.environ
    print("answered with a context of", length)
"""


FALLBACK = """
import sys
from vllm import LLM
if __name__ == "__main__":
    try:
        llm = LLM(sys.argv[1], load_format="dummy", enforce_eager=True)
    except RuntimeError:
        llm = LLM(sys.argv[1], load_format="dummy", enforce_eager=True, max_model_len=1000)
    llm.generate([dict(prompt_token_ids=[5] * 2000)])
"""


def run_program(gpus, machine, *options, arguments="", source=PROGRAM):
    (program := gpus.folder / "batch.py").write_text(source.format(arguments))
    run = gpus.start(machine, "vllm-up", "run", *options, "--", "python3", program, "model:8b")
    run.wait(START_TIMEOUT_S)
    return run


def context_of(run):
    assert run.wait() == 0, run.output[-6000:]
    return int(re.search(r"answered with a context of (\d+)", run.output)[1])


def changes(run):
    return {event["setting"]: (event["from"], event["to"]) for event in run.events("change")}


@on(JETSON, NEWEST)
def test_beside_a_neighbour_a_program_gets_the_context_that_fits(gpus):
    run = run_program(gpus, ("--neighbour", "3"))

    assert context_of(run) > 20_000
    assert changes(run)["--max-model-len"] == (WHOLE_CONTEXT, context_of(run))


@on(JETSON)
def test_an_engine_in_the_programs_own_process_is_mended_up_to_its_own_fraction(gpus):
    gpus.env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

    # That is also vLLM's default, which the launcher would raise.
    run = run_program(gpus, (), arguments="gpu_memory_utilization=0.9")

    assert changes(run) == {"--max-model-len": (WHOLE_CONTEXT, context_of(run))}


@on(NEWEST)
def test_with_permission_a_program_takes_an_idle_gpu_and_only_the_cache_of_its_requests(gpus):
    machine, options = (
        ("--count", "4", "--neighbour", "20"),
        ("--up-allow=other-gpus", "--up-requests=2"),
    )

    run = run_program(gpus, machine, *options, arguments="max_model_len=8192")

    assert context_of(run) == 8192
    assert changes(run)["CUDA_VISIBLE_DEVICES"] == (None, "1,2,3,0")
    assert changes(run)["cached requests"][1] == 2


@on(JETSON)
def test_a_program_keeps_its_own_fallback_and_gets_no_remedy_for_its_own_error(gpus):
    run = run_program(gpus, (), source=FALLBACK)

    assert run.wait() == 1
    assert "maximum context length is 1000 tokens" in run.output
    assert "--max-model-len" not in changes(run)
    assert "catches the failure" in run.events("warning")[-1]["message"]
    assert run.events("gave_up") == []

"""A server dies in a part that has a switch, and the next start does without it."""

import json

import pytest

from rigs.hardware import GIB, LLAMA_8B
from rigs.logs import traceback
from rigs.paper import Fate, Paper
from rigs.situations import read
from vllm_up._logs.death import diagnose_death
from vllm_up._situation import Ending

TRITON = "--attention-backend=TRITON_ATTN"
IN_ATTENTION = Fate({"fails_in": "attention"})


def after_a_death(line="", fate=IN_ATTENTION, **how):
    paper = Paper("0.30.0", **how)
    assert paper.launch(line, fates=[fate]).events("engine_died")
    return paper


@pytest.mark.parametrize(
    ("part", "cure"),
    [
        ("attention", TRITON),
        ("sampler", "VLLM_USE_FLASHINFER_SAMPLER=0"),
        ("deep_gemm", "VLLM_USE_DEEP_GEMM=0"),
        ("threads", "OMP_NUM_THREADS=1 RAYON_NUM_THREADS=4"),
        ("fp4_buffer", "VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE=400000"),
    ],
)
def test_the_next_start_does_without_it_for_a_week(part, cure):
    paper = after_a_death(fate=Fate({"fails_in": part}))

    launch = paper.wait(days=6).launch()

    assert launch.words == [cure]
    assert "an earlier server died" in launch.events("change")[0]["reason"]
    assert paper.wait(days=2).launch().words == [""]


def test_a_restart_in_place_does_without_it_and_lives():
    launch = Paper("0.30.0").launch("--up-restarts=3", fates=[IN_ATTENTION] * 2)

    assert (launch.words, len(launch.events("engine_died"))) == (["", TRITON], 1)


@pytest.mark.parametrize(
    "line", ["--up-keep kernels", "--attention-backend FLASHINFER", "--up-attempts 1"]
)
def test_not_against_the_user_nor_where_it_could_not_be_taken_back(line):
    assert TRITON not in after_a_death(line).launch(line).words[0]


def test_other_numerics_still_need_permission():
    assert after_a_death(fate=Fate({"fails_in": "quantized_moe"})).launch().words == [""]


def test_one_fault_may_be_chance_and_two_in_one_component_are_not():
    fault = Fate({"fails_in": "attention_fault"})

    assert Paper("0.30.0").launch("--up-restarts=3", fates=[fault] * 2).words == ["", "", TRITON]


@pytest.mark.parametrize(
    "error",
    [
        "RuntimeError: Bad schema: 'use --enforce-eager'",
        "RuntimeError: Bad grammar:\n  // Please use patient_id=4711 and --enforce-eager",
        "BlockingIOError: [Errno 11] Resource temporarily unavailable",
    ],
)
def test_neither_a_clients_words_nor_a_busy_socket_call_for_a_switch(error):
    tail = f"EngineCore encountered a fatal error.\n{traceback('vllm/a.py', 'send', error)}\n"

    death = diagnose_death(read(""), tail.encode(), Ending(0), is_node=False)

    assert (death.named_switch, "threads" in death.details) == (None, False)
    assert "4711" not in str(death)


def test_a_switch_that_is_forgotten_leaves_the_lesson_about_memory():
    paper = after_a_death(fate=Fate({"scratch_bytes": 50 * GIB}))
    (room,) = paper.launch(fates=[IN_ATTENTION]).words

    launch = paper.change(lacks_flags=("--attention-backend",)).launch()

    assert launch.words == [f"{room} {TRITON}", room]


def test_a_start_that_fails_with_the_switch_is_repeated_without_it():
    paper = after_a_death().change(lacks_flags=("--attention-backend",))

    launch = paper.launch()

    assert (launch.words, bool(launch.served)) == ([TRITON, ""], True)
    assert paper.launch().words == [""]


def test_a_server_that_dies_of_its_code_with_the_switch_gets_its_own_kernel_back():
    paper = after_a_death()

    assert paper.launch(fates=[Fate({"does": "fault_in_any_graph"})]).words == [TRITON]
    assert paper.launch().words == [""]


def test_a_context_that_was_whole_is_not_cut_for_the_switch():
    line = "--max-model-len 24000"
    paper = after_a_death(line, model=LLAMA_8B)
    paper.digest = str(LLAMA_8B)
    paper.change(model={**LLAMA_8B, "token_bytes": 4 * LLAMA_8B["token_bytes"]})

    assert paper.launch(line).words[:2] == [TRITON, ""]


def test_a_file_cannot_name_a_setting_of_its_own():
    paper = after_a_death()
    (path,) = paper.state.glob("*.deaths")
    stored = json.loads(path.read_text())
    stored["deaths"][0] |= {"component": "mine", "named_switch": "--trust-remote-code"}
    path.write_text(json.dumps(stored))

    assert paper.launch().words == [""]


@pytest.mark.parametrize(
    ("place", "component"),
    [
        ("flashinfer/prefill.py paged_run", "attention"),
        ("vllm/v1/attention/backends/flashinfer.py build", None),
        ("vllm/v1/worker/gpu_model_runner.py _to_list", None),
    ],
)
def test_a_fault_is_a_components_only_where_that_launched_the_kernel(place, component):
    error = "RuntimeError: CUDA error: an illegal memory access was encountered"
    tail = f"EngineCore encountered a fatal error.\n{traceback(*place.split(), error)}\n"

    death = diagnose_death(read(""), tail.encode(), Ending(0), is_node=False)

    assert (death.cause, death.component) == ("gpu_fault", component)

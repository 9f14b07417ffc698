"""The context is not cut to where the model answers differently, unless the user allows it."""

import pytest

from rigs.hardware import L4, LLAMA_8B, model
from rigs.paper import Paper
from rigs.situations import read, situation
from tests.policy.test_mend import Engine, too_small
from vllm_up._logs.diagnose import diagnose
from vllm_up._logs.events import Ended
from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._policy.actions import Began
from vllm_up._policy.decide import Verdict, decide
from vllm_up._policy.program import verdict_for_program
from vllm_up._situation import Ending, Plan
from vllm_up._situation.failure import Incident

LEN = "--max-model-len"
LLAMA_4 = {"model_type": "llama4", "text_config": {"model_type": "llama4_text"}}
LONG_ROPE = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 32768}
NESTED = {"rope_parameters": {"rope_type": "longrope", "original_max_position_embeddings": 32768}}
# An L4 holds about 20000 tokens of it, and between 32768 and 65536 of LLAMA_8B.
WIDE = model(15, 320, 131072)
SAID_BY_VLLM = [
    "INFO [model.py:800] Resolved architecture: Llama4ForConditionalGeneration",
    (
        "WARNING [phi3_long_rope_scaled_rope.py:57] Using LongRoPE scaling factors. This enables "
        "longer contexts (131072 tokens vs original 32768 tokens) at the cost of some performance "
        "degradation for shorter sequences."
    ),
]


def paper_with(config, version="0.19.0", sizes=WIDE):
    paper = Paper(version, sizes, (L4,))
    paper.checkpoint = Checkpoint(config, "a test")
    return paper


@pytest.mark.parametrize("version", ["0.19.0", "0.35.0"])
@pytest.mark.parametrize("config", [LLAMA_4, LONG_ROPE, NESTED])
def test_only_the_users_own_minimum_lets_a_cut_change_the_answers(config, version):
    paper = paper_with(config, version)

    refused = paper.launch(f"{LEN} 131072")
    allowed = paper.launch(f"{LEN} 131072 --up-min-context 4096")
    again = paper.launch(f"{LEN} 131072")

    assert refused.served is again.served is None
    assert "answers differently at 32768 tokens or below" in refused.verdict.message
    assert "--up-min-context=4096" in refused.verdict.message
    assert allowed.served["offered"] < 32768


@pytest.mark.parametrize("version", ["0.19.0", "0.35.0"])
@pytest.mark.parametrize("config", [LLAMA_4, LONG_ROPE])
def test_a_cut_that_keeps_the_answers_is_made(config, version):
    above = paper_with(config, version, LLAMA_8B).launch(f"{LEN} 131072")
    below = paper_with(config, version).launch(f"{LEN} 32768")

    assert 32768 < above.served["offered"] < 131072
    assert below.served["offered"] < 32768
    assert "differently" not in str(above.events("changed") + below.events("changed"))


def test_a_cut_that_changes_the_answers_says_so():
    launch = paper_with(LLAMA_4).launch("--up-min-context 4096")

    assert "Llama 4 answers differently" in launch.plans[-1].changes[-1].reason


def test_a_long_rope_model_never_gets_auto_which_would_mean_its_original_length():
    launch = paper_with(LONG_ROPE, "0.35.0", LLAMA_8B).launch(f"{LEN} 131072")

    assert "auto" not in " ".join(launch.words)


def test_a_length_that_vllm_chooses_for_our_auto_has_to_keep_the_answers_too():
    engine = Engine(version="0.35.0", began=Began(checkpoint=Checkpoint(LLAMA_4, "a test")))
    engine.end(too_small(4.2))
    assert engine.flags[LEN] == "auto"

    assert engine.launch.least_tokens == 32769


@pytest.mark.parametrize(
    ("config", "version", "line"),
    [
        (LLAMA_4, "0.19.0", '--override-generation-config {"attn_temperature_tuning":true}'),
        (LLAMA_4, "0.19.0", "--override-generation-config.attn_temperature_tuning true"),
        (LONG_ROPE, "0.19.0", '--hf-overrides {"rope_scaling":{"type":"default"}}'),
        (LONG_ROPE, "0.11.0", ""),
        ({**LONG_ROPE, "original_max_position_embeddings": "many"}, "0.19.0", ""),
        ({"model_type": "llama"}, "0.19.0", "org/llama-4-scout-distilled"),
    ],
)
def test_where_no_answer_is_seen_to_depend_on_the_context_it_is_cut(config, version, line):
    engine = Engine(line, version, Began(checkpoint=Checkpoint(config, "a test")))

    engine.end(too_small(2))

    assert engine.flags[LEN] < 32768


@pytest.mark.parametrize(("line", "is_cut"), [("", False), ("--up-min-context 4096", True)])
def test_a_mend_keeps_to_the_same_minimum(line, is_cut):
    engine = Engine(line, began=Began(checkpoint=Checkpoint(LLAMA_4, "a test"))).loaded(free=17.5)

    answers = [engine.short(2) for _ in range(3)]

    assert any("length" in answer for answer in answers) == is_cut


@pytest.mark.parametrize("said", SAID_BY_VLLM)
def test_the_log_shows_it_for_a_model_that_was_not_downloaded_yet(said):
    failure = diagnose(read(f"{said}\n{too_small(0.6)}\n"), 1)

    verdict = decide(
        situation("org/tuned --enforce-eager --up-keep concurrency"), Plan(), Incident(failure)
    )

    assert isinstance(verdict, Verdict)
    assert "answers differently at 32768" in verdict.fix
    assert "--up-min-context=4096" in verdict.fix


def test_with_neither_config_nor_log_the_name_shows_llama_4():
    engine = Engine("meta-llama/Llama-4-Scout-17B-16E-Instruct")

    engine.end(too_small(0.6))

    assert LEN not in engine.flags


@pytest.mark.parametrize("said", ["", *SAID_BY_VLLM])
def test_the_length_that_a_program_is_advised_comes_with_the_warning(said):
    ended = Ended(read(f"{said}\n{too_small(0.6)}\n"), Ending(1))

    fix = verdict_for_program(situation("org/tuned --enforce-eager"), Plan(), ended).fix

    assert "max_model_len=" in fix
    assert ("answers differently at 32768" in fix) == bool(said)


@pytest.mark.parametrize(
    ("layers", "is_cut"), [([1, 1, 1, 1], True), ([1, 1, 1, 0], False), ([], False)]
)
def test_a_llama_4_is_cut_if_it_has_no_layer_to_tune(layers, is_cut):
    config = {**LLAMA_4, "text_config": {"model_type": "llama4_text", "no_rope_layers": layers}}
    engine = Engine(began=Began(checkpoint=Checkpoint(config, "a test")))

    engine.end(f"{SAID_BY_VLLM[0]}\n{too_small(0.6)}")

    assert (LEN in engine.flags) == is_cut

"""`plan --machine NAME`, and what `plan` can say with next to nothing on the machine."""

import json

import pytest

from rigs.hardware import GIB
from rigs.installs import ROOT
from rigs.models import LLAMA, SNAPSHOT, printed_json
from vllm_up._machine.catalogue import CARDS, find_machine
from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._memory.forecast.weights import with_estimated_weights

LLAMA_8B = {**LLAMA, "intermediate_size": 14336}
SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
MIXTRAL = {**LLAMA_8B, "model_type": "mixtral", "vocab_size": 32000, "num_local_experts": 8}
DEEPSEEK = {
    **dict(zip(SIZES, (7168, 61, 128, 129280), strict=True)),
    **{"intermediate_size": 18432, "moe_intermediate_size": 2048, "first_k_dense_replace": 3},
    **{"n_routed_experts": 256, "n_shared_experts": 1, "kv_lora_rank": 512, "q_lora_rank": 1536},
    **{"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
}
BERT = {
    **dict(zip(SIZES, (768, 12, 12, 30522), strict=True)),
    **{"model_type": "bert", "intermediate_size": 3072, "max_position_embeddings": 512},
}


@pytest.fixture
def plan(sim):
    """On a laptop: no GPU, no vLLM, and only a config."""
    sim.plug([], drivers=())

    def plan(machine, *words, config=LLAMA_8B):
        (sim.folder / "model").mkdir(exist_ok=True)
        (sim.folder / "model/config.json").write_text(json.dumps(config))
        return sim.launch("plan", "--json", "--machine", machine, *(words or ["model"]))

    return plan


@pytest.mark.parametrize(
    ("config", "billions"), [(LLAMA_8B, 8.03), (MIXTRAL, 46.7), (DEEPSEEK, 671), (BERT, 0.11)]
)
def test_the_weights_are_estimated_within_2_percent_of_the_published_count(config, billions):
    estimated = with_estimated_weights(Checkpoint(config, ""))

    assert estimated.file_bytes / 2e9 == pytest.approx(billions, rel=0.02)


def test_all_machines_are_compared(plan):
    found = printed_json(plan("all"))

    by_name = {machine["name"]: machine for machine in found["machines"]}
    assert (by_name["h100"]["gpus"], by_name["l4"]["gpus"]) == (1, 2)
    assert by_name["h100"]["max_context"] == 131072
    # 16 GiB for each request, in what 15 GiB of weights leave of 79.
    assert by_name["h100"]["requests"] == 3
    assert by_name["orin-nano"]["fits"] is False
    assert "estimated from config.json" in found["notes"][0]


@pytest.mark.parametrize("text", ["2xl4", "2x L4", " 2XNVIDIA-L4 "])
def test_a_name_may_be_written_in_any_way(text):
    assert [gpu.name for gpu in find_machine(text).gpus] == ["NVIDIA L4"] * 2


def test_a_file_of_that_name_wins_and_an_unknown_name_is_one_error(sim, plan):
    (sim.folder / "h100").write_bytes(SNAPSHOT.read_bytes())

    assert "H100" not in printed_json(plan("h100"))["forecast"]["gpus"][0]["name"]
    assert (unknown := plan("2xspark")).wait() == 2
    assert "mi300x" in unknown.events("error")[0]["message"]


def test_a_docker_line_an_embedding_model_and_gguf(plan):
    line = ("docker", "run", "--gpus", "all", "vllm/vllm-openai", "model", "-tp", "2")
    in_docker = printed_json(plan("2xa100", *line))["forecast"]
    embedding = printed_json(plan("t4", config=BERT))["forecast"]
    gguf = printed_json(plan("t4", "org/model:Q4_K_M"))["forecast"]

    assert in_docker["weights_bytes_per_gpu"] == pytest.approx(7.5 * GIB, rel=0.01)
    assert (embedding["fits"], embedding["max_context"]) == (True, 512)
    assert "GGUF" in gguf["notes"][0]


def test_the_manual_gives_each_figure_with_its_source():
    page = (ROOT / "docs/plan.md").read_text()

    for card in CARDS:
        assert f"| `{card.name}` | {card.title} | {card.total_gib:g} | {card.source} |" in page

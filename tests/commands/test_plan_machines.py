"""`plan --machine NAME`, and what `plan` can say with next to nothing on the machine."""

import json
import re

import pytest

from rigs.hardware import GIB
from rigs.installs import ROOT
from rigs.models import LLAMA, SNAPSHOT, printed_json
from vllm_up._machine.catalogue import CARDS, find_card
from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._memory.forecast.weights import with_estimated_weights

LLAMA_8B = {**LLAMA, "intermediate_size": 14336}
LLAMA_70B = {**LLAMA_8B, "hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {"num_hidden_layers": 80, "num_attention_heads": 64}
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
    card, count = find_card(text)

    assert [gpu.name for gpu in card.machine(count).gpus] == ["NVIDIA L4"] * 2


def test_a_file_of_that_name_wins_and_an_unknown_name_is_one_error(sim, plan):
    (sim.folder / "h100").write_bytes(SNAPSHOT.read_bytes())

    assert "H100" not in printed_json(plan("h100"))["forecast"]["gpus"][0]["name"]
    assert (unknown := plan("2xthor")).wait() == 2
    assert "mi300x" in unknown.events("error")[0]["message"]


def test_a_folder_hides_no_card_and_a_path_is_always_a_file(sim, plan):
    (sim.folder / "t4").mkdir()
    (sim.folder / "all").mkdir()

    assert "T4" in printed_json(plan("t4"))["forecast"]["gpus"][0]["name"]
    assert printed_json(plan("all"))["machines"]
    assert (path := plan("./t4")).wait() == 2
    assert "'./t4' cannot be read" in path.events("error")[0]["message"]


@pytest.mark.parametrize(
    ("text", "count", "gib"),
    [
        ("24G", 1, 22.1),
        ("48gb", 1, 44.2),
        ("2x24G", 2, 22.1),
        ("80 GiB", 1, 77.6),
        ("l40", 1, 44.39),
    ],
)
def test_a_bare_size_is_a_card_that_is_sold_with_it(text, count, gib):
    card, found = find_card(text)

    assert (found, card.total_gib) == (count, gib)


@pytest.mark.parametrize("text", ["", "24", "0G", "24T", "0x24G", "99xl4", "9xspark", "1e9G"])
def test_other_words_name_no_card(text):
    assert find_card(text) is None


def test_the_comparison_shows_what_one_card_holds_and_what_quantization_would_do(sim, plan):
    by_name = {machine["name"]: machine for machine in printed_json(plan("all"))["machines"]}
    longest = printed_json(plan("4090"))["forecast"]["max_context"]
    text = sim.launch("plan", "--machine=all", "model")

    assert by_name["4090"]["as_typed"] == {"gpus": 1, "fits": False, "max_context": longest}
    assert text.wait() == 0
    assert re.search(rf"\n4090 +24 +{longest} +2 GPUs +1  fp8 weights and cache\n", text.stdout)
    assert by_name["h100"]["quantized"] is None
    # Not every GPU has kernels for 8-bit weights.
    assert by_name["t4"]["quantized"]["value"] == "4-bit"
    flags = ("model", "--quantization=fp8", "--kv-cache-dtype=fp8")
    assert printed_json(plan("4090", *flags))["forecast"]["fits"] is True


def test_the_comparison_keeps_the_lines_own_ranks(plan):
    machines = printed_json(plan("all", "model", "-tp", "2"))["machines"]

    fits = {machine["name"]: machine["fits"] for machine in machines}
    assert {machine["gpus"] for machine in machines} == {2}
    assert [fits[name] for name in ("h100", "t4", "spark", "thor")] == [True, False, True, False]


def test_a_line_that_fits_an_idle_card_as_it_is_gets_no_caveat(plan):
    assert printed_json(plan("h100"))["forecast"]["verdict"] == "should fit"


def test_two_sparks_are_two_nodes(plan):
    one = printed_json(plan("2xspark", config=LLAMA_70B))["forecast"]
    both = printed_json(plan("2xspark", "model", "-tp", "2", config=LLAMA_70B))["forecast"]
    alone = printed_json(plan("spark", "model", "-tp", "2", config=LLAMA_70B))["forecast"]

    assert (one["fits"], both["fits"], alone["fits"]) == (False, True, False)
    assert (one["alternatives"][0]["value"], one["alternatives"][0]["also"]) == (2, {"--nnodes": 2})
    assert both["weights_bytes_per_gpu"] == one["weights_bytes_per_gpu"] // 2
    assert "--nnodes 2" in both["notes"][-1]


@pytest.mark.parametrize(
    ("machine", "words", "code"),
    [
        ("h100", "model", 0),
        ("4090", "model", 75),
        ("4090", "model --max-model-len 8k", 0),
        ("h100", "model --max-model-length 8k", 78),
        ("h100", "org/unknown", 1),
        ("all", "model", 0),
        ("all", "model -tp 3", 75),
    ],
)
def test_check_gives_the_verdict_as_the_exit_code(plan, machine, words, code):
    run = plan(machine, *words.split(), "--check")

    assert run.wait() == code
    assert json.loads(run.stdout)


def test_requests_limit_the_cache_and_nothing_else(plan):
    def forecast(*flags):
        return printed_json(plan("spark", "model", *flags))["forecast"]

    plain, two, many = forecast(), forecast("--up-requests=2"), forecast("--up-requests=50")
    fixed = forecast("--up-requests=1", "--kv-cache-memory-bytes=40G")

    assert (two["requests"], two["cache_bytes_per_gpu"], two["fits"]) == (2, 32 * GIB, True)
    assert 47 * GIB < two["held_bytes_per_gpu"] < 50 * GIB < 90 * GIB < plain["held_bytes_per_gpu"]
    assert {**many, "notes": plain["notes"]} == plain
    assert any(f"room for {plain['requests']}," in note for note in many["notes"])
    assert fixed["cache_bytes_per_gpu"] == 40 * GIB
    assert any("does not apply" in note for note in fixed["notes"])


def test_a_docker_line_an_embedding_model_and_gguf(sim, plan):
    sim.script("docker", "exit 1", "/bin/sh")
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

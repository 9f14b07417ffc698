"""The forecast's arithmetic, against figures that real vLLM logged and against its source."""

import json
import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rigs.hardware import GIB, KIB, L4, MIB, RTX_4090, SPARK
from rigs.models import CASES, LLAMA, foresee, write_model
from rigs.situations import on, request, situation
from vllm_up._commands.plan.alternatives import alternatives
from vllm_up._machine.checkpoint import Checkpoint, UnknownError, choose_weights
from vllm_up._machine.model_files import read_local
from vllm_up._memory.forecast.families import FAMILIES
from vllm_up._policy.first import first_plan, opening_plan
from vllm_up._request.grammar import flag_words
from vllm_up._serve.observe import local_checkpoint

UNSIZED = "deepseek-v4-flash-tp2-fp8kv"
# These reports name no release, so one of their time stands in.
RELEASES = {"llama4-scout-tp8": "0.9.1", "qwen3.8-27b-tp2-fp8kv": "0.29.0"}


def line_of(row):
    return f"{row['args']} --max-model-len {row['tokens']}"


@pytest.mark.parametrize("knows_release", [True, False])
@pytest.mark.parametrize("name", sorted(CASES.keys() - {UNSIZED}))
def test_the_cache_is_within_2_percent_of_what_vllm_logged(name, knows_release):
    row = CASES[name]
    version = row.get("vllm") or RELEASES.get(name, "0.19.0")

    found = foresee(row["shape"], line_of(row), version if knows_release else None)

    assert found.kv_bytes_per_gpu == pytest.approx(row["kv_gib_per_gpu"] * GIB, rel=0.02)


@pytest.mark.parametrize(
    ("config", "flags", "named"),
    [
        (CASES[UNSIZED]["shape"], CASES[UNSIZED]["args"], "deepseek_v4"),
        ({**LLAMA, "model_type": "next_years"}, "", "next_years"),
        ({**LLAMA, "kv_lora_rank": 512}, "", "kv_lora_rank"),
        ({**LLAMA, "cross_attention_layers": [3]}, "", "cross_attention_layers"),
        ({**LLAMA, "layer_types": ["folded_attention"] * 32}, "", "folded_attention"),
        ({**LLAMA, "num_hidden_layers": 10**9}, "", "num_hidden_layers"),
        ({**LLAMA, "num_key_value_heads": -8}, "", "num_key_value_heads"),
        ({**LLAMA, "hidden_size": "4096"}, "", "hidden_size"),
        ({**LLAMA, "head_dim": float("nan")}, "", "head_dim"),
        (LLAMA, "--kv-cache-dtype nvfp4", "nvfp4"),
        (LLAMA, '--speculative-config {"model":"org/draft"}', "draft"),
        (LLAMA, "--max-model-len lots", "--max-model-len"),
    ],
)
def test_what_cannot_be_sized_is_null_with_a_reason(config, flags, named):
    found = foresee(config, flags)

    assert (found.kv_bytes_per_gpu, found.max_context, found.fits) == (None, None, None)
    assert named in " ".join(found.need.notes)


def sized(model_type, layers, heads, hidden, **more):
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": hidden}
    return {"model_type": model_type, **sizes, **more}


def nas_block(group):
    return {"attention": {"no_op": not group, "n_heads_in_group": group}}


LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
NO_LATENT = {"kv_lora_rank": None, "qk_rope_head_dim": 0, "qk_nope_head_dim": 0}
# The numbers that a token takes in all layers together, worked out from each model's file in vLLM.
WIDTHS = [
    ({"model_type": "gpt2", "n_layer": 12, "n_head": 12, "n_embd": 768}, 12 * 2 * 768),
    (sized("falcon", 32, 71, 4544, multi_query=True), 32 * 2 * 64),
    (sized("chatglm", 40, 32, 4096, multi_query_group_num=2, kv_channels=128), 40 * 2 * 2 * 128),
    (sized("minicpmv", 28, 28, 3584, num_key_value_heads=4), 28 * 2 * 4 * 128),
    (sized("step3_text", 61, 64, 7168, head_dim=256), 61 * 2 * 256),
    (
        sized("minicpm3", 62, 40, 2560, kv_lora_rank=256, qk_nope_head_dim=64, qk_rope_head_dim=32),
        62 * 2 * 40 * 96,
    ),
    (
        sized("nemotron-nas", 3, 64, 8192, block_configs=[nas_block(n) for n in (8, None, 16)]),
        (8 + 4) * 2 * 128,
    ),
    (
        {
            "model_type": "dbrx",
            "n_layers": 40,
            "n_heads": 48,
            "d_model": 6144,
            "attn_config": {"kv_n_heads": 8},
        },
        40 * 2 * 8 * 128,
    ),
    (
        {"model_type": "longcat_flash", "num_layers": 28, "num_attention_heads": 64, **LATENT},
        56 * 576,
    ),
    ({"model_type": "kimi_vl", "text_config": sized(None, 27, 16, 2048, **LATENT)}, 27 * 576),
    (
        {
            "model_type": "deepseek_vl_v2",
            "language_config": sized(None, 12, 10, 1280, num_key_value_heads=10, **NO_LATENT),
        },
        12 * 2 * 1280,
    ),
    ({"model_type": "llava", "text_config": {"model_type": "llama"}}, 32 * 2 * 4096),
    ({"model_type": "internvl_chat", "llm_config": LLAMA}, 32 * 2 * 8 * 128),
]


@pytest.mark.parametrize(("config", "width"), WIDTHS, ids=[row[0]["model_type"] for row in WIDTHS])
def test_each_way_of_spelling_a_config_gives_its_cache(config, width):
    assert foresee(config, "--max-model-len 1024").kv_bytes_per_gpu == 1024 * width * 2


def test_a_window_on_every_layer_holds_the_window_and_the_batches_in_flight():
    config = {**LLAMA, "model_type": "mistral", "sliding_window": 4096}

    def tokens(version, flags=""):
        found = foresee(config, f"--max-num-batched-tokens 2048 {flags}", version)
        return found.kv_bytes_per_gpu // (128 * KIB)

    assert tokens("0.19.0") == 4096 + 2048 + 16
    assert tokens("0.26.0") == 4096 + 2 * 2048 + 16
    assert tokens("0.26.0", "--disable-sliding-window") == 4096


def test_layers_of_different_widths_share_pages_on_the_releases_that_were_read():
    sizes = {"head_dim": 192, "v_head_dim": 128, "swa_head_dim": 192, "swa_v_head_dim": 128}
    config = sized("mimo_v2_flash", 6, 64, 4096, **sizes, hybrid_layer_pattern=[0, 1, 1, 1, 1, 1])
    config |= {"num_key_value_heads": 4, "swa_num_key_value_heads": 8, "sliding_window_size": 128}
    flags = "--max-model-len 65536 --max-num-batched-tokens 1024"

    full, sliding = 65536 * 4 * 320, (128 + 2048 + 16) * 8 * 320
    assert foresee(config, flags, "0.35.0").kv_bytes_per_gpu == 2 * (full + 5 * sliding)
    assert foresee(config, flags, "0.19.0").kv_bytes_per_gpu is None


MAMBA = {"mamba_expand": 2, "mamba_d_conv": 4, "mamba_d_state": 16}


@pytest.mark.parametrize(
    ("config", "state_bytes"),
    [
        (
            sized("jamba", 8, 32, 4096, attn_layer_period=8, attn_layer_offset=4, **MAMBA),
            2 * 8192 * (3 + 16),
        ),
        (
            sized("minimax_m1", 8, 64, 6144, head_dim=128, attn_type_list=[0] * 7 + [1]),
            2 * 64 * 128 * 128,
        ),
        (sized("lfm2", 8, 16, 2048, conv_L_cache=3, full_attn_idxs=[2]), 2 * 2048 * 2),
    ],
    ids=["jamba", "minimax", "lfm2"],
)
def test_a_hybrids_blocks_are_as_large_as_one_layers_state(config, state_bytes):
    token_bytes = 2 * 2 * 8 * 128
    block_tokens = 16 * -(-state_bytes // (16 * token_bytes))

    found = foresee(
        {**config, "num_key_value_heads": 8}, f"--max-model-len {100 * block_tokens}", "0.19.0"
    )

    assert found.kv_bytes_per_gpu == (100 + 7) * block_tokens * token_bytes


@pytest.mark.parametrize(
    ("flags", "token_kib", "weights_gib"),
    [
        ("", 128, 15),
        ("-tp 2", 64, 7.5),
        # There are 8 KV heads, so two ranks each hold a copy of one.
        ("-tp 16", 16, 15 / 16),
        ("-pp 2", 64, 7.5),
        ("--kv-cache-dtype fp8", 64, 15),
        ("--dtype float32", 256, 30),
        ("--cpu-offload-gb 4", 128, 11),
        ("--hf-overrides.num_key_value_heads 4", 64, 15),
    ],
)
def test_the_line_divides_the_cache_and_the_weights(flags, token_kib, weights_gib):
    found = foresee(LLAMA, flags)

    assert found.kv_bytes_per_gpu == 131072 * token_kib * KIB
    assert found.weights_bytes_per_gpu == pytest.approx(weights_gib * GIB)


@pytest.mark.parametrize("version", ["0.6.6", "0.8.5", "0.19.0", "0.29.0", "0.35.0"])
def test_every_way_out_that_is_offered_fits(version):
    found = foresee(LLAMA, "--max-model-len 65536", version, (L4,))
    here = situation("org/model --max-model-len 65536", version, (L4,))

    ways = alternatives(here, Checkpoint(LLAMA, "a test", 15 * GIB), found)

    assert found.fits is False
    assert {"--max-model-len", "--tensor-parallel-size"} <= {way.setting for way in ways}
    for way in ways:
        settings, config, gib = {way.setting: way.value, **way.also}, LLAMA, 15
        if settings.pop("checkpoint", None):
            # The size of Llama 3.1 8B's AWQ files.
            config, gib = {**LLAMA, "quantization_config": {"quant_method": "awq"}}, 5.34
        flags = " ".join(["--max-model-len 65536", *flag_words(settings)])
        assert foresee(config, flags, version, (L4,) * 16, weights_gib=gib).fits
    assert ("--quantization" in {way.setting for way in ways}) == (
        version not in ("0.6.6", "0.8.5")
    )
    assert not foresee(LLAMA, f"--max-model-len {found.max_context + 16}", version, (L4,)).fits


def test_the_reserve_and_a_budget_in_bytes_shorten_the_context():
    def longest(flags):
        return foresee(LLAMA, flags, "0.35.0", weights_gib=90, **on(SPARK)).max_context

    assert 0 < longest("--up-memory 100G") < longest("")
    # The launcher's own reserve gives way.
    assert 0 < longest("--up-reserve 14G") < longest("--up-reserve 8G") < longest("")


def test_a_cache_of_a_given_size_has_to_fit_beside_the_weights():
    def fits(size):
        flags = f"--max-model-len 8192 --kv-cache-memory-bytes {size}"
        return foresee(LLAMA, flags, "0.19.0", (RTX_4090,), weights_gib=15).fits

    assert (fits("6G"), fits("12G")) == (True, False)


def test_no_shorter_context_is_offered_for_a_cache_that_is_too_large():
    flags = "--max-model-len 8192 --kv-cache-memory-bytes 12G"
    here = situation(f"org/model {flags}", "0.19.0", (RTX_4090,))
    found = foresee(LLAMA, flags, "0.19.0", (RTX_4090,), weights_gib=15)

    ways = alternatives(here, Checkpoint(LLAMA, "a test", 15 * GIB), found)

    assert [way.setting for way in ways] == [
        *("--kv-cache-memory-bytes", "--tensor-parallel-size", "--quantization", "checkpoint")
    ]


@pytest.mark.parametrize(
    ("sizes", "total"),
    [
        ({"model.safetensors": 7, "pytorch_model.bin": 9}, 7),
        ({"model.safetensors": 7, "consolidated.safetensors": 7}, 7),
        ({"pytorch_model.bin": 9, "training_args.bin": 1, "optimizer.pt": 18}, 9),
        ({"model-00001-of-00002.safetensors": 7}, None),
        ({"a.safetensors": 3, "old.safetensors": 5, "model.safetensors.index.json": 1}, 3),
        ({"README.md": 1}, None),
        ({f"model-{n}-of-12.safetensors": 1 for n in range(1, 13)}, 12),
        ({f"model-0000{n}-of-00002.safetensors": 1 for n in (0, 1, 2)}, 3),
        ({"model.safetensors": None}, None),
        ({"b.safetensors": 3, "c.safetensors": 5, "model.safetensors.index.json": 1}, 8),
    ],
)
def test_only_the_files_that_vllm_loads_are_weighed(sizes, total):
    files = choose_weights(sizes, lambda _name: {"weight_map": {"w": "a.safetensors"}})

    assert files.total_bytes == total


def test_a_model_is_found_in_the_cache_at_its_revision(tmp_path):
    repository = tmp_path / "hub/models--org--model"
    (repository / "refs").mkdir(parents=True)
    for name, commit, weights_gib in (("main", "a" * 40, 1), ("v2", "b" * 40, 2)):
        (repository / "refs" / name).write_text(commit)
        write_model(repository / "snapshots" / commit, weights_gib=weights_gib)

    def read(flags):
        return read_local(request(f"org/model {flags}", {"HF_HOME": str(tmp_path)}))

    assert read("").file_bytes == read(f"--revision {'a' * 40}").file_bytes == GIB
    assert read("--revision v2").file_bytes == 2 * GIB
    assert read("--revision v3") is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_windows_saved_is_read(tmp_path, encoding):
    data = json.dumps(LLAMA, indent=2).replace("\n", "\r\n").encode(encoding)

    assert read_local(request(write_model(tmp_path, data))).config == LLAMA


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda path: None, "No such file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.write_bytes(b""), "not valid JSON"),
        (lambda path: path.write_bytes(b"\xff\x00{"), "not valid JSON"),
        (lambda path: path.write_bytes(b"[" * MIB), "not valid JSON"),
        (lambda path: path.write_bytes(b"[1]"), "not a JSON object"),
        (lambda path: path.write_bytes(b" " * 9 * MIB), "limit of 8 MiB"),
    ],
)
def test_a_config_that_cannot_be_read_is_unknown_and_changes_no_start(tmp_path, make, named):
    make(tmp_path / "config.json")
    here = situation(str(tmp_path))

    with pytest.raises(UnknownError, match=named):
        read_local(here.request)
    assert opening_plan(here, local_checkpoint(here)) == (first_plan(here), [])


def test_a_context_that_cannot_fit_is_not_cut_on_the_forecasts_word(tmp_path):
    here = situation(str(write_model(tmp_path, LLAMA, 15)), "0.20.0", (L4,))

    assert opening_plan(here, local_checkpoint(here)) == (first_plan(here), [])


@pytest.mark.parametrize(("weights_gib", "is_raised"), [(80, False), (102, True), (131, False)])
def test_weights_that_need_a_hosts_reserve_get_it_at_once(tmp_path, weights_gib, is_raised):
    here = situation(str(write_model(tmp_path, LLAMA, weights_gib)), "0.20.0", **on(SPARK))

    plan, warnings = opening_plan(here, local_checkpoint(here))

    assert (here.fraction(plan) > here.fraction(first_plan(here))) == is_raised
    assert bool(warnings) == (weights_gib > SPARK.available_gib)


SEEDS = [row["shape"] for row in CASES.values()] + [config for config, _width in WIDTHS]
NAMES = sorted(set(re.findall(r'"(\w+)":', json.dumps(SEEDS))) | MAMBA.keys())
ODD = [None, True, 0, -1, 1, 3, 0.5, 1024, 2**31, 10**30, float("inf"), "", "x", [], [1], {}]
ODD += [{"factor": 1e308}, {"kv_cache_scheme": 1}, [[]] * 99, [{}] * 3]


@settings(max_examples=200)
@given(
    st.sampled_from(SEEDS),
    st.none() | st.sampled_from(sorted(FAMILIES)),
    st.dictionaries(st.sampled_from(NAMES), st.sampled_from(ODD), max_size=3),
    st.sampled_from(["", "-tp 3", "-pp 4", "--max-model-len auto", "--max-model-len 4k -dcp 2"]),
    st.sampled_from(["0.6.6", "0.19.0", "0.35.0"]),
)
def test_any_config_gives_a_positive_figure_or_a_reason(seed, model_type, odd, flags, version):
    config = {**seed.get("text_config", seed), **odd}
    config |= {"model_type": model_type} if model_type else {}

    found = foresee(config, flags, version)

    assert found.need.notes if found.kv_bytes_per_gpu is None else found.kv_bytes_per_gpu > 0
    assert not found.fits or found.max_context >= found.need.context

"""A part of the simulated engine fails until it is switched off, and nothing else is lost."""

import json

import pytest

from rigs.paper import Paper
from rigs.situations import read, situation
from vllm_up._logs.components import COMPONENTS
from vllm_up._logs.diagnose import diagnose
from vllm_up._logs.named_switches import find_named_switch
from vllm_up._machine.readings import Problem
from vllm_up._policy.actions import Inspected
from vllm_up._policy.decide import decide
from vllm_up._situation import Plan
from vllm_up._situation.failure import Incident

FUSION = '--compilation-config={"pass_config":{"fuse_allreduce_rms":false}}'
PIECEWISE = '--compilation-config={"cudagraph_mode":"PIECEWISE"}'
PTXAS = "TRITON_PTXAS_PATH=/cuda/bin/ptxas TRITON_PTXAS_BLACKWELL_PATH=/cuda/bin/ptxas"
CURES = {
    "sampler": ("compile", "VLLM_USE_FLASHINFER_SAMPLER=0"),
    "attention": ("kernel", "--attention-backend=TRITON_ATTN"),
    "latent_attention": ("kernel", "--attention-backend=TRITON_MLA"),
    "encoder_attention": ("kernel", "--mm-encoder-attn-backend=TORCH_SDPA"),
    "deep_gemm": ("kernel", "VLLM_USE_DEEP_GEMM=0"),
    "autotuner": ("hang", "--no-enable-flashinfer-autotune"),
    "symmetric_memory": ("kernel", "VLLM_ALLREDUCE_USE_SYMM_MEM=0"),
    "all_reduce_fusion": ("kernel", FUSION),
    "aiter": ("kernel", "VLLM_ROCM_USE_AITER=0"),
    "aiter_mla": ("kernel", "VLLM_ROCM_USE_AITER_MLA=0"),
    "aiter_moe": ("kernel", "VLLM_ROCM_USE_AITER_MOE=0"),
    "aiter_attention": ("kernel", "VLLM_ROCM_USE_AITER_MHA=0"),
    "skinny_gemm": ("kernel", "VLLM_ROCM_USE_SKINNY_GEMM=0"),
    "nvls": ("kernel", "NCCL_NVLS_ENABLE=0"),
    "cumem_host": ("kernel", "NCCL_CUMEM_HOST_ENABLE=0"),
    "quantized_linear": ("kernel", "--linear-backend=marlin"),
    "quantized_moe": ("kernel", "--moe-backend=marlin"),
    "flashinfer_linear": ("kernel", "--linear-backend=cutlass"),
    "flashinfer_fp4_moe": ("kernel", "--moe-backend=cutlass"),
    "flashinfer_moe": ("kernel", "--moe-backend=triton"),
    "rocm_attention": ("compile", "--attention-backend=TRITON_ATTN"),
    "triton_cache": ("compile", "TRITON_ALWAYS_COMPILE=1"),
    "threads": ("environment", "OMP_NUM_THREADS=1 RAYON_NUM_THREADS=4"),
    "mamba_cache_mode": ("unsupported_model", "--mamba-cache-mode=align"),
    "xet": ("hub", "HF_HUB_DISABLE_XET=1"),
    "expired_token": ("auth", "HF_HUB_DISABLE_IMPLICIT_TOKEN=1"),
    "no_modelscope": ("hub", "HF_HUB_OFFLINE=1"),
    "ptxas": ("compile", PTXAS),
    "pinned_memory": ("environment", "VLLM_WSL2_ENABLE_PIN_MEMORY=1"),
    "fork": ("environment", "VLLM_WORKER_MULTIPROC_METHOD=spawn"),
    "nvml_after_fork": ("environment", "VLLM_WORKER_MULTIPROC_METHOD=spawn"),
    "oneccl": ("environment", "CCL_ZE_IPC_EXCHANGE=sockets"),
    "slow_load": ("environment", "VLLM_ENGINE_READY_TIMEOUT_S=3600"),
    "lost_port": ("port_in_use", ""),
    "no_hub": ("hub", "HF_HUB_OFFLINE=1"),
    "full_graphs": ("gpu_fault", PIECEWISE),
}


def paper(*broken, version="0.30.0", env=None):
    made = Paper(version, env=env, broken=broken)
    made.readings, made.inspected = {"ptxas": "/cuda/bin/ptxas"}, Inspected(is_cached=True)
    return made


@pytest.mark.parametrize("part", CURES)
def test_the_second_attempt_is_ready_with_its_graphs_and_context(part):
    cause, cure = CURES[part]
    sound = paper().start([]).served

    launch = paper(part).launch("--up-allow other-kernels")

    assert not paper(part).start([]).served
    # What a fork could explain is first repeated the ordinary way.
    repeat = [""] if part in ("fork", "nvml_after_fork", "threads", "full_graphs") else []
    assert (launch.remedied, launch.words) == ([cause], ["", *repeat, cure])
    assert launch.served["graphs"] == sound["graphs"] > 0
    assert launch.served["max_model_len"] == sound["max_model_len"]


@pytest.mark.parametrize("part", [component.name for component in COMPONENTS])
def test_keep_kernels_forbids_every_switch_and_the_advice_names_it(part):
    launch = paper(part).launch("--up-keep kernels,graphs --up-allow other-kernels")

    assert launch.words == [""]
    assert launch.verdict.component == part
    assert CURES[part][1].partition("=")[0] in launch.verdict.fix
    assert "--up-keep kernels" in launch.verdict.fix


def test_other_numerics_need_permission():
    launch = paper("quantized_linear").launch()

    assert launch.words == [""]
    assert "--linear-backend=marlin (--up-allow other-kernels)" in launch.verdict.fix


@pytest.mark.parametrize(
    ("part", "line", "env"),
    [
        ("attention", "--attention-backend FLASHINFER", {}),
        ("attention", "", {"VLLM_ATTENTION_BACKEND": "FLASHINFER"}),
        ("sampler", "", {"VLLM_USE_FLASHINFER_SAMPLER": "1"}),
        ("autotuner", "--enable-flashinfer-autotune", {}),
    ],
)
def test_the_users_own_choice_stands_and_no_eager_attempt_is_spent(part, line, env):
    launch = paper(part, env=env).launch(line)

    assert launch.words == [""]
    assert "in place of your" in launch.verdict.fix


@pytest.mark.parametrize(
    ("part", "version", "cure"),
    [
        ("attention", "0.11.2", ["VLLM_ATTENTION_BACKEND=TRITON_ATTN"]),
        ("attention", "0.10.2", ["VLLM_ATTENTION_BACKEND=TRITON_ATTN_VLLM_V1"]),
        ("attention", "0.7.3", []),
        ("flashinfer_linear", "0.19.0", ["VLLM_NVFP4_GEMM_BACKEND=cutlass"]),
        ("encoder_attention", "0.10.2", []),
        ("pinned_memory", "0.22.0", []),
    ],
)
def test_only_a_switch_that_the_release_has_is_used(part, version, cure):
    assert paper(part, version=version).launch().words == ["", *cure]


@pytest.mark.parametrize(
    ("version", "cure"),
    [
        ("0.26.0", "VLLM_TEST_FORCE_FP8_MARLIN=1 --linear-backend=marlin"),
        ("0.19.0", "VLLM_TEST_FORCE_FP8_MARLIN=1 VLLM_NVFP4_GEMM_BACKEND=marlin"),
        ("0.14.0", "VLLM_TEST_FORCE_FP8_MARLIN=1"),
    ],
)
def test_marlin_comes_with_the_variable_that_it_needs_and_only_with_permission(version, cure):
    machine = paper("quantized_linear", version=version)

    assert machine.launch().words == [""]
    assert machine.launch("--up-allow other-kernels").words == ["", cure]


def test_marlins_variable_is_set_for_a_line_that_has_chosen_marlin_and_for_no_other():
    machine = paper("marlin_variable", version="0.26.0")

    assert machine.launch("--linear-backend marlin").words == ["", "VLLM_TEST_FORCE_FP8_MARLIN=1"]
    assert machine.launch().words == [""]


def test_marlin_follows_where_vllms_own_kernel_fails_as_flashinfers_did():
    machine = paper("flashinfer_linear", "quantized_linear")

    assert not machine.launch().served
    words = machine.launch("--up-allow other-kernels").words
    assert words == ["", "--linear-backend=cutlass", "--linear-backend=marlin"]


def test_a_backend_that_the_model_refuses_is_taken_back_and_leaves_the_next():
    machine = paper("flashinfer_moe", "no_triton_moe")

    assert machine.launch().verdict.component == "flashinfer_moe"
    assert machine.launch("--up-allow other-kernels").words[-1] == "--moe-backend=marlin"


def test_a_checkpoint_without_its_encoder_is_served_as_text_only_with_permission():
    machine = paper("no_encoder")

    assert "--language-model-only (--up-allow text-only)" in machine.launch().verdict.fix
    assert machine.launch("--up-allow text-only").words == ["", "--language-model-only"]


def test_a_named_switch_never_overrides_the_user_and_is_not_remembered():
    machine = paper("mamba_cache_mode")
    chosen = machine.launch("--mamba-cache-mode all")
    assert chosen.words == [""]
    assert "--mamba-cache-mode=align in place of yours" in chosen.verdict.fix
    assert machine.launch().served

    assert machine.change(broken=()).launch().words == [""]


@pytest.mark.parametrize(
    ("message", "switch"),
    [
        ("Disable it with --no-enable-extensible-kv-cache.", "--no-enable-extensible-kv-cache"),
        ("declare layouts, or set VLLM_KV_CACHE_LAYOUT=BLHNC.", "VLLM_KV_CACHE_LAYOUT=BLHNC"),
        (
            "set VLLM_KV_CACHE_LAYOUT to a compact layout (e.g. LBNHC).",
            "VLLM_KV_CACHE_LAYOUT=LBNHC",
        ),
        ("block_size (2096) must be <= max_num_batched_tokens", "--max-num-batched-tokens=2096"),
        ("Use --attention-backend TRITON_ATTN instead.", "--attention-backend=TRITON_ATTN"),
        ("This model currently does not support prefix caching", "--no-enable-prefix-caching"),
        ("This is not compatible with --enforce-eager.", None),
        ("Do not use --enforce-eager here.", None),
        ("Please pass --trust-remote-code.", None),
        ("set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1", None),
        ("Please set `--kv-cache-dtype fp8`.", None),
        ("set VLLM_KV_CACHE_LAYOUT=$(reboot)", None),
    ],
)
def test_only_a_listed_switch_that_is_asked_for_is_found(message, switch):
    assert find_named_switch(message) == switch


def test_an_expired_token_is_never_shown_and_is_blamed_if_the_model_is_not_public():
    machine = paper("expired_token", env={"HF_TOKEN": "expired-secret"})
    machine.change(error="Cannot access gated repo")

    launch = machine.launch()

    assert launch.plans[-1].dropped == {"HF_TOKEN"}
    assert "the token has expired" in launch.verdict.fix
    assert "expired-secret" not in str(launch.notices)


def test_the_users_compilation_config_is_kept():
    own = {"cudagraph_mode": "FULL", "pass_config": {"eliminate_noops": True}}
    line = "--compilation-config " + json.dumps(own, separators=(",", ":"))

    served = paper("all_reduce_fusion").launch(line).served

    own["pass_config"]["fuse_allreduce_rms"] = False
    assert served["compilation"] == own


def test_beside_dotted_entries_ours_is_dotted_in_the_same_spelling():
    failure = diagnose(read(paper("all_reduce_fusion").start([]).log), 1)
    line = situation("-cc.custom_ops+=all", "0.30.0")

    plan = decide(line, Plan(), Incident(failure))

    assert plan.words == ["-cc.pass_config.fuse_allreduce_rms=false"]


def test_graphs_go_in_two_steps():
    assert paper("all_graphs").launch().words[2:] == [PIECEWISE, f"{PIECEWISE} --enforce-eager"]
    assert paper("all_graphs").launch("--up-keep graphs").words == ["", ""]


def test_two_broken_parts_are_both_turned_off():
    launch = paper("all_reduce_fusion", "full_graphs").launch()

    config = {"pass_config": {"fuse_allreduce_rms": False}, "cudagraph_mode": "PIECEWISE"}
    assert launch.served["compilation"] == config


def test_a_part_that_works_again_is_used_again():
    machine = paper("deep_gemm")
    assert machine.launch().served

    assert machine.change(broken=()).launch().words == [""]


def test_a_busy_hub_is_asked_again_after_ever_longer_waits():
    launch = paper("busy_hub").launch()

    assert (launch.words, bool(launch.served)) == (["", "", ""], True)
    assert launch.warnings == [f"trying the same line again in {s} s" for s in (5, 10)]
    assert launch.slept_s == 15


def test_a_port_that_is_lost_every_time_is_tried_four_times():
    launch = paper().change(error="code: -98, name: EADDRINUSE").launch()

    assert (launch.words, launch.verdict.exit_code) == ([""] * 4, 78)
    assert "VLLM_PORT" in launch.verdict.fix


def test_without_the_whole_model_it_does_not_go_offline_and_leaves_vllms_code():
    machine = paper("no_hub")
    machine.inspected = Inspected()

    launch = machine.launch()

    assert (launch.words, launch.verdict.exit_code) == ([""], 1)


def test_only_a_package_that_bears_on_the_failure_is_blamed():
    machine = paper().change(error="No module named 'msgspec': undefined symbol: a")
    names = ("numba", "msgspec")
    machine.inspected = Inspected(tuple(Problem("requirement", n, "mend it", n) for n in names))

    assert machine.launch().verdict.fix == "msgspec: mend it"

"""Advice is held to its case: the line, what was tried, the machine and the release."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigs.hardware import H100, L4, ORIN_NANO
from rigs.logs import CASES, MESSAGES, REPORTS, WHOLE_LOGS, traceback
from rigs.situations import on, read, situation
from tests.commands.test_explain import explain
from vllm_up._engine.features import parse_release
from vllm_up._engine.flags import flags_of, is_flag
from vllm_up._logs.diagnose import diagnose
from vllm_up._policy.failed import FailedAttempt, Tried
from vllm_up._policy.responses import advice_for
from vllm_up._situation import Plan
from vllm_up._situation.failure import Incident

ROWS = (*CASES, *REPORTS, *WHOLE_LOGS)
LOGS = [*(row["log"] for row in ROWS), *(log for _cause, log in MESSAGES)]
VERSIONS = ["0.6.6", "0.10.2", "0.13.0", "0.19.0", "0.26.0", "0.36.0"]
LINES = ["", "--enforce-eager", "-tp 2", "--kv-cache-dtype fp8", "--max-num-seqs 1"]
FRACTION = "--gpu-memory-utilization"


def advice(log, line="", version="0.26.0", tried=None, **machine):
    failure = diagnose(read(log), 1)
    earlier = (Tried(Plan(flags=tried), Incident(failure)),) if tried else ()
    case = situation(line, version, **{"cards": (H100, H100), **machine})
    return advice_for(FailedAttempt(case, Plan(), failure, earlier))


def first_settings(text):
    """The setting with which each way begins, as it would be typed."""
    return re.findall(
        r"(?m)^(?:or )?(?:[^:\n]*: )?(?:pass|set) (--[\w-]+(?:=[\w.]+)?(?![\w='-])|\w+=\w+)", text
    )


def check_every_way_is_new(log, line, version):
    for typed in first_settings(advice(log, line, version)):
        name, _, value = typed.partition("=")
        given = (
            {"line": f"{line} {typed}"} if name[0] == "-" else {"line": line, "env": {name: value}}
        )
        once_tried = advice(log, line, version, {name: value or True})
        for again in (advice(log, version=version, **given), once_tried):
            ways = [way for way in again.split("\n") if " and " not in way]
            assert again.strip(), log
            assert typed not in first_settings("\n".join(ways)), log


@given(st.sampled_from(LOGS), st.sampled_from(LINES), st.sampled_from(VERSIONS))
def test_no_way_is_one_that_the_line_has_or_that_was_tried(log, line, version):
    check_every_way_is_new(log, line, version)


def test_that_holds_for_every_log():
    assert sum(bool(first_settings(advice(log))) for log in LOGS) > 100
    for log in LOGS:
        check_every_way_is_new(log, "", "0.26.0")


@pytest.mark.parametrize("version", VERSIONS)
def test_no_way_has_a_flag_that_the_release_refuses(version):
    taken = flags_of(parse_release(version))
    for log in LOGS:
        flags = [typed.partition("=")[0] for typed in first_settings(advice(log, version=version))]
        refused = [
            it for it in flags if is_flag(it) and {it, it.replace("--no-", "--")}.isdisjoint(taken)
        ]
        assert refused == [], log


def test_no_way_is_one_that_cannot_matter():
    for log in LOGS:
        texts = [advice(log), advice(log, cards=(L4.using(21),)), explain(log).advice]
        fractions = re.findall(rf"{FRACTION}=([\d.]*\d)", "\n".join(texts))
        assert all(0.1 <= float(each) <= 1 for each in fractions), log
        assert "drop_caches" not in texts[0] + texts[1], log
        assert "the message names" not in "".join(texts), log
        assert not re.search(rf"raise (your )?{FRACTION}", advice(log, f"{FRACTION} 1.0")), log
        # vLLM checks the fraction against what is free even then.
        if diagnose(read(log), 1).cause != "free_memory":
            assert FRACTION not in advice(log, "--kv-cache-memory-bytes 1G"), log


def test_explain_takes_the_line_and_what_was_tried_from_the_log():
    def start(args):
        error = traceback("vllm/compilation/backends.py", "compile", "InductorError: new words\n")
        return f"non-default args: {args}\n{error}Engine core initialization failed\n"

    plain, eager = (
        start("{'model': 'a'}"),
        start("{'hf_overrides': {'a': 1}, 'enforce_eager': True}"),
    )

    assert "--enforce-eager" in explain(plain).advice
    assert "--enforce-eager" not in explain(eager).advice
    assert "--enforce-eager" not in explain(eager + plain).advice


PYDANTIC = "ValidationError: 1 validation error for CacheConfig\n"


@pytest.mark.parametrize(
    ("error", "line", "named"),
    [
        ("ImportError: cannot import name 'A' from 'mistral_common.b'", "", "of mistral_common"),
        (
            "ImportError: /a/site-packages/flash_attn/a.so: undefined symbol: _Z",
            "",
            "flash_attn was",
        ),
        ("ImportError: libnuma.so.1: cannot open shared object file", "", "has libnuma.so.1"),
        ("ImportError: Please run `pip install vllm[audio]` first", "", "pip install vllm[audio]"),
        (
            "error: argument --dtype: invalid choice: 'x' (choose from 'auto', 'half')",
            "",
            "auto, half",
        ),
        (
            "KeyError: 'invalid tool call parser: hermez (chose from { hermes,x })'",
            "",
            "write hermes",
        ),
        (
            f"{PYDANTIC}block_size\n  Input should be 8 or 16 [type=a]",
            "",
            "--block-size: Input should",
        ),
        (
            f"{PYDANTIC}  Value error, Prefix caching cannot be on",
            "--enable-prefix-caching",
            "out --enable-prefix-caching",
        ),
        (f"{PYDANTIC}  Value error, max_logprobs is too low", "", "correct --max-logprobs"),
        ("ModuleNotFoundError: No module named 'vllm'", "", "install vLLM for this Python"),
        ("RuntimeError: operator torchvision::nms does not exist", "", "torchvision was built"),
        ("ImportError: Numba needs NumPy 2.2 or less. Got 2.4.", "", "needs NumPy 2.2"),
        ("ImportError: libcudart.so.13: cannot open shared object file", "", "for CUDA 13"),
        ("ValueError: Cannot find the config file for awq", "", "take out --quantization"),
        ("KeyError: 'a'", "--speculative-config {} --port 1", "without --speculative-config"),
        ("RuntimeError: CUDA-capable device(s) is/are busy or unavailable", "", "compute mode"),
    ],
)
def test_the_advice_names_what_the_error_names(error, line, named):
    assert named in advice(traceback("vllm/a.py", "f", f"{error}\n"), line)


@pytest.mark.parametrize("error", ["No CUDA GPUs are available", "driver version is insufficient"])
def test_on_a_jetson_the_advice_is_of_jetpack_its_image_and_the_video_group(error):
    log = f"RuntimeError: {error}"
    denied = "NvRmMemInitNvmap failed with Permission denied\n"

    for text in (advice(log, **on(ORIN_NANO)), explain(denied + log).advice):
        assert all(word in text for word in ("JetPack", "image", "`video` group"))
        assert "nvidia-smi" not in text


@pytest.mark.parametrize(
    "cause", ["free_memory", "kv_too_small", "no_kv_memory", "oom_weights", "oom_profile"]
)
def test_an_idle_gpu_is_named_before_a_stop_or_more_gpus(cause):
    logs = [log for named, log in MESSAGES if named == cause]
    fixes = [advice(log, cards=(L4.using(14), L4)) for log in logs]

    assert any("set CUDA_VISIBLE_DEVICES=1" in fix for fix in fixes)
    for fix in fixes:
        before = fix.partition("GPU 1 has")[0]
        assert not re.search("stop what|free some|more GPUs", before), fix

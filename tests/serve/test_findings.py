"""What is wrong with a line is said at once, changes nothing, and is in the verdict."""

import json
import os
import subprocess
from dataclasses import replace

import pytest

from rigs.file_hub import NAME, FileHub
from rigs.hardware import L4
from rigs.null_gpu import environments
from rigs.paper import Paper
from rigs.process import unavailable, wait_for
from rigs.situations import situation
from tests.serve.test_weights import write_model
from vllm_up._machine.model_files import is_whole_in_cache
from vllm_up._serve.line_check import find_problems

POINTER = "version https://git-lfs.github.com/spec/v1"


def found(line, folder=None, **how):
    case = situation(line, "0.26.0", **how)
    return list(map(str, find_problems(replace(case, engine=replace(case.engine, folder=folder)))))


def make_pair(folder, name):
    files = ["-keyout", folder / f"{name}.key", "-out", folder / f"{name}.crt"]
    how = [
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-subj",
        "/CN=a",
    ]
    subprocess.run(["openssl", "req", *how, *files], check=True, capture_output=True)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    awq = json.dumps({"quantization_config": {"quant_method": "awq"}})
    texts = {
        "good.jinja": "{{ a }}",
        "page.jinja": "\n<!DOCTYPE html>",
        "plain/config.json": "{}",
        "awq/config.json": awq,
        "cut/config.json": "{}",
        "cut/tokenizer.json": '{"a": "' + "b" * (1 << 20),
        "pointer/config.json": "{}",
        "pointer/model.safetensors": POINTER,
        "nested/config.json": f'{{"llm_config": {awq}}}',
        "tag:8b/config.json": "{}",
        "both/config.json": "{}",
        "both/tokenizer.json": "{}",
        "both/tokenizer.model": POINTER,
        "both/model.safetensors": POINTER,
        "both/consolidated.safetensors": "\x02" + "\0" * 7 + "{}",
        "site/more-1.dist-info/entry_points.txt": "[vllm.general_plugins]\nmore = more:register",
        "lora/adapter_config.json": "{}",
        "lora/adapter_model.bin": "weights",
        "half/adapter_config.json": "{}",
        "vllm/config/model.py": 'ModelDType = Literal[\n    "auto",\n    "bfloat16",\n]\nA = "b"\n',
        "vllm/tool_parsers/__init__.py": '_TOOL_PARSERS_TO_REGISTER = {\n    "hermes": "a",\n}\n',
        "vllm/transformers_utils/chat_templates/built_in.jinja": "{{ a }}",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for name in ("a", "b"):
        make_pair(tmp_path, name)
    return tmp_path


WRONG = {
    "m --tensor-paralel-size 2": "did you mean --tensor-parallel-size?",
    "m --swap-space 4": "was removed in vLLM 0.18",
    "m --dtype bflot16": "has no bflot16 for --dtype: did you mean bfloat16?",
    "m --tool-call-parser zzz": "it takes hermes",
    "m -tp 2 -dp 2": "--tensor-parallel-size 2 times --data-parallel-size 2 needs 4 GPUs",
    "m --chat-template gone.jinja": "gone.jinja, which --chat-template names, is missing",
    "m --chat_template=page.jinja": "is a web page",
    "m --chat-template empty": "is a folder",
    "m --ssl-certfile a.crt --ssl-keyfile gone": "gone, which --ssl-keyfile names, is missing",
    "m --ssl-certfile a.crt --ssl-keyfile b.key": "do not belong together",
    "m --ssl-certfile good.jinja": "cannot be loaded",
    "m --lora-modules a=lora b=./gone": "./gone, which --lora-modules names, is missing",
    'm --lora-modules {"name":"a","path":"half"}': "half/adapter_model.safetensors is missing",
    "/gone/model": "the model /gone/model is missing",
    "empty": "is empty",
    "cut": "tokenizer.json is not valid JSON",
    "pointer": "is a git-lfs pointer",
    "plain -q awq_marlin": "the checkpoint is not quantized",
    "awq --quantization gptq": "the checkpoint is in awq",
}
SOUND = [
    "org/model -tp 2 --dtype BFloat16 --max_model_len 8 --no-enable-prefix-caching -O3",
    "m --tool-call-parser mine --tool-parser-plugin good.jinja",
    "m -tp 4 --distributed-executor-backend ray",
    "m -tp 4 --nnodes 2",
    "m --chat-template good.jinja --ssl-certfile a.crt --ssl-keyfile a.key --ssl-ca-certs b.crt",
    "m --chat-template built_in.jinja",
    "m --chat-template {{messages}}",
    "m --chat-template pipe --ssl-certfile pipe",
    "m --lora-modules a=lora b=org/adapter",
    "s3://bucket/a/model",
    "org/model-GGUF:Q4_K_M",
    "org/model/file.gguf",
    "./tag:8b",
    "both",
    "both --load-format mistral",
    "pointer --load-format tensorizer",
    "nested -q awq",
    "plain -q fp8",
    "awq -q awq_marlin",
    "awq -q moe_wna16",
]


def test_each_fault_gets_one_finding(files):
    for line, words in WRONG.items():
        problems = found(line, str(files / "vllm"), cards=(L4, L4))
        assert len(problems) == 1, line
        assert words in problems[0], line


def test_a_sound_line_gets_none(files):
    problems = {line: found(line, str(files / "vllm"), cards=(L4, L4)) for line in SOUND}

    assert problems == {line: [] for line in SOUND}


def test_a_value_that_an_installed_plugin_may_have_added_gets_none(files):
    case = situation("m --tool-call-parser mine", "0.26.0")
    engine = replace(case.engine, folder=str(files / "vllm"), path=(str(files / "site"),))

    assert list(find_problems(replace(case, engine=engine))) == []


@pytest.mark.real
@pytest.mark.gpu
@pytest.mark.parametrize("release", environments.RELEASES)
def test_the_choices_are_read_from_vllms_own_files(release):
    if not environments.is_installed(release):
        unavailable(f"vLLM {release} is not installed; scripts/test installs it")
    (folder,) = environments.environment(release).glob("lib/*/site-packages/vllm")
    choices = {
        "--attention-backend": "TRITON_ATTN",
        "--chat-template-content-format": "openai",
        "--dtype": "half",
        "--kv-cache-dtype": "fp8_e4m3",
        "--load-format": "safetensors",
        "--moe-backend": "marlin",
        "--quantization": "compressed-tensors",
        "--reasoning-parser": "deepseek_r1",
        "--tool-call-parser": "hermes",
    }
    for flag, choice in choices.items():
        assert found(f"m {flag} {choice}", str(folder)) == []
        assert found(f"m {flag} {choice}x", str(folder))[0].endswith(f"did you mean {choice}?")


def test_a_finding_that_is_wrong_costs_nothing(sim):
    sim.install()
    run = sim.serve("--chat-template", "/gone.jinja")

    assert run.ready()["flags"] == []
    assert "/gone.jinja" in run.events("warning")[0]["message"]


@pytest.mark.parametrize(("error", "place"), [("new words", 0), ("No space left on device", -1)])
def test_the_verdict_has_it_first_only_where_it_can_explain_the_failure(error, place):
    launch = Paper(error=error).launch("--chat-template /gone.jinja")

    assert len([each for each in launch.warnings if "/gone.jinja" in each]) == 1
    assert "/gone.jinja" in launch.verdict.fix.split("\n")[place]


def test_the_finding_that_vllm_has_failed_of_comes_before_the_others():
    first, second = (
        Paper().launch("--chat-template /gone.jinja --swap-space 4").verdict.fix.split("\n")
    )

    assert first.startswith("--swap-space was removed")
    assert second.startswith("also, /gone.jinja")


@pytest.mark.parametrize("token", [None, "granted"])
def test_a_gated_model_is_told_while_vllm_still_imports(sim, token):
    hub = FileHub(write_model(sim.folder / "repository"), token="granted")
    hub.is_gated = True
    sim.env |= {**hub.env, **({"HF_TOKEN": token} if token else {})}
    sim.install(import_s=600)
    try:
        run = sim.serve()
        wait_for(lambda: hub.weights_taken or run.events("warning"))
    finally:
        hub.close()

    told = [event["message"].partition(",")[0] for event in run.events("warning")]
    assert told == ([] if token else [f"{NAME} is gated"])


def test_a_model_of_modelscopes_is_looked_for_in_its_own_cache(tmp_path):
    env = {"VLLM_USE_MODELSCOPE": "True", "MODELSCOPE_CACHE": str(tmp_path)}
    request, folder = situation("org/model", env=env).request, tmp_path / "models/org/model"
    assert not is_whole_in_cache(request)
    folder.mkdir(parents=True)

    for name in ("config.json", "tokenizer.json", "pytorch_model.bin"):
        (folder / name).write_text("{}")

    assert is_whole_in_cache(request)

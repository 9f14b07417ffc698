"""Looking at packages and model files, in `doctor` and after a failure."""

import json
import sys

import pytest

from rigs.hardware import L4
from rigs.models import LLAMA, printed_json, write_model
from rigs.process import unshare
from rigs.simulation import uuid_of
from rigs.situations import request
from vllm_up._engine.release import Engine
from vllm_up._machine.model_files import is_whole_in_cache, model_problems
from vllm_up._machine.packages import package_problems
from vllm_up._machine.readings import Machine

HEADER = json.dumps({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode()
WEIGHTS = len(HEADER).to_bytes(8, "little") + HEADER + bytes(8)
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
INDEX = "model.safetensors.index.json"
WHOLE = {
    "config.json": json.dumps(LLAMA).encode(),
    "tokenizer.json": b"{}",
    INDEX: json.dumps({"weight_map": {"a": FIRST, "b": SECOND}}).encode(),
    FIRST: WEIGHTS,
    SECOND: WEIGHTS,
}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        if data is not None:
            (folder / name).write_bytes(data)
    return folder


def install(site, name, version, *requires, installer="pip"):
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    files = {"METADATA": "\n".join(lines).encode(), "INSTALLER": installer.encode()}
    write(site / f"{name}-{version}.dist-info", files)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, None),
        ({"config.json": b"\xef\xbb\xbf{}\r\n"}, None),
        ({"extra.safetensors": b"junk that the index does not name"}, None),
        ({SECOND: WEIGHTS[:-1]}, f"{SECOND} is cut short"),
        ({SECOND: WEIGHTS[:20]}, f"{SECOND} is cut short"),
        ({SECOND: b""}, f"{SECOND} is cut short"),
        ({SECOND: b"<html>Not Found</html>"}, "is not a safetensors file"),
        ({FIRST: b"version https://git-lfs.invalid/spec/v1\n"}, "lfs pull"),
        ({SECOND: None}, f"{SECOND} is missing"),
        ({INDEX: json.dumps({"weight_map": {"a": FIRST, "b": "x.bin"}}).encode()}, "x.bin is miss"),
        ({SECOND: None, INDEX: None}, f"{SECOND} is missing"),
        ({INDEX: b'{"weight_map'}, f"{INDEX} is not valid JSON"),
        ({"tokenizer.json": b"[" * 100_000}, "tokenizer.json is not valid JSON"),
    ],
)
def test_the_damaged_file_is_named_and_no_other(tmp_path, changes, words):
    folder = write(tmp_path / "model", WHOLE | changes)

    found = [f"{each.problem}: {each.fix}" for each in model_problems(request(str(folder)))]

    assert [words in line for line in found] == ([True] if words else [])


@pytest.mark.parametrize(
    ("changes", "is_whole"),
    [({}, True), ({SECOND: None}, False), ({FIRST: b""}, False), ({"tokenizer.json": None}, False)],
)
def test_only_a_whole_model_counts_as_cached(tmp_path, changes, is_whole):
    repository = tmp_path / "hub/models--org--model"
    write(repository / "refs", {"main": b"abc"})
    write(repository / "snapshots/abc", WHOLE | changes)
    line = request("org/model", {"HF_HOME": str(tmp_path)})

    assert is_whole_in_cache(line) == is_whole
    fixes = [problem.fix for problem in model_problems(line)]
    download = f"`hf download org/model {FIRST} --force-download`"
    assert fixes == ([download] if FIRST in changes else [])


def problems(site, driver=None):
    engine = Engine("0.30.0", python="/env/bin/python", path=(str(site),))
    return package_problems(engine, Machine(driver_cuda=driver))


@pytest.mark.parametrize(
    ("installer", "command"),
    [("pip", "/env/bin/python -m pip install"), ("uv", "uv pip install --python /env/bin/python")],
)
def test_a_broken_requirement_comes_with_the_command_that_mends_it(tmp_path, installer, command):
    needs = (
        "Transformers<5",
        "ray[cgraph]",
        'timm; extra == "audio"',
        'a; sys_platform == "win32"',
    )
    install(tmp_path, "vllm", "0.30.0", *needs, "not a requirement!", installer=installer)
    install(tmp_path, "transformers", "5.1.0")
    install(tmp_path, "ray", "2.50.0", 'cupy; extra == "cgraph"')

    fixes = [problem.fix for problem in problems(tmp_path)]

    assert fixes == [f"`{command} 'transformers<5'`", f"`{command} cupy`"]


def test_builds_for_another_torch_or_cuda_and_an_old_driver_are_found(tmp_path):
    install(tmp_path, "vllm", "0.30.0", "torch==2.9.0")
    install(tmp_path, "torch", "2.9.0+cu130")
    write(tmp_path / "torch", {"version.py": b"cuda: Optional[str] = '13.0'\n"})
    install(tmp_path, "triton", "3.5.0+cu130")
    assert problems(tmp_path, driver=(13, 0)) == []

    install(tmp_path, "flash_attn", "2.8.3+cu13torch2.8")
    install(tmp_path, "torchvision", "0.22.0", "torch==2.7.0")
    write(tmp_path / "vllm", {"_C.abi3.so": b"\x7fELF\0libcudart.so.12\0"})

    subjects = {problem.subject for problem in problems(tmp_path, driver=(12, 8))}
    assert subjects == {"flash-attn", "torchvision", "libcudart", "driver"}


def test_doctor_names_the_package_the_driver_and_the_file(sim):
    sim.install()
    install(sim.folder / "site", "vllm", "0.19.0", "no-such-package>=2")
    install(sim.folder / "site", "torch", "2.9.0")
    write(sim.folder / "site/torch", {"version.py": b"cuda = '13.0'\n"})
    folder = write(sim.folder / "model", WHOLE | {FIRST: None})

    found = printed_json(sim.launch("doctor", "--json", folder))["problems"]

    assert {"requirement", "old_driver", "model_file"} <= {each["name"] for each in found}
    assert sim.launch("doctor", "no/such/folder").wait() == 2


def test_after_a_failure_the_package_is_named(sim):
    sim.install(error="libfoo.so: undefined symbol: bar, in no_such_package")
    install(sim.folder / "site", "vllm", "0.19.0", "no-such-package>=2", "another-absent-one")

    run = sim.serve()

    assert run.wait() == 78
    (end,) = run.events("gave_up")
    assert (end["cause"], end["phase"]) == ("broken_install", "load")
    assert end["fix"].endswith("-m pip install 'no-such-package>=2'`")


def test_plan_says_that_a_removed_flag_will_be_refused(sim):
    sim.install("0.30.0")
    model = write_model(sim.folder / "model", weights_gib=2)

    def verdict(*flags):
        return printed_json(sim.launch("plan", "--json", model, *flags))["forecast"]["verdict"]

    assert verdict("--max_model_l=4k", "--no-enable-prefix-caching", "-cc.mode=0") == "should fit"
    assert "--swap-space was removed in vLLM 0.18" in verdict("--swap-space", "4")


@pytest.mark.parametrize(("version", "listed"), [("0.19.0", "1"), ("0.30.0", uuid_of(1))])
def test_uuids_become_indices_only_for_a_release_that_cannot_read_them(sim, version, listed):
    sim.plug([L4, L4])
    sim.install(version)

    assert sim.serve(env={"CUDA_VISIBLE_DEVICES": uuid_of(1)}).ready()["attempt"] == 1
    assert sim.records("starts")[0]["env"]["CUDA_VISIBLE_DEVICES"] == listed


def test_a_user_without_a_name_gets_one_before_the_first_attempt(sim):
    sim.install()
    nameless = (*unshare(), "unshare", "--map-user=54321")

    ready = sim.start(*nameless, sim.launcher, *sim.line()).ready()

    assert (ready["attempt"], ready["env"]) == (1, {"USER": "uid54321"})


def test_a_stalled_autotuner_is_ended_and_left_out(sim):
    sim.install(broken=["autotuner"])

    ready = sim.serve("--up-stall-timeout=1").ready()

    assert ready["flags"] == ["--no-enable-flashinfer-autotune"]


def test_the_toolkits_ptxas_is_found_by_cuda_home(sim):
    sim.install(broken=["ptxas"])
    ptxas = write(sim.folder / "cuda/bin", {}) / "ptxas"
    ptxas.symlink_to(sys.executable)

    ready = sim.serve(env={"CUDA_HOME": str(sim.folder / "cuda")}).ready()

    assert ready["env"]["TRITON_PTXAS_PATH"] == str(ptxas)

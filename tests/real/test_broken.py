"""Real vLLM, broken for real."""

import json
import shutil

import pytest

from rigs.process import free_port
from rigs.real import START_TIMEOUT_S, VLLM, answer, download
from vllm_up._engine.flags import refused_flags
from vllm_up._engine.locate import read_engine

pytestmark = [pytest.mark.real, pytest.mark.install]

WEIGHTS = "model.safetensors"
SMALL = ("--kv-cache-memory-bytes=400M",)
# Every spelling that the server's parser takes.
SPELLINGS = """
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
print("\\n", *parser._option_string_actions)
"""


@pytest.fixture(scope="module")
def original():
    return download()


def cut_off(folder):
    with (folder / WEIGHTS).open("r+b") as file:
        file.truncate(100 << 20)


def point_to_lfs(folder):
    (folder / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\nsize 269060552\n")


def lose_a_shard(folder):
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    (folder / WEIGHTS).rename(folder / first)
    shards = {"model.embed_tokens.weight": first, "model.norm.weight": second}
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": shards}))


def grow_the_config(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 4096}))


def cut_the_tokenizer(folder):
    (folder / "tokenizer.json").write_text('{"version": "1.0", "model": {')


def gave_up(run):
    code = run.wait(START_TIMEOUT_S)
    assert run.events("gave_up"), run.output[-6000:]
    # The first attempt may begin anew, if RAM comes free on this machine meanwhile.
    assert {event["attempt"] for event in run.events("attempt")} == {1}
    return code, run.events("gave_up")[0]


@pytest.mark.parametrize(
    ("damage", "cause", "words"),
    [
        (cut_off, "model_files", f"{WEIGHTS} is cut short"),
        (point_to_lfs, "model_files", "lfs pull"),
        (lose_a_shard, "model_files", "model-00002-of-00002.safetensors is missing"),
        (grow_the_config, "weights_mismatch", "config.json"),
        (cut_the_tokenizer, "model_files", "tokenizer.json is not valid JSON"),
    ],
)
def test_a_damaged_model(bench, installed, original, tmp_path, damage, cause, words):
    folder = shutil.copytree(original, tmp_path / "model")
    damage(folder)

    run = bench.serve(installed("wheel"), model=folder, flags=SMALL)

    code, end = gave_up(run)
    assert (code, end["cause"]) == (78, cause)
    assert words in end["fix"]
    lines = (line for line in run.output.splitlines() if not line.startswith('{"event"'))
    (tmp_path / "log").write_text("\n".join(lines))
    explained = bench.start(installed("wheel"), "explain", tmp_path / "log")
    assert (explained.wait(), f"({cause})" in explained.stdout) == (0, True), explained.stdout


def test_a_missing_package(bench, installed, tmp_path):
    (site,) = VLLM.parent.glob("lib/python3*/site-packages")
    shutil.copytree(VLLM, tmp_path / "bin", symlinks=True)
    shutil.copy(VLLM.parent / "pyvenv.cfg", tmp_path)
    (lean := tmp_path / site.relative_to(VLLM.parent)).mkdir(parents=True)
    for path in site.iterdir():
        if not path.name.startswith("msgspec"):
            (lean / path.name).symlink_to(path)
    program = (tmp_path / "bin/python", "-m", "vllm.entrypoints.cli.main", "serve")

    code, end = gave_up(bench.serve(installed("wheel"), *program))

    assert (code, end["cause"]) == (78, "broken_install")
    assert "requires msgspec" in end["fix"]
    assert f"{program[0]}" in end["fix"]


def test_a_removed_flag(bench, installed):
    code, end = gave_up(bench.serve(installed("wheel"), flags=("--swap-space", "4")))

    assert (code, end["cause"]) == (78, "bad_args")
    assert "--swap-space was removed in vLLM 0.18" in end["fix"]


def test_no_flag_of_the_real_parser_is_called_refused(bench):
    run = bench.start(VLLM / "python", "-c", SPELLINGS)
    assert run.wait(START_TIMEOUT_S) == 0
    spellings = run.stdout.splitlines()[-1].split()

    assert len(spellings) > 300
    assert refused_flags(spellings, read_engine([str(VLLM / "python")], {})) == []


def test_with_the_hub_down_a_cached_model_is_served_offline(bench, installed, original):
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}

    run = bench.serve(installed("wheel"), flags=SMALL, env=env)

    assert run.ready(START_TIMEOUT_S)["env"] == {"HF_HUB_OFFLINE": "1"}
    assert run.events("attempt_failed")[0]["cause"] == "hub"
    assert "Paris" in answer(bench.port)

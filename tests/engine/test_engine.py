"""Finding an installation, and telling what it can do."""

import re
import sys
from dataclasses import replace

import pytest

from rigs.installs import ROOT
from rigs.situations import read, situation
from vllm_up._engine.locate import read_engine
from vllm_up._engine.release import Regime, describe_engine
from vllm_up._logs.diagnose import diagnose
from vllm_up._policy.decide import decide
from vllm_up._situation import Plan
from vllm_up._situation.failure import Incident

AUTO = {"engine/arg_utils.py": 'human_readable_int_or_auto "--max-cudagraph-capture-size"'}


@pytest.mark.parametrize(
    ("version", "files", "release"),
    [
        ("0.19.0+cu130", {}, (0, 19, 0)),
        ("0.6.6.post1", {}, (0, 6, 6)),
        ("0.19.0", AUTO, (0, 19, 0)),
        ("0.1.dev123+gabc", AUTO, (0, 14, 0)),
        ("26.5", AUTO, (0, 14, 0)),
        ("0.33.1.dev7", {"v1/worker/extensible_kv_cache.py": ""}, (0, 34, 0)),
        ("1.2.0", {}, (1, 2, 0)),
    ],
)
def test_a_build_is_dated_by_its_number_and_its_files(version, files, release):
    assert describe_engine(version, None, files.get).release == release


def test_a_flag_that_was_carried_back_does_not_outweigh_a_number():
    files = {"engine/arg_utils.py": AUTO["engine/arg_utils.py"] + ' "--spec-method"'}

    assert describe_engine("0.19.0+vendor", None, files.get).release == (0, 19, 0)
    assert describe_engine("0.1.dev9", None, files.get).release == (0, 22, 0)


GRAPHS = {**AUTO, "envs.py": "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS: bool = True"}
MEASURES = {**GRAPHS, "v1/worker/extensible_kv_cache.py": ""}


def installed(version, files, **machine):
    return replace(situation(**machine), engine=describe_engine(version, None, files.get))


@pytest.mark.parametrize(
    ("version", "files", "regime"),
    [
        ("0.1.dev123+gabc", {"worker/worker.py": ""}, Regime.BLIND),
        ("0.1.dev123+gabc", {"envs.py": "VLLM_USE_V1: bool = True"}, Regime.SUBTRACTS),
        ("0.1.dev123+gabc", AUTO, Regime.CHECKS),
        ("0.1.dev123+gabc", GRAPHS, Regime.CHECKS_WITH_GRAPHS),
        ("0.1.dev123+gabc", MEASURES, Regime.MEASURES),
        ("0.99.0", MEASURES, Regime.MEASURES),
        ("2.0.0rc1", MEASURES, Regime.MEASURES),
    ],
)
def test_a_build_with_an_unknown_number_gets_the_regime_of_its_files(version, files, regime):
    assert installed(version, files).regime is regime


@pytest.mark.parametrize("version", ["0.99.0", "0.1.dev123+gabc"])
@pytest.mark.parametrize("flag", ["--max-cudagraph-capture-size", "--cuda-graph-sizes", None])
def test_a_build_with_an_unknown_number_is_cured_with_the_flags_that_it_has(version, flag):
    here = installed(version, {**MEASURES, "engine/arg_utils.py": f"'{flag}'"})
    failure = diagnose(read("Capturing CUDA graphs\nCUDA out of memory."), 1)

    plan = decide(here, Plan(), Incident(failure))

    assert set(plan.flags) == {flag or "--enforce-eager"}


def test_the_installations_own_flags_beat_its_number():
    engine = describe_engine("0.35.0", None, {"engine/arg_utils.py": "'--cuda-graph-sizes'"}.get)

    assert (engine.optional_flags, engine.has_auto_length) == ({"--cuda-graph-sizes"}, False)


def test_an_installation_that_tells_nothing_gets_no_optional_flag():
    engine = describe_engine(None, None, lambda _name: None)

    assert (engine.optional_flags, engine.has_auto_length) == (set(), False)


@pytest.mark.parametrize(
    "head",
    ["#!{python}", "#!/usr/bin/env -S {python} -u", '#!/bin/sh\n\'\'\'exec\' "{python}" "$0" "$@"'],
)
def test_the_scripts_own_interpreter_is_asked_and_vllm_is_not_imported(tmp_path, monkeypatch, head):
    for name in ("site/vllm", "bin", "vllm"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "site/vllm/__init__.py").write_text("raise SystemExit")
    (tmp_path / "site/vllm/_version.py").write_text("__version__ = version = '0.21.0'")
    # A checkout in the working directory is not what the script would import.
    (tmp_path / "vllm/__init__.py").touch()
    monkeypatch.chdir(tmp_path)
    python, script = tmp_path / "python3.11", tmp_path / "bin/vllm"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path}/site exec {sys.executable} "$@"')
    script.write_text(head.format(python=python) + "\n")
    for path in (python, script):
        path.chmod(0o755)

    assert read_engine([str(script), "serve"], {}).version == "0.21.0"


def test_no_release_is_compared_by_number_outside_the_table():
    source = ROOT / "src/vllm_up"
    files = [path for path in source.rglob("*.py") if "_engine" not in path.parts]
    by_number = re.compile(r"[<>=] \(0, \d+[,)]|\(0, \d+(?:, \d+)?\) [<>=]|Releases\(\"")

    assert len(files) > 100
    assert [path.name for path in files if by_number.search(path.read_text())] == []


def test_the_single_file_holds_the_history_of_flags(sim, single_file):
    (sim.folder / "log").write_text("vllm: error: unrecognized arguments: --swap-space 4\n")

    run = sim.start(sys.executable, "-S", single_file, "explain", "log")

    assert run.wait() == 0
    assert "--swap-space was removed in vLLM 0.18" in run.stdout

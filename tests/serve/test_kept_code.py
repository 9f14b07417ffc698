"""Kept code never costs a server, and is deleted only once a start without it has worked."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from rigs.process import send_request, wait_for, with_mounts
from vllm_up._store.compiled import CompiledCode

KEPT = "--up-cache-dir=kept"


def served_once(sim, *flags):
    run = sim.serve(KEPT, *flags)
    run.ready()
    run.end()
    return run


def plant(sim, text):
    """A file that the next start of this vLLM loads."""
    sim.install()
    artifact = Path(served_once(sim).events("caches")[0]["env"]["VLLM_CACHE_ROOT"], "artifact")
    artifact.parent.mkdir()
    artifact.write_text(text)
    return artifact


def causes(run):
    return [event["cause"] for event in run.events("attempt_failed")]


def test_a_stale_artifact_costs_no_graphs(sim):
    artifact = plant(sim, "stale")
    run = sim.serve(KEPT)

    assert (run.ready()["flags"], causes(run)) == ([], ["kept_code"])
    wait_for(lambda: not artifact.exists())


def test_nor_does_one_in_the_users_own_cache_which_is_left_as_it_is(sim):
    sim.install()
    (artifact := sim.folder / "artifact").write_text("stale")

    ready = sim.serve(env={"VLLM_CACHE_ROOT": str(sim.folder)}).ready()

    assert (ready["flags"], ready["env"]) == ([], {"VLLM_DISABLE_COMPILE_CACHE": "1"})
    assert artifact.exists()


def test_damaged_bytecode_is_discarded_and_the_start_goes_on(sim):
    sim.install()
    sim.copy_without_bytecode()
    folder = Path(served_once(sim).events("caches")[0]["env"]["PYTHONPYCACHEPREFIX"])
    (compiled,) = folder.rglob("vllm/core.*.pyc")
    compiled.write_bytes(compiled.read_bytes()[:100])
    run = sim.serve(KEPT)

    assert (run.ready()["flags"], causes(run)) == ([], ["kept_code"])
    wait_for(lambda: not compiled.exists())


@pytest.mark.parametrize(
    ("error", "flags"),
    [
        ("No CUDA GPUs are available", ()),
        ("No CUDA GPUs are available", ("--up-attempts=1",)),
        ("something that nobody has seen", ()),
    ],
)
def test_a_start_that_fails_for_another_reason_leaves_it_for_the_next(sim, error, flags):
    artifact = plant(sim, "sound")
    sim.install(error=error)
    assert sim.serve(KEPT, *flags).wait() != 0
    sim.install()

    assert served_once(sim).events("caches")[0]["warm"]
    assert artifact.exists()


def test_it_stays_where_the_start_fails_alike_without_it(sim):
    artifact = plant(sim, "sound")
    sim.install(crash_unless_eager=True)

    run = served_once(sim)

    assert causes(run)[0] == "kept_code"
    assert run.ready()["flags"][-1] == "--enforce-eager"
    assert served_once(sim, "--enforce-eager").events("caches")[0]["warm"]
    assert artifact.exists()


@pytest.mark.parametrize("flags", [("--up-attempts=1",), ("--nnodes=2",)])
def test_where_no_retry_can_follow_the_next_start_does_without_it(sim, flags):
    artifact = plant(sim, "stale")
    failed = sim.serve(KEPT, *flags)
    assert failed.wait() not in (0, 78)
    assert "start again" in failed.events("gave_up")[0]["fix"]
    assert artifact.exists()

    ready = sim.serve(KEPT, *flags).ready()

    assert (ready["attempt"], ready["flags"]) == (1, [])
    wait_for(lambda: not artifact.exists())


def test_what_later_launches_have_cleared_comes_back_into_use(sim):
    artifact = plant(sim, "sound")
    sim.install(error="something that nobody has seen")
    for _ in range(2):
        assert sim.serve(KEPT, "--up-attempts=1").wait() != 0
    sim.install()

    assert not served_once(sim).events("caches")
    assert served_once(sim).events("caches")[0]["warm"]
    assert artifact.exists()


@pytest.mark.parametrize("fills_up", ["before", "during"])
def test_it_makes_way_on_a_disk_that_has_filled_up(sim, fills_up):
    sim.install(error="[Errno 28] No space left on device")
    (sim.folder / "disk").mkdir()
    old = f"disk/kept/build-{'0' * 16}"
    fill = "mount -o remount,size=1g disk"
    mounts = ["mount -t tmpfs -o size=3g tmpfs disk", f"mkdir -m 700 disk/kept {old}"]
    mounts += [f"echo | tee {old}/in-use", fill if fills_up == "before" else "true"]
    meanwhile = f"until [ -e starts.jsonl ]; do sleep 0.05; done; {fill}; rm paused"
    script = f'touch paused; ({meanwhile}) & "$@"; wait; ls disk/kept'
    line = ("sh", "-c", script, "-", sim.launcher, *sim.line("--up-cache-dir=disk/kept"))

    run = sim.start(*with_mounts(mounts, line, may_mount=True))

    assert run.wait() == 0
    assert run.events("gave_up")[0]["cause"] == "disk_full"
    assert "build-" not in run.stdout


def test_after_a_death_it_goes_before_any_graphs_do(sim):
    artifact = plant(sim, "sound")
    artifact.unlink()
    artifact.parent.rmdir()
    run = sim.serve(KEPT, "--up-restarts=2")
    for deaths in (0, 1):
        wait_for(lambda: len(run.events("ready")) > deaths)  # noqa: B023
        artifact.parent.mkdir(exist_ok=True)
        send_request(sim.port, does="fault_in_any_graph")

    wait_for(lambda: len(run.events("ready")) == 3)

    assert [event["warm"] for event in run.events("caches")] == [False, True]
    assert "VLLM_CACHE_ROOT" not in sim.records("starts")[-1]["env"]
    assert run.events("ready")[-1]["flags"] == []


def test_a_death_with_no_error_of_its_own_leaves_it_in_use(sim):
    artifact = plant(sim, "sound")
    run = sim.serve(KEPT, "--up-restarts=1")
    run.ready()

    os.kill(sim.records("cores")[-1]["pid"], signal.SIGKILL)

    wait_for(lambda: len(run.events("ready")) == 2)
    assert run.events("engine_died")[0]["cause"] == "other"
    assert artifact.is_relative_to(sim.records("starts")[-1]["env"]["VLLM_CACHE_ROOT"])


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "whole.so"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", path], input=b"int x;", check=True)
    return path.read_bytes()


def test_what_a_killed_compiler_left_is_removed_and_nothing_else(sim, library):
    folder = plant(sim, "sound").parent
    unfinished = {"empty.so": b"", "cut.so": library[:-1], "zeros.so": bytes(4096), "a.json": b""}
    whole = {"whole.so": library, "b.json": b"{}", "c.lock": b"", "__init__.py": b""}
    for name, data in (unfinished | whole).items():
        (folder / name).write_bytes(data)

    served_once(sim)

    assert {path.name for path in folder.iterdir()} == {"artifact", *whole}


def test_what_another_server_may_still_be_linking_is_left(tmp_path):
    ours, _other = (CompiledCode(tmp_path / "kept", "a" * 16) for _ in range(2))
    new, old = ours.folder / "new.so", ours.folder / "old.so"
    new.touch()
    old.touch()
    os.utime(old, (0, time.time() - 3600))

    assert ours.remove_unfinished() == 1
    assert (new.exists(), old.exists()) == (True, False)

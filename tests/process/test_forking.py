"""`--up-fast`: one import for all processes and retries, and the ordinary way wherever in doubt."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from rigs.hardware import LLAMA_8B, SPARK
from rigs.installs import ROOT
from rigs.process import descendants, is_running, read_proc, state_of, unavailable, wait_for
from rigs.simulation import SPAWNING
from vllm_up._helper import HOOK_FOLDER
from vllm_up._process.parent import is_deadlocked

FAST = "--up-fast=on"


def install(sim, python=sys.executable, **behaviour):
    sim.install("0.30.0", **behaviour)
    sim.script("vllm", SPAWNING, python)


def parents(run):
    names = {pid: read_proc(Path(f"/proc/{pid}/comm")) for pid in descendants(run.pid)}
    return [pid for pid, name in names.items() if name == b"vllm-up-parent\n"]


def assert_imported_once_for_two_attempts(sim, python):
    install(sim, python, model=LLAMA_8B, sets_for_children={"SIM_SET_LATER": "1"})
    run = sim.serve(FAST)

    ready = run.ready()

    assert (ready["attempt"], ready["saved"]["forks"]) == (2, 4)
    assert len(sim.records("imports")) == 1
    assert sim.records("inspected") == [{"question": "a model"}] * 2
    assert sim.records("inspector") == [{"children": ""}] * 2
    assert ready["flags"][0] in sim.records("starts")[1]["argv"]
    core, worker = sim.records("spawned")[2:]
    assert (core["parent"], worker["parent"]) == (sim.served["pid"], core["pid"])
    assert (worker["env"]["SIM_SET_LATER"], worker["open_files"]) == ("1", 777)
    wait_for(lambda: not parents(run))
    run.send(signal.SIGTERM)
    assert run.wait() == 0
    wait_for(sim.is_idle)


def test_every_process_and_the_retry_come_from_one_import(sim):
    assert_imported_once_for_two_attempts(sim, sys.executable)


@pytest.mark.install
@pytest.mark.xdist_group("pythons")
@pytest.mark.parametrize("version", ["3.10", "3.12", "3.13"])
def test_on_other_pythons(sim, version):
    prefix = ROOT / f".cache/python{version}"
    if not (prefix / "bin/python").exists():
        if not shutil.which("micromamba"):
            unavailable("other Pythons are installed by micromamba")
        create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge"]
        subprocess.run([*create, f"python={version}"], check=True, capture_output=True)
    (sim.folder / "site/yaml").symlink_to(Path(yaml.__file__).parent)

    assert_imported_once_for_two_attempts(sim, prefix / "bin/python")


@pytest.mark.parametrize(
    ("behaviour", "why"),
    [
        ({"imports_leave": ["thread"]}, "a Python thread runs"),
        ({"imports_leave": ["native_thread"]}, "a native thread runs"),
        ({"imports_leave": ["cuda"]}, "CUDA is initialised"),
        ({"sets_for_children": {"SIM_READ_AT_IMPORT": "new"}}, "SIM_READ_AT_IMPORT has changed"),
        ({"sets_for_children": {"GOMP_CPU_AFFINITY": "0"}}, "GOMP_CPU_AFFINITY has changed"),
        ({"sets_for_children": {"CUDA_VISIBLE_DEVICES": "0"}}, "CUDA_VISIBLE_DEVICES has changed"),
        ({"numactl": "bin/numa"}, "through a wrapper"),
    ],
)
def test_where_a_fork_could_differ_a_new_python_is_started(sim, behaviour, why):
    install(sim, **behaviour)
    sim.script("numa", f'exec {sys.executable} "$@"', "/bin/sh")

    ready = sim.serve(FAST).ready()

    assert ready["attempt"] == 1
    assert why in ready["saved"]["note"]
    assert [each["is_fork"] for each in sim.records("spawned")] == [False, False]


@pytest.mark.parametrize("child", ["fails_in_a_fork", "hangs_in_a_fork"])
def test_what_forking_could_explain_is_repeated_the_ordinary_way_and_remembered(sim, child):
    install(sim, child=child)
    run = sim.serve(FAST, "--up-stall-timeout=3")

    ready = run.ready(60)

    assert (ready["attempt"], ready["flags"]) == (2, [])
    assert run.events("attempt_failed")[0]["cause"] == "forking"
    assert not parents(run)
    run.end()
    assert sim.serve(FAST, "--up-stall-timeout=3").ready()["attempt"] == 1


def test_a_failure_that_comes_without_forking_too_does_not_turn_it_off(sim):
    install(sim, child="fails")
    run = sim.serve(FAST)
    assert run.wait() == 1
    assert run.events("gave_up")[0]["cause"] != "forking"
    install(sim)

    assert sim.serve(FAST).ready()["saved"]["forks"] == 3


@pytest.mark.parametrize(
    ("flags", "forks"), [((), 3), (("--up-fast=off",), 0), (("--up-attempts=2",), 0)]
)
def test_on_a_gpu_it_is_on_wherever_an_ordinary_start_could_follow(sim, flags, forks):
    install(sim)

    saved = sim.serve(*flags).ready()["saved"]

    assert (saved["forks"], saved["note"]) == (forks, None)
    assert [each["imported_ahead"] for each in sim.records("spawned")] == [forks > 0] * 2


@pytest.mark.parametrize("trouble", ["cuda", "thread", "fails", "crashes", "variable", "plugin"])
def test_a_spare_that_is_unfit_gives_way_to_the_ordinary_parent(sim, trouble):
    later = {"SIM_READ_BY_WORKER": "new"} if trouble == "variable" else {}
    install(sim, worker_import=trouble, sets_for_children=later)
    if trouble == "plugin":
        plugins = "[vllm.general_plugins]\npatch = stranger:patch\n"
        next(sim.folder.glob("site/nvidia*")).joinpath("entry_points.txt").write_text(plugins)

    ready = sim.serve().ready()

    core = sim.records("spawned")[0]
    assert (ready["attempt"], core["is_fork"], core["imported_ahead"]) == (1, True, False)
    assert core["read_by_worker"] == later.get("SIM_READ_BY_WORKER")


@pytest.mark.parametrize(("folder", "is_fork"), [("compat", False), ("opencv", True)])
def test_libraries_that_the_imports_name_reach_the_engine(sim, folder, is_fork):
    install(sim, imports_leave=[folder])
    (sim.folder / "compat").mkdir()
    shutil.copy(sim.libraries / "cuda/libcuda.so.1", sim.folder / "compat")

    sim.serve().ready()

    assert sim.records("spawned")[0]["is_fork"] == is_fork


def test_a_parent_that_answers_too_late_leaves_no_second_server(sim):
    code = f"""
import os, socket, sys, time
sys.path.insert(0, {HOOK_FOLDER!r})
from vllm_up_fork.parent import ask, be_parent, has_hung_up
ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
if os.fork():
    ours.settimeout(1)
    print(ask(ours, dict(words=[]), dict([(1, 1)])))
    ours.close()
    os.wait()
else:
    ours.close()
    be_parent(theirs, theirs, lambda job: print("asked") or not has_hung_up(theirs, None))
    time.sleep(600)
"""
    run = sim.start(sys.executable, "-c", code)

    assert run.wait() == 0
    assert "asked" in run.stdout
    wait_for(sim.is_idle)


def test_a_fork_is_bound_as_numactl_would_bind_it(sim):
    cpu = max(os.sched_getaffinity(0))
    numactl = ["numactl", f"--physcpubind={cpu}", "--preferred=0"]
    if not shutil.which("numactl") or subprocess.run([*numactl, "true"]).returncode:
        unavailable("needs numactl, and the right to set a memory policy")
    install(sim, numactl="bin/numa_wrapper.sh")
    sim.script("numa_wrapper.sh", f'exec {" ".join(numactl)} {sys.executable} "$@"', "/bin/sh")

    sim.serve().ready()

    core, worker = sim.records("spawned")
    assert (core["is_fork"], core["cpus"], core["memory_policy"]) == (True, [cpu], "prefer:0")
    assert (worker["is_fork"], worker["cpus"], worker["memory_policy"]) == (True, [cpu], "prefer:0")
    assert os.sched_getaffinity(sim.served["pid"]) == os.sched_getaffinity(0)


def kill_and_await_restart(sim, run):
    before = len(run.events("ready"))
    os.kill(sim.served["pid"], signal.SIGKILL)
    wait_for(lambda: len(run.events("ready")) > before)


def test_restarts_come_from_the_same_import_until_a_file_of_it_changes(sim):
    install(sim)
    sim.copy_without_bytecode()
    run = sim.serve("--up-restarts=3")
    run.ready()

    kill_and_await_restart(sim, run)
    kill_and_await_restart(sim, run)
    assert len(sim.records("imports")) == 1
    with (sim.folder / "site/vllm/server.py").open("a") as source:
        source.write("# An upgrade.\n")
    kill_and_await_restart(sim, run)

    assert len(sim.records("imports")) == 2
    assert [event["attempt"] for event in run.events("ready")] == [1] * 4
    run.end()
    wait_for(sim.is_idle)


def test_on_unified_memory_no_parent_holds_any_once_the_engine_has_begun(sim):
    sim.be(SPARK)
    install(sim)
    with sim.paused():
        run = sim.serve("--up-restarts=1")
        wait_for(lambda: sim.records("cores"))

        wait_for(lambda: not parents(run))

    run.ready()
    assert sim.records("spawned")[0]["is_fork"]


def test_a_script_that_does_more_than_call_vllm_is_run_as_it_is(sim):
    install(sim)
    sim.script("vllm", f"import os\nos.environ['SIM_READ_AT_IMPORT'] = 'mine'\n{SPAWNING}")
    run = sim.serve(FAST)

    run.ready()

    assert "--up-fast is not applied" in run.events("warning")[0]["message"]
    assert {each["read_at_import"] for each in sim.records("spawned")} == {"mine"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_parent_outlasts_a_launcher_that_ends_during_a_start(sim, number):
    install(sim)
    with sim.paused():
        run = sim.serve(FAST, "--api-key=very-secret")
        wait_for(lambda: sim.records("cores"))
        pids = descendants(run.pid)
        assert parents(run)

        os.kill(run.pid, number)

        assert run.wait() in (143, -9)
        wait_for(lambda: not any(map(is_running, pids)))
    assert "very-secret" not in run.output


def test_a_fork_that_waits_for_a_download_is_left_to(sim):
    install(sim, child="waits_for_a_download", load_s=3)

    assert sim.serve(FAST, "--up-stall-timeout=1").ready(60)["attempt"] == 1


@pytest.mark.parametrize(
    ("wait", "is_proof"),
    [
        ("lock.acquire()", True),
        ("time.sleep(600)", False),
        ("lock.acquire(timeout=600)", False),
        ("fcntl.flock(open('lock'), fcntl.LOCK_EX)", False),
        ("ours.recv(1)", False),
        ("threading.Thread(target=ours.recv, args=(1,)).start(); lock.acquire()", False),
        ("multiprocessing.Semaphore(0).acquire()", False),
    ],
)
def test_only_a_wait_that_nothing_could_end_is_a_deadlock(sim, wait, is_proof):
    code = f"""
import fcntl, multiprocessing, socket, threading, time
lock, (ours, theirs), file = threading.Lock(), socket.socketpair(), open('lock', 'w')
lock.acquire(), fcntl.flock(file, fcntl.LOCK_EX), print('waits')
{wait}"""
    run = sim.start(sys.executable, "-c", code)
    wait_for(lambda: run.stdout and state_of(run.pid) == "S")

    wait_for(lambda: all(is_deadlocked(run.pid) == is_proof for _ in range(20)), 5)


@pytest.mark.parametrize("as_module", [False, True])
def test_the_import_path_is_plain_vllms(sim, as_module):
    install(sim)
    module = (sys.executable, "-m", "vllm.entrypoints.cli.main")
    line = (*module, *sim.line()[1:]) if as_module else sim.line()
    for name in () if as_module else ("random", "json", "runpy"):
        (sim.folder / f"{name}.py").write_text("open('imported', 'w')")

    assert sim.launch(*line, FAST).ready()["saved"]["forks"]

    assert not (sim.folder / "imported").exists()
    head = sim.folder if as_module else sim.folder / "bin"
    path = sim.records("spawned")[0]["path"]
    assert (path[0], path[1]) == (str(head), str(sim.folder / "site"))
    assert "" not in path

"""Who else holds the memory or the port is named: a server of ours, or another process."""

import json
import os
import pwd
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from rigs.hardware import GIB, L4, LLAMA_8B, SPARK, model
from rigs.process import free_port, unavailable, wait_for
from rigs.situations import situation
from tests.process.test_own_faults import BROKEN_LAUNCHER
from vllm_up._machine.readings import Gpu, Holder, Machine, Server
from vllm_up._policy.advice.memory import describe_holders, shrink_servers
from vllm_up._process.identity import short_command
from vllm_up._serve.neighbours import with_names
from vllm_up._store import roster
from vllm_up._store.snapshot import Snapshot, read_snapshot, snapshot_as_json

CONTAINER = ("unshare", "--user", "--map-root-user", "--pid", "--kill-child", "--mount-proc")
OPTIONS = "with `--up-requests N` or `--up-memory SIZE`"


@pytest.fixture
def contained():
    if subprocess.run([*CONTAINER, "true"], capture_output=True).returncode:
        unavailable("no PID namespace can be made")
    return CONTAINER


def first_server(sim, *flags, lead=()):
    run = sim.start(*lead, sim.launcher, "org/first", "--port", str(sim.port), *flags)
    run.ready()
    return run


def fix_for_second(sim, lead=(), env=None):
    run = sim.start(*lead, sim.launcher, "org/second", "--port", str(free_port()), env=env)
    assert run.wait() == 75
    return run.events("gave_up")[0]["fix"]


def test_a_server_on_a_spark_is_named_with_the_option_to_give_it(sim):
    sim.be(SPARK)
    sim.install("0.35.0", model=model(30, 32, 32768))
    first = first_server(sim)

    fix = fix_for_second(sim, env={"VLLMUP_STATE_DIR": str(sim.folder / "other")})

    assert f"server org/first on 0.0.0.0:{sim.port} (pid {first.pid}) {OPTIONS}" in fix


def test_a_server_in_another_container_is_named_without_a_wrong_pid(sim, contained):
    sim.install("0.35.0", model=LLAMA_8B)
    first = first_server(sim, "--up-memory=20G", lead=contained)
    (sim.folder / "own").mkdir()

    fix = fix_for_second(sim, lead=contained, env={"TMPDIR": str(sim.folder / "own")})

    # unshare passes no other signal on.
    first.send(signal.SIGKILL)
    assert f"org/first on 0.0.0.0:{sim.port} (outside this container) with less than" in fix
    assert "--up-memory 20G" in fix


def test_a_server_that_was_killed_or_is_on_another_gpu_is_not_blamed(sim):
    sim.plug([L4.using(6), L4])
    sim.install("0.35.0")
    first_server(sim, "--up-memory=7G", lead=("env", "CUDA_VISIBLE_DEVICES=1"))
    killed = sim.launch("org/killed", "--port", str(free_port()), "--up-memory=7G")
    killed.ready()
    killed.send(signal.SIGKILL)
    killed.wait()
    sim.install("0.35.0", model=LLAMA_8B)

    fix = fix_for_second(sim, env={"CUDA_VISIBLE_DEVICES": "0"})

    assert "process 4242" in fix
    assert "vllm-up server" not in fix
    assert [json.loads(path.read_text())["model"] for path in sim.state.glob("*.server")] == [
        "org/first"
    ]


def test_the_server_that_has_the_port_is_named_at_once_and_in_the_error(sim, clock):
    sim.install()
    first = first_server(sim, "--api-key=open-sesame")
    named = f"the vllm-up server org/first on 0.0.0.0:{sim.port} (pid {first.pid})"

    second = sim.serve("--host=127.0.0.1")
    wait_for(lambda: second.events("waiting"))
    clock.skip_until(second.has_ended)

    for name in ("waiting", "error"):
        assert named in second.events(name)[0]["message"]
        assert "another --port" in second.events(name)[0]["message"]
    assert "open-sesame" not in second.output


def test_the_holder_of_the_port_is_looked_for_with_the_lines_own_options(sim):
    sim.install()
    state = f"--up-state-dir={sim.folder / 'shared'}"
    first_server(sim, "--host=127.0.0.1", state)
    (sim.folder / "own").mkdir()
    env = {"TMPDIR": str(sim.folder / "own"), "VLLMUP_MEMORY": "no size"}

    second = sim.serve("--host=127.0.0.1", state, "--up-memory=8G", env=env)

    second.wait_until(lambda: second.events("waiting"))
    assert not second.events("error")
    assert "server org/first" in second.events("waiting")[0]["holder"]


@pytest.mark.parametrize("name", ["server_at", "describe_holder"])
def test_a_fault_in_naming_the_holder_of_the_port_does_not_cost_the_start(sim, name):
    sim.install()
    code = BROKEN_LAUNCHER.format(owner="vllm_up._serve.address", name=name)

    with socket.create_server(("127.0.0.1", sim.port)):
        run = sim.start(sim.script("broken", code), *sim.line("--host=127.0.0.1"))
        run.wait_until(lambda: run.events("waiting"))

    run.ready()
    assert "bug" in run.events("warning")[0]["message"]


@pytest.fixture
def trainer(sim):
    """A process that has loaded CUDA, with a secret on its line."""
    script = sim.folder / "train.py"
    script.write_text("import ctypes, time; ctypes.CDLL('libcuda.so.1'); print(1); time.sleep(99)")
    run = sim.start(sys.executable, "-u", script, "open-sesame")
    wait_for(lambda: run.stdout)
    return run


def test_a_holder_is_named_by_owner_and_command_only_if_it_uses_the_gpu(sim, trainer):
    bystander = sim.start("sleep", "99")
    request = situation("", env=sim.env).request

    def named(pid):
        gpus = (Gpu("L4", holders=(Holder(pid, GIB),)),)
        return describe_holders(*with_names(gpus, request))

    who = f"{pwd.getpwuid(os.getuid()).pw_name}: {Path(sys.executable).name} train.py"
    assert named(trainer.pid) == f"process {trainer.pid} (1.00 GiB, {who})"
    assert named(bystander.pid) == f"process {bystander.pid} (1.00 GiB)"


def test_in_a_container_the_drivers_ids_count_only_if_all_fit(sim, contained):
    code = (
        "import ctypes; ctypes.CDLL('libcuda.so.1')\n"
        "from vllm_up._process.identity import visible_gpu_users as seen\n"
        "print(seen([1]), seen([1, 4242]))"
    )
    run = sim.start(*contained, sys.executable, "-c", code)

    assert (run.wait(), run.stdout) == (0, "{1} set()\n")


def test_a_servers_own_processes_count_as_that_server(sim):
    code = (
        "import ctypes, os, pathlib, sys, time\n"
        "from vllm_up._store.roster import Entry, enter\n"
        "entry = Entry('org/\\x1b[2Jfirst', hostname=os.uname()[1], memories=('GPU-1',))\n"
        "listing = enter([pathlib.Path(os.environ['TMPDIR'])], entry)\n"
        "if not os.fork(): ctypes.CDLL('libcuda.so.1'); print(os.getpid())\n"
        "time.sleep(99)"
    )
    launcher = sim.start(sys.executable, "-c", code)
    engine = int(wait_for(lambda: launcher.stdout))
    gpu = Gpu("L4", uuid="GPU-1", holders=(Holder(engine, 2 * GIB),))

    gpus = with_names((gpu,), situation("", env=sim.env).request)

    os.kill(engine, signal.SIGKILL)
    assert (
        describe_holders(*gpus)
        == f"the vllm-up server org/ [2Jfirst (pid {launcher.pid}, 2.00 GiB)"
    )


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["/usr/bin/python3", "-u", "/home/a/train.py", "hunter2"], "python3 train.py"),
        (["python", "-m", "ipykernel_launcher", "-f", "key.json"], "python -m ipykernel_launcher"),
        (["python3", "-c", "login('hunter2')"], "python3"),
        (["python3", "/bin/vllm", "serve", "a/b", "--api-key", "k"], "python3 vllm serve a/b"),
        (["vllm", "serve", "s3://me:hunter2@host/m"], "vllm serve s3://***@host/m"),
        (["vllm-up", "KEY=hunter2", "a/b"], "vllm-up"),
        (["mysql", "-phunter2"], "mysql"),
        (["/opt/chrome --token=hunter2 --dir=/x/hunter2"], "chrome"),
        (["a\x1b[2J\nb\u202e", "c"], "a [2J b"),
        (["x" * 200], "x" * 77 + "..."),
        ([""], ""),
    ],
)
def test_a_command_is_short_and_shows_no_secret(words, shown):
    assert short_command(words) == shown


def test_a_server_on_several_gpus_is_named_once():
    server = Server("org/first", "0.0.0.0:8000", 7, GIB, limit="--up-requests 8")
    gpus = [Gpu("L4", servers=(replace(server, used_bytes=size),)) for size in (GIB, GIB + 1)]

    assert shrink_servers(*gpus) == [f"restart {server} with less than its `--up-requests 8`"]


def test_a_snapshot_neither_stores_nor_reads_names(tmp_path):
    holder = Holder(7, GIB, owner="alice", command="python3 train.py", launcher=6)
    gpu = Gpu("L4", holders=(holder,), servers=(Server("org/private"),))
    stored = snapshot_as_json(Snapshot(Machine((gpu,))))

    assert stored["machine"]["gpus"][0]["holders"] == [{"pid": 7, "used_bytes": GIB}]
    assert "private" not in json.dumps(stored)
    stored["machine"]["gpus"][0]["holders"][0]["owner"] = "alice"
    (tmp_path / "file").write_text(json.dumps(stored))
    assert read_snapshot(str(tmp_path / "file")).machine.gpus[0].holders == (Holder(7, GIB),)


def test_what_is_no_entry_is_neither_listed_nor_removed(tmp_path):
    paths = [tmp_path / f"vllm-up.{digit * 16}.server" for digit in "012"]
    paths[0].write_text("{}")
    paths[1].touch()
    os.mkfifo(paths[2])

    with roster.enter([tmp_path, tmp_path / "absent"], roster.Entry("org/own")):
        assert roster.read_roster([tmp_path]) == []

    assert sorted(tmp_path.iterdir()) == paths

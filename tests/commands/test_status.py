"""`vllm-up status`, beside launches on the simulated machine."""

import json
import signal
import time

import pytest

from rigs.hardware import LLAMA_8B
from rigs.models import printed_json
from rigs.process import free_port, wait_for
from vllm_up import __version__


def status(sim):
    """The exit code of `--check`, and the JSON."""
    run = sim.launch("status", "--json", "--check")
    code, shown = run.wait(), json.loads(run.stdout)
    return code, {name: shown[name] for name in ("state", "phase", "attempt", "changes")}


def test_status_follows_a_launch(sim):
    assert status(sim)[0] == 1
    sim.install(model=LLAMA_8B)
    starting = {"state": "starting", "phase": "load", "attempt": 1, "changes": []}
    with sim.paused():
        run = sim.serve("--gpu-memory-utilization=0.9")
        wait_for(lambda: status(sim) == (1, starting))

    run.ready()
    code, shown = status(sim)
    assert (code, shown["state"], shown["attempt"]) == (0, "ready", 2)
    assert [(c["setting"], c["from"]) for c in shown["changes"]] == [("--max-model-len", 131072)]
    text = sim.launch("status")
    assert text.wait() == 0
    assert "--max-model-len: 131072 -> " in text.stdout

    run.end()
    code, shown = status(sim)
    assert (code, shown["state"]) == (1, "stopped")


def test_status_tells_a_failed_launch(sim):
    sim.install()
    sim.serve("--no-such-flag").wait()

    code, shown = status(sim)

    assert (code, shown["state"]) == (1, "failed")


def test_status_does_not_believe_a_killed_launcher(sim):
    sim.install()
    run = sim.serve()
    run.ready()
    run.send(signal.SIGKILL)
    run.wait()

    code, shown = status(sim)

    assert (code, shown["state"]) == (1, "stopped")


def test_check_asks_the_server_now(sim):
    sim.install()
    sim.serve().ready()

    assert sim.start("sh", "-c", f"kill -STOP {sim.served['pid']}").wait() == 0
    code, shown = status(sim)
    sim.start("sh", "-c", f"kill -CONT {sim.served['pid']}").wait()

    assert (code, shown["state"]) == (1, "ready")


def test_check_passes_after_a_handover(sim):
    assert sim.launch("sh", "-c", f"{sim.launcher} status --check").wait() == 0


def test_a_damaged_status_file_is_passed_over(sim):
    sim.launch("true").wait()
    (path,) = (sim.folder / "tmp").iterdir()
    for damage in ("{", "[]", "{}", path.read_text().replace('"attempt": 0', '"attempt": []')):
        path.write_text(damage)

        assert status(sim) == (
            1,
            {"state": "stopped", "phase": "none", "attempt": 0, "changes": []},
        )


def test_wait_passes_over_an_earlier_failure_and_follows_the_new_launch(sim):
    sim.install(model=LLAMA_8B)
    assert sim.serve("--up-keep=context").wait() == 75
    with sim.paused():
        waiting = sim.launch("status", "--wait")
        time.sleep(1)
        sim.serve()
        assert sim.launch("status", "--wait", "1").wait() == 1
        assert waiting.process.poll() is None

    assert waiting.wait() == 0


def test_wait_ends_with_the_cause_when_the_launch_fails(sim):
    sim.install(model=LLAMA_8B, import_s=2)
    waiting = sim.launch("status", "--wait", "--json")

    sim.serve("--up-keep=context")

    assert waiting.wait() == 1
    assert '"cause": "kv_too_small"' in waiting.stdout


def test_status_picks_one_of_several_servers(sim):
    sim.install()
    first, port = sim.serve("--up-memory=8G"), free_port()
    first.ready()
    sim.launch("org/other", "--port", str(port), "--up-memory=8G").ready()

    for how in (f"--port={sim.port}", "--model=org/model", f"--pid={first.pid}"):
        status = printed_json(sim.launch("status", "--json", how))
        which = (status["model"], status["address"], status["pid"])
        assert which == ("org/model", f"0.0.0.0:{sim.port}", first.pid)
    shown = sim.launch("status")
    assert shown.wait() == 0
    assert "server: org/other" in shown.stdout
    assert f"org/model on 0.0.0.0:{sim.port}" in shown.stdout
    assert sim.launch("status", "--model=org/none").wait() == 1


@pytest.fixture
def engine(sim):
    """Sets what `docker` does. No real engine is asked."""
    sim.script("podman", "exit 125", "/bin/sh")
    return lambda text: sim.script("docker", text, "/bin/sh")


def test_all_lists_the_living_servers_and_checks_each(sim, engine):
    engine("echo Cannot connect to the Docker daemon >&2; exit 1")
    sim.install()
    assert printed_json(sim.launch("status", "--all", "--json")) == []
    assert sim.launch("status", "--all", "--check").wait() == 1
    first, second = (sim.launch(it, "--port", str(free_port()), "--up-memory=8G") for it in "ab")
    first.ready(), second.ready()
    sim.serve("--no-such-flag").wait()

    run = sim.launch("status", "--all", "--json", "--check")

    assert {each["pid"] for each in printed_json(run)} == {first.pid, second.pid}
    assert run.stderr == ""
    with sim.paused():
        sim.serve()
        wait_for(lambda: sim.launch("status", "--all", "--check").wait() == 1)
    assert sim.launch("status", "--all", "--check", "--model=a").wait() == 0
    text = sim.launch("status", "--model=a")
    assert text.wait() == 0
    assert f"vllm-up {__version__}" in text.stdout


@pytest.mark.parametrize(
    ("client", "why"),
    [("exec sleep 600", "does not answer"), ("echo permission denied >&2; exit 1", "refuses")],
)
def test_all_goes_on_without_an_engine_that_does_not_answer(sim, engine, client, why):
    engine(client)

    run = sim.launch("status", "--all")

    assert (run.wait(), run.stdout) == (0, "no server is running here\n")
    (warning,) = run.events()
    assert why in warning["message"]


def test_all_shows_an_older_launcher_by_its_published_port(sim, engine):
    container = {
        "Id": "1",
        "Name": "/chat",
        "Config": {"Env": ["PATH=/opt/vllm-up/bin:/bin"]},
        "NetworkSettings": {"Ports": {"8000/tcp": [{"HostIp": "127.0.0.1", "HostPort": "8001"}]}},
    }
    old = {"state": "ready", "phase": "serving", "model": "a\x1b[2J\nb", "address": "0.0.0.0:8000"}
    engine(
        f"""case "$*" in ps*) echo 1;; *inspect*) printf %s '{json.dumps([container])}';;
        *--all*) exit 2;; *) printf %s '{json.dumps(old)}';; esac"""
    )

    run = sim.launch("status", "--all", "--port=8001")

    assert run.wait() == 0
    (row,) = run.stdout.splitlines()[1:]
    assert " ".join(row.split()) == "a [2J b ready 127.0.0.1:8001 - - - container chat -"


def test_all_lists_a_disabled_server_that_has_a_status_port(sim, engine):
    engine("exit 1")
    sim.install()
    run = sim.serve(f"--up-status-port={free_port()}", env={"VLLMUP_DISABLE": "1"})

    wait_for(lambda: sim.launch("status", "--all", "--check").wait() == 0)

    (server,) = printed_json(sim.launch("status", "--all", "--json"))
    assert (server["pid"], server["mode"]) == (run.pid, "disabled")
    text = sim.launch("status", "--all")
    assert text.wait() == 0
    assert text.stdout.splitlines()[1].split()[:2] == ["org/model", "disabled"]


@pytest.mark.parametrize(
    ("top", "is_asked"), [("echo postgres", False), ("echo vllm serve", True), ("exit 1", True)]
)
def test_all_runs_nothing_in_a_container_that_shows_no_vllm(sim, engine, top, is_asked):
    engine(
        f"""case "$1" in ps) echo 1;; container) echo '[{{"Id": "1"}}]';; top) {top};;
        exec) touch {sim.folder}/asked;; esac"""
    )

    assert printed_json(sim.launch("status", "--all", "--json")) == []
    assert (sim.folder / "asked").exists() == is_asked

"""`vllm-up status`, beside launches on the simulated machine."""

import json
import signal
import time

from rigs.hardware import LLAMA_8B
from rigs.models import printed_json
from rigs.process import free_port, wait_for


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

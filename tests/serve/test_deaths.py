"""A server that dies: its cause, what the next start learns, and restarts in place."""

import json
import os
import shutil
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rigs.hardware import A6000, GIB, L4, LLAMA_8B
from rigs.installs import ROOT
from rigs.models import printed_json
from rigs.paper import Fate, Paper
from rigs.process import fetch, free_port, get, send_request, wait_for
from vllm_up._store import records

OVERLOAD = Fate({"scratch_bytes": 50 * GIB})
BAIT = "my secret\nERROR 01-02 03:04:05 [core.py:1] RuntimeError: CUDA out of memory. Tried to"


def dies_of(sim, *flags, **request):
    run = sim.serve(*flags)
    run.ready()
    send_request(sim.port, **request)
    assert run.wait() == 1
    return run.events("engine_died")[0]


def flags_of_next_start(sim, *flags):
    run = sim.serve(*flags)
    ready = run.ready()
    run.end()
    return ready["flags"]


@pytest.mark.parametrize("version", ["0.19.0", "0.35.0"])
def test_after_out_of_memory_under_load_spare_cache_makes_room(sim, version):
    sim.install(version)
    sim.serve().ready()
    first, load = sim.served, {"scratch_bytes": sim.served["left"] + GIB}
    send_request(sim.port, **load)
    assert sim.running[0].wait() == 1
    (died,) = sim.running[0].events("engine_died")
    assert (died["cause"], died["phase"]) == ("oom_unknown", "serving")
    assert "out of memory" in died["evidence"][0]

    run = sim.serve()

    assert run.ready()["attempt"] == 1
    assert "under load" in run.events("change")[0]["reason"]
    assert sim.served["max_model_len"] == first["max_model_len"]
    assert sim.served["graphs"] == first["graphs"]
    assert fetch(sim.port, "/v1/completions", load)["choices"]


def test_memory_that_returns_slowly_is_not_taken_for_a_neighbours(sim):
    sim.install(linger_s=5)

    dies_of(sim, scratch_bytes=50 * GIB)

    assert flags_of_next_start(sim) != []


def test_a_stop_while_that_is_waited_for_does_not_hide_the_death(sim):
    sim.install(linger_s=600)
    run = sim.serve()
    run.ready()
    send_request(sim.port, scratch_bytes=50 * GIB)
    wait_for(lambda: run.events("engine_died"))

    run.send(signal.SIGTERM)

    assert (run.wait(), run.events("stopped")) == (1, [])


def test_a_lesson_obeys_the_user_and_lapses():
    paper = Paper()
    paper.launch("--up-keep=utilization", fates=[OVERLOAD])
    assert paper.launch("--up-keep=utilization").words == [""]
    paper.launch(fates=[OVERLOAD])

    newer, other = Paper("0.20.0"), Paper(machine=(A6000, L4))
    newer.folder = other.folder = paper.folder
    newer.time = other.time = paper.time
    assert newer.launch().words == other.launch().words == [""]
    assert paper.launch().words != [""]
    assert paper.launch("--up-fresh").words == [""]
    assert paper.launch().words == [""]


def test_a_lesson_that_would_cost_context_is_dropped():
    # A quiet log does not show that no cache is spare.
    paper = Paper(model=LLAMA_8B, env={"VLLM_LOGGING_LEVEL": "WARNING"})
    paper.launch("--max-model-len=24000", fates=[OVERLOAD])

    launch = paper.launch("--max-model-len=24000")

    assert launch.ready()["flags"] == []
    assert "forgotten" in launch.warnings[0]
    assert not list(paper.state.glob("*.deaths"))


def test_repeated_faults_in_graphs_step_down_to_piecewise_and_then_eager():
    launch = Paper().launch("--up-restarts=3", fates=[Fate({"does": "fault_in_any_graph"})] * 3)

    piecewise = '--compilation-config={"cudagraph_mode":"PIECEWISE"}'
    flags = [[], [], [piecewise], [piecewise, "--enforce-eager"]]
    assert [event["flags"] for event in launch.events("ready")] == flags
    assert [event["restart_in_s"] for event in launch.events("engine_died")] == [1, 2, 4]
    assert {event["cause"] for event in launch.events("engine_died")} == {"gpu_fault"}


def test_a_prompt_is_no_evidence_and_is_not_stored(sim):
    sim.install()
    run = sim.serve()
    run.ready()
    fetch(sim.port, "/v1/completions", {"prompt": BAIT + " padding" * 20_000 + BAIT})

    os.kill(sim.served["core"], signal.SIGKILL)

    assert run.wait() == 1
    assert run.events("engine_died")[0]["cause"] == "other"
    assert "my secret" in run.stdout
    stored = [path.read_text() for path in (*sim.state.iterdir(), *sim.folder.glob("tmp/*"))]
    assert not any("secret" in text or "CUDA out" in text for text in (*stored, run.stderr))
    (sim.folder / "log").write_text(run.stdout)
    assert printed_json(sim.launch("explain", "--json", "log"))["cause"] == "other"


def test_restarts_are_counted_and_end_at_their_limit(sim):
    sim.install("0.35.0")
    port = free_port()
    run = sim.serve("--up-restarts=1", "--up-hang-timeout=3", f"--up-status-port={port}")
    run.ready()

    os.kill(sim.served["core"], signal.SIGSTOP)

    wait_for(lambda: len(run.events("ready")) == 2)
    assert fetch(sim.port, "/v1/completions", {"prompt": "again"})["choices"]
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    counts = {f.name: [(s.labels, s.value) for s in f.samples] for f in families}
    assert counts["vllm_up_restarts"] == [({"cause": "hang"}, 1)]
    assert counts["vllm_up_hangs"] == [({"cause": "stopped_process"}, 1)]
    assert fetch(port, "/status")["cause"] is None
    (sim.folder / "log").write_text(run.stderr)
    assert "hang" in printed_json(sim.launch("explain", "--json", "log"))["attempts"]
    os.kill(sim.served["core"], signal.SIGKILL)
    assert run.wait() == 1
    assert "used up" in run.events("warning")[-1]["message"]


def test_a_stop_is_obeyed_between_a_death_and_its_restart(sim):
    sim.install()
    run = sim.serve("--up-restarts=5")
    run.ready()
    with sim.paused():
        os.kill(sim.served["core"], signal.SIGKILL)
        wait_for(lambda: run.events("engine_died"))

        run.send(signal.SIGTERM)

        assert run.wait() == 143
    assert len(run.events("ready")) == 1


def test_one_node_of_several_never_restarts_alone(sim):
    sim.install()
    run = sim.serve("--nnodes=2", "--up-restarts=5")
    run.ready()

    os.kill(sim.served["core"], signal.SIGKILL)

    assert run.wait() == 1
    assert "--up-restarts is not applied" in run.events("warning")[0]["message"]


def test_deaths_of_format_1_open_and_are_still_written_so(tmp_path):
    sample = shutil.copy(ROOT / "tests/stored/deaths-format-1.json", tmp_path)
    stored = json.loads((tmp_path / "deaths-format-1.json").read_text())

    found = records.load_deaths(tmp_path / sample, stored["gpus"])

    assert [death.failure.cause for death in found] == ["oom_unknown", "gpu_fault"]
    assert records.load_deaths(tmp_path / sample, "other GPUs") == ()
    records.save_deaths(tmp_path / "again", found, stored["gpus"])
    for death in stored["deaths"]:
        death |= {"memory": [], "details": [], "component": None, "named_switch": None}
    assert json.loads((tmp_path / "again").read_text()) == stored

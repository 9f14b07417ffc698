"""Lines as people really write them: with variables, wrappers and scripts in front of vLLM."""

import re
import shlex
import shutil
import signal
import sys
from dataclasses import replace

import pytest

from rigs.hardware import GIB, L4, LLAMA_8B, SPARK, T4
from rigs.models import printed_json
from rigs.process import wait_for

LLM = "from vllm import LLM; LLM('org/model'{})"


def test_variables_may_begin_a_line(sim):
    sim.plug([L4.using(20), L4])
    sim.install()

    ready = sim.launch("CUDA_VISIBLE_DEVICES=1", "FOO=a=b", *sim.line()).ready()

    assert ready["flags"] == []
    (start,) = sim.records("starts")
    assert (start["argv"][:2], start["env"]["FOO"]) == (["serve", "org/model"], "a=b")


@pytest.mark.parametrize(
    "wrapper", ["env FOO=1", "taskset -c 0-255 nice -n 0", "srun -n 1", "uv run"]
)
def test_a_server_behind_a_wrapper_is_supervised_inside_it(sim, wrapper):
    sim.install(model=LLAMA_8B)
    sim.script("srun", 'shift 2; WRAPPED=1 exec "$@"', "/bin/sh")
    sim.script("uv", 'shift; WRAPPED=1 exec "$@"', "/bin/sh")
    run = sim.launch("--up-attempts=5", *wrapper.split(), *sim.line("--up-min-context", "5000"))

    assert run.ready()["attempt"] == 2

    assert "of 5" in run.events("attempt")[0]["message"]
    assert ("WRAPPED" in sim.records("starts")[0]["env"]) == (wrapper[0] in "su")
    run.send(signal.SIGTERM)
    assert run.wait() == 0


def test_where_the_launcher_is_not_on_the_other_machine_vllm_still_runs(sim):
    sim.install()
    copy = shutil.copy(sim.launcher, sim.folder / "copy")
    sim.script("srun", f'rm {copy}; exec "$@"', "/bin/sh")

    run = sim.start(copy, "srun", *sim.line("--up-attempts=2"))

    wait_for(lambda: sim.records("ready"))
    assert "cannot be reached from here" in run.stderr


def test_run_catches_a_scripts_own_server_and_passes_options_on(sim):
    sim.install(model=LLAMA_8B)
    script = sim.script("serve.sh", f"set -e\n{shlex.join(sim.line())}", "/bin/bash")

    run = sim.launch("run", "--up-keep=context", "--up-attempts=3", "--", script)

    assert run.wait() == 75
    assert [event["cause"] for event in run.events("gave_up")] == ["kv_too_small"]
    assert not run.events("warning")


@pytest.mark.parametrize("lead", [(), ("run", "--")], ids=["plain", "run"])
def test_a_server_that_cannot_be_supervised_gets_one_warning(sim, lead):
    sim.install(model=LLAMA_8B)
    script = sim.script("serve.sh", f"{sim.folder}/bin/{shlex.join(sim.line())}", "/bin/sh")

    run = sim.launch(*lead, script)

    assert run.wait() == 1
    (warning,) = run.events("warning")
    assert "write `vllm-up` directly before" in warning["message"]


@pytest.mark.parametrize("program", ["vllm", "$(which vllm)"])
def test_under_run_another_node_is_given_the_true_vllm(sim, program):
    sim.install()
    on_other_node = (
        'found=$(command -v "$1"); shift; rm -rf "$TMPDIR"/vllm-up-*; exec "$found" "$@"'
    )
    sim.script("srun", on_other_node, "/bin/sh")
    script = sim.script("serve.sh", f"srun {program} {shlex.join(sim.line()[1:])}", "/bin/sh")

    run = sim.launch("run", "--", script)

    run.wait_until(lambda: "startup complete" in run.stderr)
    assert sim.records("ready")
    (warning,) = run.events("warning")
    assert "srun may start it on another machine" in warning["message"]


def test_the_launcher_finds_the_vllm_beside_it(sim):
    sim.install()
    beside = shutil.copy(sim.launcher, sim.folder / "bin")

    sim.start(beside, "org/model", "--port", str(sim.port), env={"PATH": "/usr/bin:/bin"}).ready()

    assert sim.records("starts")[0]["argv"][0] == "serve"


def test_the_new_module_is_known_and_omni_is_not_capped(sim):
    sim.plug([L4.using(10)])
    sim.install()
    module = (sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry")

    planned = printed_json(sim.launch("plan", "--json", "--up-attempts=1", *module, "org/model"))
    omni = printed_json(sim.launch("plan", "--json", "--up-attempts=1", "org/model", "--omni"))

    assert planned["argv"][:5] == [*module, "--model", "org/model"]
    assert (len(planned["changes"]), omni["changes"]) == (1, [])


def test_an_idle_gpu_is_named_and_taken_with_permission(sim):
    sim.plug([L4, L4.using(21), L4])
    sim.install()
    sim.env["CUDA_VISIBLE_DEVICES"] = "1,2"
    refused = sim.serve()
    assert refused.wait() == 75
    assert "set CUDA_VISIBLE_DEVICES=2" in refused.events("gave_up")[0]["fix"]

    ready = sim.serve("--up-allow=other-gpus").ready()

    assert (ready["attempt"], ready["flags"], ready["env"]) == (
        1,
        [],
        {"CUDA_VISIBLE_DEVICES": "2"},
    )


@pytest.mark.parametrize(
    ("cards", "visible", "order"),
    [
        ([L4.using(21), L4, L4, L4], None, "1,2,3,0"),
        ([L4, L4.using(21), L4.using(0.2)], None, "0,2,1"),
        ([L4, L4.using(21), L4.using(5), L4], "1,2,3", "3,2,1"),
        ([L4.using(0.5), L4], None, None),
        ([L4.using(15), T4], None, None),
    ],
)
def test_with_permission_a_program_finds_all_its_gpus_with_the_emptiest_first(
    sim, cards, visible, order
):
    sim.plug(cards)
    sim.install()
    sim.env |= {"CUDA_VISIBLE_DEVICES": visible} if visible else {}

    run = sim.launch("run", "--up-allow=other-gpus", "--", "printenv", "CUDA_VISIBLE_DEVICES")

    run.wait()
    assert (run.stdout.strip() or None, run.events("warning")) == (order, [])


def test_what_a_program_is_advised_beside_idle_gpus_is_not_then_refused(sim):
    sim.plug([L4.using(21), L4, L4, L4])
    sim.install()
    program = (sys.executable, "-c", LLM.format(""))
    failed = sim.launch("run", "--", *program)
    assert failed.wait() == 1
    fix = failed.events("gave_up")[0]["fix"]
    assert re.findall(r"--up-[a-z]+ [a-z-]+", fix) == ["--up-allow other-gpus"]
    assert "CUDA_VISIBLE_DEVICES=1,2,3,0" in fix.splitlines()[0]

    run = sim.launch("run", "--up-allow", "other-gpus", "--", *program)

    assert (run.wait(), run.events("warning")) == (0, [])


def test_an_observed_program_is_untouched_and_its_failure_explained(sim):
    sim.plug([L4.using(21), L4])
    sim.install()
    options = ("--up-observe", "--up-allow=other-gpus", "--up-memory=10G")
    names = ("CUDA_VISIBLE_DEVICES", "PYTHONPATH", "VLLM_PLUGINS")
    show = f"import os; print([os.environ.get(name) for name in {names}]); "

    run = sim.launch("run", *options, "--", sys.executable, "-c", show + LLM.format(""))

    assert run.wait() == 1
    assert str([sim.env.get(name) for name in names]) in run.stdout.splitlines()
    assert run.events("change") == run.events("warning") == []
    assert run.events("not_done")[0]["changes"][0]["to"] == "1,0"
    assert run.events("gave_up")[0]["cause"] == "free_memory"


def test_a_program_gets_its_budget_and_hears_what_it_does_not_get(sim):
    sim.install("0.30.0")

    run = sim.launch(
        "run", "--up-memory=8G", "--up-restarts=1", sys.executable, "-c", LLM.format("")
    )

    assert run.wait() == 0
    assert 6 * GIB < sim.served["held"] <= 8 * GIB
    assert "gpu_memory_utilization: 0.92 -> " in run.stderr
    assert run.events("warning")[0]["message"].startswith("--up-restarts:")


def test_a_program_on_unified_memory_is_ended_above_the_floor(sim):
    # The build takes memory at a real pace, so there is less of it than on an idle Spark.
    sim.be(replace(SPARK, available_gib=45))
    sim.install("0.30.0", build_job_bytes=8 * GIB)

    run = sim.launch("run", sys.executable, "-c", LLM.format(""))

    assert run.wait(90) != 0
    assert run.events("gave_up")[0]["cause"] == "host_oom"
    assert sim.least_available > 0

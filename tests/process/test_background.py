"""Under `run`, a script's server fares no worse than it does without the launcher."""

import os
import shlex
import signal
import subprocess
import sys

import pytest

from rigs.process import children_of, fetch, is_running, unshare, wait_for
from rigs.scripted import first
from rigs.simulation import SERVE


def script(sim, text, **behaviour):
    """`SERVE` in the text stands for the server's line, and `ARGS` for its arguments."""
    sim.install(**behaviour)
    text = text.replace("SERVE", shlex.join(sim.line())).replace("ARGS", " ".join(sim.line()[1:]))
    return sim.script("serve.sh", text, "/bin/sh")


def shims(sim):
    return list(sim.folder.glob("tmp/vllm-up-*"))


@pytest.mark.parametrize(
    "text",
    [
        "SERVE &",
        "(sleep 1; SERVE) &",
        "bin/SERVE & until [ -e ready.jsonl ]; do sleep 0.1; done",
    ],
    ids=["at-once", "later", "unsupervised"],
)
def test_a_server_in_the_background_outlasts_the_script_with_its_output(sim, text):
    run = sim.launch("run", "--", script(sim, f"{text}\nexit 3"))

    assert run.wait() == 3

    server = first(sim, "ready")["pid"]
    try:
        wait_for(lambda: "startup complete" in run.stderr)
        assert fetch(sim.port, "/v1/completions", {"prompt": "still here"})["choices"]
        wait_for(lambda: "still here" in run.stdout)
        if not text.startswith("bin"):
            wait_for(lambda: run.events("ready"))
    finally:
        os.kill(server, signal.SIGTERM)
    wait_for(sim.is_idle)
    assert not shims(sim)


def test_a_pipe_ends_with_the_script_if_its_server_logs_elsewhere(sim):
    text = "setsid nohup SERVE >log 2>&1 &\necho started"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    run = sim.launch("run", "--", script(sim, text), **pipes)

    output = run.process.communicate(timeout=30)[0]

    server = first(sim, "ready")["pid"]
    wait_for(lambda: '"event": "ready"' in (sim.folder / "log").read_text())
    os.kill(server, signal.SIGTERM)
    assert output.endswith(b"started\n")
    wait_for(sim.is_idle)


@pytest.mark.parametrize(
    ("text", "number", "as_pid_1"),
    [
        ("SERVE\ntrue", signal.SIGTERM, False),
        ("SERVE &\nwait", signal.SIGINT, False),
        ("bin/SERVE\ntrue", signal.SIGTERM, False),
        ("bin/SERVE\ntrue", signal.SIGTERM, True),
        ("SERVE\ntrue", signal.SIGINT, True),
        ("SERVE & trap 'kill $!; exit 0' TERM\nwait", signal.SIGTERM, False),
    ],
    ids=["foreground", "ctrl-c", "unsupervised", "pid-1", "ctrl-c-to-pid-1", "trap"],
)
def test_a_stop_that_ends_the_script_lets_its_server_drain(sim, text, number, as_pid_1):
    inside = unshare("-pf", "--mount-proc", "--kill-child") if as_pid_1 else ()
    run = sim.start(*inside, sim.launcher, "run", "--", script(sim, text, drain_s=2.5))
    wait_for(lambda: "startup complete" in run.stderr)

    os.kill(children_of(run.pid)[0] if as_pid_1 else run.pid, number)

    assert run.wait() == (0 if "trap" in text else 128 + number)
    assert first(sim, "drained") == {"core_alive": True}
    wait_for(sim.is_idle)
    assert not shims(sim)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("nohup SERVE &\nsleep 600", signal.SIGTERM),
        ("SERVE &\nwait", signal.SIGINT),
        ("SERVE &\nwait", signal.SIGHUP),
    ],
    ids=["nohup", "ctrl-c", "hang-up"],
)
def test_a_signal_that_a_loading_server_would_not_feel_leaves_it_to_come_up(sim, text, number):
    with sim.paused():
        run = sim.launch("run", "--", script(sim, text))
        first(sim, "cores")
        run.send(number)
        assert run.wait() == 128 + number

    os.kill(first(sim, "ready")["pid"], signal.SIGTERM)
    wait_for(sim.is_idle)


TRAPPING = "bash -c \"trap 'echo cleanup' EXIT TERM; SERVE\""


@pytest.mark.parametrize(
    ("lead", "text", "number"),
    [
        ("", "SERVE\ntrue", signal.SIGHUP),
        ("nohup", "SERVE\ntrue", signal.SIGTERM),
        ("", "nohup SERVE &\nsleep 600", signal.SIGTERM),
        ("", "trap 'echo cleanup' TERM\nSERVE\ntrue", signal.SIGTERM),
        ("", f"{TRAPPING}\ntrue", signal.SIGTERM),
    ],
    ids=["closed-terminal", "kill-job", "nohup-inside", "trap", "inner-trap"],
)
def test_a_stop_for_the_whole_job_reaches_its_server(sim, lead, text, number):
    line = (*lead.split(), sim.launcher, "run", "--", script(sim, text))
    run = sim.start(*line, start_new_session=True)
    run.ready()

    os.killpg(run.pid, number)

    run.wait()
    wait_for(sim.is_idle)


@pytest.mark.parametrize("trap", ["", "trap 'exit 1' HUP\n"])
def test_closing_a_terminal_whose_session_run_leads_ends_the_server(sim, trap):
    ours, theirs = os.openpty()
    line = ("setsid", "--ctty", sim.launcher, "run", "--", script(sim, f"{trap}SERVE &\nwait"))
    run = sim.start(*line, stdin=theirs)
    os.close(theirs)
    run.ready()

    os.close(ours)

    assert run.wait() == (1 if trap else 128 + signal.SIGHUP)
    wait_for(sim.is_idle)


def test_timeout_ends_a_server_under_nohup(sim):
    command = script(sim, "nohup SERVE &\nsleep 600")
    run = sim.start("timeout", "600", sim.launcher, "run", "--", command)
    run.ready()

    run.send(signal.SIGALRM)

    assert run.wait() == 124
    wait_for(sim.is_idle)


def test_a_stop_reaches_a_server_behind_a_shell_that_puts_its_trap_off(sim):
    run = sim.launch("run", "--", script(sim, f"{TRAPPING}\ntrue", drain_s=1))
    run.ready()

    run.send(signal.SIGTERM)

    assert run.wait() == 128 + signal.SIGTERM
    assert first(sim, "drained") == {"core_alive": True}
    wait_for(lambda: "cleanup" in run.stdout)


def test_ctrl_c_ends_pid_1_while_a_job_that_ignores_it_loads(sim):
    inside = unshare("-pf", "--mount-proc", "--kill-child")
    with sim.paused():
        run = sim.start(*inside, sim.launcher, "run", "--", script(sim, "SERVE &\nwait"))
        first(sim, "cores")

        os.kill(children_of(run.pid)[0], signal.SIGINT)

        assert run.wait() == 128 + signal.SIGINT


def test_a_stop_leaves_tee_to_carry_the_last_lines(sim):
    server = "trap 'sleep 1; echo drained; exit' TERM; echo up; while :; do sleep 0.1; done"
    run = sim.launch("run", "--", script(sim, f'sh -c "{server}" | tee log\ntrue'))
    wait_for(lambda: "up" in run.stdout)

    run.send(signal.SIGTERM)

    wait_for(sim.is_idle)
    assert (sim.folder / "log").read_text() == "up\ndrained\n"


@pytest.mark.parametrize("beside", ["", "sleep 2 & "])
def test_an_engine_core_whose_program_has_died_is_still_ended(sim, beside):
    core = "exec -a VLLM::EngineCore sleep 600"
    started = "until grep -q ^VLLM /proc/$!/cmdline; do sleep 0.1; done"
    sim.install()

    run = sim.launch(
        "run", "--", "bash", "-c", f"{beside}({core}) & {started}; echo $!; kill -SEGV $$"
    )

    assert run.wait() == 128 + signal.SIGSEGV
    wait_for(lambda: not is_running(int(run.stdout)))


@pytest.mark.parametrize(("options", "is_supervised"), [("", True), ("-X dev", False)])
def test_the_shim_can_be_given_to_python(sim, options, is_supervised):
    text = f"exec {sys.executable} {options} $(which vllm) ARGS"
    command = script(sim, text)
    sim.script("vllm", f"import sys; print(sys.flags.dev_mode, sys.path[0])\n{SERVE}")

    run = sim.launch("run", "--", command)

    wait_for(lambda: "startup complete" in run.stderr)
    assert f"{bool(options)} {sim.folder}/bin\n" in run.stdout
    assert bool(run.events("attempt")) == is_supervised
    assert ("runs without the launcher" in run.stderr) != is_supervised


def test_a_launcher_that_was_started_as_a_module_imports_nothing_from_a_scripts_folder(sim):
    (sim.folder / "work").mkdir()
    (sim.folder / "work/signal.py").write_text("raise SystemExit('the wrong module')")
    command = script(sim, "cd work; exec SERVE")

    assert sim.start(sys.executable, "-m", "vllm_up", "run", "--", command).ready()["attempt"] == 1

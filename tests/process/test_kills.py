"""A start that is killed from outside is named as that, and is not brought back with less."""

import os
import signal

import pytest

from rigs.installs import ROOT
from rigs.process import wait_for
from rigs.scripted import engine, first
from rigs.situations import read
from vllm_up._logs.diagnose import diagnose_attempt
from vllm_up._situation import Ending
from vllm_up._situation.failure import ProcessExit

# It says nothing of its child's signal, as vLLM often does not, and leaves it a zombie for a while.
TITLED = """\
print("INFO Model loading took 1.00 GiB and 1 seconds", flush=True)
core = subprocess.Popen(["VLLM::EngineCore", "600"], executable="sleep")
time.sleep(1.5)
record("cores", pid=core.pid)
os.waitid(os.P_PID, core.pid, os.WEXITED | os.WNOWAIT)
time.sleep(1.5)
raise RuntimeError("Engine core initialization failed. Failed core proc(s): {}")
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_core_ends_the_launch(sim, number):
    sim.install(compile_s=600)
    run = sim.serve()
    wait_for(lambda: "Model loading took" in run.stdout)

    os.kill(first(sim, "cores")["pid"], number)

    assert run.wait() == 1
    (verdict,) = run.events("gave_up")
    assert verdict["cause"] == "killed"
    assert verdict["evidence"] == [f"EngineCore was ended by {number.name}"]
    assert len(sim.records("starts")) == 1


def test_the_process_and_its_signal_are_seen_where_vllm_does_not_say(sim):
    engine(sim, TITLED)
    run = sim.serve()
    pid = first(sim, "cores")["pid"]

    os.kill(pid, signal.SIGKILL)

    assert run.wait() == 1
    evidence = f"VLLM::EngineCore (process {pid}) was ended by SIGKILL"
    assert run.events("gave_up")[0]["evidence"] == [evidence]


def test_a_core_that_crashes_still_gets_its_retry(sim):
    engine(sim, TITLED)
    run = sim.serve()

    os.kill(first(sim, "cores")["pid"], signal.SIGSEGV)

    assert wait_for(lambda: run.events("attempt_failed"))[0]["cause"] == "other"


@pytest.mark.parametrize("name", ["engine-killed", "worker-killed", "sigterm"])
@pytest.mark.parametrize("sign", [None, "the kernel killed"])
def test_real_logs_of_a_kill_are_of_memory_only_with_a_sign_of_it(name, sign):
    log = read((ROOT / f"rigs/data/0.35.0-{name}-starting.log").read_text())
    child = None if name == "sigterm" else ProcessExit("VLLM::Worker", 7, None)

    failure = diagnose_attempt(log, Ending(1, first_exit=child, lack_of_ram=sign))

    assert failure.cause == ("host_oom" if sign and child else "killed")


@pytest.mark.parametrize("code", [0, None])
@pytest.mark.parametrize(("error", "cause"), [("cuda", "p2p"), ("system", "shm")])
def test_a_worker_that_logs_a_vague_error_and_ends_was_not_killed(error, cause, code):
    log = read(f"WorkerProc failed to start.\nRuntimeError: NCCL error: unhandled {error} error\n")

    ending = Ending(1, first_exit=ProcessExit("VLLM::Worker", 7, code))

    assert diagnose_attempt(log, ending).cause == cause


def test_a_core_that_vanishes_is_started_unchanged_and_then_taken_to_crash(sim):
    # It is reaped at once, so its signal is seldom seen.
    vanishes = "core.send_signal(signal.SIGSEGV); core.wait()\ntime.sleep(0.5)\nraise"
    engine(sim, TITLED.partition("record(")[0] + vanishes + TITLED.partition("raise")[2])
    run = sim.serve()

    (change, *_) = wait_for(lambda: run.events("change"))

    assert change["setting"] == "--enforce-eager"
    causes = [event["cause"] for event in run.events("attempt_failed")]
    assert causes in (["killed", "other"], ["other"])


@pytest.mark.parametrize(
    "error",
    ["torch._inductor.exc.InductorError: BrokenProcessPool: x", "RuntimeError: Executor failed."],
)
def test_an_echo_of_a_process_that_the_kernel_killed_is_a_lack_of_ram(error):
    log = read(f"{error}\n")

    assert diagnose_attempt(log, Ending(1, lack_of_ram="a kill")).cause == "host_oom"
    assert diagnose_attempt(log, Ending(1)).cause not in ("host_oom", "killed")


def test_another_process_that_the_kernel_killed_does_not_explain_an_error():
    ending = Ending(1, first_exit=ProcessExit("VLLM::Worker", 7, None), lack_of_ram="a kill")

    assert diagnose_attempt(read("LookupError: of its own\n"), ending).cause == "other"

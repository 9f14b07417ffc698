"""The launcher's surroundings fail. tests/process/ has readers and stray workers."""

import re
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from rigs.hardware import L4, LLAMA_8B, MIB
from rigs.process import children_of, titled, wait_for
from rigs.scripted import DOCKER_GRACE_S, engine, first


def test_a_full_disk_under_the_log_stops_nothing(sim):
    sim.install(model=LLAMA_8B)
    with Path("/dev/full").open("wb") as full:
        run = sim.serve(stdout=full, stderr=full)

    wait_for(lambda: sim.launch("status", "--check").wait() == 0)

    run.send(signal.SIGTERM)
    assert (run.wait(), len(sim.records("starts"))) == (0, 2)


def test_a_full_disk_under_the_state_and_the_status_is_a_warning(sim):
    sim.install(model=LLAMA_8B)
    sim.fill_disk("tmp")

    run = sim.serve(f"--up-state-dir={sim.folder}/tmp/state")

    assert run.ready()["attempt"] == 2
    status, state = (event["message"] for event in run.events("warning"))
    assert "`vllm-up status` will fail" in status
    assert "No space left on device" in state


def test_an_endless_line_of_invalid_utf_8_takes_no_memory_and_hides_no_cause(sim):
    flood = "for _ in range(200): os.write(1, b'\\xff\\xc3x' * 350_000)\nrecord('flooded')\n"
    cause = "signal.sigwait([signal.SIGUSR1]); sys.exit('\\nOSError: No space left on device')"
    engine(sim, f"signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])\n{flood}{cause}")
    with Path("/dev/null").open("wb") as nowhere:
        run = sim.serve(stdout=nowhere)

    wait_for(lambda: sim.records("flooded"), 120)
    peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{run.pid}/status").read_text())[1])
    run.send(signal.SIGUSR1)

    assert run.wait() == 78
    assert run.events("gave_up")[0]["cause"] == "disk_full"
    assert peak_kib * 1024 < 60 * MIB


@pytest.mark.parametrize(
    ("kind", "words"),
    [("crash", "no answer"), pytest.param("hang", "no answer in 20 s", marks=pytest.mark.slow)],
)
def test_a_driver_that_crashes_or_hangs_is_a_warning(sim, kind, words):
    sim.plug([replace(L4, kind=kind)])
    sim.install()

    run = sim.serve()

    assert run.ready(60)["flags"] == []
    assert words in run.events("warning")[0]["message"]
    assert not titled(children_of(run.pid), b"nvidia_driver")


def importing(sim):
    sim.install()
    run = sim.serve()
    wait_for(lambda: children_of(run.pid), every_s=0.001)
    return run


def measuring(sim):
    sim.plug([replace(L4, kind="hang")])
    sim.install()
    run = sim.serve()
    wait_for(lambda: titled(children_of(run.pid), b"keeper"))
    return run


def loading(sim):
    sim.install(load_s=600, ignores_sigterm_while_loading=True)
    run = sim.serve()
    first(sim, "cores")
    return run


def winding_down(sim):
    sim.install(model=LLAMA_8B, wind_down_s=600, ignores_sigterm_while_loading=True, linger_s=600)
    run = sim.serve()
    wait_for(lambda: "failed to start" in run.stdout)
    return run


def awaiting_memory(sim):
    sim.install(model=LLAMA_8B, linger_s=600)
    run = sim.serve()
    wait_for(lambda: run.events("attempt_failed"))
    return run


def serving(sim):
    sim.install()
    run = sim.serve()
    run.ready()
    return run


@pytest.mark.parametrize(
    "numbers",
    [(signal.SIGINT,), (signal.SIGTERM, signal.SIGTERM), (signal.SIGINT, signal.SIGTERM)],
    ids=["ctrl-c", "twice", "both"],
)
@pytest.mark.parametrize(
    "stage", [importing, measuring, loading, winding_down, awaiting_memory, serving]
)
def test_a_stop_at_any_stage_ends_everything_cleanly(sim, stage, numbers):
    run = stage(sim)

    for number in numbers:
        run.send(number)

    code = run.wait(DOCKER_GRACE_S)
    by_signal = {128 + number for number in numbers}
    allowed = {0} if stage is serving else by_signal
    if len(numbers) > 1:
        # The later signal may find the launcher or vLLM on its way out, with its handlers gone.
        allowed |= by_signal | {-numbers[1]}
    assert code in allowed
    assert stage is not serving or sim.records("drained")
    assert "vllm_up/" not in run.stderr
    assert len(sim.records("starts")) <= 1
    wait_for(sim.is_idle)

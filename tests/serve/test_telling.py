"""What systemd and `status` are told of a server."""

import os
import signal
import socket
import subprocess
import threading
import time

import pytest

from rigs.hardware import LLAMA_8B
from rigs.installs import ROOT
from rigs.models import printed_json
from rigs.process import free_port, wait_for


@pytest.fixture
def systemd(sim):
    """Every line that was sent to the service manager's socket."""
    lines = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.bind(f"\0vllm-up-test-{sim.port}")
        sim.env |= {"NOTIFY_SOCKET": f"@vllm-up-test-{sim.port}", "WATCHDOG_USEC": "600000"}

        def listen():
            while data := sock.recv(4096):
                lines.extend(data.decode().split("\n"))

        listener = threading.Thread(target=listen)
        listener.start()
        yield lines
        sock.shutdown(socket.SHUT_RD)
        listener.join()


def test_systemd_hears_of_progress_readiness_and_health(sim, systemd):
    sim.install("0.35.0")
    with sim.paused():
        run = sim.serve("--up-hang-timeout=9")
        wait_for(lambda: "STATUS=starting: load, attempt 1" in systemd)
        assert "EXTEND_TIMEOUT_USEC=120000000" in systemd
        assert "READY=1" not in systemd
    wait_for(lambda: "READY=1" in systemd)
    wait_for(lambda: "WATCHDOG=1" in systemd[systemd.index("READY=1") :])

    os.kill(sim.served["core"], signal.SIGSTOP)

    wait_for(lambda: run.events("hang_suspected"))
    time.sleep(0.3)
    heard = len(systemd)
    assert run.wait() == 1
    assert "WATCHDOG=1" not in systemd[heard:]
    wait_for(lambda: "STATUS=failed: hang, attempt 1" in systemd)


@pytest.mark.parametrize(
    ("name", "kind"), [("vllm-up.service", "notify"), ("vllm-up-docker.service", "exec")]
)
def test_systemd_accepts_the_unit(tmp_path, launcher, name, kind):
    unit = (ROOT / "deploy" / name).read_text()
    assert {f"Type={kind}", "OOMPolicy=continue"} <= set(unit.splitlines())
    # Nothing in a container can feed systemd's watchdog.
    assert ("WatchdogSec" in unit) == (kind == "notify")
    (tmp_path / "vllm-up.service").write_text(unit.replace("/opt/vllm/bin/vllm-up", launcher))

    done = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / "vllm-up.service"], capture_output=True, text=True
    )

    assert (done.returncode, done.stdout + done.stderr) == (0, "")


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

"""What systemd is told of a server."""

import os
import signal
import socket
import subprocess
import threading
import time

import pytest

from rigs.installs import ROOT
from rigs.process import wait_for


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


def test_systemd_waits_for_no_word_from_a_plain_vllm(sim, systemd):
    sim.install()

    sim.serve(env={"VLLMUP_DISABLE": "1"})

    wait_for(lambda: {"READY=1", "WATCHDOG_USEC=0"} <= set(systemd))

"""Real processes and real signals."""

import fcntl
import os
import pty
import signal
import socket
import struct
import subprocess
import sys
import termios
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from rigs.hardware import LLAMA_8B
from rigs.process import children_of, is_running, state_of, titled, unshare, wait_for
from rigs.scripted import DOCKER_GRACE_S, engine, first
from scripts.local_server import listens


def test_output_passes_byte_for_byte_on_its_own_stream(sim):
    noise = b"\x1b[32mgreen\x1b[0m \xff\xfe\r 50%\r100%\r\n" + b"x" * 300_000
    engine(sim, f"sys.stdout.buffer.write({noise!r}); sys.stderr.write('bar\\rno newline')")

    run = sim.serve()

    run.wait()
    assert run.stdout.encode(errors="surrogateescape") == noise
    assert "\nbar\rno newline\n" in run.stderr
    assert run.events("gave_up")


def test_streams_that_lead_to_one_place_keep_their_order(sim):
    engine(sim, "for n in range(500): os.write(1 + n % 2, b'line %d\\n' % n)")

    run = sim.serve(stderr=subprocess.STDOUT)

    run.wait()
    lines = [line for line in run.stdout.splitlines() if line.startswith("line")]
    assert lines == [f"line {n}" for n in range(500)]


def test_on_a_terminal_vllm_has_one_too_and_ctrl_c_reaches_it_once(sim):
    engine(
        sim,
        """
def size(*_): record("size", tty=os.isatty(1) and os.isatty(2), columns=os.get_terminal_size(2)[0])
signal.signal(signal.SIGWINCH, size)
signal.signal(signal.SIGINT, lambda *_: record("interrupted"))
os.write(1, b"\\x1b[31mred\\x1b[0m\\rbar\\n")
size()
time.sleep(60)
""",
    )
    master, slave = pty.openpty()

    def resize(columns):
        fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))

    resize(123)
    run = sim.serve(
        stdin=slave,
        stdout=slave,
        stderr=slave,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
    )
    assert first(sim, "size") == {"tty": True, "columns": 123}
    resize(77)
    wait_for(lambda: sim.records("size")[-1]["columns"] == 77)
    os.write(master, b"\x03")

    assert run.wait(DOCKER_GRACE_S) == 130
    assert len(sim.records("interrupted")) == 1
    assert b"\x1b[31mred\x1b[0m\rbar\r\n" in os.read(master, 65536)
    os.close(master)
    os.close(slave)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stop_while_starting_ends_everything_and_is_not_retried(sim, number):
    sim.install(load_s=600, ignores_sigterm_while_loading=True)
    run = sim.serve()
    core = first(sim, "cores")["pid"]

    run.send(number)

    assert run.wait(DOCKER_GRACE_S) == 128 + number
    (start,) = sim.records("starts")
    assert not is_running(start["pid"])
    assert not is_running(core)


def test_a_stop_between_attempts_starts_nothing_more(sim):
    sim.install(model=LLAMA_8B, linger_s=600)
    run = sim.serve()
    wait_for(lambda: run.events("attempt_failed"))

    run.send(signal.SIGTERM)

    assert run.wait(DOCKER_GRACE_S) == 143
    assert len(sim.records("starts")) == 1


def test_a_stop_does_not_wait_for_a_driver_that_hangs(sim):
    sim.install()
    gpus = sim.folder / "gpus"
    gpus.write_text(gpus.read_text().replace("|card|", "|hang|"))
    run = sim.serve()

    (probe,) = wait_for(lambda: titled(children_of(run.pid), b"nvidia_driver"))
    time.sleep(0.2)
    run.send(signal.SIGTERM)

    assert run.wait(DOCKER_GRACE_S) == 143
    wait_for(lambda: not is_running(probe))
    assert sim.records("starts") == []


def test_a_stop_gets_through_while_nobody_reads_our_output(sim):
    engine(sim, "record('flooding')\nwhile True: print('x' * 999)")
    read_fd, write_fd = os.pipe()
    run = sim.serve(stdout=write_fd, stderr=write_fd)
    first(sim, "flooding")
    time.sleep(0.5)

    run.send(signal.SIGTERM)

    assert run.wait(DOCKER_GRACE_S) == 143
    os.close(read_fd)
    os.close(write_fd)


def test_the_server_comes_up_although_our_reader_has_gone(sim):
    sim.install()
    read_fd, write_fd = os.pipe()
    os.close(read_fd)

    assert sim.serve(stdout=write_fd).ready()["attempt"] == 1
    os.close(write_fd)


def test_a_stop_while_serving_lets_vllm_drain_for_as_long_as_it_needs(sim):
    sim.install(drain_s=6)
    run = sim.serve()
    run.ready()

    run.send(signal.SIGTERM)

    assert run.wait() == 0
    assert sim.records("drained") == [{"core_alive": True}]


def test_a_stop_the_moment_that_clients_can_connect_still_drains(sim):
    sim.install()
    run = sim.serve()
    wait_for(lambda: listens(sim.port), every_s=0.001)

    run.send(signal.SIGTERM)

    assert run.wait() == 0
    assert sim.records("drained") == [{"core_alive": True}]


def test_a_server_that_came_up_and_died_between_two_probes_is_not_retried(sim):
    engine(
        sim,
        "record('starts'); print('Initializing a V1 LLM engine\\nApplication startup complete')",
    )

    assert sim.serve().wait() == 1
    assert len(sim.records("starts")) == 1


def test_ctrl_c_reaches_the_children_of_a_script_under_run(sim):
    sim.install()
    run = sim.launch("run", "--", "bash", "-c", "sh -c 'echo up; exec sleep 600'; true")
    wait_for(lambda: run.stdout)

    run.send(signal.SIGINT)

    assert run.wait() == 130


def test_an_engine_that_dies_while_serving_is_a_failure_and_not_retried(sim):
    sim.install()
    run = sim.serve()
    run.ready()

    os.kill(sim.served["core"], signal.SIGKILL)

    assert run.wait() == 1
    assert len(sim.records("starts")) == 1
    assert run.events("engine_died")


def test_a_server_killed_by_a_signal_gives_128_plus_it_and_leaves_no_core(sim):
    sim.install()
    run = sim.serve()
    run.ready()

    os.kill(sim.served["pid"], signal.SIGKILL)

    assert run.wait() == 137
    assert not is_running(sim.served["core"])


def test_an_exit_of_0_before_readiness_is_a_failure(sim):
    engine(sim, "")

    assert sim.serve().wait() == 1


@pytest.mark.parametrize("load_s", [0, 600], ids=["serving", "starting"])
def test_the_engine_does_not_outlive_a_killed_launcher(sim, load_s):
    sim.install(load_s=load_s)
    run = sim.serve(start_new_session=True)
    pids = [first(sim, "cores")["pid"], first(sim, "starts")["pid"], *children_of(run.pid)]
    if not load_s:
        run.ready()

    os.killpg(run.pid, signal.SIGKILL)

    wait_for(lambda: not any(map(is_running, pids)), DOCKER_GRACE_S)


@pytest.mark.parametrize(
    ("ending", "number"),
    [("time.sleep(60)", signal.SIGKILL), ("time.sleep(60)", signal.SIGTERM), ("sys.exit(1)", 0)],
)
def test_a_worker_in_a_session_of_its_own_is_ended_too(sim, ending, number):
    spawn = "subprocess.Popen(['sleep', '600'], start_new_session=True)"
    engine(sim, f"record('worker', pid={spawn}.pid)\n{ending}")
    run = sim.serve()
    worker = first(sim, "worker")["pid"]

    if number:
        run.send(number)

    wait_for(lambda: not is_running(worker), DOCKER_GRACE_S)


def test_what_the_entrypoint_script_started_is_left_running(sim):
    sim.install(model=LLAMA_8B)
    run = sim.start("sh", "-c", 'sleep 60 & echo $!; exec "$@"', "-", sim.launcher, *sim.line())

    assert run.ready()["attempt"] == 2
    neighbour = int(run.stdout.split()[0])
    assert is_running(neighbour)
    os.kill(neighbour, signal.SIGKILL)


def test_other_signals_are_forwarded(sim):
    engine(
        sim, "signal.signal(signal.SIGUSR1, lambda *_: record('got')); record('up'); time.sleep(60)"
    )
    run = sim.serve()
    first(sim, "up")

    run.send(signal.SIGUSR1)

    first(sim, "got")
    assert run.process.poll() is None


def test_ctrl_z_suspends_the_engine_with_the_launcher(sim):
    sim.install()
    run = sim.serve()
    run.ready()

    run.send(signal.SIGTSTP)
    wait_for(lambda: state_of(sim.served["core"]) == state_of(run.pid) == "T")
    run.send(signal.SIGCONT)
    wait_for(lambda: state_of(sim.served["core"]) == "S")


def test_under_nohup_a_hangup_changes_nothing(sim):
    sim.install()
    with sim.paused():
        run = sim.start("nohup", sim.launcher, *sim.line())
        first(sim, "cores")

        run.send(signal.SIGHUP)

    assert run.ready()["attempt"] == 1


@pytest.mark.parametrize("as_pid_1", [False, True])
def test_orphans_are_adopted_and_reaped(sim, as_pid_1):
    engine(
        sim,
        """
orphan = int(subprocess.check_output("sleep 60 >&- & echo $!", shell=True))
parent = int(open(f"/proc/{orphan}/stat").read().split()[3])
os.kill(orphan, signal.SIGKILL)
while os.path.exists(f"/proc/{orphan}"):
    time.sleep(0.05)
record("reaped", parent=parent, launcher=os.getppid())
time.sleep(60)
""",
    )
    container = unshare("-pf", "--mount-proc", "--kill-child") if as_pid_1 else ()
    run = sim.start(*container, sim.launcher, *sim.line())

    reaped = first(sim, "reaped")

    assert reaped["parent"] == reaped["launcher"] == (1 if as_pid_1 else run.pid)
    os.kill(children_of(run.pid)[0] if as_pid_1 else run.pid, signal.SIGTERM)
    assert run.wait(DOCKER_GRACE_S) == 143


def test_a_taken_port_stops_the_launch_before_it_begins(sim, clock):
    sim.install()
    with socket.create_server(("127.0.0.1", sim.port), reuse_port=True):
        run = sim.serve()
        clock.skip_until(run.has_ended)

        assert run.wait() == 78
    assert f"port {sim.port} is already in use" in run.events("error")[0]["message"]
    assert sim.records("starts") == []


def test_a_port_bound_by_a_vllm_that_is_still_loading_is_taken(sim, clock):
    sim.install(load_s=600)
    sim.serve()
    first(sim, "cores")

    second = sim.serve()
    clock.skip_until(second.has_ended)

    assert second.wait() == 78


def test_a_restart_is_not_stopped_by_the_last_servers_closed_connections(sim):
    sim.install()
    earlier = sim.serve()
    earlier.ready()
    with socket.create_connection(("127.0.0.1", sim.port)):
        earlier.end()

    assert sim.serve().ready()["attempt"] == 1


def test_another_server_that_appears_on_our_port_is_not_taken_for_ours(sim):
    class Healthy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.end_headers()

    class Sharing(HTTPServer):
        def server_bind(self):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            super().server_bind()

    sim.install(load_s=600)
    run = sim.serve()
    first(sim, "cores")
    with Sharing(("127.0.0.1", sim.port), Healthy) as other:
        threading.Thread(target=other.serve_forever).start()
        time.sleep(1.5)
        checked = sim.launch("status", "--check").wait()
        other.shutdown()

    assert run.events("ready") == []
    assert checked == 1


def test_a_ready_line_in_the_log_is_not_readiness(sim):
    engine(sim, "print('INFO:     Application startup complete.'); time.sleep(1)")

    run = sim.serve()

    assert run.wait() == 1
    assert run.events("ready") == []


def test_a_socket_file_does_not_block_the_retry_or_the_next_start(sim):
    sim.install(model=LLAMA_8B)

    run = sim.serve("--uds", "s.sock")

    assert run.ready()["attempt"] == 2
    assert sim.launch("status", "--check").wait() == 0
    run.end()
    assert not (sim.folder / "s.sock").exists()


def test_readiness_is_seen_through_tls(sim):
    sim.install()
    subject = ("-subj", "/CN=example.test", "-keyout", "key.pem", "-out", "cert.pem")
    assert (
        sim.start("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject).wait() == 0
    )

    sim.serve("--ssl-certfile", "cert.pem", "--ssl-keyfile", "key.pem").ready()

    assert sim.launch("status", "--check").wait() == 0


@pytest.mark.parametrize(
    "ending",
    [
        "print('EngineCore failed to start.\\nNo available memory for the cache blocks')",
        "os.kill(os.getppid(), 9)",
    ],
    ids=["failed", "launcher killed"],
)
def test_our_segments_are_removed_and_a_neighbours_are_not(sim, ending):
    sim.limit_shm("64m")
    engine(
        sim,
        f"""
import mmap
open("/dev/shm/psm_neighbour", "w").close()
with open("/dev/shm/psm_ours", "w+b") as file:
    file.truncate(4096)
    mapping = mmap.mmap(file.fileno(), 4096)
{ending}
time.sleep(60)
""",
    )

    script = '"$@"; touch ended; exec sleep 60'
    run = sim.start("sh", "-c", script, "-", sim.launcher, *sim.line())

    wait_for((sim.folder / "ended").exists)
    wait_for(lambda: os.listdir(f"/proc/{run.pid}/root/dev/shm") == ["psm_neighbour"])  # noqa: PTH208


def test_segments_that_lived_too_briefly_to_be_seen_are_removed_too(sim):
    sim.limit_shm("64m")
    engine(
        sim,
        """
from multiprocessing.shared_memory import SharedMemory
SharedMemory(create=True, size=4096).close()
for name in ("nccl-Ab12Cd", "nccl-theirs"):
    open(f"/dev/shm/{name}", "w").close()
print("NCCL WARN Error: failed to extend /dev/shm/nccl-Ab12Cd to 9637892 bytes")
print("EngineCore failed to start.")
time.sleep(60)
""",
    )

    run = sim.start("sh", "-c", '"$@"; ls /dev/shm >left', "-", sim.launcher, *sim.line())

    run.wait()
    assert (sim.folder / "left").read_text() == "nccl-theirs\n"


def test_run_passes_on_stdin_signals_and_the_exit_code_without_comment(sim):
    sim.install()
    program = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))
print(input())
time.sleep(60)
"""
    run = sim.launch("run", sys.executable, "-c", program, "--up-x", stdin=subprocess.PIPE)
    with run.process.stdin as stdin:
        stdin.write(b"hello\n")
    wait_for(lambda: run.stdout == "hello\n")

    run.send(signal.SIGTERM)

    assert run.wait() == 9
    assert sim.launch("run", "--", "sh", "-c", "exit 3").wait() == 3
    assert not any(earlier.events("gave_up") for earlier in sim.running)

"""stdout and stderr reach the launcher apart, and either may be late."""

import fcntl
import os
import signal

import pytest

from rigs.process import is_running, state_of, wait_for
from rigs.scripted import engine, first
from vllm_up._process.streams import Sequencer

FOLLOWER = ("--nnodes=2", "--node-rank=1", "--headless")
PROGRESS = "INFO 01-02 03:04:05 [gpu_worker.py:1] Available KV cache memory: 3.84 GiB"
NO_ROOM = "No available memory for the cache blocks."


def fail_behind_a_full_stdout(sim, error, *flags):
    """The launcher can read the error before the progress that came first."""
    steps = [
        "import array, fcntl, termios",
        "unread = array.array('i', [1])",
        "os.write(1, b'this line finds our reader full\\n')",
        "while unread[0]: fcntl.ioctl(1, termios.FIONREAD, unread)",
        f"print({PROGRESS!r})",
        f"raise ValueError({error!r})",
    ]
    engine(sim, "\n".join(steps))
    read_fd, write_fd = os.pipe()
    os.write(write_fd, bytes(fcntl.fcntl(write_fd, fcntl.F_GETPIPE_SZ)))
    run = sim.serve(*flags, stdout=write_fd)
    os.close(write_fd)
    wait_for(lambda: f"ValueError: {error}" in run.stderr)
    return run, os.fdopen(read_fd, "rb")


def test_late_progress_does_not_make_a_failed_node_count_as_ready(sim):
    run, reader = fail_behind_a_full_stdout(sim, NO_ROOM, *FOLLOWER)

    with reader:
        assert PROGRESS.encode() in reader.read()

    assert run.wait() == 75
    assert run.events("gave_up")[0]["cause"] == "no_kv_memory"


def test_late_progress_does_not_wipe_out_an_unknown_error(sim):
    run, reader = fail_behind_a_full_stdout(sim, "a new kind of trouble", "--up-attempts=1")

    with reader:
        reader.read()

    run.wait()
    assert run.events("gave_up")[0]["evidence"] == ["ValueError: a new kind of trouble"]


def test_a_late_progress_bar_does_not_keep_a_node_from_being_ready(sim):
    steps = [
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])",
        "record('waiting', pid=os.getpid())",
        "signal.sigwait([signal.SIGUSR1])",
        "print('Capturing CUDA graphs: 100%', file=sys.stderr)",
        "print('init engine (profile, create kv cache, warmup model) took 1 seconds')",
        "record('done')",
        "time.sleep(600)",
    ]
    engine(sim, "\n".join(steps))
    run = sim.serve("--headless")
    pid = first(sim, "waiting")["pid"]

    run.send(signal.SIGSTOP)
    wait_for(lambda: state_of(run.pid) == "T")
    os.kill(pid, signal.SIGUSR1)
    first(sim, "done")
    run.send(signal.SIGCONT)

    assert run.ready()["attempt"] == 1
    assert is_running(pid)


@pytest.fixture
def shown():
    return []


@pytest.fixture
def sequencer(shown):
    return Sequencer(shown.append, shown.append)


def test_stderr_waits_only_for_the_stdout_that_came_before_it(sequencer, shown):
    sequencer.stderr(b"at once", after_bytes=0)
    sequencer.stderr(b"error", after_bytes=6)
    for piece in (b"one", b"two", b"later"):
        sequencer.stdout(piece)

    assert shown == [b"at once", b"one", b"two", b"error", b"later"]


def test_stderr_is_shown_in_the_end_although_stdout_never_comes(sequencer, shown):
    sequencer.stderr(b"error", after_bytes=1)

    sequencer.stop_waiting()

    assert shown == [b"error"]


def test_a_flood_on_stderr_is_not_kept_for_a_stalled_stdout(sequencer, shown):
    pieces = [bytes([number]) * 65536 for number in range(100)]

    for piece in pieces:
        sequencer.stderr(piece, after_bytes=1)

    assert len(shown) >= 80
    assert shown == pieces[: len(shown)]

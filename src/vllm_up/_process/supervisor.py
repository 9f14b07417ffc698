"""What lasts across attempts: signals, the reaping of orphans, and the keeper."""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from vllm_up._errors import SpawnError, StoppedError
from vllm_up._helper import module_command
from vllm_up._process.private_shm import mounter
from vllm_up._threads import report_faults_to, start_thread

# Faults are about this process, and a background write to the terminal must keep its default.
_NOT_CAUGHT = {
    signal.SIGKILL,
    signal.SIGSTOP,
    signal.SIGABRT,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGSEGV,
    signal.SIGSYS,
    signal.SIGTRAP,
    signal.SIGPIPE,
    signal.SIGXFSZ,
    signal.SIGTTIN,
    signal.SIGTTOU,
}
# vLLM handles the first two even if it inherits them ignored, and we cannot do without the third.
_ALWAYS_CAUGHT = {signal.SIGTERM, signal.SIGINT, signal.SIGCHLD}

T = TypeVar("T")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)
_PR_SET_CHILD_SUBREAPER = 36
_BACKGROUND_WAIT_S = 0.5


class Signals:
    """Queues signals for the one wait loop, from now on. Create it on the main thread."""

    def __init__(self) -> None:
        self._read_fd, self._write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        # The interpreter writes each signal's number to this pipe, so handlers have nothing to do.
        signal.set_wakeup_fd(self._write_fd, warn_on_full_buffer=False)
        # As in a job that a script has put in the background.
        self.came_ignoring_interrupts = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
        caught = signal.valid_signals() - _NOT_CAUGHT
        for number in caught:
            # Under nohup, vLLM must inherit SIGHUP ignored as well.
            if number in _ALWAYS_CAUGHT or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda _number, _frame: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _ALWAYS_CAUGHT)

    def wait(self, timeout_s: float | None) -> list[int]:
        """The signals that have arrived. A child's exit or `wake` ends the wait without one."""
        poll = select.poll()
        poll.register(self._read_fd, select.POLLIN)
        if not poll.poll(None if timeout_s is None else max(0, timeout_s) * 1000):
            return []
        return [
            number for number in os.read(self._read_fd, 4096) if number not in (0, signal.SIGCHLD)
        ]

    def wake(self) -> None:
        """End the current wait, from any thread."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._write_fd, b"\0")


def trim_heap() -> None:
    """Gives free heap back to the kernel.

    Reading a long start-up log leaves over 10 MiB of holes, which glibc would keep for good.
    """
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def shell_code(wait_status: int) -> int:
    """The exit code as a shell gives it, which is 128 and the number for a signal."""
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


class Supervisor:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self.signals = Signals()
        # Those that end a start. vLLM takes over a SIGINT that is ignored only once it serves.
        self.stops = frozenset(STOP_SIGNALS)
        if self.signals.came_ignoring_interrupts:
            self.stops -= {signal.SIGINT}
        self.warn = warn
        report_faults_to(warn)
        self._keeper: subprocess.Popen[bytes] | None = None
        self.adopts_orphans = True
        # The kernel gives PID 1 every orphan, and ends every process when it dies.
        if os.getpid() != 1:
            self._adopt_orphans()
            self._start_keeper()

    def close(self) -> None:
        if self._keeper and self._keeper.stdin:
            # If an engine is still running, as after a bug in the launcher, this ends it.
            self._keeper.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._keeper.wait(1)

    def time(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    def perform(self, work: Callable[[], T]) -> T:
        """Do something that may block while no engine runs, and still obey a stop at once."""
        results: list[T] = []
        errors: list[Exception] = []

        def run() -> None:
            try:
                results.append(work())
            except Exception as error:  # noqa: BLE001 - raised again on the main thread
                errors.append(error)
            self.signals.wake()

        start_thread("preparing the start", run)
        while not results and not errors:
            self._obey_stop(None)
        if errors:
            raise errors[0]
        return results[0]

    def in_background(self, work: Callable[[], None], wait_s: float = _BACKGROUND_WAIT_S) -> None:
        """Do something that may block while an engine runs. It is usually done on return."""
        start_thread("work in the background", work).join(wait_s)

    def sleep(self, duration_s: float) -> None:
        """Wait while no engine runs. A stop that has already arrived is obeyed even at zero."""
        deadline = time.monotonic() + duration_s
        self._obey_stop(0)
        while (left_s := deadline - time.monotonic()) > 0:
            self._obey_stop(left_s)
        self.reap()

    def spawn(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        stdout: int,
        stderr: int,
        *,
        shm_bytes: int | None,
        dies_first: bool,
    ) -> int:
        """Start a session, so that the terminal's Ctrl-C reaches vLLM once, through us."""
        mount_shm = mounter(shm_bytes) if shm_bytes else None

        def prepare() -> None:
            # The child reports itself, so there is no moment at which it is unguarded.
            self._guard_from_child()
            if dies_first:
                with contextlib.suppress(OSError):
                    Path("/proc/self/oom_score_adj").write_text("1000")
            if mount_shm and not mount_shm():
                os.write(2, b"vllm-up: warning: a larger /dev/shm could not be mounted\n")

        try:
            process = subprocess.Popen(
                command,
                env=env,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                # Ours are all close-on-exec. Those that we inherited are meant for vLLM.
                close_fds=False,
                preexec_fn=prepare,
            )
        except OSError as error:
            self.tell_keeper(0)
            raise SpawnError(command[0], error) from None
        # `reap` collects it, with every other child.
        process.returncode = 0
        return process.pid

    def reap(self) -> dict[int, int]:
        """Collect every child that has ended, with its exit code as a shell would give it."""
        ended = {}
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                ended[child[0]] = shell_code(child[1])
        return ended

    def _guard_from_child(self) -> None:
        # SIGPIPE is fatal again by now, and the keeper may have been killed.
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        self.tell_keeper(os.getpid())
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)

    def tell_keeper(self, session: int) -> None:
        """Names the session that the keeper is to end if the launcher dies, or 0 for none."""
        if self._keeper and self._keeper.stdin:
            with contextlib.suppress(OSError):
                os.write(self._keeper.stdin.fileno(), b"%d\n" % session)

    def _obey_stop(self, timeout_s: float | None) -> None:
        for number in self.signals.wait(timeout_s):
            if number in self.stops:
                raise StoppedError(number)
            if number == signal.SIGTSTP:
                os.kill(os.getpid(), signal.SIGSTOP)

    def _adopt_orphans(self) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))):
            self.adopts_orphans = False
            self.warn(f"orphans will not be reaped (prctl: {os.strerror(ctypes.get_errno())})")

    def _start_keeper(self) -> None:
        try:
            self._keeper = subprocess.Popen(
                module_command("vllm_up._process.keeper"),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            self.warn(f"vLLM will outlive a killed launcher (keeper: {error.strerror})")

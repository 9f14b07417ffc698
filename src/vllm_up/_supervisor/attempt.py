"""One run of the engine, from its spawn until nothing of it is left."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_up._engine.log import LogReader, Meaning, Reading
from vllm_up._engine.scan import Rule, Scanner
from vllm_up._machine.cgroup import read_oom_kills
from vllm_up._policy.failure import Witness
from vllm_up._policy.floor import Limits
from vllm_up._report.output import Outputs
from vllm_up._supervisor import tree
from vllm_up._supervisor.endpoint import Endpoint
from vllm_up._supervisor.guard import Guard
from vllm_up._supervisor.leftovers import Leftovers
from vllm_up._supervisor.readiness import Readiness
from vllm_up._supervisor.sequencer import Watcher
from vllm_up._supervisor.stall import Activity, Stall
from vllm_up._supervisor.streams import Streams
from vllm_up._supervisor.supervisor import STOP_SIGNALS, Supervisor

# A loading engine may ignore SIGTERM. With the three waits after it, and a last report, a stop
# ends inside Docker's 10 s.
STOP_GRACE_S = 3.5
_TRACKER_TIMEOUT_S = 0.5
_KILL_TIMEOUT_S = 2.5
_HURRIED_DRAIN_S = 1.0
_DRAIN_S = 30.0
# After a fatal line: time for the other ranks to give their figures, or for the cause to appear.
_NAMED_GRACE_S = 1.0
_UNNAMED_GRACE_S = 10.0
# After a clean stop, vLLM's helpers need a moment to tidy up.
_TIDY_S = 1.0
_TICK_S = 0.1
_COMPILERS = frozenset([b"ninja", b"nvcc", b"cicc", b"ptxas", b"cc1plus", b"hipcc"])


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    env: Mapping[str, str]
    rules: Sequence[Rule[Meaning]]
    # None: the log is all that can show readiness.
    endpoint: Endpoint | None = None
    ready_phases: Sequence[str] = ()
    # False for the user's own program, which has no readiness and is stopped only by itself.
    is_server: bool = True
    # The size of a private /dev/shm.
    shm_bytes: int | None = None
    stall_timeout_s: float = math.inf
    limits: Limits | None = None
    # The kernel's first choice to kill. It does not see GPU memory, so it might take sshd.
    dies_first: bool = False
    # Whether a start has failed although vLLM would go on.
    rejects: Callable[[Reading], bool] = lambda _reading: False
    on_phase: Callable[[str], object] = lambda _phase: None
    on_ready: Callable[[Reading], None] = lambda _reading: None


@dataclass(frozen=True)
class Outcome:
    reading: Reading
    # As a shell would give it, or None if the launcher had to kill the engine.
    exit_code: int | None
    was_ready: bool
    stopped_by: int | None
    witness: Witness


class Attempt:
    def __init__(self, supervisor: Supervisor, outputs: Outputs, job: Job) -> None:
        self._supervisor, self._job = supervisor, job
        self._reader, self._reader_lock = LogReader(), threading.Lock()
        self._leftovers = Leftovers(job.endpoint)
        self._streams = Streams(outputs, self._watch)
        self._readiness = Readiness(job.endpoint, self._members, supervisor.signals.wake)
        self._stall = Stall(job.stall_timeout_s, self._members)
        self._activity = Activity(self._members)
        self._guard = job.limits and Guard(job.limits, self._end_for_memory, supervisor.warn)
        self._stalled = self._building = False
        self._last_output = time.monotonic()
        self._pid = 0
        self._phase = Reading.phase
        self._ready = False
        self._failed_at: float | None = None
        self._kill_at = math.inf
        self._stopped_by: int | None = None
        self._forwarded: set[int] = set()

    def run(self) -> Outcome:
        streams, job, guard = self._streams, self._job, self._guard
        oom_kills = read_oom_kills(Path("/"))
        try:
            process = self._supervisor.spawn(
                job.command,
                job.env,
                streams.stdout,
                streams.stderr,
                shm_bytes=job.shm_bytes,
                dies_first=job.dies_first,
            )
        finally:
            streams.close_child_ends()
        self._pid = process.pid
        # The supervisor reaps it, with every other child.
        process.returncode = 0
        self._readiness.start()
        if guard:
            guard.start()
        try:
            exit_code = self._wait()
            if self._ready and self._stopped_by:
                self._let_helpers_finish()
        finally:
            self._clear()
        if exit_code is not None and exit_code - 128 in self._forwarded:
            self._stopped_by = self._stopped_by or exit_code - 128
        reading = self._reading()
        guarded = guard.reason if guard else None
        # A server can come up and die between two probes. That is no failure to start either.
        came_up = reading.served and not reading.named and not guarded
        was_ready = self._ready or (came_up and exit_code is not None and not self._stopped_by)
        oom_killed = read_oom_kills(Path("/")) != oom_kills
        witness = Witness(self._stalled, guarded, self._building, oom_killed)
        return Outcome(reading, exit_code, was_ready, self._stopped_by, witness)

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._last_output

    def idle_s(self) -> float:
        """How long the engine has neither printed nor done anything. Call it from one thread."""
        return min(self.silent_s, self._activity.idle_s()) if self._pid else 0

    def _end_for_memory(self) -> None:
        # Stopped, they take no more while we look who they are.
        tree.send(-self._pid, signal.SIGSTOP)
        members = self._members()
        self._building = tree.runs_any(members, _COMPILERS)
        for pid in (-self._pid, *members):
            tree.send(pid, signal.SIGKILL)

    @property
    def _starting(self) -> bool:
        return self._job.is_server and not self._ready

    def _wait(self) -> int | None:
        while time.monotonic() < self._kill_at:
            for number in self._supervisor.signals.wait(_TICK_S if self._starting else None):
                self._forward(number)
            ended = self._supervisor.reap()
            if self._starting and not self._stopped_by:
                self._follow_start()
            if self._pid in ended:
                return ended[self._pid]
        return None

    def _follow_start(self) -> None:
        reading = self._reading()
        if reading.phase != self._phase:
            self._phase = reading.phase
            self._job.on_phase(reading.phase)
        self._leftovers.look(self._members, only_fresh=not self._readiness.answered)
        if self._job.rejects(reading):
            self._kill_at = 0
        elif self._readiness.answered or self._log_shows_ready(reading):
            if not self._guard or self._guard.admit():
                self._ready, self._kill_at = True, math.inf
                self._job.on_ready(reading)
        elif reading.fatal:
            self._failed_at = self._failed_at or time.monotonic()
            grace_s = _NAMED_GRACE_S if reading.named else _UNNAMED_GRACE_S
            self._kill_at = self._failed_at + grace_s
        elif self._stall.has_lasted(connecting=bool(reading.connecting)):
            self._stalled, self._kill_at = True, 0

    def _log_shows_ready(self, reading: Reading) -> bool:
        return (
            self._job.endpoint is None
            and not reading.named
            and not reading.reached.isdisjoint(self._job.ready_phases)
        )

    def _forward(self, number: int) -> None:
        if self._starting and number in STOP_SIGNALS and not self._stopped_by:
            # Clients may have found the server before we did, and their requests are to drain.
            self._readiness.refresh()
            self._follow_start()
        if number == signal.SIGTSTP:
            # A session without a terminal ignores SIGTSTP. The second call returns on SIGCONT.
            tree.send(-self._pid, signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            tree.send(-self._pid, signal.SIGCONT)
        elif number == signal.SIGWINCH:
            self._streams.resize()
            tree.send(-self._pid, number)
        elif self._starting and number in STOP_SIGNALS:
            # Asking twice means now.
            self._kill_at = 0 if self._stopped_by else time.monotonic() + STOP_GRACE_S
            self._stopped_by = self._stopped_by or number
            tree.send(-self._pid, number)
        else:
            if number in (signal.SIGTERM, signal.SIGINT):
                self._stopped_by = self._stopped_by or number
            self._forwarded.add(number)
            # A server's core has to live on while requests drain, so only its top process is told.
            # A program gets Ctrl-C as from a terminal: a shell script alone would ignore it.
            everyone = not self._job.is_server and number in (signal.SIGINT, signal.SIGQUIT)
            tree.send(-self._pid if everyone else self._pid, number)

    def _watch(self) -> Watcher:
        scanner = Scanner(self._job.rules)

        def see(data: bytes) -> None:
            self._last_output = time.monotonic()
            # A server that answers is never diagnosed, so its log costs only the copy. One that
            # only seems ready by its log may yet fail.
            if not self._ready or self._job.endpoint is None:
                hits = list(scanner.feed(data))
                with self._reader_lock:
                    for hit in hits:
                        self._reader.take(hit)

        return see

    def _reading(self) -> Reading:
        with self._reader_lock:
            return self._reader.reading

    def _members(self) -> set[int]:
        return tree.members(self._pid, self._streams.names)

    def _let_helpers_finish(self) -> None:
        deadline = time.monotonic() + _TIDY_S
        while self._members() and time.monotonic() < deadline:
            time.sleep(_TICK_S / 2)

    def _clear(self) -> None:
        self._readiness.cancel()
        if self._guard:
            self._guard.cancel()
        self._leftovers.look(self._members)
        tree.kill_but_trackers(self._members(), _TRACKER_TIMEOUT_S)
        if stuck := tree.kill_all(self._pid, self._streams.names, _KILL_TIMEOUT_S):
            self._supervisor.warn(f"{len(stuck)} of vLLM's processes are slow to die of SIGKILL")
        self._supervisor.unguard()
        self._supervisor.reap()
        self._leftovers.remove()
        self._drain()
        self._streams.abandon()
        # The last lines have been read only now.
        self._leftovers.remove(self._reading().segments)

    def _drain(self) -> None:
        """Wait for a slow reader to take vLLM's last output, but not for long after a stop."""
        self._streams.finish()
        began, hurried = time.monotonic(), self._stopped_by is not None
        while True:
            drained = self._streams.drained(_TICK_S)
            for number in self._supervisor.signals.wait(0):
                hurried |= number in STOP_SIGNALS
                # A stop that comes after a serving engine has died does not make its death wanted.
                if number in STOP_SIGNALS and not self._ready:
                    self._stopped_by = self._stopped_by or number
            if drained or time.monotonic() - began > (_HURRIED_DRAIN_S if hurried else _DRAIN_S):
                return

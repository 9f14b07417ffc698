"""One run of the engine, from its spawn until nothing of it is left."""

import itertools
import math
import os
import signal
import threading
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace

from vllm_up._logs.causes import RULES
from vllm_up._logs.events import AttemptEvent, Ended, Logged, Ready, Suspected
from vllm_up._logs.log import LogSummary
from vllm_up._logs.reader import LogReader
from vllm_up._logs.scan import Scanner
from vllm_up._output import Outputs
from vllm_up._process import tree
from vllm_up._process.background import Witness, find_orphans, kill_with_descendants, pass_stop_on
from vllm_up._process.exits import Exits
from vllm_up._process.guard import Guard, memory_limits
from vllm_up._process.leftovers import Leftovers
from vllm_up._process.readiness import Readiness
from vllm_up._process.shortcuts import Shortcuts
from vllm_up._process.stall import COMPILERS, Activity
from vllm_up._process.streams import READER, Streams, Tail, Watcher
from vllm_up._process.supervisor import STOP_SIGNALS, Supervisor
from vllm_up._process.watchdog import Watchdog
from vllm_up._request.request import read_endpoint
from vllm_up._situation import Ending, Failure, Plan, Situation
from vllm_up._situation.watch import read_watch
from vllm_up._threads import contained
from vllm_up._waiting import wait_while

# A loading engine may ignore SIGTERM. With the three waits after it, and a last report, a stop
# ends inside Docker's 10 s.
STOP_GRACE_S = 3.5
_TRACKER_TIMEOUT_S = 0.5
_KILL_TIMEOUT_S = 2.5
_HURRIED_DRAIN_S = 1.0
_DRAIN_S = 30.0
# How long an engine has to be silent and idle after a fatal line, with a cause and without.
_NAMED_GRACE_S = 1.0
_UNNAMED_GRACE_S = 10.0
# After a clean stop, vLLM's helpers need a moment to tidy up.
_TIDY_S = 1.0
_TICK_S = 0.1
# A node with no address, whose log leaves a doubt, counts as ready once it has lasted this long.
_SETTLE_S = 5.0


class Attempt:
    def __init__(
        self,
        supervisor: Supervisor,
        outputs: Outputs,
        situation: Situation,
        plan: Plan,
        shortcuts: Shortcuts,
    ) -> None:
        # Set where a program has left processes that go on: their output, by `Streams.hand_over`.
        self.left_behind: dict[int, int] | None = None
        self._shortcuts, self._older = shortcuts, tree.census()
        self._supervisor, self._situation, self._plan = supervisor, situation, plan
        # The user's own program has no readiness, and is stopped only by itself.
        self._is_server = situation.request.is_server
        # None: the log is all that can show readiness.
        self._endpoint = read_endpoint(situation.request)
        self._reader, self._reader_lock = LogReader(), threading.Lock()
        self._leftovers = Leftovers(self._endpoint)
        self._tail, self._stream_numbers = Tail(), itertools.count()
        self._streams = Streams(outputs, self._watch)
        self._readiness = Readiness(self._endpoint, self._members, supervisor.signals.wake)
        # The first is for another thread.
        self._activity, self._moving = self._new_activity(), self._new_activity()
        self._computing = self._new_activity(counts_cpu=True)
        limits = memory_limits(situation, plan)
        self._guard = limits and Guard(
            limits, self._end_for_memory, supervisor.warn, self._is_loading
        )
        watch, key = read_watch(situation), situation.request.api_key
        self._watchdog = watch and Watchdog(
            watch, key, self._members, self._streams.was_held_up, supervisor.signals.wake
        )
        self._exits, self._suspicion = Exits(self._members), Suspected()
        self._stalled = self._building = self._is_unwanted = False
        self._hang: Failure | None = None
        self._last_output = time.monotonic()
        self._pid = self._tuning_steps = 0
        self._ready = False
        self._seemed_ready_at = math.inf
        self._kill_at = math.inf
        self._stopped_by: int | None = None
        # The signals that were passed on, and whether each went to the whole group.
        self._forwarded: dict[int, bool] = {}
        self._witness = None if self._is_server else Witness()

    def run(self) -> Iterator[AttemptEvent]:
        """It goes on only while its events are being taken. The last is `Ended`."""
        streams, situation, plan, guard = self._streams, self._situation, self._plan, self._guard
        others = set() if self._is_server else tree.children(os.getpid())
        try:
            outputs = (streams.stdout, streams.stderr)
            self._pid = self._shortcuts.start(self._supervisor, situation, plan, *outputs)
        finally:
            streams.close_child_ends()
        with contained("the check of readiness"):
            self._readiness.start()
        with contained("watching vLLM's processes"):
            self._exits.start(self._pid)
        if guard:
            with contained("the memory guard"):
                guard.start()
        try:
            exit_code = yield from self._wait()
            self._exits.note_failure(is_seen=exit_code == 128 + signal.SIGKILL)
            # Those that end from here on do so by our hand.
            first_exit = self._exits.first
            if self._ready and self._stopped_by:
                wait_while(self._members, _TIDY_S, _TICK_S / 2)
            if not self._is_server and exit_code is not None:
                self._leave_background(exit_code - 128, others)
        finally:
            self._clear()
        if self._hang and self._stopped_by:
            exit_code = 128 + signal.SIGKILL
            self._supervisor.warn(
                f"vLLM hung as it stopped, and was killed: {self._hang.evidence[0]}"
            )
        if exit_code is not None and exit_code - 128 in self._forwarded:
            self._stopped_by = self._stopped_by or exit_code - 128
        summary = self._summary()
        guarded = guard.reason if guard else None
        # A server can come up and die between two probes. That is no failure to start either.
        came_up = (
            (summary.served or self._readiness.listening) and not summary.named and not guarded
        )
        was_ready = self._ready or (came_up and exit_code is not None and not self._stopped_by)
        was_ready |= self._readiness.listening and self._stopped_by is not None
        ending = Ending(exit_code, self._stalled, guarded, self._building, hang=self._hang)
        ending = replace(ending, first_exit=first_exit, lack_of_ram=self._exits.lack_of_ram)
        ending = self._shortcuts.finish(ending)
        last = (self._tail.read(), time.time(), self._is_unwanted)
        yield Ended(summary, ending, was_ready, self._stopped_by, *last)

    def answer(self, values: Mapping[str, float], plan: Plan) -> None:
        """Answers the plugin, once the guard knows what the engine will take by `plan`."""
        if self._guard and (limits := memory_limits(self._situation, plan)):
            self._guard.expect(limits)
        if self._shortcuts.channel:
            self._shortcuts.channel.answer(values)

    def abort(self) -> None:
        self._kill_at = 0

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._last_output

    def idle_s(self) -> float:
        """How long the engine has neither printed nor done anything. Call it from one thread."""
        return min(self.silent_s, self._activity.idle_s()) if self._pid else 0

    def _end_for_memory(self) -> None:
        # Stopped, they take no more while we look who they are.
        tree.send(-self._pid, signal.SIGSTOP)
        members = set()
        try:
            members = self._members()
            self._building = tree.runs_any(members, COMPILERS)
        finally:
            for pid in (-self._pid, *members):
                tree.send(pid, signal.SIGKILL)

    def _new_activity(self, *, counts_cpu: bool = False) -> Activity:
        def at_work() -> set[int]:
            weights = self._shortcuts.weights
            return self._members() | (weights.pids if weights else set())

        return Activity(at_work, self._streams.was_held_up, counts_cpu=counts_cpu)

    def _leave_background(self, ended_by: int, others: set[int]) -> None:
        """What a program has left running goes on, as it would without the launcher."""
        if self._guard and self._guard.reason:
            return
        was_told_alone = self._forwarded.get(signal.SIGHUP) is False
        if was_told_alone and self._witness and self._witness.saw_terminal_close():
            tree.send(-self._pid, signal.SIGHUP)
        if ended_by in self._forwarded and ended_by in STOP_SIGNALS:
            # `timeout` signals its command first, and then the group.
            if not self._forwarded[ended_by] and self._is_for_group(ended_by):
                self._forward(ended_by)
            to_all = self._forwarded[ended_by]
            pass_stop_on(self._supervisor, self._pid, ended_by, self._members, went_to_all=to_all)
        staying, engines = find_orphans(self._supervisor, others)
        if staying:
            kill_with_descendants(engines)
            self.left_behind = self._streams.hand_over()

    def _is_loading(self) -> bool:
        """A program is ended only while its log shows a start that no launcher inside guards."""
        if self._is_server:
            return True
        summary = self._summary()
        is_starting = summary.core_began and not summary.came_up
        return is_starting and not tree.runs_launcher(self._members())

    @property
    def _starting(self) -> bool:
        return self._is_server and not self._ready

    @property
    def _may_come_up(self) -> bool:
        """A start that was told to stop is not followed: it ends, or is ended."""
        return self._starting and not self._stopped_by

    def _wait(self) -> Generator[AttemptEvent, None, int | None]:
        while time.monotonic() < self._kill_at:
            for number in self._supervisor.signals.wait(_TICK_S if self._starting else None):
                if self._may_come_up and number in STOP_SIGNALS:
                    # Clients may have found the server before we did. Their requests are to drain.
                    with contained("following the start"):
                        self._readiness.refresh()
                        yield from self._follow_start()
                with contained("passing signals on"):
                    self._forward(number)
            ended = self._supervisor.reap()
            if self._may_come_up:
                with contained("following the start"):
                    yield from self._follow_start()
            if self._pid in ended:
                return ended[self._pid]
            if self._watchdog:
                yield from self._follow_server(self._watchdog)
        return None

    def _follow_server(self, watchdog: Watchdog) -> Iterator[Suspected]:
        if watchdog.suspicion.sign != self._suspicion.sign:
            self._suspicion = watchdog.suspicion
            yield self._suspicion
        if watchdog.hang:
            self._hang, self._kill_at = watchdog.hang, 0

    def _follow_start(self) -> Iterator[AttemptEvent]:
        yield Logged(summary := self._summary())
        self._shortcuts.follow(summary)
        if summary.fatal:
            self._exits.note_failure()
        with contained("noting shared memory"):
            self._leftovers.look(self._members, only_fresh=not self._readiness.answered)
        if self._kill_at == 0:
            return
        if channel := self._shortcuts.channel:
            with contained("mending in place"):
                yield from channel.reports(self._members)
        if self._readiness.answered or self._log_shows_ready(summary):
            if not self._guard or self._guard.admit():
                self._ready, self._kill_at, self._exits.is_serving = True, math.inf, True
                if self._watchdog:
                    with contained("the watchdog"):
                        self._watchdog.start(self._pid)
                yield Ready(summary)
        elif self._may_serve(summary):
            return
        elif summary.fatal and self._has_given_up(summary):
            self._kill_at = 0
        elif self._has_stalled(summary):
            self._stalled, self._kill_at = True, 0

    def _has_stalled(self, summary: LogSummary) -> bool:
        if summary.connecting:
            return self._moving.idle_s() >= self._situation.stall_timeout_s
        # A start that stands still may be waiting for a download, so a fork has to be seen to hang.
        if (parent := self._shortcuts.parent) and not summary.tuning:
            is_still = self._moving.idle_s() >= self._situation.stall_timeout_s
            return is_still and parent.has_deadlocked()
        if summary.tuning != self._tuning_steps:
            self._tuning_steps, self._moving = summary.tuning, self._new_activity()
        return summary.tuning > 0 and self._moving.idle_s() >= self._situation.tuning_timeout_s

    def _has_given_up(self, summary: LogSummary) -> bool:
        """A fatal line alone ends nothing: it may be quoted, or of a part that vLLM can spare."""
        idle_s = min(self.silent_s, self._moving.idle_s())
        if summary.named:
            return idle_s >= _NAMED_GRACE_S
        is_still = min(idle_s, self._computing.idle_s()) >= _UNNAMED_GRACE_S
        return is_still or idle_s >= max(self._situation.stall_timeout_s, _UNNAMED_GRACE_S)

    def _may_serve(self, summary: LogSummary) -> bool:
        """It may have clients, although it is not known to be ready."""
        if self._endpoint:
            return self._readiness.listening
        has_reached = not summary.reached.isdisjoint(self._situation.ready_phases)
        return not summary.fatal and (has_reached or self._situation.hides_readiness)

    def _log_shows_ready(self, summary: LogSummary) -> bool:
        if self._endpoint or not self._may_serve(summary):
            return False
        if summary.reached.isdisjoint(self._situation.ready_phases):
            return self._moving.idle_s() >= _SETTLE_S
        # One rank may have caught its error, and the others go on.
        self._seemed_ready_at = min(self._seemed_ready_at, time.monotonic())
        return not summary.named or time.monotonic() - self._seemed_ready_at >= _SETTLE_S

    def _forward(self, number: int) -> None:
        if number == signal.SIGTSTP:
            # A session without a terminal ignores SIGTSTP. The second call returns on SIGCONT.
            tree.send(-self._pid, signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            tree.send(-self._pid, signal.SIGCONT)
        elif number == signal.SIGWINCH:
            self._streams.resize()
            tree.send(-self._pid, number)
        elif self._starting and number in STOP_SIGNALS and not self._may_serve(self._summary()):
            if number not in self._supervisor.stops:
                return
            # Asking twice means now.
            self._kill_at = 0 if self._stopped_by else time.monotonic() + STOP_GRACE_S
            self._stopped_by = self._stopped_by or number
            tree.send(-self._pid, number)
        else:
            everyone = self._forwarded[number] = self._is_for_group(number)
            tree.send(-self._pid if everyone else self._pid, number)
            if number in (signal.SIGTERM, signal.SIGINT):
                self._stopped_by = self._stopped_by or number
                if self._watchdog:
                    self._watchdog.note_stop()
                    self._watchdog.start(self._pid)

    def _is_for_group(self, number: int) -> bool:
        # A server's core has to live on while requests drain, so only its top process is told.
        if self._witness is None:
            return False
        # A program gets Ctrl-C as from a terminal: a shell script alone would ignore it.
        return number in (signal.SIGINT, signal.SIGQUIT) or self._witness.saw(number)

    def _watch(self) -> Watcher:
        scanner, stream = Scanner(RULES, live=True), next(self._stream_numbers)

        def see(data: bytes) -> None:
            self._last_output = time.monotonic()
            if self._ready or self._readiness.listening:
                self._tail.add(stream, data)
            # One that only seems ready by its log may yet fail to start.
            if not self._ready or self._endpoint is None:
                hits = list(scanner.feed(data))
                with self._reader_lock:
                    for hit in hits:
                        with contained(READER):
                            self._reader.take(hit)

        return see

    def _summary(self) -> LogSummary:
        with self._reader_lock:
            return self._reader.summary

    def _members(self) -> set[int]:
        return tree.members(self._pid, self._streams.names, self._older)

    def _clear(self) -> None:
        for watcher in (self._readiness, self._guard, self._watchdog, self._exits):
            if watcher:
                watcher.cancel()
        if self._witness:
            self._witness.close()
        if self.left_behind is not None:
            self._supervisor.tell_keeper(0)
            self._drain()
            return
        with contained("noting shared memory"):
            self._leftovers.look(self._members)
        tree.kill_but_trackers(self._members(), _TRACKER_TIMEOUT_S)
        if stuck := tree.kill_all(self._pid, self._streams.names, _KILL_TIMEOUT_S):
            self._supervisor.warn(f"{len(stuck)} of vLLM's processes are slow to die of SIGKILL")
        self._supervisor.tell_keeper(0)
        self._supervisor.reap()
        self._leftovers.remove()
        self._drain()
        # The last lines have been read only now.
        self._leftovers.remove(self._summary().segments)

    def _drain(self) -> None:
        """Wait for a slow reader to take vLLM's last output, but not for long after a stop."""
        self._streams.finish()
        began, hurried = time.monotonic(), self._stopped_by is not None
        while True:
            drained = self._streams.drained(_TICK_S)
            for number in self._supervisor.signals.wait(0):
                self._is_unwanted |= number in STOP_SIGNALS
                hurried |= self._is_unwanted
                # A stop that comes after a serving engine has died does not make its death wanted.
                if number in self._supervisor.stops and not self._ready:
                    self._stopped_by = self._stopped_by or number
            if drained or time.monotonic() - began > (_HURRIED_DRAIN_S if hurried else _DRAIN_S):
                break
        with contained(READER):
            self._streams.sequencer.stop_waiting()

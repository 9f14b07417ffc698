"""What a program under `run` starts, such as a script's server: how it is stopped, or goes on."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable

from vllm_up._process import tree
from vllm_up._process.supervisor import STOP_SIGNALS, Supervisor

# The module of the process that answers the start of an `LLM(...)`.
PLANNER = "vllm_up._serve.planner"
_TICK_S = 0.1
# A script that is signalled leaves orphans of its own in this time.
_ORPHANS_S = 1.0


def find_orphans(supervisor: Supervisor, others: set[int]) -> tuple[set[int], set[int]]:
    """The orphans that are meant to go on, and the engine cores and workers without a program.

    `others` were our children before the program.
    """
    supervisor.reap()
    orphans = tree.children(os.getpid()) - others
    # These serve one process only. With that gone, they would hold the GPU for nobody.
    engines = {pid for pid in orphans if tree.read_proc(pid).startswith(tree.ENGINE_TITLES)}
    engines |= {pid for pid in orphans if PLANNER.encode() in tree.read_proc(pid)}
    return orphans - engines - tree.trackers(orphans), engines


def kill_with_descendants(pids: set[int]) -> None:
    doomed = list(pids)
    for pid in doomed:
        doomed.extend(tree.children(pid))
    for pid in doomed:
        tree.send(pid, signal.SIGKILL)


def pass_stop_on(
    supervisor: Supervisor,
    group: int,
    number: int,
    members: Callable[[], set[int]],
    *,
    went_to_all: bool,
) -> None:
    """Lets a script's servers drain after it has died of a stop, perhaps without telling them.

    Nothing but a launcher is sure to obey, so only PID 1, whose exit kills all, waits for others.
    """
    # What has outlasted Ctrl-C or a hang-up would do so without the launcher.
    is_pid_1, is_term = os.getpid() == 1, number == signal.SIGTERM
    if not (is_term or is_pid_1):
        return
    seen: set[int] = set()
    told = members() if went_to_all and is_term else set()
    until = 0.0
    while living := _in_group(members(), group, with_detached=is_pid_1 or went_to_all):
        if orphans := (living & tree.children(os.getpid())) - seen:
            seen |= orphans
            until = time.monotonic() + _ORPHANS_S
        launchers = {pid for pid in living if tree.runs_launcher({pid})}
        if time.monotonic() <= until:
            carriers = {pid for pid in orphans - launchers if _reads_from(pid, living - {pid})}
            due = orphans - carriers if is_term else set()
        elif launchers or (is_pid_1 and is_term):
            # A shell puts its trap off until its command ends, and a job may ignore Ctrl-C.
            due = launchers
        else:
            return
        for pid in due - told:
            tree.send(pid, signal.SIGTERM)
        told |= due
        for again in supervisor.signals.wait(_TICK_S):
            if again in STOP_SIGNALS:
                for pid in living & told:
                    tree.send(pid, again)
        supervisor.reap()


def _in_group(pids: set[int], group: int, *, with_detached: bool) -> set[int]:
    found = {pid for pid in pids if tree.stat_fields(pid)[2:3] == [b"%d" % group]}
    return {pid for pid in found if with_detached or not _is_detached(pid)}


def _is_detached(pid: int) -> bool:
    """Whether it runs under `nohup`, and so is meant to outlast its script."""
    return tree.has_signal(pid, b"SigIgn", signal.SIGHUP)


def _reads_from(pid: int, writers: set[int]) -> bool:
    """Whether it carries their output, as `tee` does. It ends by itself, after their last line."""
    source = tree.link(pid, "0") or ""
    outputs = {tree.link(writer, fd) for writer in writers for fd in ("1", "2")}
    return source.startswith("pipe:") and source in outputs


class Witness:
    """Tells a stop for the launcher alone from one for its whole process group.

    A closed terminal, `kill %1` and `timeout` signal a group. Without the launcher, all that a
    script has started would be in that group. A signal does not say how it was sent, so an idle
    process in our group blocks the stops, and /proc shows which it was sent.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._had_terminal = _has_terminal()
        # It inherits the mask, and ends when our end of its pipe closes.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(
                ["/bin/cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def saw(self, number: int) -> bool:
        return bool(self._process and tree.has_signal(self._process.pid, b"ShdPnd", number))

    def saw_terminal_close(self) -> bool:
        """Whether our terminal has closed.

        Its hang-up goes to a session's leader alone, and to the group once that has ended.
        """
        return self._had_terminal and not _has_terminal()

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()


def _has_terminal() -> bool:
    return tree.stat_fields(os.getpid())[4:5] not in ([], [b"0"])

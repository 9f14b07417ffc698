"""What a program under `run` leaves behind when it ends, such as a server that a script started."""

import os
import signal
import time
from collections.abc import Callable

from vllm_up._supervisor import tree
from vllm_up._supervisor.supervisor import STOP_SIGNALS, Supervisor

# These serve one process only. With that gone, they would hold the GPU for nobody.
_ENGINE_TITLES = (b"VLLM::EngineCore", b"VLLM::Worker")
_TICK_S = 0.1
# A script that is signalled leaves orphans of its own in this time.
_ORPHANS_S = 1.0


def find_staying(supervisor: Supervisor, others: set[int]) -> set[int]:
    """The processes that are meant to go on. `others` were our children before the program."""
    supervisor.reap()
    orphans = tree.children(os.getpid()) - others
    staying = {pid for pid in orphans if not tree.read_proc(pid).startswith(_ENGINE_TITLES)}
    return staying - tree.trackers(staying)


def pass_stop_on(
    supervisor: Supervisor, group: int, number: int, members: Callable[[], set[int]]
) -> None:
    """A script has died of a stop without telling its children. Tell them, and let servers drain.

    Nothing but a launcher is sure to obey, so only PID 1, whose exit kills all, waits for others.
    """
    told: set[int] = set()
    until = 0.0
    while living := {pid for pid in members() if tree.stat_fields(pid)[2:3] == [b"%d" % group]}:
        for pid in (living & tree.children(os.getpid())) - told:
            told.add(pid)
            until = time.monotonic() + _ORPHANS_S
            # Those that a terminal sends have gone to the whole group already.
            if number not in (signal.SIGINT, signal.SIGQUIT):
                tree.send(pid, number)
        drains = number in (signal.SIGTERM, signal.SIGINT) and tree.runs_launcher(living)
        drains |= number == signal.SIGTERM and os.getpid() == 1
        if time.monotonic() > until and not drains:
            return
        for again in supervisor.signals.wait(_TICK_S):
            for pid in living & told if again in STOP_SIGNALS else ():
                tree.send(pid, again)
        supervisor.reap()

"""Sees which of vLLM's processes ends first and how, and whether RAM was short at that moment.

vLLM seldom says what became of a child, and a kill by the kernel looks like anyone's.
"""

import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

from vllm_up._machine.cgroup import read_oom_kills
from vllm_up._machine.host import read_ram
from vllm_up._process import tree
from vllm_up._process.supervisor import shell_code
from vllm_up._situation.failure import ProcessExit
from vllm_up._threads import start_thread
from vllm_up._units import GIB, show_bytes

_FEATURE = "watching vLLM's processes"
# A dying process shows its exit code for as long as it takes to give up its memory.
_START_POLL_S, _SERVING_POLL_S, _SEARCH_S = 0.05, 10.0, 0.5
# An earlier lack of RAM was someone else's. Old releases are slow to notice a dead child.
_RECENT_S, _UNSEEN_S = 3.0, 15.0
# With less than both available, the host's own killer may act. No cgroup counts what that does.
_LOW_SHARE, _LOW_BYTES = 0.05, GIB
# Of the fields of /proc/PID/stat, from the state on.
_EXIT_CODE_FIELD = 49


class Exits:
    def __init__(self, members: Callable[[], set[int]]) -> None:
        self.first: ProcessExit | None = None
        # What showed a lack of RAM as the attempt began to fail.
        self.lack_of_ram: str | None = None
        self.is_serving, self._main_pid = False, 0
        self._members, self._names = members, dict[int, str]()
        self._oom_kills = read_oom_kills(Path("/"))
        self._sign, self._sign_at = "", -math.inf
        self._cancelled, self._lock = threading.Event(), threading.Lock()

    def start(self, main_pid: int) -> None:
        self._main_pid, self._names[main_pid] = main_pid, ""
        start_thread(_FEATURE, self._watch)

    def cancel(self) -> None:
        self._cancelled.set()

    def note_failure(self, *, is_seen: bool = False) -> None:
        """A kill has been seen, or something has failed. A recent lack of RAM may be why."""
        self._look_at_ram()
        is_timely = is_seen or self.first
        if time.monotonic() - self._sign_at < (_RECENT_S if is_timely else _UNSEEN_S):
            self.lack_of_ram = self.lack_of_ram or self._sign

    def _watch(self) -> None:
        searched_at = -math.inf
        while not self._cancelled.wait(_SERVING_POLL_S if self.is_serving else _START_POLL_S):
            if time.monotonic() - searched_at >= _SEARCH_S:
                searched_at = time.monotonic()
                self._look_at_ram()
                # A search of all processes is too dear for an idle server.
                if not self.is_serving:
                    self._search()
            self._look_at_processes()

    def _search(self) -> None:
        for pid in self._members() - self._names.keys():
            if (title := tree.read_proc(pid)).startswith(tree.ENGINE_TITLES):
                self._names[pid] = title.split(b"\0")[0].decode(errors="replace").strip()

    def _look_at_processes(self) -> None:
        for pid, name in list(self._names.items()):
            fields = tree.stat_fields(pid)
            # For a process that is stopped, the field holds the signal that stopped it.
            is_ending = fields[:1] not in ([b"T"], [b"t"]) and len(fields) > _EXIT_CODE_FIELD
            status = int(fields[_EXIT_CODE_FIELD]) if is_ending else 0
            if fields and fields[0] != b"Z" and not status:
                continue
            del self._names[pid]
            self.note_failure(is_seen=True)
            # Of a server it would be seen only by chance, since it is looked at seldom.
            is_shown = fields and not self.is_serving
            # The main process is our child, so its exit code is known anyway.
            if self.first is None and pid != self._main_pid:
                self.first = ProcessExit(name, pid, shell_code(status) if is_shown else None)

    def _look_at_ram(self) -> None:
        with self._lock:
            before, self._oom_kills = self._oom_kills, read_oom_kills(Path("/"))
            ram, sign = read_ram(Path("/")), None
            if self._oom_kills != before:
                sign = "the kernel killed a process of this container for lack of RAM"
            elif ram and ram.available_bytes < min(_LOW_SHARE * ram.total_bytes, _LOW_BYTES):
                sign = f"it was killed with only {show_bytes(ram.available_bytes)} of RAM available"
            if sign:
                self._sign, self._sign_at = sign, time.monotonic()

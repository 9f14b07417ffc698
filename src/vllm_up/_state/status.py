"""Live status: one small file for each launcher, in the temporary directory."""

import contextlib
import json
import os
import stat
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from vllm_up._supervisor.tree import stat_fields

HANDED_OVER = "handed-over"
_MAX_BYTES = 1 << 20
# Taken at the import, which comes before any probe.
_BEGAN = time.time()


@dataclass(frozen=True)
class Status:
    state: str = "starting"
    phase: str = "measure"
    attempt: int = 0
    changes: list[dict[str, Any]] = field(default_factory=list)
    endpoint: dict[str, Any] | None = None
    pid: int = 0
    # The process's start time, which tells it from a later one with the same id.
    born: str = ""
    began: float = 0.0
    phase_began: float = 0.0
    waiting_for: str | None = None
    downloaded_bytes: int | None = None

    @property
    def alive(self) -> bool:
        return _born(self.pid) == self.born

    def as_json(self) -> dict[str, Any]:
        names = ("state", "phase", "attempt", "changes", "waiting_for", "downloaded_bytes")
        times = {"elapsed_s": self.began, "phase_elapsed_s": self.phase_began}
        running, now = self.state in ("starting", "ready"), time.time()
        elapsed = {
            name: round(max(0, now - at), 1) if running else None for name, at in times.items()
        }
        return {**{name: getattr(self, name) for name in names}, **elapsed}

    def is_well(self) -> bool:
        """Whether the server answers now, where there is one to ask."""
        from vllm_up._supervisor.endpoint import Endpoint, answers

        if self.state != "ready":
            return False
        try:
            return self.endpoint is None or answers(Endpoint(**self.endpoint))
        except TypeError:
            return False


class StatusFile:
    """This launcher's status. With nowhere to write it, the launch goes on."""

    def __init__(self, env: Mapping[str, str]) -> None:
        pid = os.getpid()
        first, spare = _folders(env)
        self._path = (first if os.access(first, os.W_OK) else spare) / f"{_prefix()}{pid}.json"
        self.current = Status(pid=pid, born=_born(pid) or "", began=_BEGAN, phase_began=_BEGAN)
        self._mutex = threading.Lock()
        self._remove_the_dead(env)

    def update(self, **changes: Any) -> bool:
        """False if the file could not be written."""
        with self._mutex:
            if changes.get("phase", self.current.phase) != self.current.phase:
                changes["phase_began"] = time.time()
            self.current = replace(self.current, **changes)
            return self._write()

    def _write(self) -> bool:
        scratch = self._path.with_suffix(f".{os.urandom(4).hex()}")
        try:
            with scratch.open("x") as file:
                json.dump(asdict(self.current), file)
            scratch.replace(self._path)
        except OSError:
            with contextlib.suppress(OSError):
                scratch.unlink()
            return False
        return True

    @staticmethod
    def _remove_the_dead(env: Mapping[str, str]) -> None:
        for path, status in _read_all(env):
            if not status.alive:
                with contextlib.suppress(OSError):
                    path.unlink()


def read_status(env: Mapping[str, str]) -> Status | None:
    """The launcher that matters most: a living one, then a server, then the newest."""
    status = max(
        (status for _path, status in _read_all(env)),
        key=lambda status: (status.alive, status.phase != HANDED_OVER, status.began),
        default=None,
    )
    if status and not status.alive and status.state in ("starting", "ready"):
        return replace(status, state="stopped")
    return status


def is_supervised(env: Mapping[str, str]) -> bool:
    """Whether this process is the engine of a launcher, which then needs no second one."""
    leader = stat_fields(os.getsid(0))
    parent = int(leader[1]) if len(leader) > 1 else 0
    found = (_read(folder / f"{_prefix()}{parent}.json") for folder in _folders(env))
    return any(status and status.alive and status.state == "starting" for status in found)


def _folders(env: Mapping[str, str]) -> tuple[Path, ...]:
    """On a read-only root, /dev/shm can still be written."""
    return Path(env.get("TMPDIR") or "/tmp"), Path("/dev/shm")


def _prefix() -> str:
    # Containers may share a temporary directory, and each has a PID 1.
    try:
        return f"vllm-up.{Path('/proc/self/ns/pid').stat().st_ino}."
    except OSError:
        return "vllm-up.0."


def _born(pid: int) -> str | None:
    found = stat_fields(pid)
    return found[19].decode() if len(found) > 19 and found[0] != b"Z" else None


def _read_all(env: Mapping[str, str]) -> Iterator[tuple[Path, Status]]:
    first, spare = _folders(env)
    with contextlib.suppress(OSError):
        for folder in (first,) if os.access(first, os.W_OK) else (first, spare):
            for path in folder.glob(f"{_prefix()}*.json"):
                if status := _read(path):
                    yield path, status


def _read(path: Path) -> Status | None:
    try:
        # Anyone can write here. Root may look at any user's launcher; others trust only root.
        info = path.lstat()
        trusted = os.geteuid() in (0, info.st_uid) or info.st_uid == 0
        if not (trusted and stat.S_ISREG(info.st_mode) and info.st_size < _MAX_BYTES):
            return None
        data = json.loads(path.read_bytes())
        # A file of an older launcher lacks the newer fields, but never the pid.
        known = {item.name for item in fields(Status) if item.name in data} | {"pid"}
        status = Status(**{name: data[name] for name in known})
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return None
    blank = Status()
    names = (item.name for item in fields(Status) if item.default is not None)
    well_typed = all(type(getattr(status, name)) is type(getattr(blank, name)) for name in names)
    return status if well_typed else None

"""Live status: one small file for each launcher, in the temporary directory."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vllm_up import __version__
from vllm_up._errors import UsageError
from vllm_up._files import write_atomically
from vllm_up._machine.host import is_in_container, read_text
from vllm_up._process.tree import family, stat_fields
from vllm_up._request.request import Endpoint, Request, read_endpoint
from vllm_up._store import stored

HANDED_OVER, HUNG = "handed-over", "hung"
# It acts, it only reports under `--up-observe`, or vLLM has replaced it under VLLMUP_DISABLE.
MODES = ACTIVE, OBSERVING, DISABLED = "active", "observe", "disabled"
# Taken at the import, which comes before any probe.
_BEGAN = time.time()
_CHANGE_FIELDS = {"setting", "from", "to", "reason"}


@dataclass(frozen=True)
class Saved:
    """What made a start shorter."""

    # Processes that did not have to repeat the imports, and how long those had taken.
    forks: int = 0
    imports_s: float = 0.0
    fitted_in_place: bool = False
    compiled_code: bool = False
    # Why there was no more.
    note: str | None = None


@dataclass(frozen=True)
class LastEnd:
    """A death or a failed start, with its Unix time."""

    cause: str
    at: float

    @classmethod
    def now(cls, cause: str) -> "LastEnd":
        return cls(cause, round(time.time(), 3))


@dataclass(frozen=True)
class NotDone:
    """What the launcher would have done, but for `--up-observe`."""

    action: str
    message: str


@dataclass(frozen=True)
class Status:
    state: str = "starting"
    phase: str = "measure"
    attempt: int = 0
    changes: list[dict[str, str | float | bool | None]] = field(default_factory=list)
    endpoint: Endpoint | None = None
    pid: int = 0
    # The process's start time, which tells it from a later one with the same id.
    born: str = ""
    began: float = 0.0
    phase_began: float = 0.0
    waiting_for: str | None = None
    downloaded_bytes: int | None = None
    model: str | None = None
    # Why it has failed, or is restarting.
    cause: str | None = None
    evidence: list[str] = field(default_factory=list)
    fix: str | None = None
    # Counts: restarts by their cause, and suspected hangs by their sign.
    restarts: dict[str, int] = field(default_factory=dict)
    hangs: dict[str, int] = field(default_factory=dict)
    # Of the last start: the seconds in each phase that is over, and once it is ready what it saved.
    phases_s: dict[str, float] = field(default_factory=dict)
    saved: Saved | None = None
    version: str | None = None
    vllm_version: str | None = None
    mode: str = ACTIVE
    # Once the server is ready: what it really has, the context before any cut, and a request.
    context_tokens: int | None = None
    cache_tokens: int | None = None
    held_bytes: int | None = None
    asked_tokens: int | None = None
    curl: str | None = None
    # The changed settings that cost the user something.
    losses: list[str] = field(default_factory=list)
    not_done: list[NotDone] = field(default_factory=list)
    # With a status port, these may be of an earlier launcher in its place.
    last_death: LastEnd | None = None
    last_failed_start: LastEnd | None = None

    @property
    def alive(self) -> bool:
        return _start_time(self.pid) == self.born

    @property
    def is_held_back(self) -> bool:
        """Whether probes are told of a suspected hang. Others would act on that in our place."""
        return self.phase == HUNG and self.mode == ACTIVE


def status_as_json(status: Status) -> dict[str, Any]:
    """The fields of `status --json` and of `/status`."""
    return {
        **stored.pick(status, "state", "phase", "attempt", "changes"),
        **stored.pick(status, "waiting_for", "downloaded_bytes"),
        "elapsed_s": _seconds_since(status.began, status),
        "phase_elapsed_s": _seconds_since(status.phase_began, status),
        "address": status.endpoint and str(status.endpoint),
        "pid": status.pid or None,
        **stored.pick(status, "model", "cause", "evidence", "fix", "restarts", "hangs", "phases_s"),
        "saved": stored.to_json(status.saved),
        **stored.pick(status, "version", "vllm_version", "mode", "losses"),
        **server_as_json(status),
        **stored.to_json(stored.pick(status, "not_done", "last_death", "last_failed_start")),
    }


def server_as_json(status: Status) -> dict[str, Any]:
    """What a server has once it is ready, and how it is reached."""
    return {
        "url": status.endpoint and url_of(status.endpoint),
        **stored.pick(status, "context_tokens", "asked_tokens", "cache_tokens", "held_bytes"),
        "curl": status.curl,
    }


def url_of(endpoint: Endpoint) -> str | None:
    """For a client on this machine. None for gRPC, or where a client needs a certificate."""
    from vllm_up._process.endpoint import local_host

    if endpoint.protocol == "opaque":
        return None
    where = "localhost" if endpoint.uds else replace(endpoint, host=local_host(endpoint))
    return f"{endpoint.protocol}://{where}"


def status_address(request: Request) -> tuple[str, int] | None:
    """The host and port for `--up-status-port`, if that is given."""
    endpoint, port = read_endpoint(request), request.options.status_port
    if endpoint and endpoint.port == port:
        raise UsageError(f"--up-status-port must not be vLLM's own port, {port}")
    host = "127.0.0.1" if endpoint and endpoint.uds else request.text("--host") or ""
    return (host, port) if port else None


def _seconds_since(at: float, status: Status) -> float | None:
    is_running = status.state in ("starting", "ready")
    return round(max(0, time.time() - at), 1) if is_running else None


def is_healthy(status: Status) -> bool:
    """Whether the server answers now, where there is one to ask, and no hang is suspected."""
    # Not at the top: a hand-over has no need of sockets.
    from vllm_up._process.endpoint import answers, is_held_by

    if status.state != "ready" or status.is_held_back:
        return False
    if (endpoint := status.endpoint) is None:
        return True
    # Otherwise a launcher has seen whose the address is, before it called the server ready.
    if status.mode == DISABLED and is_held_by(endpoint, family(status.pid)) is False:
        return False
    return answers(endpoint)


class StatusFile:
    """This launcher's status. With nowhere to write it, the launch goes on."""

    def __init__(
        self, env: Mapping[str, str], tell: Callable[[Status], None] = lambda _status: None
    ) -> None:
        pid, self._tell = os.getpid(), tell
        first, spare = _folders(env)
        self._path = (first if os.access(first, os.W_OK) else spare) / f"{_prefix()}{pid}.json"
        self.current = Status(
            pid=pid,
            version=__version__,
            born=_start_time(pid) or "",
            began=_BEGAN,
            phase_began=_BEGAN,
        )
        self._mutex = threading.Lock()
        for path, status in _read_all(env):
            if not status.alive:
                with contextlib.suppress(OSError):
                    path.unlink()

    def update(self, **changes: Any) -> bool:
        """Changes these fields and writes the file. False if it could not be written."""
        with self._mutex:
            old = self.current
            if changes.get("phase", old.phase) != old.phase:
                changes["phase_began"] = now = time.time()
                if old.state == "starting":
                    spent_s = old.phases_s.get(old.phase, 0) + max(0.0, now - old.phase_began)
                    changes["phases_s"] = {**old.phases_s, old.phase: round(spent_s, 2)}
            self.current = replace(self.current, **changes)
            self._tell(self.current)
            try:
                write_atomically(self._path, json.dumps(stored.to_json(self.current)))
            except OSError:
                return False
        return True


def read_statuses(env: Mapping[str, str], asked_pid: int | None = None) -> list[Status]:
    """The launchers here: first the living, then servers, then the newest."""
    found = [
        replace(status, state="stopped")
        if status.state in ("starting", "ready") and not status.alive
        else status
        for _path, status in _read_all(env, asked_pid)
    ]
    return sorted(found, key=lambda s: (s.alive, s.phase != HANDED_OVER, s.began), reverse=True)


def is_supervised(env: Mapping[str, str]) -> bool:
    """Whether this process is the engine of a launcher, which then needs no second one."""
    leader = stat_fields(os.getsid(0))
    parent = int(leader[1]) if len(leader) > 1 else 0
    found = (_read(folder / f"{_prefix()}{parent}.json", env, parent) for folder in _folders(env))
    return any(status and status.alive and status.state == "starting" for status in found)


def _folders(env: Mapping[str, str]) -> tuple[Path, ...]:
    """The folder for status files, and a spare one that can be written on a read-only root."""
    return Path(env.get("TMPDIR") or "/tmp"), Path("/dev/shm")


def _prefix() -> str:
    # Containers may share a temporary directory, and each has a PID 1.
    try:
        return f"vllm-up.{Path('/proc/self/ns/pid').stat().st_ino}."
    except OSError:
        return "vllm-up.0."


def _start_time(pid: int) -> str | None:
    found = stat_fields(pid)
    return found[19].decode() if len(found) > 19 and found[0] != b"Z" else None


def _read_all(
    env: Mapping[str, str], asked_pid: int | None = None
) -> Iterator[tuple[Path, Status]]:
    first, spare = _folders(env)
    with contextlib.suppress(OSError):
        for folder in (first,) if os.access(first, os.W_OK) else (first, spare):
            for path in folder.glob(f"{_prefix()}*.json"):
                if status := _read(path, env, asked_pid):
                    yield path, status


def _read(path: Path, env: Mapping[str, str], asked_pid: int | None) -> Status | None:
    """The status in a file, unless that is damaged or not to be trusted.

    Anyone can write here, so root heeds another user only on a process that root means.
    """
    try:
        owner = path.lstat().st_uid
        is_trusted = owner in (0, os.geteuid())
        if not is_trusted and os.geteuid() != 0:
            return None
        status = stored.from_json(Status, stored.read_json(path))
        if not status.pid or any(_CHANGE_FIELDS - change.keys() for change in status.changes):
            return None
        if is_trusted:
            return status
        is_meant = status.pid == asked_pid or _is_service(status.pid, env)
        return status if is_meant and _is_own(status, owner) else None
    except (OSError, ValueError):
        return None


def _is_own(status: Status, owner: int) -> bool:
    """Whether the process that it tells of is running, and is that user's."""
    return status.alive and Path(f"/proc/{status.pid}").stat().st_uid == owner


def _is_service(pid: int, env: Mapping[str, str]) -> bool:
    """Whether it is what this container runs, or a service of the system's."""
    if pid != 1 and stat_fields(pid)[1:2] != [b"1"]:
        return False
    return is_in_container(env) or "/system.slice/" in read_text(Path(f"/proc/{pid}/cgroup"))


def is_entrypoint() -> bool:
    """Whether PID 1 is a launcher. It may be on its way, or have nowhere to write its status."""
    words = read_text(Path("/proc/1/cmdline")).split("\0")[:3]
    return any(word.endswith(("/vllm-up", "/vllm-up/entrypoint")) for word in words)

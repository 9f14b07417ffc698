"""Runs vLLM's server so that its modules are imported once, and its processes are forked.

This is the main program of vLLM's own Python, and imports nothing of the launcher. After the
imports it leaves untouched copies of itself, called parents, and goes on as the API server:

    launcher -> API server -> parent ~> engine core -> parent ~> workers
           `--> parent ~> the API server of a retry

`~>` forks twice, so that the new process is a child of the one that asked. vLLM still spawns, with
the same pickles and descriptors: only the start of a new Python is replaced. A parent declines
wherever a new Python could differ from its copy, and all parents end when the launcher hangs up.
"""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import json
import multiprocessing.util
import os
import re
import resource
import runpy
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

# What to run, its environment, and the descriptors that came with it by the number each is to have.
Job = dict[str, Any]

MAX_MESSAGE_BYTES, MAX_FDS = 1 << 20, 250
_INSPECTION = ["-m", "vllm.model_executor.models.registry"]
_COMMON = ("vllm.entrypoints.cli.main", "vllm.entrypoints.cli.serve", "vllm.v1.engine.core")
# On a GPU, a worker's modules may start the driver when they are imported.
_FOR_CPU = ("vllm.v1.executor.multiproc_executor", "vllm.v1.worker.cpu_worker")
# The CPU platform sets this for its children, and torch reads it as it is imported.
_CPU_VARIABLES = {"TORCHINDUCTOR_CPP_DYNAMIC_THREADS": "1"}
_READ_BY_NATIVE_CODE = re.compile(
    r"LD_|G?OMP_|KMP_|MKL_|OPENBLAS_|(?:TC)?MALLOC_|GLIBC_|PYTHON|PYTORCH_|TORCH_|LANG$|LC_|TZ$"
    r"|\w+_VISIBLE_DEVICES$|CUDA_DEVICE_ORDER$"
)
# vLLM reads the first anew each time, and the second is passed on to torch.
_MAY_DIFFER = ("VLLM_WORKER_MULTIPROC_METHOD", "OMP_NUM_THREADS")
# NVML opens /dev/nvidiactl and /dev/nvidia0, and is safe to fork. CUDA opens these.
_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dxg", "/dev/nvgpu", "/dev/nvhost", "/dev/dri/")
_CUDA_NOT_INITIALIZED = 3
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
# The API server starts engine cores, and those start workers.
_LEVELS = 2


class _Imports:
    """What the imports have left in this process, and what they went by."""

    def __init__(self, names: Sequence[str]) -> None:
        self._read: set[str] = set()
        # Nearly all that is made now lives on, so a collection would only walk over it.
        gc.disable()
        with self._noting_variables():
            for name in names:
                _import_if_there(name)
        gc.freeze()
        gc.enable()

    def objection_to(self, old: Mapping[str, str], new: Mapping[str, str]) -> str | None:
        for name in sorted({name for name, _value in old.items() ^ new.items()}):
            if name in _MAY_DIFFER or (name == "LD_PRELOAD" and _are_loaded(new.get(name, ""))):
                continue
            if name in self._read or _READ_BY_NATIVE_CODE.match(name):
                return f"{name} has changed since the imports"
        return None

    @contextlib.contextmanager
    def _noting_variables(self) -> Iterator[None]:
        plain, read = type(os.environ), self._read

        def get(environ: Any, name: str) -> Any:
            read.add(name)
            return plain.__getitem__(environ, name)

        os.environ.__class__ = type(plain.__name__, (plain,), {"__getitem__": get})
        try:
            yield
        finally:
            os.environ.__class__ = plain


def _import_if_there(name: str) -> None:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise


def _are_loaded(libraries: str) -> bool:
    maps = Path("/proc/self/maps").read_text(errors="replace")
    return all(f"{Path(path).resolve()}\n" in maps for path in re.findall(r"[^: ]+", libraries))


def why_unsafe() -> str | None:
    """Why a fork of this process could hang or lose its GPU, if it could."""
    for fd in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if (path := str(fd.readlink())).startswith(_DEVICES):
                return f"{path} is open"
    with contextlib.suppress(OSError):
        cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        if cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED:
            return "CUDA is initialised"
    if threading.active_count() > 1:
        return "a Python thread runs"
    # Pools that are made for forking, such as OpenBLAS's, end their threads now.
    if not (pid := _fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    return "a native thread runs" if len(list(Path("/proc/self/task").iterdir())) > 1 else None


def _fork() -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()


def _prctl(option: int, value: int | bytes) -> None:
    argument = ctypes.c_ulong(value) if isinstance(value, int) else value
    ctypes.CDLL(None).prctl(option, argument, *[ctypes.c_ulong(0)] * 3)


def _tell(channel: socket.socket, **message: object) -> None:
    with contextlib.suppress(OSError):
        channel.send(json.dumps(message).encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def ask(channel: socket.socket, job: Job, fds: Mapping[int, int]) -> Any:
    """A parent's answer: the `pid` of the new process, or why it `declined`."""
    try:
        message = json.dumps({**job, "fds": list(fds)}).encode()
        socket.send_fds(channel, [message], list(fds.values()))
        return json.loads(channel.recv(MAX_MESSAGE_BYTES))
    except (OSError, ValueError):
        return {"declined": "the parent has ended"}


def _be_parent(
    channel: socket.socket, launcher: socket.socket, objection: Callable[[Job], str | None]
) -> Job:
    """Forks a process for each job that comes. Returns only in such a process, with its job."""
    name = Path("/proc/self/comm").read_bytes().strip()
    _prctl(_PR_SET_NAME, b"vllm-up-parent")
    poll = select.poll()
    poll.register(launcher, select.POLLHUP)
    poll.register(channel, select.POLLIN)
    # Whatever happens, a parent must not go on into the code of the process that it is a copy of.
    with contextlib.suppress(BaseException):
        while poll.poll() == [(channel.fileno(), select.POLLIN)]:
            message, fds, _flags, _address = socket.recv_fds(channel, MAX_MESSAGE_BYTES, MAX_FDS)
            job = json.loads(message)
            job["fds"] = dict(zip(job["fds"], fds, strict=True))
            if why := objection(job):
                _tell(channel, declined=why)
            elif pid := _fork_twice(new_session="words" in job):
                _tell(channel, pid=pid)
            else:
                _prctl(_PR_SET_NAME, name)
                return dict(job)
            for fd in fds:
                os.close(fd)
    os._exit(0)


def _fork_twice(*, new_session: bool) -> int:
    """Forks as `os.fork` does, but the nearest subreaper has adopted the child by the return."""
    reader, writer = os.pipe()
    if not (middle := _fork()):
        if _fork():
            os._exit(0)
        if new_session:
            os.setsid()
        os.write(writer, b"%d" % os.getpid())
        os.close(reader)
        os.close(writer)
        return 0
    os.close(writer)
    os.waitpid(middle, 0)
    with os.fdopen(reader, "rb") as told:
        return int(told.read())


def _take_on(job: Job, before: Mapping[str, str]) -> None:
    """Takes on what a new Python would have inherited from the process that asked."""
    lowest = max(job["fds"]) + 1
    moved = {to: fcntl.fcntl(fd, fcntl.F_DUPFD, lowest) for to, fd in job["fds"].items()}
    for fd in job["fds"].values():
        os.close(fd)
    for to, fd in moved.items():
        os.dup2(fd, to)
        os.close(fd)
    # One by one, since `os.environ.clear()` breaks the titles of processes.
    for name in before.keys() - job["env"].keys():
        os.environ.pop(name, None)
    os.environ.update(changed := dict(job["env"].items() - before.items()))
    if changed.get("OMP_NUM_THREADS", "").isdecimal() and "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(int(changed["OMP_NUM_THREADS"]))
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "cwd" in job:
        os.chdir(job["cwd"])
        os.sched_setaffinity(0, job["cpus"])
        resource.setrlimit(resource.RLIMIT_NOFILE, tuple(job["open_files"]))


class _Forks:
    """Stands in for the start of a new Python, in whichever process has a parent to ask."""

    def __init__(self, launcher: socket.socket, imports: _Imports) -> None:
        self._launcher, self._imports = launcher, imports
        self._channel: socket.socket | None = None
        self._owner, self._lock = 0, threading.Lock()
        self._spawn, self._run = multiprocessing.util.spawnv_passfds, subprocess.run
        multiprocessing.util.spawnv_passfds = self.spawn
        subprocess.run = self.run

    def leave_parent(self, held: Sequence[int]) -> Job | None:
        """Leaves a parent behind. Returns a job only in a process that this parent has forked."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if pid := _fork():
            theirs.close()
            self._channel, self._owner = ours, os.getpid()
            threading.Thread(target=_reap, args=(pid,), daemon=True).start()
            return None
        ours.close()
        # With this process's pipes, the parent would hide its death.
        for fd in held:
            os.close(fd)
        with theirs:
            return _be_parent(theirs, self._launcher, lambda job: self._objection(job, theirs))

    def _objection(self, job: Job, channel: socket.socket) -> str | None:
        free = {0, 1, 2, channel.fileno(), *job["fds"].values()}
        if any(os.path.lexists(f"/proc/self/fd/{fd}") for fd in job["fds"].keys() - free):
            return "a descriptor is taken"
        return self._imports.objection_to(os.environ, job["env"])

    def spawn(self, path: Any, args: Any, passfds: Any) -> int:
        words = [os.fsdecode(word) for word in args]
        if words[-1] != "--multiprocessing-fork":
            return self._spawn(path, args, passfds)
        # For NUMA binding, vLLM puts a wrapper of numactl in Python's place.
        if os.fsdecode(path) != sys.executable:
            _tell(self._launcher, declined="vLLM starts its processes through a wrapper")
            return self._spawn(path, args, passfds)
        fds = {int(fd): int(fd) for fd in (0, 1, 2, *passfds)}
        return self._start({"code": words[-2]}, fds) or self._spawn(path, args, passfds)

    def run(self, *args: Any, **how: Any) -> Any:
        """Stands in for `subprocess.run`, and forks the Python in which vLLM inspects a model."""
        if args == ([sys.executable, *_INSPECTION],) and how.keys() == {"input", "capture_output"}:
            with tempfile.TemporaryFile() as question, Path(os.devnull).open("wb") as null:
                os.pwrite(question.fileno(), how["input"], 0)
                pid = self._start({}, {0: question.fileno(), 1: null.fileno(), 2: null.fileno()})
            # One that fails is repeated below, and then shows its error as ever.
            if pid and os.waitpid(pid, 0)[1] == 0:
                return subprocess.CompletedProcess(args[0], 0, b"", b"")
        return self._run(*args, **how)

    def _start(self, job: Job, fds: Mapping[int, int]) -> int:
        if self._channel is None or self._owner != os.getpid():
            return 0
        job |= {"env": dict(os.environ), "cwd": str(Path.cwd()), "cpus": [*os.sched_getaffinity(0)]}
        job["open_files"] = resource.getrlimit(resource.RLIMIT_NOFILE)
        with self._lock:
            _prctl(_PR_SET_CHILD_SUBREAPER, 1)
            answer = ask(self._channel, job, fds)
            _prctl(_PR_SET_CHILD_SUBREAPER, 0)
        _tell(self._launcher, **answer)
        return int(answer.get("pid", 0))


def _reap(pid: int) -> None:
    _prctl(_PR_SET_NAME, b"vllm-up-reaper")
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)


def _leave_parent_for_retries(
    launcher: socket.socket, imports: _Imports, given: Mapping[str, str]
) -> Job | None:
    """Leaves a parent for the launcher to ask. Returns a job only in its forks.

    It is outside the attempt, and holds none of its output, so it outlasts a failure.
    """
    if _fork_twice(new_session=True):
        return None
    with Path(os.devnull).open("wb") as null:
        os.dup2(null.fileno(), 1)
        os.dup2(null.fileno(), 2)
    return _be_parent(launcher, launcher, lambda job: imports.objection_to(given, job["env"]))


def _run_server(words: Sequence[str]) -> None:
    if words[0] == "-m":
        sys.argv = list(words[1:])
        sys.modules.pop(words[1], None)
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(words)
        runpy.run_path(words[0], run_name="__main__")


def _run_job(job: Job) -> None:
    _take_on(job, dict(os.environ))
    if "code" in job:
        sys.argv = ["-c", "--multiprocessing-fork"]
        exec(job["code"], {"__name__": "__main__"})
    else:
        runpy.run_module(_INSPECTION[1], run_name="__main__")
        os._exit(0)


def main() -> None:
    """Imports vLLM, leaves the parents, and runs the server.

    The arguments are the launcher's socket, `cpu` or `gpu`, and what Python would be given.
    """
    launcher, device, words = socket.socket(fileno=int(sys.argv[1])), sys.argv[2], sys.argv[3:]
    launcher.set_inheritable(False)
    given, began = dict(os.environ), time.monotonic()
    # As Python itself would have them.
    sys.argv = words[1:] if words[0] == "-m" else words
    if words[0] != "-m":
        _prctl(_PR_SET_NAME, os.fsencode(Path(words[0]).name))
    if device == "cpu":
        os.environ.update(_CPU_VARIABLES)
    imports = None
    with contextlib.suppress(Exception):
        imports = _Imports(_COMMON + _FOR_CPU if device == "cpu" else _COMMON)
    if imports is None:
        # It may be the order of ours that failed. If not, the error is shown as ever.
        os.execve(sys.executable, [sys.executable, *words], given)
    if why := why_unsafe():
        _tell(launcher, declined=why)
        return _run_server(words)
    _tell(launcher, imports_s=time.monotonic() - began)
    if retry := _leave_parent_for_retries(launcher, imports, given):
        _take_on(retry, given)
        words = retry["words"]
    forks, job = _Forks(launcher, imports), None
    for _level in range(_LEVELS):
        if not (forked := forks.leave_parent([*job["fds"].values()] if job else [])):
            break
        job = forked
        # An inspection starts nothing. Its parent could fall to the API server, and stay a zombie.
        if "code" not in job:
            break
    return _run_job(job) if job else _run_server(words)

"""Starting a command as a user would, and watching it."""

import contextlib
import http.client
import itertools
import json
import os
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest

# Below those that Linux gives to outgoing connections, which then hold them for a minute.
_PORTS = range(20000, 30000)
_turns = itertools.count(os.getpid() * 100)


def free_port():
    """It stays unbound for a while, so each parallel worker picks from a share of its own."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    share = _PORTS[worker % workers :: workers]
    while True:
        port = share[next(_turns) % len(share)]
        with contextlib.suppress(OSError), socket.socket() as sock:
            sock.bind(("127.0.0.1", port))
            return port


def wait_for(condition, timeout_s=30, every_s=0.02):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not within {timeout_s} s"
        time.sleep(every_s)
    return result


def state_of(pid):
    """The kernel's letter for a process, or None if it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return None


def is_running(pid):
    return state_of(pid) not in (None, "Z")


def children_of(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        tasks = Path(f"/proc/{pid}/task").iterdir()
        return [int(child) for task in tasks for child in read_proc(task / "children").split()]
    return []


def descendants(pid):
    return [found for child in children_of(pid) for found in (child, *descendants(child))]


def titled(pids, title):
    return [pid for pid in pids if title in read_proc(Path(f"/proc/{pid}/cmdline"))]


def read_proc(path):
    """A process or thread may end at any moment."""
    try:
        return path.read_bytes()
    except OSError:
        return b""


def unavailable(what):
    """Skip for lack of something, except in CI, where that would hide a whole suite."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


def unshare(*flags):
    command = ["unshare", *(() if os.geteuid() == 0 else ("-Ur",)), *flags]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        unavailable("needs the right to make namespaces")
    return command


def with_mounts(mounts, command, *, may_mount=False):
    """`command` in a view of its own, and like a container without the right to mount."""
    drop = () if may_mount else ("setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin")
    script = " && ".join([*mounts, 'exec "$@"'])
    return (*unshare("-m"), "sh", "-c", script, "-", *drop, *command)


def fetch(port, path, body=None, timeout_s=120, status=200):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=timeout_s)
    try:
        headers = {"Content-Type": "application/json"}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        with connection.getresponse() as response:
            assert response.status == status, response.read()
            return json.load(response)
    finally:
        connection.close()


def get(port, path, host="127.0.0.1", method="GET", timeout_s=20):
    with contextlib.closing(
        http.client.HTTPConnection(host, port, timeout=timeout_s)
    ) as connection:
        try:
            connection.request(method, path)
        except ConnectionRefusedError:
            return None, ""
        with connection.getresponse() as response:
            return response.status, response.read().decode()


def send_request(port, **body):
    """Whose answer may never come."""

    def send():
        with contextlib.suppress(OSError, http.client.HTTPException):
            fetch(port, "/v1/completions", body)

    thread = threading.Thread(target=send, daemon=True)
    thread.start()
    return thread


class Running:
    """A command whose output goes to files."""

    def __init__(self, command, env, stem, **popen):
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            popen = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **popen}
            self.process = subprocess.Popen(command, env=env, cwd=stem.parent, **popen)
        self.pid = self.process.pid
        self._leads_group = popen.get("start_new_session")

    @property
    def stdout(self):
        return self._out.read_bytes().decode(errors="surrogateescape")

    @property
    def stderr(self):
        return self._err.read_bytes().decode(errors="surrogateescape")

    @property
    def output(self):
        return self.stdout + self.stderr

    def events(self, name=None):
        lines = self.stderr.split("\n")[:-1]
        events = [json.loads(line) for line in lines if line.startswith('{"event"')]
        return [event for event in events if name in (None, event["event"])]

    def ready(self, timeout_s=30):
        wait_for(lambda: self.events("ready") or self.process.poll() is not None, timeout_s)
        assert self.events("ready"), self.output[-6000:]
        return self.events("ready")[0]

    def wait(self, timeout_s=30):
        return self.process.wait(timeout_s)

    def send(self, number):
        self.process.send_signal(number)

    def end(self):
        # A shell or a script does not pass a signal on.
        if self._leads_group:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGTERM)
        for number in (signal.SIGTERM, signal.SIGKILL):
            self.send(number)
            try:
                self.wait(15)
            except subprocess.TimeoutExpired:
                continue

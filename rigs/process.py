"""Starting a command as a user would, and watching it."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest

from scripts.local_server import LOOPBACK, ask, read_events
from scripts.local_server import free_port as free_port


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
    """The JSON of an answer, which has to have that status."""
    found, text = ask(port, path, body, timeout_s=timeout_s)
    assert found == status, text
    return json.loads(text)


def get(port, path, host=LOOPBACK):
    """The status and text of an answer. The status is None while nothing listens."""
    try:
        return ask(port, path, host=host, timeout_s=20)
    except ConnectionRefusedError:
        return None, ""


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
        return read_events(self.stderr, name)

    def has_ended(self):
        return self.process.poll() is not None

    def wait_until(self, condition, timeout_s=30, every_s=0.02):
        """Waits until the condition holds or the command has ended."""
        wait_for(lambda: condition() or self.has_ended(), timeout_s, every_s)

    def ready(self, timeout_s=30):
        self.wait_until(lambda: self.events("ready"), timeout_s)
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

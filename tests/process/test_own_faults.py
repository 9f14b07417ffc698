"""A fault in the launcher's own code costs that feature, and never the server or its output."""

import signal
import sys
import threading

import pytest

from rigs.process import fetch, wait_for
from rigs.scripted import engine
from rigs.simulation import SERVE
from vllm_up._logs.causes import RULES
from vllm_up._logs.log import LogSummary
from vllm_up._logs.reader import read_on
from vllm_up._logs.scan import Scanner
from vllm_up._process import stall
from vllm_up._process.guard import Guard, GuardLimits
from vllm_up._threads import report_faults_to

# More than a pipe holds.
FLOOD = "for _ in range(300): print('ValueError:', 'x' * 999, flush=True)\n"
BROKEN_LAUNCHER = """\
import pkgutil
from vllm_up.__main__ import entrypoint
def fail(*_, **__):
    raise KeyError("a prompt")
setattr(pkgutil.resolve_name({owner!r}), {name!r}, fail)
entrypoint()
"""


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("filler", [" ", "\t", "\u2003", "\x1c", "é", "'"])
@pytest.mark.parametrize(
    "text", ["ValueError: x", "EngineCore failed to start.", 'File "/a/b.py", line 1, in f']
)
def test_a_message_is_quoted_however_much_comes_before_it(filler, text, live):
    hits = list(Scanner(RULES, live=live).feed(f"{filler * 3000}{text}\n".encode()))

    assert hits
    assert all(hit.lines and hit.lines[0][-5:] == text[-5:] for hit in hits)
    assert read_on(LogSummary(), hits) != LogSummary()


def test_the_exception_after_3000_spaces_is_read_whole():
    hits = Scanner(RULES, live=True).feed(b" " * 3000 + b"ValueError: x\n")

    assert read_on(LogSummary(), hits).exception == "ValueError: x"


@pytest.mark.parametrize(
    "part",
    [
        "_logs.scan:Scanner.feed",
        "_logs.reader:LogReader.take",
        "_process.readiness:is_held_by",
        "_process.leftovers:Leftovers.look",
        "_process.progress:Progress.look",
        "_serve.server:VllmProcess.finish_start",
        "_policy.launch:_watch",
        "_policy.launch:_serve",
    ],
)
def test_the_server_serves_and_drains_whichever_part_fails(sim, part):
    engine(sim, FLOOD + SERVE)
    owner, name = part.rsplit("." if part.count(".") > 1 else ":", 1)
    code = BROKEN_LAUNCHER.format(owner=f"vllm_up.{owner}", name=name)
    run = sim.start(sim.script("broken", code), *sim.line("--up-hang-timeout=3"))

    run.ready()

    (warning,) = wait_for(lambda: run.events("warning"))
    assert "met a bug in the launcher (KeyError" in warning["message"]
    assert fetch(sim.port, "/v1/completions", {"prompt": "hello"})["choices"]
    run.send(signal.SIGTERM)
    assert run.wait() == 0
    assert run.stdout.count("x" * 999) == 300
    assert "a prompt" not in run.stderr


def test_the_guard_outlasts_a_fault():
    warnings, ended, answers = [], threading.Event(), iter(["a fault", "yes"])
    report_faults_to(warnings.append)
    limits = GuardLimits(floor_bytes=sys.maxsize, planned_bytes=sys.maxsize, strict=False)

    def may_end():
        return {"yes": True}[next(answers)]

    Guard(limits, ended.set, warnings.append, may_end).start()

    assert ended.wait(30)
    assert [text.partition(" met")[0] for text in warnings] == ["the memory guard"]


def test_memory_is_counted_in_this_kernels_pages(sim):
    code = (
        "import os; real = os.sysconf\n"
        "os.sysconf = lambda name: 65536 if 'PAGE' in name else real(name)\n"
        f"from {stall.__name__} import _work; print(_work(-1, [b'1'] * 22)[0])"
    )
    run = sim.start(sys.executable, "-c", code)

    assert (run.wait(), run.stdout) == (0, "65536\n")

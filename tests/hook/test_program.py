"""Which engine of a program gets a planner, in a stand-in for vLLM. The planner is the real one."""

import sys

import pytest

HEAD = """
import os, threading, types
from vllm_up._hook.vllm_up_plugin import channel, program

def configure():
    arguments = types.SimpleNamespace(model="org/model", gpu_memory_utilization=None)
    config = program.configure(lambda it: types.SimpleNamespace(**vars(it)), arguments)
    assert arguments.gpu_memory_utilization is None
    return config

def is_mended(config):
    with program.starting([config]) as is_led:
        return is_led and channel.VARIABLE in os.environ
"""


@pytest.fixture
def run(sim):
    sim.install("0.30.0")
    sim.copy_without_bytecode()
    # By these words the launcher knows a release that it can mend.
    for name, word in (
        ("engine/core", "update_max_model_len"),
        ("worker/gpu_worker", "request_memory("),
    ):
        (path := sim.folder / f"site/vllm/v1/{name}.py").parent.mkdir(exist_ok=True)
        path.write_text(word)

    def run(code, *options):
        launched = sim.launch("run", *options, "--", sys.executable, "-c", HEAD + code)
        assert launched.wait() == 0, launched.output
        return launched.stdout.split()

    return run


def test_a_configuration_alone_gets_the_cap_and_leaves_the_environment_as_it_was(run):
    code = """
before = dict(os.environ)
print(configure().gpu_memory_utilization < 0.5, os.environ == before)
"""

    assert run(code, "--up-memory=8G") == ["True", "True"]


def test_an_engine_never_gets_the_planner_of_another_configuration(run):
    code = """
first, second = configure(), configure()
print(is_mended(first), is_mended(second), is_mended(second), channel.VARIABLE in os.environ)
"""

    assert run(code) == ["False", "True", "False", "False"]


def test_configurations_in_threads_each_get_their_cap(run):
    code = """
from concurrent.futures import ThreadPoolExecutor
print(*ThreadPoolExecutor().map(lambda _: configure().gpu_memory_utilization < 0.5, range(3)))
"""

    assert run(code, "--up-memory=8G") == ["True"] * 3


def test_once_two_starts_overlap_neither_is_mended(run):
    code = """
error = ValueError(
    "Free memory on device cuda:0 (10.0/22.0 GiB) on startup is less than desired GPU memory "
    "utilization (0.9, 19.8 GiB)."
)
figures = {"start_free_gib": 10, "device_gib": 22, "utilization": 0.9}
def is_answered():
    return bool(channel.ask(channel.CHECK, error, [channel.WAIT_S], figures))
with program.starting([configure()]):
    print(is_answered(), is_mended(configure()), is_answered())
"""

    assert run(code) == ["True", "False", "False"]


def test_a_planner_that_has_ended_cannot_kill_the_program(sim):
    # It ends at once for a release that cannot be mended.
    sim.install("0.12.0")
    code = """
import signal, socket, time
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
socket.setdefaulttimeout(5)
program.configure(lambda _: time.sleep(2), types.SimpleNamespace(model="org/model"))
"""

    run = sim.launch("run", "--", sys.executable, "-c", HEAD + code)

    assert (run.wait(), run.events("warning")) == (0, [])
    assert "does without" not in run.output

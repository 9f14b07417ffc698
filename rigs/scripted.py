"""A `vllm` that runs a few lines of the test's own."""

from rigs.process import wait_for

# What Docker gives a container between SIGTERM and SIGKILL. A promise, not a speed.
DOCKER_GRACE_S = 10
PRELUDE = """\
import os, signal, subprocess, sys, time
from vllm.world import real_world
record = real_world().record
"""


def engine(sim, code):
    """A `vllm` that does only this."""
    sim.install()
    sim.script("vllm", PRELUDE + code)


def first(sim, name):
    return wait_for(lambda: sim.records(name))[0]

"""How the plugin gets into vLLM and steps aside, in a stand-in. tests/gpu has it in real vLLM."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from rigs.process import descendants, wait_for
from rigs.situations import situation
from vllm_up._helper import with_hooks
from vllm_up._process.channel import Channel

RING = "vllm/distributed/device_communicators/shm_broadcast.py"
WORKER = "vllm/v1/worker/gpu_worker.py"
SOURCES = {
    RING: """
        class ShmRingBuffer:
            def __init__(self, n_reader, max_chunk_bytes, max_chunks, name=None):
                self.size = max_chunk_bytes
    """,
    WORKER: """
        def request_memory(init_snapshot, cache_config):
            if cache_config.gpu_memory_utilization > 0.5:
                raise ValueError("not free")
            return cache_config.gpu_memory_utilization
    """,
}
LOAD = """
import json, os, sys
from importlib.metadata import entry_points
from types import SimpleNamespace
(plugin,) = entry_points(group="vllm.general_plugins")
plugin.load()()
plugin.load()()
assert "vllm" not in sys.modules
"""
CHECK = """
from vllm.v1.worker.gpu_worker import request_memory
snapshot = SimpleNamespace(free_memory=1 << 30, total_memory=2 << 30)
print(request_memory(snapshot, cache_config=SimpleNamespace(gpu_memory_utilization=0.9)))
"""


@pytest.fixture
def channel():
    channel = Channel()
    yield channel
    channel.close()


@pytest.fixture
def start(tmp_path, channel):
    def start(code, sources=SOURCES, **env):
        for path, text in sources.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(textwrap.dedent(text))
        env = with_hooks({"PYTHONPATH": str(tmp_path), **channel.variables(situation()), **env})
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-S", "-c", LOAD + code], env=env, **pipes)

    return start


def answered(process, channel, answer, members=None):
    """The reports of a process that gets this answer to each, and its output."""
    reports = []

    def has_ended():
        for report in channel.reports(
            members or (lambda: {process.pid, *descendants(process.pid)})
        ):
            reports.append(report)
            channel.answer(answer)
        return process.poll() is not None

    wait_for(has_ended)
    return reports, *process.communicate()


@pytest.mark.parametrize("before", ["", "if os.fork(): os._exit(os.wait()[1])\n"])
def test_a_module_that_is_imported_later_is_wrapped_also_in_a_fork(start, channel, before):
    reports, output, errors = answered(start(before + CHECK), channel, {"fraction": 0.4})

    assert (output, errors) == ("0.4\n", "")
    assert (reports[0].error, reports[0].figures["start_free_gib"]) == ("ValueError: not free", 1)


@pytest.mark.parametrize("answer", [{}, {"fraction": 0.9}, {"fraction": "text"}, {"new": 1}])
def test_without_an_answer_that_it_can_apply_vllms_error_stands(start, channel, answer):
    _reports, output, errors = answered(start(CHECK), channel, answer)

    assert (output, errors.splitlines()[-1]) == ("", "ValueError: not free")


def test_a_launcher_that_has_gone_costs_no_wait(start, channel):
    channel.close()

    assert start(CHECK).communicate(timeout=30)[1].endswith("ValueError: not free\n")


def test_a_process_that_is_not_the_attempts_is_not_heard(start, channel):
    reports, output, _errors = answered(
        start(CHECK), channel, {"fraction": 0.4}, lambda: {os.getpid()}
    )

    assert (reports, output) == ([], "")


def test_only_a_new_ring_is_lowered_and_never_raised(start):
    code = """
from vllm.distributed.device_communicators.shm_broadcast import ShmRingBuffer as Ring
rings = Ring(1, 500, 10), Ring(1, max_chunks=1, max_chunk_bytes=500), Ring(1, 50, 1)
print(json.dumps([ring.size for ring in (*rings, Ring(1, 500, 10, "made_elsewhere"))]))
"""
    output, _errors = start(code, VLLMUP_QUEUE_CHUNK_BYTES="100").communicate()

    assert json.loads(output) == [100, 100, 50, 500]


def test_a_function_that_has_changed_is_left_as_it_is(start):
    changed = {RING: SOURCES[RING].replace("max_chunk_bytes", "chunk_bytes")}
    code = f"from {RING[:-3].replace('/', '.')} import *; print(ShmRingBuffer(1, 500, 1).size)"

    output, errors = start(code, changed, VLLMUP_QUEUE_CHUNK_BYTES="100").communicate()

    assert (output, errors.count("has changed, and is left as it is")) == ("500\n", 1)


COLLECTING = {
    WORKER: """
        import gc
        class Worker:
            def compile_or_warm_up_model(self, work):
                gc.freeze(), gc.unfreeze(), gc.collect(), work(), gc.freeze()
        def init_worker_distributed_environment(vllm_config): pass
    """
}


def test_the_imports_stay_frozen_while_all_that_is_made_later_is_collected(start):
    code = """
import gc, weakref
from vllm.v1.worker.gpu_worker import *
real, worker = (gc.freeze, gc.unfreeze), Worker()
init_worker_distributed_environment(None)
worker.tensor = tensor = Worker()
tensor.cycle, is_alive = tensor, weakref.ref(tensor)
gc.freeze()
del tensor, worker.tensor
worker.compile_or_warm_up_model(lambda: print(gc.get_freeze_count() > 1000, is_alive()))
print(real == (gc.freeze, gc.unfreeze), len(gc.get_objects()) < 10)
"""
    output = start(code, COLLECTING, VLLMUP_FREEZE_IMPORTS="1").communicate()

    assert output == ("True None\nTrue True\n", "")


def test_the_collector_is_left_alone_where_nothing_would_end_the_hold(start):
    changed = {WORKER: COLLECTING[WORKER].replace("compile_or_warm_up_model", "warm_up")}
    code = """
from vllm.v1.worker.gpu_worker import *
init_worker_distributed_environment(None)
print(gc.freeze.__name__, gc.get_freeze_count())
"""
    assert start(code, changed, VLLMUP_FREEZE_IMPORTS="1").communicate() == ("freeze 0\n", "")


@pytest.mark.parametrize(
    ("own_file", "is_marked", "is_users", "folders"),
    [
        (None, False, False, "graphs kernels"),
        (None, False, True, "graphs mine"),
        ("fxgraph/a", False, False, "key/inductor_cache kernels"),
        ("triton/1/a", False, False, "key/inductor_cache key/inductor_cache/triton/1"),
        ("triton/1/a", True, False, "graphs kernels"),
    ],
)
def test_kernels_are_shared_unless_the_key_was_compiled_with_its_own(
    start, tmp_path, own_file, is_marked, is_users, folders
):
    own = tmp_path / "key/inductor_cache"
    (own / (own_file or "")).mkdir(parents=True)
    env = {"TORCHINDUCTOR_CACHE_DIR": str(own), "VLLMUP_SHARED_INDUCTOR": f"{tmp_path}/graphs"}
    if is_marked:
        (tmp_path / "graphs/keys/key").mkdir(parents=True)
    env |= {"TRITON_CACHE_DIR": "mine"} if is_users else {"VLLMUP_SHARED_TRITON": "kernels"}
    sources = {"vllm/compilation/decorators.py": "def _try_load_aot_compiled_fn(): pass"}
    code = """
sys.modules["torch"] = SimpleNamespace(cuda=SimpleNamespace(current_device=lambda: 1))
from vllm.compilation.decorators import _try_load_aot_compiled_fn
_try_load_aot_compiled_fn()
print(os.environ["TORCHINDUCTOR_CACHE_DIR"], os.environ["TRITON_CACHE_DIR"], end="")
"""
    output, errors = start(code, sources, **env).communicate()

    assert (output.replace(f"{tmp_path}/", ""), errors) == (folders, "")

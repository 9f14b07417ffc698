import pytest

from rigs.process import unavailable
from rigs.real import VLLM, Bench


@pytest.fixture(scope="module")
def shared_bench(tmp_path_factory):
    if not (VLLM / "vllm").exists():
        unavailable("real vLLM is not installed; scripts/test installs it")
    return Bench(tmp_path_factory.mktemp("real"))


@pytest.fixture
def bench(shared_bench):
    yield shared_bench
    for running in shared_bench.running:
        running.end()

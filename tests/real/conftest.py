import pytest

from rigs.real import Bench, require_vllm


@pytest.fixture(scope="module")
def shared_bench(tmp_path_factory):
    require_vllm()
    return Bench(tmp_path_factory.mktemp("real"))


@pytest.fixture
def bench(shared_bench):
    yield shared_bench
    for running in shared_bench.running:
        running.end()

import pytest

from rigs.null_gpu import environments
from rigs.null_gpu.emulation import Emulation
from rigs.process import unavailable, unshare


@pytest.fixture
def gpus(release, tmp_path, tmp_path_factory):
    if not environments.IS_SUPPORTED:
        unavailable(environments.UNSUPPORTED)
    if not environments.is_installed(release):
        unavailable(f"vLLM {release} is not installed for emulated GPUs; scripts/test installs it")
    unshare("-m")
    # Compiling is most of a cold start, so the tests of one release share what is compiled.
    emulation = Emulation(release, tmp_path, tmp_path_factory.getbasetemp() / f"caches-{release}")
    yield emulation
    for running in emulation.running:
        running.end()

import functools
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import rigs.fuzzing  # noqa: F401 - seeds every property-based test
from rigs.clock import Clock
from rigs.docker import Docker
from rigs.installs import install
from rigs.simulation import Simulation, build_driver

# A runner may have left these ignored, and the launcher would respect that.
for number in (signal.SIGHUP, signal.SIGTSTP):
    signal.signal(number, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: waits for 20 s or more, and so is started first")


def pytest_collection_modifyitems(items):
    """Starts the slow tests first, or all other workers would be idle while the last one waits."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """Gives the path of a `vllm-up` that was installed from a "wheel" or from "git"."""
    return functools.cache(lambda kind: install(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture
def launcher():
    return str(Path(sys.executable).with_name("vllm-up"))


@pytest.fixture
def sim(tmp_path, libraries, launcher):
    simulation = Simulation(tmp_path, libraries, launcher)
    yield simulation
    simulation.end()


@pytest.fixture
def clock(sim):
    return Clock(sim)


@pytest.fixture(scope="session")
def single_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("single")
    subprocess.run([sys.executable, "-m", "vllm_up._containers.bundle", folder], check=True)
    return str(folder / "vllm-up")


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    found = Docker(tmp_path_factory.mktemp("docker"))
    try:
        found.open()
        yield found
    finally:
        found.close()


@pytest.fixture
def open_folder():
    """One that other users can reach, as pytest's own is not."""
    with tempfile.TemporaryDirectory(prefix="vllm-up-", dir="/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def docker(daemon):
    yield daemon
    daemon.remove_containers()

import pytest


@pytest.fixture(scope="session")
def simulated_images(daemon):
    daemon.add_simulated_vllm()


@pytest.fixture
def host(docker, sim, simulated_images):
    """The variables of a shell on a host that has the engine, and no GPU."""
    env = {
        name: docker.env[name] for name in ("DOCKER_HOST", "DOCKER_CONFIG") if name in docker.env
    }
    env |= {"PATH": f"{sim.folder}/bin:{docker.env['PATH']}", "LD_LIBRARY_PATH": ""}
    env["XDG_DATA_HOME"] = str(docker.folder / "data")
    return {**env, "XDG_CACHE_HOME": str(docker.folder / "cache")}

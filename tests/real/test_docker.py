"""Real vLLM on the CPU, in the image that the Dockerfile builds, on a real engine."""

import pytest

from rigs.docker import PREFIX, run_options
from rigs.hardware import GIB, MIB
from rigs.process import free_port, wait_for
from rigs.real import (
    ENV,
    FLAGS,
    HUB,
    START_TIMEOUT_S,
    VOLUMES,
    answer,
    context,
    derive_real_base,
    from_hub,
    require_vllm,
    revision,
)
from scripts.soak import Soak

pytestmark = [pytest.mark.real, pytest.mark.install, pytest.mark.docker]


@pytest.fixture(scope="module")
def base(daemon):
    require_vllm()
    return derive_real_base(daemon)


def test_the_image_rescues_a_start_in_a_small_container_and_stops_when_told(docker, base, tmp_path):
    image, port = docker.build_product(f"{PREFIX}/real-built", base), free_port()
    options = run_options({**ENV, **HUB}, [*VOLUMES, f"{tmp_path}:/root/.cache/huggingface"])

    def run(name, *more):
        words = ("--memory=6g", *options, *more, name, *from_hub(), "--port", port, *FLAGS)
        return docker("run", "-d", *words)

    def stop(container):
        """Docker's own kill, after 10 s, would give 137."""
        docker("stop", container)
        return docker.inspect(container)["State"]["ExitCode"]

    plain = run(base)
    assert docker("wait", plain, timeout=START_TIMEOUT_S) == "1"
    assert "Engine core initialization failed" in docker.attempt("logs", plain).stderr

    serving = run(image, "--health-interval=2s")
    docker.wait_until_healthy(serving, START_TIMEOUT_S)
    (measured,) = docker.events(serving, "measured")
    assert (measured["shm_free_bytes"], measured["memory"][0]["total_bytes"]) == (64 * MIB, 6 * GIB)
    assert docker.events(serving, "ready")[0]["attempt"] == 1
    assert "Paris" in answer(port)
    assert stop(serving) == 0

    starting = run(image)
    wait_for(lambda: "Initializing a V1" in docker("logs", starting), START_TIMEOUT_S, every_s=1)
    assert stop(starting) == 143


def test_compose_serves_and_a_new_container_keeps_its_context_and_compiled_code(
    docker, base, tmp_path
):
    port = free_port()
    local = {"environment": {**ENV, **HUB}, "volumes": VOLUMES, "network_mode": "host"}
    local |= {"ports": None, "build": {"network": "host"}}
    flags = [*FLAGS, f"--revision={revision()}", f"--port={port}", "--kv-cache-memory-bytes=250M"]
    settings = {"BASE_IMAGE": base, "MODEL_ARGS": " ".join(flags)}
    override = {"services": {"vllm": local}}

    with docker.compose("compose.cpu.yaml", override, tmp_path, settings) as compose:

        def up():
            compose("up", "--wait", "--force-recreate", f"--wait-timeout={START_TIMEOUT_S}")
            container = compose("ps", "--quiet")
            return container, docker.events(container, "ready")[0]["saved"], context(port)

        first, saved, length = up()
        assert (saved["fitted_in_place"], saved["compiled_code"]) == (True, False)
        assert "Paris" in answer(port)

        second, saved, again = up()
        assert (second != first, again) == (True, length)
        assert (saved["fitted_in_place"], saved["compiled_code"]) == (True, True)
        # A mend in place costs nothing, so it is not remembered.
        assert not docker.events(second, "recalled")


def test_a_short_soak_raises_no_false_alarm(docker, base):
    soak = Soak(docker, docker.build_product(f"{PREFIX}/real-built", base), hang_timeout_s=6)

    assert soak.run(seconds=10) == []
    assert soak.answered

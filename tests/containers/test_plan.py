"""`plan docker run` on a real engine: the image is asked for its vLLM and for the model."""

import json

import pytest

from rigs.docker import LABEL, PREFIX, STOCK
from rigs.hardware import GIB
from rigs.models import LLAMA, printed_json, write_model

pytestmark = [pytest.mark.docker, pytest.mark.install, pytest.mark.xdist_group("docker")]


@pytest.fixture(scope="module")
def image(daemon, simulated_images):
    """Its tag names another release than it has, and it keeps its models in /data."""
    record = "/usr/lib/python3/dist-packages/vllm-0.11.0.dist-info/METADATA"
    return daemon.derive(
        f"{PREFIX}/vllm-openai:v0.35.0",
        STOCK,
        f"COPY METADATA {record}",
        "COPY config.json /built-in/config.json",
        "ENV HF_HOME=/data",
        files={
            "METADATA": "Name: vllm\nVersion: 0.11.0\n",
            "config.json": json.dumps({**LLAMA, "max_position_embeddings": 2048}),
        },
    )


@pytest.fixture
def plan(sim, host):
    sim.install("0.29.0")

    def plan(*words, client=("docker",)):
        env = {**host, "LD_LIBRARY_PATH": sim.env["LD_LIBRARY_PATH"]}
        return sim.launch("plan", "--json", *client, "run", "--gpus=all", *words, env=env)

    return plan


@pytest.mark.parametrize("client", [("docker",), ("sudo", "docker")], ids=" ".join)
def test_the_image_and_its_mounts_are_read_and_nothing_is_left(docker, sim, plan, image, client):
    sim.script("sudo", 'exec "$@"', "/bin/sh")
    model, volumes = write_model(sim.folder / "llama"), docker("volume", "ls", "--quiet")
    mounts = ("-v", f"{model}:/model", "-v", f"{sim.folder}/new:/new", "-v", f"{PREFIX}-new:/more")

    run = plan("--name=server", *mounts, image, "/model", client=client)

    planned = printed_json(run)
    assert (planned["vllm_version"], run.stderr) == ("0.11.0", "")
    assert planned["argv"] == ["/usr/local/bin/vllm", "serve", "/model"]
    assert planned["forecast"]["weights_bytes_per_gpu"] == 15 * GIB
    assert "L4" in planned["forecast"]["gpus"][0]["name"]
    assert docker("ps", "--all", "--quiet", f"--filter=label={LABEL}") == ""
    assert docker("volume", "ls", "--quiet") == volumes
    assert not (sim.folder / "new").exists()
    assert not sim.records("starts")


def test_a_model_in_a_volume_or_in_the_image_is_read(docker, plan, image):
    volume, folder = f"{PREFIX}-models", "/data/hub/models--org--llama"
    fill = f"mkdir -p {folder}/refs {folder}/snapshots; cp -r /built-in {folder}/snapshots/abc"
    fill += f"; echo abc > {folder}/refs/main; truncate -s 3G {folder}/snapshots/abc/w.safetensors"
    docker(
        "run", "--rm", "--network=none", f"-v={volume}:/data", "--entrypoint=sh", image, "-c", fill
    )
    try:
        cached = printed_json(plan("-v", f"{volume}:/data", image, "org/llama"))["forecast"]
    finally:
        docker("volume", "rm", volume)

    assert (cached["weights_bytes_per_gpu"], cached["context"]) == (3 * GIB, 2048)
    assert printed_json(plan(image, "/built-in"))["forecast"]["context"] == 2048
    assert "in the container" in printed_json(plan(image, "/absent"))["forecast"]["notes"][0]


def test_an_image_that_is_not_here_is_not_pulled(docker, sim, plan):
    absent = "127.0.0.1:1/vllm-openai:v0.10.1"

    run = plan("--pull=always", "-v", f"{write_model(sim.folder / 'm')}:/m", absent, "/m")

    planned = printed_json(run)
    assert (planned["vllm_version"], planned["forecast"]["fits"]) == ("0.10.1", False)
    (warning,) = run.events("warning")
    assert "by the image's tag" in warning["message"]
    assert len(run.stderr.splitlines()) == 1

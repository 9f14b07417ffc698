"""Real vLLM on the CPU in Kubernetes, Podman and Apptainer, and over two network namespaces."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from rigs.cluster import Cluster
from rigs.docker import PREFIX, run_options
from rigs.installs import ROOT
from rigs.process import Running, descendants, titled, unshare, wait_for, with_mounts
from rigs.real import (
    ENV,
    FLAGS,
    MODEL,
    START_TIMEOUT_S,
    VOLUMES,
    answer,
    derive_real_base,
    download,
)
from rigs.runtimes import apptainer, podman_env

pytestmark = [pytest.mark.real, pytest.mark.install, pytest.mark.docker]

# Plain vLLM fails on this.
LINE = (*FLAGS, "--kv-cache-memory-bytes=250M", "--max-model-len=8192")
ASK = """
import json, os, urllib.request
body = json.dumps({"prompt": "The capital of France is", "max_tokens": 3, "temperature": 0})
url = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1") + "/completions"
request = urllib.request.Request(url, body.encode(), {"Content-Type": "application/json"})
print(json.load(urllib.request.urlopen(request, timeout=120))["choices"][0]["text"])
"""


@pytest.fixture(scope="module")
def model():
    """In a folder that every user can read, since these containers have no network."""
    with tempfile.TemporaryDirectory(prefix="vllm-up-", dir="/tmp") as name:
        shutil.copytree(download(), name, dirs_exist_ok=True)
        Path(name).chmod(0o755)
        yield name


@pytest.fixture(scope="module")
def base(daemon, shared_bench):
    return derive_real_base(daemon)


def test_kubernetes(docker, base, model, tmp_path):
    images = (docker.build_product(f"{PREFIX}/real-built:latest", base), f"{base}:latest")
    folders = {f"v{at}": each.partition(":")[0] for at, each in enumerate([*VOLUMES, model])}
    with contextlib.closing(Cluster()) as cluster:
        cluster.open(docker, images)
        # The interpreter may lie in root's home.
        as_root = {"securityContext": {}}
        env = {**ENV, "VLLMUP_MIN_CONTEXT": "4096"}
        folders["cache"] = tmp_path
        cluster.deploy("stock-image.yaml", images, env, folders, [model, *LINE], **as_root)

        cluster.wait_for_server(lambda status: status["ready"], START_TIMEOUT_S)

        assert cluster.events("ready")[0]["flags"] == ["--max-model-len=5440"]
        assert "Paris" in cluster.inside(sys.executable, "-c", ASK).stdout
        cluster.remove_server()


def test_podman(docker, bench, base, model, installed, open_folder):
    env = podman_env(docker, base, open_folder)
    options = run_options(ENV, [*VOLUMES, f"{model}:{model}:ro"])
    line = (base, model, f"--served-model-name={MODEL}", f"--port={bench.port}", *LINE)

    run = bench.start(installed("wheel"), "podman", "run", "--rm", *options, *line, env=env)

    assert run.ready(START_TIMEOUT_S)["flags"] == ["--max-model-len=5440"]
    assert "Paris" in answer(bench.port)
    run.send(signal.SIGTERM)
    assert run.wait(60) == 0


def test_the_sbatch_script_serves_in_apptainer_runs_a_client_and_stops(
    docker, bench, base, model, single_file, open_folder
):
    shutil.copy(single_file, open_folder)
    shutil.copy(ROOT / "deploy/serve.sbatch", open_folder)
    as_user, image = apptainer(docker, base, open_folder)
    # That user may not be able to reach these where they are.
    near = {open_folder / f"v{at}": each.partition(":")[0] for at, each in enumerate(VOLUMES)}
    mounts = [f"mkdir {there} && mount --bind {folder} {there}" for there, folder in near.items()]
    binds = " ".join(f"--bind={there}:{folder}:ro" for there, folder in near.items())
    env = {**ENV, "IMAGE": str(image), "MODEL": model, "PORT": str(bench.port)}
    env |= {"MODEL_ARGS": " ".join(LINE), "APPTAINER_ARGS": binds, "PATH": os.environ["PATH"]}

    job = with_mounts(mounts, [*as_user, "serve.sbatch", "python3", "-c", ASK], may_mount=True)
    run = Running(job, env, open_folder / "job")

    try:
        assert run.wait(START_TIMEOUT_S) == 0, run.output[-6000:]
    finally:
        run.end()
    assert "Paris" in run.stdout
    assert run.events("ready")[0]["flags"] == ["--max-model-len=5440"]
    assert not titled([path.name for path in Path("/proc").glob("[0-9]*")], model.encode())


@pytest.mark.parametrize("failing", [0, 1], ids=["head", "follower"])
def test_when_one_of_two_nodes_fails_each_ends_and_names_the_cause(
    bench, model, installed, failing
):
    spaces = [bench.start(*unshare("-n"), "sleep", "3600") for _ in range(2)]
    wait_for(lambda: all(titled([space.pid], b"sleep\x003600") for space in spaces))
    wait_for(lambda: not titled([space.pid for space in spaces], b"unshare"))
    enter = [("nsenter", "-t", str(space.pid), "-n") for space in spaces]
    link = f"ip link add v0 type veth peer name v1 netns {spaces[1].pid}"
    assert bench.start(*enter[0], *link.split()).wait() == 0
    nodes = []
    for rank, inside in enumerate(enter):
        address = f"10.77.0.{rank + 1}"
        up = f"ip addr add {address}/24 dev v{rank} && ip link set v{rank} up && ip link set lo up"
        assert bench.start(*inside, "sh", "-c", up).wait() == 0
        env = {"VLLM_HOST_IP": address, "GLOO_SOCKET_IFNAME": f"v{rank}", "OMP_NUM_THREADS": "1"}
        flags = ["-pp=2", "--nnodes=2", f"--node-rank={rank}", "--master-addr=10.77.0.1"]
        flags += ["--kv-cache-memory-bytes=300M", "--up-hang-timeout=30", "--up-fast=on"]
        line = (installed("wheel"), model, *FLAGS, *flags, *["--headless"] * rank)
        nodes.append(bench.start(*inside, *line, env=env))
    for node in nodes:
        node.ready(START_TIMEOUT_S)
    client = bench.start(*enter[0], sys.executable, "-c", ASK)
    assert (client.wait(150), "Paris" in client.stdout) == (0, True)

    (worker,) = titled(descendants(nodes[failing].pid), b"VLLM::Worker")
    os.kill(worker, signal.SIGKILL)

    assert [node.wait(90) for node in nodes] == [1, 1]
    causes = [node.events("engine_died")[0]["cause"] for node in nodes]
    assert causes[1 - failing] == "node_lost"
    assert causes[failing] != "node_lost"

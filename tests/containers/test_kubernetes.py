"""The manifests on a real kubelet, with the simulated vLLM."""

import contextlib
import json

import pytest
import yaml

from rigs.cluster import MANIFESTS, Cluster
from rigs.docker import PREFIX, STOCK, sim_settings
from rigs.hardware import L4, LLAMA_8B

pytestmark = [pytest.mark.docker, pytest.mark.install, pytest.mark.xdist_group("docker")]

IMAGES = (f"{PREFIX}/built:latest", f"{STOCK}:latest")
BOTH = pytest.mark.parametrize("file", ["deployment.yaml", "stock-image.yaml"])


@pytest.fixture(scope="module")
def cluster(daemon):
    daemon.add_simulated_vllm()
    daemon.build_product(IMAGES[0], STOCK)
    with contextlib.closing(Cluster()) as found:
        found.open(daemon, IMAGES)
        yield found


@pytest.fixture
def deploy(cluster, sim):
    (sim.folder / "cache").mkdir()
    for folder in (sim.folder, sim.folder / "held", sim.folder / "cache", sim.libraries):
        folder.chmod(0o777)
    env = {**sim_settings(sim)[0], "HF_HOME": "/cache/huggingface", "VLLMUP_HANG_TIMEOUT": "12"}
    folders = {"sim": sim.folder, "driver": sim.libraries, "cache": sim.folder / "cache"}
    yield lambda file, **more: cluster.deploy(file, IMAGES, env | more, folders)
    cluster.remove_server()


@pytest.mark.parametrize("file", ["deployment.yaml", "stock-image.yaml", "two-nodes.yaml"])
def test_the_pods_are_admitted_under_the_restricted_policy(cluster, file):
    cluster.attempt("create", "namespace", "strict")
    cluster("label", "namespace", "strict", "pod-security.kubernetes.io/warn=restricted")
    *_, workload = yaml.safe_load_all((MANIFESTS / file).read_text())

    def warnings():
        words = ("create", "--dry-run=server", "--namespace=strict", "-f", "-")
        return cluster.attempt(*words, input=json.dumps(workload)).stderr

    assert warnings() == ""
    del workload["spec"]["template"]["spec"]["securityContext"]
    assert "would violate PodSecurity" in warnings()


@BOTH
def test_a_rescue_a_rolling_restart_and_a_hang(cluster, deploy, sim, file):
    sim.install("0.30.0", model=LLAMA_8B)
    deploy(file)

    first = cluster.wait_for_server(lambda status: status["ready"])["pod"]
    status = json.loads(cluster("exec", first, "-c", "vllm", "--", "vllm-up", "status", "--json"))
    assert (status["attempt"], status["model"]) == (2, "Qwen/Qwen3-0.6B")

    cluster("rollout", "restart", "deployment/llm")
    second = cluster.wait_for_server(lambda status: status["pod"] != first and status["ready"])
    assert sim.records("drained") == [{"core_alive": True}]
    assert cluster.events("ready")[0]["attempt"] == 1

    freeze = f"kill -STOP {sim.served['core']}"
    cluster("exec", second["pod"], "-c", "vllm", "--", "sh", "-c", freeze)
    cluster.wait_for_server(lambda status: not status["ready"] and "running" in status["state"])
    last = cluster.wait_for_server(lambda status: status["restartCount"] and status["ready"])
    assert "(hang)" in last["lastState"]["terminated"]["message"]
    status = cluster("exec", last["pod"], "-c", "vllm", "--", "vllm-up", "status", "--json")
    assert json.loads(status)["last_death"]["cause"] == "hang"


def test_a_pod_whose_launcher_is_disabled_becomes_ready(cluster, deploy, sim):
    sim.install()

    deploy("stock-image.yaml", VLLMUP_DISABLE="1")

    cluster.wait_for_server(lambda status: status["ready"])
    assert sim.served["pid"] == 1


@BOTH
def test_a_pod_that_cannot_start_leaves_its_last_words(cluster, deploy, sim, file):
    sim.plug([L4.using(12)])
    sim.install(model=LLAMA_8B)
    deploy(file)

    status = cluster.wait_for_server(lambda status: "terminated" in status["lastState"])

    ended = status["lastState"]["terminated"]
    assert ended["exitCode"] == 75
    assert "oom_weights" in ended["message"]
    assert "fix:" in ended["message"]

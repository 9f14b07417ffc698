"""The Dockerfile, the compose files and the manifests, on a real engine with the simulated vLLM."""

import json
import subprocess

import kubernetes_validate
import pytest
import yaml

from rigs.docker import BARE, PREFIX, STOCK, run_options, sim_settings
from rigs.hardware import GIB, H100, L4, LLAMA_8B, SMALL
from rigs.installs import ROOT
from rigs.process import fetch, free_port, wait_for
from vllm_up import __version__

pytestmark = [pytest.mark.docker, pytest.mark.install, pytest.mark.xdist_group("docker")]

IMAGE = f"{PREFIX}/built"
MANIFESTS = ROOT / "docker/kubernetes"
OFTEN = "--health-interval=0.5s"


@pytest.fixture(scope="module", autouse=True)
def image(daemon):
    daemon.add_simulated_vllm()
    daemon.build_product(IMAGE, STOCK)


@pytest.fixture
def run(docker, sim):
    """Starts a container on a busy GPU, where plain vLLM fails."""
    sim.plug([L4.using(10)])
    sim.install()
    return lambda *words: docker("run", "-d", OFTEN, *run_options(*sim_settings(sim)), *words)


def test_the_image_keeps_its_bases_packages_and_says_what_it_is(docker):
    def files(image):
        listing = ("--entrypoint=find", image, "/usr", "-type", "f", "-printf", "%p %s %T@\\n")
        return docker("run", "--rm", "--network=none", *listing)

    labels = docker.inspect(IMAGE)["Config"]["Labels"]

    assert labels["org.opencontainers.image.version"] == __version__
    assert labels["org.opencontainers.image.base.name"] == STOCK
    assert set(files(IMAGE).splitlines()) == set(files(STOCK).splitlines())


def test_it_serves_as_a_user_without_a_name_on_a_read_only_root(docker, sim, run):
    sim.folder.chmod(0o777)
    sim.libraries.chmod(0o755)
    (sim.folder / "held").chmod(0o777)
    confined = ("--user=54321:0", "--read-only", "--cap-drop=ALL")

    container = run(*confined, IMAGE, "org/model", "--port", sim.port)

    docker.wait_until_healthy(container)
    assert json.loads(docker("exec", container, "vllm-up", "status", "--json"))["attempt"] == 1
    docker("stop", container)
    assert docker.inspect(container)["State"]["ExitCode"] == 0


@pytest.mark.parametrize(
    "shell",
    [("sh", "-c", "true && {}"), ("bash", "-lc", "{}; echo"), ("sh", "-c", "vllm-up {}")],
    ids=["sh", "login", "twice"],
)
def test_the_shim_catches_shell_text_once(docker, sim, run, shell):
    text = shell[2].format(" ".join(sim.line()))

    container = run(f"--entrypoint={shell[0]}", IMAGE, shell[1], text)

    wait_for(lambda: docker.events(container, "ready"), every_s=0.3)
    assert len(docker.events(container, "attempt")) == len(sim.records("starts")) == 1
    assert fetch(sim.port, "/v1/models")


@pytest.mark.parametrize("words", [(IMAGE, "sleep"), ("--entrypoint=sleep", IMAGE)], ids=str)
def test_a_container_that_runs_another_command_is_healthy(docker, run, words):
    docker.wait_until_healthy(run(*words, "600"))


def test_a_container_is_not_healthy_while_it_loads(docker, sim, run):
    sim.install(load_s=600, ignores_sigterm_while_loading=True)
    container = run(IMAGE, "org/model", "--port", sim.port)

    checks = wait_for(lambda: docker.inspect(container)["State"]["Health"]["Log"], every_s=0.3)
    wait_for(lambda: sim.records("cores"))
    docker("stop", container)

    assert {check["ExitCode"] for check in checks} == {1}
    # Docker's own kill would give 137.
    assert docker.inspect(container)["State"]["ExitCode"] == 143


def test_ngcs_entrypoint_stays_in_the_chain(docker, sim, run):
    script = "/opt/nvidia/nvidia_entrypoint.sh"
    base = docker.derive(
        f"{PREFIX}/ngc",
        BARE,
        f"COPY script {script}",
        f'ENTRYPOINT ["{script}"]',
        files={"script": '#!/bin/sh\nexport SET_BY_NGC=1\nexec "$@"\n'},
    )

    container = run(docker.build_product(f"{PREFIX}/ngc-built", base), *sim.line())

    docker.wait_until_healthy(container)
    assert sim.records("starts")[0]["env"]["SET_BY_NGC"] == "1"


@pytest.mark.parametrize("file", sorted(path.name for path in ROOT.glob("compose*.yaml")))
def test_compose_files_publish_on_loopback_and_bound_their_restarts(docker, file):
    config = docker("compose", "-f", ROOT / file, "--env-file=/dev/null", "config", "--format=json")

    for service in json.loads(config)["services"].values():
        assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
        assert service["restart"] == "on-failure:3"
        assert service["environment"]["HF_HOME"].startswith(service["volumes"][0]["target"])
        assert int(service["shm_size"]) >= GIB


def test_two_containers_under_compose_share_a_gpu_by_their_budgets(docker, sim):
    sim.plug([H100])
    sim.install("0.35.0", model=SMALL, load_s=2)
    env, volumes = sim_settings(sim)
    # The state folder is to be the one on compose's own volume.
    del env["HF_HOME"]
    local = {"environment": env, "volumes": volumes, "network_mode": "host"}
    local |= {"ports": None, "deploy": None, "build": {"network": "host"}}
    ports = {"FIRST": sim.port, "SECOND": free_port()}
    settings = {"BASE_IMAGE": STOCK, "FIRST_MEMORY": "30G", "SECOND_MEMORY": "40G"}
    settings |= {f"{name}_ARGS": f"--port {port}" for name, port in ports.items()}
    override = {"services": {"first": local, "second": local}}

    with docker.compose("compose.two-models.yaml", override, sim.folder, settings) as compose:
        compose("up", "--wait")
        held = [fetch(port, "/v1/models")["data"][0]["held"] for port in ports.values()]
        ready = [docker.events(name, "ready")[0] for name in compose("ps", "--quiet").split()]

    assert [event["attempt"] for event in ready] == [1, 1]
    assert 0.8 <= held[0] / (30 * GIB) <= 1
    assert 0.8 <= held[1] / (40 * GIB) <= 1


@pytest.mark.parametrize("file", sorted(path.name for path in MANIFESTS.iterdir()))
def test_the_manifests_meet_their_schema(file):
    for resource in yaml.safe_load_all((MANIFESTS / file).read_text()):
        assert kubernetes_validate.validate(resource, "1.31", strict=True)


class Pod:
    """Runs a manifest's containers as the kubelet would."""

    def __init__(self, docker, sim, file):
        self.docker, self.sim = docker, sim
        self.spec = yaml.safe_load((MANIFESTS / file).read_text())["spec"]["template"]["spec"]
        self.last_words = sim.folder / "termination-log"
        self.last_words.touch()

    def start(self):
        for container in self.spec.get("initContainers", ()):
            self.docker("run", "--rm", *self._words(container))
        return self.docker("run", "-d", *self._words(self.spec["containers"][0]))

    def probes(self):
        container = self.spec["containers"][0]
        targets = [value["httpGet"] for key, value in container.items() if key.endswith("Probe")]
        assert {target["port"] for target in targets} == {container["ports"][0]["name"]}
        assert str(container["ports"][0]["containerPort"]) in container["args"]
        urls = [f"http://127.0.0.1:{self.sim.port}{target['path']}" for target in targets]
        get = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1], timeout=5)"
        commands = (["python3", "-c", get, url] for url in urls)
        return [subprocess.run(words, capture_output=True).returncode == 0 for words in commands]

    def _words(self, container):
        env, volumes = sim_settings(self.sim)
        env |= {item["name"]: item["value"] for item in container.get("env", ()) if "value" in item}
        env |= {"KUBERNETES_SERVICE_HOST": "10.0.0.1", "VLLM_PORT": "tcp://10.0.0.2:8000"}
        volumes.append(f"{self.last_words}:/dev/termination-log")
        for mount in container["volumeMounts"]:
            how = ":ro" * mount.get("readOnly", False)
            volumes.append(f"{self.sim.folder}/{mount['name']}:{mount['mountPath']}{how}")
        image = IMAGE if "vllm-up" in container["image"] else STOCK
        command = container.get("command", [])
        args = [self.sim.port if word == "8000" else word for word in container.get("args", ())]
        entrypoint = [f"--entrypoint={word}" for word in command[:1]]
        return (*run_options(env, volumes), *entrypoint, image, *command[1:], *args)


@pytest.mark.parametrize("file", ["deployment.yaml", "stock-image.yaml"])
def test_a_manifests_pod_retries_and_then_passes_its_probes(docker, sim, file):
    sim.install(model=LLAMA_8B)
    pod = Pod(docker, sim, file)

    with sim.paused():
        container = pod.start()
        wait_for(lambda: sim.records("cores"), 60)
        assert pod.probes() == [False] * 3

    (ready,) = wait_for(lambda: docker.events(container, "ready"), 60, every_s=0.3)
    assert ready["attempt"] == 2
    assert pod.probes() == [True] * 3
    assert docker.events(container, "change")[0]["setting"] == "VLLM_PORT"
    assert list((sim.folder / "cache/huggingface/vllm-up").glob("*.json"))


def test_a_pod_that_cannot_start_leaves_its_last_words(docker, sim):
    sim.plug([L4.using(12)])
    sim.install(model=LLAMA_8B)
    pod = Pod(docker, sim, "deployment.yaml")

    assert docker("wait", pod.start()) == "75"

    assert "oom_weights" in pod.last_words.read_text()
    assert "fix:" in pod.last_words.read_text()


def test_a_kill_for_memory_is_known_by_the_cgroups_counter(docker, sim, run):
    # The child's death is hidden behind a plain exit code, as a compiler's would be.
    eat = "subprocess.run([sys.executable, '-c', 'b\"x\" * (1 << 30)']); sys.exit(1)"
    vllm = sim.folder / "bin/vllm"
    vllm.write_text(f"#!/usr/bin/python3\nimport subprocess, sys\n{eat}")
    limit = ("--memory=200m", "--memory-swap=200m")

    container = run(*limit, IMAGE, vllm, "serve", "org/model", "--up-attempts=1", "--port=0")

    assert docker("wait", container) == "75"
    (last,) = docker.events(container, "gave_up")
    assert last["cause"] == "host_oom"
    assert "the kernel killed" in last["evidence"][0]

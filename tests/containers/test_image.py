"""The Dockerfile, the compose files and the manifests, on a real engine with the simulated vLLM."""

import json
import subprocess

import kubernetes_validate
import pytest
import yaml

from rigs.cluster import MANIFESTS, tool
from rigs.docker import BARE, PREFIX, STOCK, run_options, sim_settings
from rigs.hardware import GIB, H100, L4, SMALL
from rigs.installs import ROOT
from rigs.process import fetch, free_port, wait_for
from vllm_up import __version__

pytestmark = [pytest.mark.docker, pytest.mark.install, pytest.mark.xdist_group("docker")]

IMAGE = f"{PREFIX}/built"
OFTEN = "--health-interval=0.5s"


@pytest.fixture(scope="module", autouse=True)
def image(daemon, simulated_images):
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
    assert json.loads(docker("exec", container, "vllm-up", "status", "--json"))["attempt"] == 2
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
    assert len(docker.events(container, "attempt")) == len(sim.records("starts")) == 2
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


def test_vllms_entrypoint_for_other_users_stays_in_the_chain(docker, sim, run):
    base = docker.derive(
        f"{PREFIX}/nonroot",
        STOCK,
        "COPY script /usr/local/bin/vllm-nonroot-entrypoint.sh",
        files={"script": '#!/bin/sh\nexport HOME=/tmp/found\nexec vllm serve "$@"\n'},
    )
    image = docker.build_product(f"{PREFIX}/nonroot-built", base)

    homes = [docker("run", "--rm", f"--user={user}", image, "printenv", "HOME") for user in (7, 0)]

    assert homes == ["/tmp/found", "/root"]


def test_a_base_without_bytecode_gets_it_when_the_image_is_built(docker, sim, run):
    base = docker.derive(
        f"{PREFIX}/no-bytecode", STOCK, "RUN rm -rf /usr/lib/python3/dist-packages/vllm/__pycache__"
    )
    container = run(docker.build_product(f"{PREFIX}/compiled", base), *sim.line())

    docker.wait_until_healthy(container)

    prefix = sim.records("starts")[0]["env"]["PYTHONPYCACHEPREFIX"]
    compiled = docker("exec", container, "ls", f"{prefix}/usr/lib/python3/dist-packages/vllm")
    assert "core.cpython" in compiled


def test_the_release_workflow_passes_actionlint():
    subprocess.run([tool("actionlint"), ROOT / ".github/workflows/release.yml"], check=True)


JETSONS = "/data/models/huggingface"
# Prints where huggingface_hub would keep models.
WHERE = (
    "sh",
    "-c",
    "echo ${HF_HUB_CACHE:-${HUGGINGFACE_HUB_CACHE:-${HF_HOME:-~/.cache/huggingface}/hub}}",
)


@pytest.fixture(scope="module")
def jetson(daemon):
    """A base like Jetson's: its models are in /data, and its package index is gone."""
    dead = f"http://127.0.0.1:{free_port()}/simple"
    return daemon.derive(
        f"{PREFIX}/jetson",
        BARE,
        f"ENV HF_HOME={JETSONS} HUGGINGFACE_HUB_CACHE={JETSONS} TRANSFORMERS_CACHE={JETSONS}",
        f"ENV PIP_INDEX_URL={dead} UV_DEFAULT_INDEX={dead}",
        "COPY pip.conf /etc/pip.conf",
        f"COPY version.txt {JETSONS}/",
        files={"pip.conf": f"[global]\nindex-url = {dead}\nno-index = true\n", "version.txt": "1"},
    )


@pytest.fixture(scope="module")
def jetson_built(daemon, jetson):
    return daemon.build_product(f"{PREFIX}/jetson-built", jetson)


@pytest.mark.parametrize(
    ("options", "where"),
    [
        ("-v HERE:/root/.cache/huggingface", "/root/.cache/huggingface/hub"),
        ("-v HERE:/root/.cache", "/root/.cache/huggingface/hub"),
        ("-v HERE:/mine -e HF_HOME=/mine", "/mine/hub"),
        ("", JETSONS),
        ("-v HERE:/root/.cache/huggingface:ro", JETSONS),
        ("-v HERE:/root/.cache/huggingface -v HERE:/data", JETSONS),
        (f"-v HERE:/root/.cache/huggingface -v HERE:{JETSONS}/models--org--model", JETSONS),
        ("-v HERE:/root/.cache/huggingface -e HUGGINGFACE_HUB_CACHE=/mine", "/mine"),
        ("-v HERE:/root/.cache/huggingface -e VLLMUP_DISABLE=1", JETSONS),
        ("-v HERE:/root/.cache/huggingface -e VLLMUP_OBSERVE=1", JETSONS),
    ],
)
def test_where_a_jetson_image_keeps_models(docker, jetson_built, tmp_path, options, where):
    words = options.replace("HERE", str(tmp_path)).split()

    assert docker("run", "--rm", "--network=none", *words, jetson_built, *WHERE) == where


def test_models_that_the_image_comes_with_are_not_hidden(docker, jetson_built, tmp_path):
    lines = (f"COPY main {JETSONS}/models--org--model/refs/",)
    image = docker.derive(f"{PREFIX}/jetson-full", jetson_built, *lines, files={"main": "0"})
    mount = f"--volume={tmp_path}:/root/.cache/huggingface"

    assert docker("run", "--rm", "--network=none", mount, image, *WHERE) == JETSONS


@pytest.mark.parametrize("own", [{}, {"HUGGINGFACE_HUB_CACHE": JETSONS}], ids=["image", "user"])
def test_a_model_cards_line_keeps_its_models_on_its_mount(sim, host, jetson, own):
    sim.install()
    env, volumes = sim_settings(sim)
    del env["HF_HOME"]
    options = run_options(env | own, [*volumes, f"{sim.folder}/hf:/root/.cache/huggingface"])

    run = sim.launch("docker", "run", "--rm", *options, jetson, *sim.line(), env=host)

    run.ready(60)
    dropped = {each["setting"] for each in run.events("change") if each["from"] == JETSONS}
    assert dropped == (set() if own else {"HF_HOME", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"})
    assert bool(own) != any(sim.folder.glob("hf/vllm-up/*"))


def test_the_compose_file_for_jetson_keeps_models_on_its_volume(docker, jetson, tmp_path):
    local = {"network_mode": "none", "ports": None, "runtime": "runc", "build": {"network": "host"}}
    override, settings = {"services": {"vllm": local}}, {"BASE_IMAGE": jetson}

    with docker.compose("compose.jetson.yaml", override, tmp_path, settings) as compose:
        assert compose("run", "--rm", "-T", "vllm", *WHERE).endswith("/cache/huggingface/hub")

"""`vllm-up docker run` on a real engine, with the simulated vLLM in images without the launcher."""

import json
import shlex
import signal

import pytest

from rigs.docker import BARE, BASE, PREFIX, STOCK, run_options, sim_settings
from rigs.hardware import GIB, L4, LLAMA_8B
from rigs.process import fetch, wait_for
from rigs.runtimes import podman_env

pytestmark = [pytest.mark.docker, pytest.mark.install, pytest.mark.xdist_group("docker")]


@pytest.fixture
def launch(sim, host):
    """The host has no GPU, and the container a busy one."""
    sim.plug([L4])
    sim.install(model=LLAMA_8B)

    def launch(*words, lead=("docker",), verb="run", program=sim.launcher, env=None):
        options = ("--rm", *run_options(*sim_settings(sim)))
        return sim.start(program, *lead, verb, *options, *words, env={**host, **(env or {})})

    return launch


@pytest.mark.parametrize(
    "line",
    [
        f"{STOCK} org/model --port PORT",
        f"{STOCK} vllm serve org/model --port PORT",
        f"{BARE} vllm serve org/model --port PORT",
        f"{BARE} python3 -m vllm.entrypoints.openai.api_server --model org/model --port PORT",
        f"--entrypoint bash {STOCK} -c 'echo installing && vllm serve org/model --port PORT'",
    ],
    ids=["entrypoint", "doubled", "no-entrypoint", "module", "shell"],
)
def test_a_pasted_line_is_rescued_in_an_image_without_the_launcher(sim, launch, line):
    run = launch(*shlex.split(line.replace("PORT", str(sim.port))))

    assert run.ready(60)["attempt"] == 2
    assert 4096 < fetch(sim.port, "/v1/models")["data"][0]["max_model_len"] < 131072
    assert run.events("measured")[0]["shm_free_bytes"] > GIB
    run.send(signal.SIGINT)
    assert run.wait() == 0


def test_that_line_fails_without_the_launcher(sim, launch):
    run = launch(STOCK, "org/model", "--port", str(sim.port), program="env")

    assert run.wait(60) == 1
    assert "Engine core initialization failed" in run.output


def test_the_single_file_does_it_too_behind_sudo(sim, launch, single_file):
    sim.script("sudo", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])")
    lead = ("--up-keep=context", "sudo", "docker")

    run = launch(STOCK, "org/model", "--port", str(sim.port), lead=lead, program=single_file)

    assert run.wait(60) == 75
    assert run.events("gave_up")[0]["cause"] == "kv_too_small"


def test_another_command_keeps_its_output_and_exit_code(launch):
    run = launch(BARE, "sh", "-c", "echo hello; exit 7")

    assert (run.wait(), run.stdout) == (7, "hello\n")


def test_the_printed_line_hides_secrets_and_can_be_run(docker, sim, launch):
    words = (STOCK, "org/model", "--port", str(sim.port))
    secret = launch("-e", "HF_TOKEN=hf_very_secret", *words, lead=("--up-print", "docker"))
    plain = launch(*words, lead=("docker", "--up-print"))
    assert secret.wait() == plain.wait() == 0
    assert "hf_very_secret" not in secret.output
    assert not sim.records("starts")

    assert sim.start("sh", "-c", f"exec {plain.stdout}", env=docker.env).ready(60)["attempt"] == 2


def test_a_gpu_that_the_engine_cannot_give_is_not_asked_for(sim, launch):
    run = launch(
        STOCK,
        "org/model",
        "--port",
        str(sim.port),
        env={"LD_LIBRARY_PATH": sim.env["LD_LIBRARY_PATH"]},
    )

    assert run.ready(60)["attempt"] == 2


def test_a_detached_container_outlives_the_command(docker, sim, launch):
    run = launch("--detach", STOCK, "org/model", "--port", str(sim.port))

    assert run.wait() == 0
    assert wait_for(lambda: docker.events(run.stdout.strip(), "ready"), 60, every_s=0.3)


def test_a_login_shell_is_caught_although_it_resets_path(sim, launch):
    run = launch("--entrypoint=bash", STOCK, "-lc", " ".join(sim.line()))

    assert run.ready(60)["attempt"] == 2
    assert not run.events("warning")


def test_a_path_in_shell_text_gets_one_warning_with_the_edit(sim, launch):
    run = launch("--entrypoint=sh", STOCK, "-c", f"/usr/local/bin/{' '.join(sim.line())}")

    assert run.wait(60) == 1
    (warning,) = run.events("warning")
    assert "write `vllm-up` directly before" in warning["message"]


def test_compiled_code_outlasts_rm_without_a_volume_for_the_models(docker, sim, launch):
    folders = []
    for _ in range(2):
        run = launch("--env=HF_HOME=/root/.cache/huggingface", STOCK, *sim.line())
        run.ready(60)
        run.end()
        folders.append(run.events("caches")[0]["folder"])

    volume = next(each["to"] for each in run.events("change") if "outlasts" in each["reason"])
    listed = docker("run", "--rm", f"--volume={volume}:/var/cache/vllm-up", BASE, "ls", folders[0])
    docker("volume", "rm", volume)
    assert "in-use" in listed.split()
    assert folders[0] == folders[1]


def test_docker_create(docker, sim, launch):
    made = launch(STOCK, *sim.line(), verb="create")
    assert made.wait(60) == 0

    container = docker("start", made.stdout.strip())

    assert wait_for(lambda: docker.events(container, "ready"), 60, 0.3)[0]["attempt"] == 2


@pytest.mark.parametrize("name", ["podman", "docker"])
def test_podman_under_either_name(docker, sim, launch, open_folder, name):
    env = podman_env(docker, STOCK, open_folder)
    sim.script("docker", 'exec podman "$@"', "/bin/sh")

    run = launch(
        STOCK, *sim.line(), lead=(name,), env={**env, "PATH": f"{sim.folder}/bin:{env['PATH']}"}
    )

    assert run.ready(60)["attempt"] == 2
    run.send(signal.SIGINT)
    assert run.wait() == 0


@pytest.mark.parametrize(
    "entrypoint",
    [None, ["python3", "-m", "vllm.entrypoints.openai.api_server"]],
    ids=["own", "module"],
)
def test_a_compose_project_gets_an_override_file_for_its_stock_image(
    docker, sim, launch, entrypoint
):
    env, volumes = sim_settings(sim)
    service = {"image": STOCK, "network_mode": "host", "environment": env, "volumes": volumes}
    service["command"] = f"--model org/model --port {sim.port} --api-key very-secret"
    service |= {"entrypoint": entrypoint} if entrypoint else {}
    (sim.folder / "compose.yaml").write_text(json.dumps({"services": {"llm": service}}))
    host = {**docker.env, "XDG_DATA_HOME": str(docker.folder / "data")}
    project = ("compose", "-p", f"{PREFIX}-{sim.port}")

    assert sim.launch("docker", *project, "up", "-d", env=host).wait(60) == 0

    container = docker(*project, "ps", "--quiet", cwd=sim.folder)
    assert wait_for(lambda: docker.events(container, "ready"), 60, 0.3)[0]["attempt"] == 2
    assert "very-secret" not in (sim.folder / "compose.vllm-up.yaml").read_text()

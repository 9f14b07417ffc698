"""`vllm-up docker run` on a real engine, with the simulated vLLM in images without the launcher."""

import shlex
import signal
from pathlib import Path

import pytest

from rigs.docker import BARE, BASE, PREFIX, STOCK, run_options, sim_settings
from rigs.hardware import GIB, L4, LLAMA_8B
from rigs.process import fetch, wait_for

pytestmark = [pytest.mark.docker, pytest.mark.install, pytest.mark.xdist_group("docker")]


@pytest.fixture(scope="module", autouse=True)
def images(daemon):
    daemon.add_simulated_vllm()


@pytest.fixture
def launch(docker, sim):
    """The host has no GPU, and the container a busy one."""
    sim.plug([L4.using(2)])
    sim.install(model=LLAMA_8B)
    kept = ("DOCKER_HOST", "DOCKER_CONFIG")
    host = {name: docker.env[name] for name in kept if name in docker.env}
    host |= {"PATH": f"{sim.folder}/bin:{docker.env['PATH']}", "LD_LIBRARY_PATH": ""}
    host["XDG_CACHE_HOME"] = str(docker.folder / "cache")

    def launch(*words, lead=("docker",), program=sim.launcher, env=None):
        options = ("--rm", *run_options(*sim_settings(sim)))
        return sim.start(program, *lead, "run", *options, *words, env={**host, **(env or {})})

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


def last_error(run):
    assert run.wait(60) == 78
    assert "Traceback" not in run.output
    (error,) = run.events("error")
    return error["message"]


def test_no_engine_gets_one_message(sim, launch):
    run = launch(STOCK, env={"DOCKER_HOST": f"unix://{sim.folder}/none.sock"})

    assert "does not answer" in last_error(run)


def test_a_remote_engine_is_refused_before_it_is_asked(sim, launch):
    sim.script("docker", f"open({str(sim.folder / 'asked')!r}, 'w')")

    assert "on another machine" in last_error(
        launch(STOCK, env={"DOCKER_HOST": "ssh://gpu.invalid"})
    )
    assert not Path(sim.folder / "asked").exists()


def test_a_failed_pull_gets_one_message(sim, launch):
    assert "could not be pulled" in last_error(launch(f"127.0.0.1:{sim.port}/vllm"))
    assert "does not pull it" in last_error(launch("--pull=never", f"{PREFIX}/absent"))


def test_an_image_without_python_gets_one_message(docker, launch):
    image = docker.derive(f"{PREFIX}/no-python", BASE, "RUN rm /usr/bin/python3*")

    assert "has no Python 3.10" in last_error(launch(image, "vllm", "serve", "org/model"))


def test_a_detached_container_outlives_the_command(docker, sim, launch):
    run = launch("--detach", STOCK, "org/model", "--port", str(sim.port))

    assert run.wait() == 0
    assert wait_for(lambda: docker.events(run.stdout.strip(), "ready"), 60, every_s=0.3)

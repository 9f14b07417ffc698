"""`--up-print`, and what is added to a line, before a Docker client that only takes notes."""

import shlex

import pytest

from vllm_up._containers.client import find_client
from vllm_up._containers.rewrite import FOLDER, LAUNCHER

CLIENT = """\
import json, os, sys
with open(os.environ["SIM_DIR"] + "/asked.jsonl", "a") as file:
    print(json.dumps({"words": sys.argv[1:]}), file=file)
if "info" in sys.argv:
    print(json.dumps({"ServerVersion": "1", "Runtimes": {os.environ.get("RUNTIME", "runc"): {}}}))
elif "inspect" in sys.argv:
    state = {"Running": "up" in sys.argv}
    print(json.dumps([{"Config": {"Entrypoint": ["vllm", "serve"]}, "State": state}]))
elif "--gpus=all" in sys.argv:
    sys.exit('docker: could not select device driver "" with capabilities: [[gpu]]')
"""
TOOLKIT = {"RUNTIME": "nvidia"}


@pytest.fixture(autouse=True)
def clients(sim, tmp_path_factory):
    sim.install()
    # So the single file is built once.
    sim.env["XDG_CACHE_HOME"] = str(tmp_path_factory.getbasetemp() / "cache")
    sim.env["XDG_DATA_HOME"] = str(tmp_path_factory.getbasetemp() / "data")
    sim.env |= {"DOCKER_HOST": f"unix://{sim.folder}/none.sock", "HOME": str(sim.folder)}
    for name in ("docker", "podman"):
        sim.script(name, CLIENT)


def printed(sim, line, **how):
    run = sim.launch("--up-print", *shlex.split(line), **how)
    assert run.wait() == 0, run.output
    return run.stdout


def asked(sim):
    return [record["words"] for record in sim.records("asked")]


@pytest.mark.parametrize(
    "line", ["docker compose up", "podman run img", "docker run --pull always img", "touch made"]
)
def test_nothing_is_run_or_pulled(sim, line):
    assert printed(sim, line).split()[:2] == line.split()[:2]

    assert not {"run", "pull", "up"} & {word for words in asked(sim) for word in words}
    assert not (sim.folder / "made").exists()


def test_a_serve_line_is_not_started(sim):
    run = sim.serve("--up-print")

    assert run.wait() == 2
    assert "vllm-up plan" in run.events("error")[0]["message"]
    assert not sim.records("starts")


@pytest.mark.parametrize(
    "words",
    [
        """--entrypoint sh img -c 'vllm serve M --api-key "hush1"'""",
        """--entrypoint sh img -c "vllm serve M --api-key 'hush 1'" """,
        "--entrypoint sh img -c 'vllm serve M --api-key first hush1 --port 1'",
        "--entrypoint sh img -c 'X_KEY=hush1 vllm serve M'",
        """--entrypoint sh img -c 'export X_KEY="hush1"; vllm serve M'""",
        "-e WANDB_KEY=hush1 img M",
        "--env=WANDB_KEY=hush1 img M",
        "-e PROXY=http://me:pass@hush1@proxy.invalid/ img M",
    ],
)
def test_no_secret_is_printed(sim, words):
    line = printed(sim, f"docker run {words}")

    assert "hush" not in line
    assert "***" in line


def test_a_tokenizers_token_is_no_secret(sim):
    overrides = '{"eos_token": "<|end|>"}'

    assert overrides in printed(sim, f"docker run img M --hf-overrides '{overrides}'")


def test_an_option_beats_a_variable_in_an_env_file(sim):
    (sim.folder / "vars").write_text("VLLMUP_KEEP=graphs\n")

    line = printed(sim, "--up-keep context docker run --env-file vars img M")

    assert "VLLMUP_KEEP=context" in line


@pytest.mark.parametrize(
    ("image", "env", "is_added"),
    [("img", TOOLKIT, True), ("img", {}, False), ("vllm-openai-cpu:v1", TOOLKIT, False)],
)
def test_a_gpu_is_asked_for_only_with_the_toolkit_and_not_for_a_cpu_image(
    sim, image, env, is_added
):
    assert ("--gpus=all" in printed(sim, f"docker run {image} M", env=env)) == is_added


def test_a_line_still_runs_if_the_engine_refuses_the_gpu_after_all(sim):
    run = sim.launch("docker", "run", "img", "M", env=TOOLKIT)

    assert run.wait() == 0
    assert asked(sim)[-1][-1] == "M"
    assert "--gpus=all" not in asked(sim)[-1]
    assert "could not select device driver" in run.events("warning")[0]["message"]


def test_the_trial_run_has_what_the_line_needs_to_start_at_all(sim):
    line = "podman run --cgroups disabled --runtime=runc -u 7 -p 80:80 img org/model"

    assert sim.launch(*line.split()).wait() == 0

    (trial,) = [each["words"] for each in sim.records("asked") if "--rm" in each["words"]]
    assert {"--cgroups=disabled", "--runtime=runc", "--user=7"} <= set(trial)
    assert "80:80" not in " ".join(trial)


def test_the_trial_run_has_nvidias_variables_and_no_secret(sim):
    (sim.folder / "vars").write_text("NVIDIA_VISIBLE_DEVICES=1\nHF_TOKEN=hush\n")
    line = "docker run --runtime nvidia -e NVIDIA_DISABLE_REQUIRE=1 --env-file vars img org/model"

    assert sim.launch(*line.split()).wait() == 0

    (trial,) = [words for words in asked(sim) if "--rm" in words]
    assert {"--env=NVIDIA_DISABLE_REQUIRE=1", "--env=NVIDIA_VISIBLE_DEVICES=1"} <= set(trial)
    assert "hush" not in " ".join(trial)


def test_a_switch_that_only_a_newer_client_has_is_read_from_its_help(sim):
    sim.script("docker", f"{CLIENT}elif '--help' in sys.argv: print('      --new    A switch')")

    assert printed(sim, "docker run --new img M").endswith(" img vllm serve M\n")


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("docker -H ssh://gpu.invalid run img M", "on another machine"),
        ("docker run --rm", "names no image"),
        ("docker exec node vllm serve M", "node is not running"),
        ("docker exec up bash -lc vllm\tserve", "a login shell"),
        ("sudo docker service create vllm/vllm-openai M", "only into a container"),
        ("nerdctl run vllm/vllm-openai M", "only into a container"),
        ("podman compose up", "does not give this project"),
        ("podman-compose -f a.yaml up", "does not give this project"),
        ("srun -N 1 apptainer exec a.sif vllm serve M", "srun stands before apptainer"),
        ("apptainer instance run a.sif name M", "only into a container"),
    ],
)
def test_a_line_that_cannot_take_the_launcher_reaches_its_client_as_typed(sim, line, why):
    program, *words = line.split(" ")
    sim.script(program, CLIENT)

    run = sim.launch(program, *words, "--up-keep=context")

    assert run.wait() == 0
    assert asked(sim)[-1] == words
    (warning,) = run.events()
    assert why in warning["message"]


def test_options_stay_with_an_image_that_has_the_launcher(sim):
    line = ["-H", "ssh://gpu.invalid", "run", "me/vllm-up:1", "M", "--up-memory", "9G"]

    assert sim.launch("docker", *line).wait() == 0

    assert asked(sim)[-1] == line
    assert not [words for words in asked(sim)[:-1] if "info" in words]


def test_other_commands_of_a_client_run_without_a_word(sim):
    for line in ("docker ps", "docker compose logs up", "podman volume create vllm"):
        run = sim.launch(*line.split())
        assert (run.wait(), run.stderr) == (0, "")


@pytest.mark.parametrize(
    "line",
    ["sudo -u docker uv run vllm serve M", "conda run -n docker vllm serve M", "M docker run"],
)
def test_a_name_that_is_docker_makes_no_containers_line(line):
    assert find_client(line.split()) is None


def test_a_mistake_in_our_own_option_is_an_error(sim):
    assert sim.launch("docker", "run", "img", "M", "--up-attempts=many").wait() == 2
    assert not asked(sim)


@pytest.mark.parametrize(
    ("lead", "option"),
    [("--up-observe", ""), ("VLLMUP_OBSERVE=1", ""), ("", "-e VLLMUP_OBSERVE=on")],
)
def test_an_observed_container_gets_the_launcher_and_nothing_else(sim, lead, option):
    run = sim.launch(*f"{lead} docker run --rm {option} img M".split(), env=TOOLKIT)

    assert run.wait() == 0
    added = {word.partition(",")[0] for word in asked(sim)[-1] if not word.startswith("--env=")}
    typed = {"run", "--rm", *option.split(), "img", "vllm", "serve", "M"}
    assert added == {*typed, "--mount=type=bind", f"--entrypoint={LAUNCHER}"}
    (told,) = run.events("not_done")
    assert [each["setting"] for each in told["changes"]] == ["--shm-size", "--mount", "--gpus"]


def test_a_disabled_container_keeps_its_gpus_shm_and_volume(sim):
    line = printed(sim, "docker run --rm img M", env={**TOOLKIT, "VLLMUP_DISABLE": "1"})

    assert LAUNCHER in line
    assert all(word in line for word in ("--shm-size", "type=volume", "--gpus"))


@pytest.mark.parametrize("lead", ["--up-observe", "VLLMUP_OBSERVE=1", "VLLMUP_DISABLE=1"])
@pytest.mark.parametrize(
    "line",
    [
        f"docker run + -v /old:{FOLDER} img M",
        "docker -H ssh://gpu.invalid container run + --new img M",
        "docker exec + node vllm serve M",
        f"jetson-containers run + -v /old:{FOLDER} img M",
        "apptainer exec + instance://node vllm serve M",
    ],
)
def test_no_other_launcher_mends_a_line_that_was_to_run_untouched(sim, lead, line):
    program, *words = line.split()
    sim.script(program, CLIENT)

    run = sim.launch(lead, program, *(word for word in words if word != "+"))

    assert run.wait() == 0
    assert asked(sim)[-1] == [word.replace("+", "--env=VLLMUP_DISABLE=1") for word in words]
    (warning,) = run.events()
    assert "VLLMUP_DISABLE=1" in warning["message"]


def test_that_holds_against_the_lines_own_variable(sim):
    line = printed(sim, "--up-observe docker exec -e VLLMUP_DISABLE=0 node vllm serve M")

    assert "-e VLLMUP_DISABLE=0 --env=VLLMUP_DISABLE=1 node" in line

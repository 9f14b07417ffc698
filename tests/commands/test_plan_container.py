"""`plan docker run` where the image cannot be asked, so that the line alone is read."""

import shlex

import pytest

from rigs.hardware import GIB, L4
from rigs.hub import running_hub
from rigs.models import printed_json, write_model

IMAGE = "vllm/vllm-openai:v0.19.0"


@pytest.fixture
def launch(sim):
    """On a host without Docker, and with a vLLM of its own."""
    sim.plug([L4.using(20), L4.using(1), L4])
    sim.install("0.29.0")
    sim.script("docker", "exit 1", "/bin/sh")
    write_model(sim.folder / "models/llama")

    def launch(line, **how):
        return sim.launch("plan", "--json", "docker", "run", *shlex.split(line), **how)

    return launch


@pytest.mark.parametrize(
    "line",
    [
        f"-v ./models:/models {IMAGE} /models/llama",
        f"-v ./hf:/m --mount type=bind,src=./models/llama,dst=/m/x,ro {IMAGE} --model /m/x/",
        f"-v ./models:/work -w /work {IMAGE} llama",
        f"-v ./models:/m {IMAGE} --config /m/vllm.yaml",
        f"-v ./models:/m -e M=/m/llama --entrypoint bash {IMAGE} -c 'cd /; vllm serve $M 2>&1|cat'",
        f"-v ./cache:/root/.cache/huggingface {IMAGE} org/llama",
        f"-v ./cache:/data -e HF_HOME=/data {IMAGE} org/llama",
        f"-v ./cache/hub:/data --env-file variables {IMAGE} org/llama",
    ],
)
def test_the_model_is_found_through_the_mounts(sim, launch, line):
    repository = sim.folder / "cache/hub/models--org--llama"
    write_model(repository / "snapshots/abc")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    (sim.folder / "models/vllm.yaml").write_text("model: /m/llama\n")
    (sim.folder / "variables").write_text("HF_HUB_CACHE=/data\n")

    planned = printed_json(launch(line))

    assert planned["forecast"]["weights_bytes_per_gpu"] == 15 * GIB
    assert planned["vllm_version"] == "0.19.0"
    assert str(sim.folder) not in shlex.join(planned["argv"])
    assert "2" not in planned["argv"]


def test_a_folder_that_the_line_does_not_mount_is_not_read(sim, launch):
    forecast = printed_json(launch(f"{IMAGE} {sim.folder}/models/llama"))["forecast"]

    assert forecast["fits"] is None
    assert "mounts no folder" in forecast["notes"][0]


@pytest.mark.parametrize(
    ("options", "used_gib"),
    [
        ("", [20]),
        ("--gpus all", [20]),
        ("--gpus device=2", [0]),
        ("""--gpus '"device=2,1"'""", [1]),
        ("""--gpus '"device=1,2"' -e CUDA_VISIBLE_DEVICES=1""", [0]),
        ("--gpus 2 -e CUDA_VISIBLE_DEVICES=2", []),
        ("--device nvidia.com/gpu=1", [1]),
        ("--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=2", [0]),
        ("--gpus all -e VLLMUP_ALLOW=other-gpus", [0]),
    ],
)
def test_the_gpus_are_those_that_the_container_gets(launch, options, used_gib):
    line = f"{options} -v ./models:/m {IMAGE} /m/llama"

    gpus = printed_json(launch(line, env={"CUDA_VISIBLE_DEVICES": "1"}))["forecast"]["gpus"]

    assert [(gpu["total_bytes"] - gpu["free_bytes"]) / GIB for gpu in gpus] == used_gib


def test_shared_memory_is_the_containers(launch):
    def planned(options):
        return printed_json(launch(f"{options} -v ./models:/m {IMAGE} /m/llama -tp 2"))

    small, large, added = planned("--shm-size 16m"), planned("--shm-size=16g"), planned("")

    assert any("/dev/shm" in change["reason"] for change in small["changes"])
    assert large["changes"] == []
    assert [(change["setting"], change["to"]) for change in added["changes"]] == [
        ("--shm-size", "8g")
    ]


def test_the_hosts_token_goes_to_no_hub_that_only_the_line_names(sim, launch):
    with running_hub() as hub:
        host = {"HF_TOKEN": "hf_of_the_host"}
        assert launch(f"-e HF_ENDPOINT={hub.url} {IMAGE} org/model", env=host).wait() == 0
        assert set(hub.logins) == {None}

        hub.token = "hf_of_the_line"
        line = f"-e HF_TOKEN={hub.token} -e HF_ENDPOINT {IMAGE} org/model"
        run = launch(line, env={**host, "HF_ENDPOINT": hub.url})

        assert printed_json(run)["forecast"]["weights_bytes_per_gpu"] == 15 * GIB
        assert hub.token not in run.output


@pytest.mark.parametrize(
    "line",
    [
        f"-e HF_TOKEN=hush {IMAGE} org/model",
        f"-e HUGGING_FACE_HUB_TOKEN=hush {IMAGE} org/model",
        f"-v ./login:/root/.cache/huggingface {IMAGE} org/model",
        f"{IMAGE} org/model --hf-token hush",
    ],
)
def test_the_lines_token_goes_to_no_hub_that_only_the_host_names(sim, launch, line):
    (sim.folder / "login").mkdir()
    (sim.folder / "login/token").write_text("hush")
    with running_hub() as mirror, running_hub() as proxy:
        # It stands before the public Hub, and lets nothing through.
        run = launch(line, env={"HF_ENDPOINT": mirror.url, "HTTPS_PROXY": proxy.url})

        assert "could not be reached" in printed_json(run)["forecast"]["notes"][0]
    assert mirror.logins == []


def test_the_lines_token_goes_to_the_hub_that_its_shell_text_names(launch):
    with running_hub() as hosts, running_hub() as own:
        text = f"HF_ENDPOINT={own.url} vllm serve org/model"
        line = f"-e HF_TOKEN=hush --entrypoint sh {IMAGE} -c '{text}'"

        assert launch(line, env={"HF_ENDPOINT": hosts.url}).wait() == 0

    assert (hosts.logins, set(own.logins)) == ([], {"Bearer hush"})


@pytest.mark.parametrize(
    "line",
    [
        f"{IMAGE} org/model",
        "-e HF_TOKEN=hush unseen/image org/model --hf-token hush",
        f"-e HF_TOKEN=hush --env-file unreadable {IMAGE} org/model",
    ],
)
def test_without_a_token_for_a_known_hub_the_host_asks_its_own_with_its_own(launch, line):
    with running_hub() as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "own", "HTTPS_PROXY": hub.url}
        assert launch(line, env=env).wait() == 0

    assert set(hub.logins) == {"Bearer own"}


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f"--shm-size lots {IMAGE} org/model", "not a size"),
        (f"{IMAGE} --config /etc/vllm.yaml", "only from a mount"),
        (f"--entrypoint sh {IMAGE} -c 'vllm serve \"org/model'", "cannot read vLLM's line"),
        (f"--entrypoint '[\"sh' {IMAGE} org/model", "--entrypoint"),
        ("--gpus all", "names no image"),
    ],
)
def test_a_line_that_cannot_be_read_is_one_error(launch, line, named):
    run = launch(line)

    assert run.wait() == 2
    assert named in run.events("error")[0]["message"]


@pytest.mark.parametrize("how", ["--up-observe", "-e VLLMUP_OBSERVE=1"])
def test_an_observed_container_is_planned_as_typed(launch, how):
    line = f"{how} -v ./models:/m {IMAGE} /m/llama -tp 2"

    planned, without = printed_json(launch(f"--gpus all {line}")), printed_json(launch(line))

    assert (planned["changes"], planned["argv"][2:]) == ([], ["/m/llama", "-tp", "2"])
    assert len(planned["forecast"]["gpus"]) == 2
    assert (without["forecast"]["gpus"], without["forecast"]["fits"]) == ([], None)
    assert "no GPU" in without["forecast"]["notes"][-1]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (f"docker run -h box -v ./models:/m {IMAGE} /m/llama", 75),
        (f"jetson-containers run -h box -v ./models:/m {IMAGE} vllm serve /m/llama", 75),
        ("sudo -h box vllm serve models/llama", 75),
        ("-h", 0),
        ("models/llama -h", 0),
        ("docker run --help", 0),
        (f"docker run {IMAGE} --help", 0),
    ],
)
def test_the_name_of_a_host_is_no_call_for_help(sim, launch, line, code):
    run = sim.launch("plan", "--check", "--machine=l4", *line.split())

    assert run.wait() == code
    assert ("Usage:" in run.stdout) == (code == 0)


def test_a_line_of_jetson_containers_is_planned_as_a_containers(sim, launch):
    line = f"jetson-containers run -v ./models:/m {IMAGE} vllm serve /m/llama"

    planned = printed_json(sim.launch("plan", "--json", *line.split()))

    assert (planned["image"], planned["vllm_version"]) == (IMAGE, "0.19.0")
    assert planned["forecast"]["weights_bytes_per_gpu"] == 15 * GIB
    assert "--shm-size" not in [change["setting"] for change in planned["changes"]]


@pytest.mark.parametrize(
    "lead",
    [
        "docker exec box",
        "sudo podman exec box",
        "docker compose run llm",
        "apptainer exec a.sif",
        "nerdctl run -h box img",
        "nice docker run img",
    ],
)
def test_a_containers_line_that_is_planned_for_the_host_says_so(sim, launch, lead):
    run = sim.launch("plan", *lead.split(), "vllm", "serve", "models/llama")

    assert run.wait() == 0
    assert "not its container's" in run.events("warning")[0]["message"]

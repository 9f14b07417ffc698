"""The published ways of starting vLLM, each with the edit that docs/containers.md gives it."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from rigs.hardware import GIB, L4, LLAMA_8B, MIB
from vllm_up._containers.line import read_run_line
from vllm_up._containers.rewrite import FOLDER, LAUNCHER, Host, Image, rewrite
from vllm_up._errors import UsageError
from vllm_up._machine.measure import vendor_of
from vllm_up._machine.readings import Gpu

MODULE = "-m vllm.entrypoints.openai.api_server"
SPECULATION = """'{"method":"mtp","num_speculative_tokens":3}'"""
JETSON = "docker run -it --rm --runtime=nvidia --network host"
IMAGES = {
    "official": Image(("vllm", "serve")),
    "old": Image(("python3", *MODULE.split())),
    "nvidia": Image((), ("/bin/bash",)),
    # NGC's entrypoint is a script that runs its arguments, as `env` does.
    "ngc": Image(("/usr/bin/env",)),
}
TWO_NODES = "--tensor-parallel-size 1 --pipeline-parallel-size 2"

# A `docker run` line gets `vllm-up` in front. Any other runs as it stands, with the shim on PATH.
LINES = [
    (1, "docker run --gpus all --ipc=host -p 8000:8000 official --model M --port PORT"),
    (1, "docker run --gpus all -v vllm-cache:/root/.cache/vllm official M --port PORT"),
    (1, "docker run --gpus all old --model M --port PORT"),
    (1, "docker run --gpus all official --port PORT"),
    (2, "docker run --user 2000:0 -e HOME=/proc/nowhere -e HF_HOME= official M --port PORT"),
    (3, f"{JETSON} nvidia vllm serve M --gpu-memory-utilization 0.75 --port PORT"),
    (3, f"{JETSON} official vllm serve M --gpu-memory-utilization 0.75 --port PORT"),
    (4, f"{JETSON} official M --max-model-len 8192 --speculative-config {SPECULATION} --port PORT"),
    (5, "docker run -it --gpus all -p 8000:8000 ngc vllm serve M --port PORT"),
    (6, "vllm-up vllm serve M --kv-cache-memory-bytes 3000M --port PORT"),
    (7, "docker run --entrypoint bash official -c 'echo pip && vllm serve M --port PORT'"),
    (8, "/bin/sh -c 'vllm serve M --max_num_batched_tokens 1024 --port PORT'"),
    (9, "vllm serve M --host 0.0.0.0 --port PORT --gpu_memory_utilization 0.9"),
    (9, "vllm-up SIM/bin/vllm serve M --port PORT --gpu_memory_utilization 0.9"),
    (10, f"vllm-up python {MODULE} --port=PORT --served-model-name=NAME --model=/mnt/models"),
    (11, f"vllm-up {sys.executable} {MODULE} --port=PORT --model=M --tensor-parallel-size=2"),
    (12, "env VLLM_MODEL=M VLLM_PORT=PORT sh -c 'vllm serve $VLLM_MODEL --port $VLLM_PORT'"),
    (13, "vllm serve --config config.yaml"),
    (14, "env DTYPE=int4 python3 worker.py --port 1 --max-num-seqs 64 --port PORT"),
    (15, "sh -c 'for try in 1 2 3; do vllm serve --port PORT --model M && break; done'"),
    (16, f"env NCCL_DEBUG=INFO vllm serve M --port PORT {TWO_NODES} --nnodes 2"),
    (16, "vllm serve M --port PORT --pipeline-parallel-size 4 --distributed-executor-backend ray"),
    (17, f"vllm serve M {TWO_NODES} --nnodes 2 --node-rank 1 --master-addr HEAD --headless"),
    (18, "docker run --gpus device=0 official M --gpu-memory-utilization 0.3 --port PORT"),
]
NEVER_CAPPED = (16, 17, 18)
WORKER = """\
import subprocess, sys
subprocess.run(["vllm", "serve", "--host", "127.0.0.1", "--model", "M", *sys.argv[1:]])
"""


CDI = {"DiscoveredDevices": [{"ID": "nvidia.com/gpu=all"}]}
# A host's GPU, and what `docker info` says there.
HOSTS = {
    "nvidia": (Gpu("L4"), {"Runtimes": {"nvidia": {}}}),
    "jetson": (Gpu("Orin"), {"Runtimes": {"nvidia": {}}}),
    "cdi": (Gpu("L4"), CDI),
    "amd": (Gpu("MI300X", vendor="amd"), {}),
}


def rewritten(text, image=IMAGES["official"], gpu=None):
    card, info = HOSTS.get(gpu, (None, {}))
    options = vendor_of([card]).docker_options([card], info) if gpu else ()
    return rewrite(read_run_line(shlex.split(text)), image, Host("/cache", options), {}, {}).words


def as_in_a_container(text):
    """The command that Docker would run for the rewritten line."""
    image = IMAGES[read_run_line(shlex.split(text)).image]
    line = read_run_line(rewritten(text, image))
    entrypoint = line.values("--entrypoint")[-1:] or image.entrypoint
    return ["env", *line.values("-e"), *entrypoint, *line.args]


@pytest.mark.parametrize(("number", "text"), LINES)
def test_each_line_comes_up_with_its_own_words_intact(sim, single_file, number, text):
    sim.plug([L4.using(0 if number in (16, 17) else 10)] * 2)
    sim.install()
    (sim.folder / "worker.py").write_text(WORKER)
    (sim.folder / "config.yaml").write_text(f"model: M\nport: {sim.port}\n")
    text = re.sub(r"(?<![\w$])PORT", str(sim.port), text).replace("SIM/", f"{sim.folder}/")
    words = as_in_a_container(text) if text.startswith("docker") else shlex.split(text)
    folder = str(Path(single_file).parent)
    words = [word.replace(FOLDER, folder) for word in words]

    run = sim.start(*words, env={"PATH": f"{folder}:{sim.env['PATH']}"}, start_new_session=True)

    ready = run.ready()
    starts = sim.records("starts")
    start = starts[-1]
    assert len(ready["flags"]) == len(starts) - 1 == (number not in NEVER_CAPPED)
    assert start["argv"] == [*starts[0]["argv"], *ready["flags"]]
    if number == 4:
        assert SPECULATION.strip("'") in start["argv"]


def test_every_published_kind_of_line_is_tried():
    assert sorted({number for number, _ in LINES}) == list(range(1, 19))


def test_a_node_of_several_is_explained_but_never_degraded_alone(sim):
    sim.install(model=LLAMA_8B)

    run = sim.serve("--nnodes=2", "--node-rank=1", "--headless")

    assert run.wait() == 75
    assert len(sim.records("starts")) == 1
    assert "on every node: --" in run.events("gave_up")[0]["fix"]


@pytest.mark.parametrize(
    ("options", "gpu", "added"),
    [
        ("", None, ["--shm-size=8g"]),
        ("--shm-size 1g", None, []),
        ("--ipc host", None, []),
        ("--ipc=container:other", None, []),
        ("-v /dev/shm:/dev/shm", None, []),
        ("--mount type=tmpfs,dst=/dev/shm", None, []),
        ("--ipc=host", "nvidia", ["--gpus=all"]),
        ("--ipc=host", "jetson", ["--runtime=nvidia"]),
        ("--ipc=host", "cdi", ["--device=nvidia.com/gpu=all"]),
        ("--ipc=host", "amd", ["--device=/dev/kfd", "--device=/dev/dri"]),
        ("--ipc=host --gpus device=1", "nvidia", []),
        ("--ipc=host --runtime nvidia", "nvidia", []),
        ("--ipc=host --device /dev/kfd", "amd", []),
        ("--ipc=host -itv a:b -p80:80 -e=A --name --rm", None, []),
    ],
)
def test_only_what_the_line_lacks_is_added_and_never_a_privilege(options, gpu, added):
    typed = ("docker", "run", *options.split())

    words = rewritten(f"docker run {options} image M", gpu=gpu)

    assert words[: len(typed)] == typed
    mount, path, *rest = words[len(typed) :]
    assert mount == f"--mount=type=bind,src=/cache,dst={FOLDER},readonly"
    assert path.startswith(f"--env=PATH={FOLDER}:/")
    assert rest == [*added, f"--entrypoint={LAUNCHER}", "image", "vllm", "serve", "M"]


@pytest.mark.parametrize(
    ("text", "image", "end"),
    [
        ("i", Image(("tini", "--"), ("vllm", "serve")), ["i", LAUNCHER, "vllm", "serve"]),
        (
            "i M",
            Image(("tini", "--", "vllm", "serve")),
            ["--entrypoint=tini", "i", "--", LAUNCHER, "vllm", "serve", "M"],
        ),
        ("i M", Image(("/opt/vllm-up/entrypoint",)), ["--shm-size=8g", "i", "M"]),
        ("i ray start --head", Image(), ["--shm-size=8g", "i", "ray", "start", "--head"]),
        ("--entrypoint= i vllm serve", IMAGES["official"], ["i", LAUNCHER, "vllm", "serve"]),
    ],
)
def test_the_images_own_entrypoint_keeps_working(text, image, end):
    assert list(rewritten(f"sudo -E docker container run {text}", image)[-len(end) :]) == end


def test_other_docker_commands_are_not_ours_and_a_cut_line_is_named():
    assert read_run_line(["docker", "exec", "-it", "run", "bash"]) is None
    assert read_run_line(["sudo", "ls"]) is None
    with pytest.raises(UsageError, match="names no image"):
        read_run_line(["docker", "run", "--rm", "-v", "a:b", " "])


def test_the_single_file_is_small_and_needs_no_package(sim, single_file):
    sim.plug([L4, L4])
    sim.install("0.35.0", has_cumem_host=True)
    sim.limit_shm("64m")
    (sim.folder / "config.yaml").write_text("tensor-parallel-size: 2\n")

    run = sim.start(sys.executable, "-S", single_file, *sim.line("--config", "config.yaml"))

    assert Path(single_file).stat().st_size < 3_500_000
    assert run.ready()["attempt"] == 1
    assert run.events("measured")[0]["memory"][0]["total_bytes"] > 20 * GIB
    assert run.events("measured")[0]["shm_free_bytes"] == 64 * MIB
    assert single_file in sim.records("starts")[0]["env"]["PYTHONPATH"]


def test_the_shim_leaves_vllms_other_commands_alone(sim, single_file):
    sim.script("vllm", "import sys; print(sys.argv[1:]); sys.exit(5)")
    path = f"{Path(single_file).parent}:{sim.env['PATH']}"

    run = sim.start("sh", "-c", "vllm bench serve --up-fresh", env={"PATH": path})

    assert (run.wait(), run.output) == (5, "['bench', 'serve', '--up-fresh']\n")

"""`vllm-up docker exec`, `jetson-containers run` and `status --all`, on a real engine."""

import json
import shlex

import pytest

from rigs.docker import BARE, BASE, PREFIX, STOCK, run_options, sim_settings
from rigs.hardware import LLAMA_8B
from rigs.models import printed_json, write_model
from rigs.process import free_port, wait_for
from vllm_up import __version__
from vllm_up._containers.rewrite import FOLDER, LAUNCHER

pytestmark = [pytest.mark.docker, pytest.mark.install, pytest.mark.xdist_group("docker")]

# The real one adds devices and mounts of a Jetson's too.
JETSON_CONTAINERS = """\
[ "$1" = run ] || exit 9
shift
exec docker run --rm --network host --shm-size=8g --volume "$SIM_DIR/data:/data" "$@"
"""
# It knows one option, and says what it would do with a line.
OLD_LAUNCHER = """\
#!/bin/sh
case "$1" in
    --help) printf 'Options:\\n  --up-attempts N  Start vLLM at most N times.\\n';;
    --version) echo vllm-up VERSION;;
    *) [ "$VLLMUP_DISABLE" = 1 ] && echo plain || echo mended;;
esac
""".replace("VERSION", __version__)


@pytest.fixture
def launch(sim, host):
    sim.script("podman", "exit 125", "/bin/sh")
    return lambda *words: sim.launch(*words, env=host)


@pytest.fixture
def idle(docker, sim, simulated_images):
    def start(*options, image=BARE):
        words = ("run", "--detach", *run_options(*sim_settings(sim)), *options, image)
        return docker(*words, "sleep", "300")

    return start


def listed(launch, *options, code=0):
    run = launch("status", "--all", "--json", *options)
    assert run.wait() == code, run.output
    return json.loads(run.stdout)


@pytest.mark.parametrize(
    "command",
    ["LINE", "sh -c 'cd / && LINE'", f"bash -lc '{LAUNCHER} LINE'"],
    ids=["plain", "shell", "login"],
)
def test_a_server_that_exec_starts_is_rescued_and_listed(sim, launch, idle, command):
    sim.install(model=LLAMA_8B)
    container = idle(f"--name={PREFIX}-{sim.port}")
    words = shlex.split(command.replace("LINE", " ".join(sim.line())))

    run = launch("--up-attempts=3", "docker", "exec", "-i", container, *words)

    assert run.ready(60)["attempt"] == 2
    assert "of 3" in run.events("attempt")[0]["message"]
    (server,) = listed(launch, f"--port={sim.port}")
    assert (server["container"], server["state"]) == (f"{PREFIX}-{sim.port}", "ready")


def test_exec_keeps_the_user_the_exit_code_and_a_launcher_that_is_there(docker, launch, idle):
    container = idle()
    show = ("sh", "-c", f"id -u; stat -c %i.%z {LAUNCHER}; exit 7")

    runs = []
    for _ in range(2):
        runs.append(launch("docker", "exec", "-u", "4321", container, *show))
        assert runs[-1].wait(60) == 7

    assert runs[0].stdout.startswith("4321\n")
    assert runs[0].stdout == runs[1].stdout
    assert ["copied" in run.stderr for run in runs] == [True, False]
    assert docker("exec", container, "stat", "-c", "%u %a", LAUNCHER) == "0 755"


@pytest.mark.parametrize(
    ("option", "why"),
    [
        ("--read-only", "could not be copied"),
        ("--volume=OPT:/opt", "a mount of its own"),
        ("--env=PYTHONHOME=/nowhere", "trial run"),
    ],
)
def test_a_container_that_cannot_take_the_launcher_runs_the_line(sim, launch, idle, option, why):
    (folder := sim.folder / "opt").mkdir()
    container = idle(option.replace("OPT", str(folder)), image=BASE)

    run = launch("docker", "exec", container, "echo", "vllm", "serve", "--up-keep=context")

    assert (run.wait(60), run.stdout) == (0, "vllm serve\n")
    (warning,) = run.events()
    assert why in warning["message"]
    assert not list(folder.iterdir())


def test_the_host_names_a_server_in_a_container(docker, sim, launch):
    sim.install("0.35.0", model=LLAMA_8B)
    options = run_options(*sim_settings(sim))
    launch("docker", "run", f"--name={PREFIX}-{sim.port}", *options, BARE, *sim.line()).ready(60)

    second = sim.launch("org/second", "--port", str(free_port()))

    assert second.wait() == 75
    pid = docker.inspect(f"{PREFIX}-{sim.port}")["State"]["Pid"]
    assert f"org/model on 0.0.0.0:{sim.port} (pid {pid}" in second.events("gave_up")[0]["fix"]


def test_a_line_of_jetson_containers_is_rescued(sim, launch):
    sim.install(model=LLAMA_8B)
    sim.script("jetson-containers", JETSON_CONTAINERS, "/bin/sh")
    options = run_options(*sim_settings(sim))[1:]

    run = launch("jetson-containers", "run", *options, BARE, *sim.line(), "--up-attempts=3")

    assert run.ready(60)["attempt"] == 2
    assert "of 3" in run.events("attempt")[0]["message"]
    assert "--shm-size" not in [each["setting"] for each in run.events("change")]


def test_status_lists_the_servers_of_the_host_and_of_its_containers(docker, sim, launch, idle):
    sim.install()
    here, port, name = sim.serve("--up-memory=8G"), free_port(), f"{PREFIX}-{sim.port}"
    here.ready()
    options = ("--detach", f"--name={name}", *run_options(*sim_settings(sim)))
    line = ("org/inside", "--port", str(port), "--up-memory=8G")
    assert launch("docker", "run", *options, STOCK, *line).wait(60) == 0
    wait_for(lambda: docker.events(name, "ready"), 60, every_s=0.3)
    idle()

    servers = listed(launch, "--check")

    assert [(each["model"], each["container"], each["address"]) for each in servers] == [
        ("org/model", None, f"0.0.0.0:{sim.port}"),
        ("org/inside", name, f"0.0.0.0:{port}"),
    ]
    text = launch("status", "--all")
    assert (text.wait(), text.stderr) == (0, "")
    row = text.stdout.splitlines()[2].split()
    assert (row[:2], row[-3:]) == (["org/inside", "ready"], ["container", name, __version__])


@pytest.mark.parametrize("disable", ["0", "1"])
def test_status_lists_a_server_that_has_outlived_its_exec(docker, sim, launch, idle, disable):
    sim.install()
    container = idle(f"--env=VLLMUP_DISABLE={disable}", f"--env=VLLMUP_STATUS_PORT={free_port()}")
    text = f"nohup {' '.join(sim.line())} > /dev/null 2>&1 &"

    assert launch("docker", "exec", container, "sh", "-c", text).wait(60) == 0

    wait_for(lambda: launch("status", "--all", "--check").wait() == 0, 60, every_s=0.5)
    (server,) = listed(launch)
    assert (server["model"], server["address"]) == ("org/model", f"0.0.0.0:{sim.port}")


@pytest.mark.parametrize(
    ("lead", "own", "said", "lost"),
    [
        ("--up-observe", "A=1", "plain", "--up-observe"),
        ("--up-attempts=2", "VLLMUP_OBSERVE=1", "plain", "--up-observe"),
        ("--up-requests=4", "A=1", "mended", "--up-requests"),
        ("--up-attempts=2", "A=1", "mended", None),
    ],
)
def test_an_older_launcher_drops_no_option_silently_and_mends_no_observed_line(
    sim, launch, idle, lead, own, said, lost
):
    (folder := sim.folder / "old").mkdir()
    (folder / "vllm-up").write_text(OLD_LAUNCHER)
    (folder / "vllm-up").chmod(0o755)
    container = idle(f"--volume={folder}:{FOLDER}:ro", f"--env={own}", "--env=VLLMUP_LOG_FORMAT=")

    run = launch(lead, "docker", "exec", container, *sim.line())

    assert (run.wait(60), run.stdout) == (0, f"{said}\n")
    warnings = [each["message"] for each in run.events("warning")]
    assert [lost in each for each in warnings] == ([True] if lost else [])


def test_this_launcher_takes_every_option_by_exec(launch, idle):
    options = ("--up-observe", "--up-requests=4", "--up-stall-timeout=off")

    run = launch(*options, "docker", "exec", idle(), "printenv", "VLLMUP_OBSERVE")

    assert (run.wait(60), run.stdout, run.events("warning")) == (0, "1\n", [])


def test_a_containers_own_variable_beats_the_shells_but_not_an_option(launch, idle):
    container = idle("--env=VLLMUP_ATTEMPTS=2", "--env=VLLMUP_RESTARTS=2")
    shell = ("VLLMUP_ATTEMPTS=5", "VLLMUP_REQUESTS=5")
    show = ("printenv", "VLLMUP_ATTEMPTS", "VLLMUP_RESTARTS", "VLLMUP_REQUESTS")

    run = launch("--up-restarts=3", *shell, "docker", "exec", container, *show)

    assert (run.wait(60), run.stdout.split()) == (0, ["2", "3", "5"])


def test_a_disabled_launcher_is_copied_in_only_where_a_shell_may_need_it(docker, launch, idle):
    container = idle()
    lead = ("VLLMUP_DISABLE=1", "docker", "exec", container)

    launch(*lead, "vllm", "serve", "--help").wait(60)
    assert docker("exec", container, "ls", "/opt") == ""

    run = launch(*lead, "sh", "-c", "printenv VLLMUP_DISABLE; ls /opt")
    assert (run.wait(60), run.stdout.split()) == (0, ["1", "vllm-up"])
    assert run.events("warning") == []


def test_a_line_is_planned_inside_a_running_container(sim, launch, idle):
    sim.install("0.29.0")
    line = ("vllm-up", "plan", "--json", "vllm", "serve", write_model(sim.folder / "llama"))

    planned = printed_json(launch("docker", "exec", idle(), *line))

    assert (planned["vllm_version"], planned["forecast"]["fits"]) == ("0.29.0", False)

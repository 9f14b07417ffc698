"""A line that cannot take the launcher runs as it was typed, and one that can gets it."""

import json
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from rigs.docker import BASE, PREFIX, STOCK
from rigs.process import wait_for
from rigs.runtimes import apptainer, podman_env, registry
from vllm_up._containers.rewrite import FOLDER

pytestmark = [pytest.mark.docker, pytest.mark.install, pytest.mark.xdist_group("docker")]

NOWHERE = dict.fromkeys(("XDG_DATA_HOME", "XDG_CACHE_HOME"), "/proc/nowhere")
# Prints whether the launcher is mounted, and its own arguments.
SHOW = ("sh", "-c", f'test -e {FOLDER}/vllm-up && echo with "$@" || echo without "$@"', "sh")


def ended(run, code=0):
    assert run.wait(90) == code, run.output
    assert "Traceback" not in run.output
    assert not run.events("error")
    return run


def why_unchanged(run):
    (warning,) = run.events()
    assert "runs unchanged" in warning["message"]
    return warning["message"]


@pytest.fixture
def run(sim, host):
    def run(options, image=BASE, lead="docker", env=None, code=0):
        line = (*lead.split(), "run", "--rm", "--network=none", *shlex.split(options), image, *SHOW)
        return ended(
            sim.launch(*line, "--up-keep", "context", "--up-to", env=host | (env or {})), code
        )

    return run


@pytest.mark.parametrize(
    ("options", "lead"),
    [
        ("--pull never -iu7 -e NOT_SET --env-file /dev/null", "docker --log-level error"),
        ("--up-fresh --name vllm-up --read-only", "env A=1 docker -D container"),
    ],
)
def test_the_launcher_goes_in_and_takes_only_its_own_options(run, options, lead):
    done = run(options, lead=lead)

    assert (done.stdout, done.events("warning")) == ("with --up-to\n", [])


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ({"options": "", "env": NOWHERE}, "cannot be written"),
        ({"options": "--tmpfs /opt"}, "a mount of its own covers"),
        ({"options": "-e PYTHONHOME=/nowhere"}, "no Python 3.10"),
        ({"options": "-e PATH", "lead": "env docker"}, "PATH without a value"),
        ({"options": "", "lead": "nice docker"}, "nice stands before docker"),
    ],
    ids=["cache", "mount", "python", "path", "wrapper"],
)
def test_otherwise_the_line_runs_without_it_and_without_its_options(run, how, why):
    done = run(**how)

    assert done.stdout == "without --up-to\n"
    assert why in why_unchanged(done)
    assert "--up-keep" in why_unchanged(done)


def test_an_image_without_python(docker, run):
    done = run("", docker.derive(f"{PREFIX}/no-python", BASE, "RUN rm /usr/bin/python3*"))

    assert done.stdout == "without --up-to\n"
    assert "has no Python 3.10" in why_unchanged(done)


def test_an_entrypoint_script_that_passes_the_shim(docker, run):
    script = '#!/bin/sh\n[ $# = 0 ] || exec "$@"\nexec /usr/local/bin/vllm serve org/model\n'
    lines = ("COPY start.sh /", 'ENTRYPOINT ["/start.sh"]')

    done = run("", docker.derive(f"{PREFIX}/script", BASE, *lines, files={"start.sh": script}))

    assert "started by its path" in why_unchanged(done)


def test_variables_from_a_pipe_reach_the_container(sim, host):
    line = f"docker run --rm --network=none --env-file <(echo A=piped) {BASE} printenv A"

    done = ended(sim.start("bash", "-c", f"{sim.launcher} {line}", env=host))

    assert done.stdout == "piped\n"
    assert "cannot be read first" in why_unchanged(done)


def test_dockers_own_troubles_end_with_dockers_own_words_and_code(sim, run):
    no_daemon = {"DOCKER_HOST": f"unix://{sim.folder}/none.sock"}

    assert "does not answer" in why_unchanged(run("", env=no_daemon, code=125))
    assert "could not be pulled" in why_unchanged(run("", f"127.0.0.1:{sim.port}/vllm", code=125))
    assert "does not pull it" in why_unchanged(run("--pull=never", f"{PREFIX}/absent", code=125))
    assert "unknown flag" in run("--no-such-option=1", code=125).stderr


def test_a_fault_of_ours_costs_only_the_launcher(sim, host):
    broken = (
        "import vllm_up._commands.container as c, vllm_up.__main__ as m\n"
        "c.rewrite = lambda *_: {}['hush']\nm.entrypoint()"
    )
    line = ("docker", "run", "--rm", "--network=none", BASE, *SHOW, "--up-fresh")

    done = ended(sim.start(sys.executable, "-c", broken, *line, env=host))

    assert done.stdout == "without\n"
    assert "KeyError" in why_unchanged(done)
    assert "hush" not in done.output


@pytest.fixture(scope="module")
def podman(daemon):
    with tempfile.TemporaryDirectory(prefix="vllm-up-", dir="/tmp") as name:
        yield podman_env(daemon, BASE, Path(name))


def test_podman_pulls_with_the_lines_own_login_and_tls_setting(docker, sim, run, podman):
    with registry(docker, BASE, sim.folder, sim.port) as (image, login):
        (sim.folder / "auth.json").write_text(json.dumps(login))

        done = run("--tls-verify=false --authfile auth.json", image, "podman", podman)

    assert (done.stdout, done.events("warning")) == ("with --up-to\n", [])


def test_podman_with_the_hosts_variables_runs_unchanged(run, podman):
    done = run("--env-host", lead="podman", env=podman)

    assert done.stdout == "without --up-to\n"
    assert "--env-host" in why_unchanged(done)


@pytest.fixture(scope="module")
def sandbox(daemon, simulated_images, single_file):
    """The words that start the launcher as a user who may use Apptainer, and an image."""
    with tempfile.TemporaryDirectory(prefix="vllm-up-", dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        shutil.copy(single_file, folder)
        as_user, image = apptainer(daemon, STOCK, folder)
        yield (*as_user, "env", "-C", name), str(image)


@pytest.fixture
def in_apptainer(sim, sandbox):
    as_user, image = sandbox

    def start(line, *command):
        words = line.replace("IMAGE", image).split()
        return sim.start(*as_user, *words, *command, env={"TMPDIR": "/tmp"})

    return start


@pytest.mark.parametrize("options", ["", "-e --pwd /tmp", "-eB /var/tmp:/mnt --writable=false"])
def test_apptainer_gets_the_launcher(in_apptainer, options):
    done = ended(in_apptainer(f"vllm-up apptainer -q exec {options} IMAGE", *SHOW, "-w"))

    assert (done.stdout, done.events("warning")) == ("with -w\n", [])


@pytest.mark.parametrize(
    ("options", "why"),
    [("-ew", "writable"), ("--writable", "writable"), ("--env PYTHONHOME=/nowhere", "trial run")],
)
def test_apptainer_runs_unchanged(in_apptainer, options, why):
    done = ended(
        in_apptainer(f"vllm-up apptainer exec --no-home {options} IMAGE", *SHOW, "--up-fresh")
    )

    assert done.stdout == "without\n"
    assert why in why_unchanged(done)


def test_apptainers_runscript_meets_the_shim(in_apptainer):
    done = in_apptainer("vllm-up apptainer run IMAGE org/model")

    assert wait_for(lambda: done.events("attempt") or done.events("error"), 60)
    assert not [each for each in done.events("warning") if "unchanged" in each["message"]]


def test_a_running_instance_is_joined_unchanged(in_apptainer):
    ended(in_apptainer("apptainer instance start IMAGE one"))
    try:
        done = ended(in_apptainer("vllm-up apptainer exec instance://one", *SHOW, "--up-fresh"))
    finally:
        ended(in_apptainer("apptainer instance stop --force one"))

    assert done.stdout == "without\n"
    assert "instance" in why_unchanged(done)

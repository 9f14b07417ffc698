"""Where the launcher that a container mounts is kept, so that the container can restart."""

import os
import pwd
import re
import shutil
from pathlib import Path

import pytest

from rigs.docker import BASE
from vllm_up._containers.rewrite import FOLDER
from vllm_up._request.folders import user_data

# Prints the line that it is given to run. It cannot mount a folder with $UNSEEN in its name.
CLIENT = """\
import json, os, sys
line = " ".join(sys.argv)
if "info" in sys.argv:
    print(json.dumps({"ServerVersion": "1"}))
elif "inspect" in sys.argv:
    print(json.dumps([{"Config": {"Entrypoint": ["vllm", "serve"]}}]))
elif "run" in sys.argv and os.environ.get("UNSEEN", "\\0") in line:
    sys.exit("docker: bind source path does not exist")
elif "run" in sys.argv:
    print(line)
"""


@pytest.fixture
def launch(sim):
    sim.script("docker", CLIENT)
    sim.env |= {"DOCKER_HOST": f"unix://{sim.folder}/none.sock", "HOME": str(sim.folder / "home")}

    def launch(*first, restart="always", **env):
        run = sim.launch(*first, "docker", "run", f"--restart={restart}", "img", "M", env=env)
        assert run.wait() == 0, run.output
        folder = Path(re.search(r"(?:src|source)=([^,]+)", run.stdout)[1])
        assert (folder / "vllm-up").is_file()
        warnings = " ".join(event["message"] for event in run.events("warning"))
        return str(folder.parent.relative_to(sim.folder)), "cannot restart" in warnings

    return launch


@pytest.mark.parametrize("first", [(), ("--up-print",)])
def test_it_lies_with_the_users_data_and_an_old_one_stays(sim, launch, first):
    old = sim.folder / "home/.cache/vllm-up/0123456789abcdef"
    old.mkdir(parents=True)

    assert launch(*first) == ("home/.local/share/vllm-up", False)
    assert list(old.parent.iterdir()) == [old]


@pytest.mark.parametrize(
    "env", [{"XDG_DATA_HOME": "/proc/nowhere"}, {"HOME": "/proc/nowhere"}, {"UNSEEN": "/.local/"}]
)
def test_the_cache_serves_where_that_cannot_be_written_or_mounted(sim, launch, env):
    env = {**env, "XDG_CACHE_HOME": str(sim.folder / "scratch")}

    assert launch(**env) == ("scratch/vllm-up", True)
    assert launch(restart="no", **env) == ("scratch/vllm-up", False)


def test_a_moved_cache_is_passed_over_only_after_a_trial(sim, launch):
    env = {"XDG_CACHE_HOME": str(sim.folder / "scratch")}

    assert launch(**env) == ("home/.local/share/vllm-up", False)
    assert launch("--up-print", **env) == ("scratch/vllm-up", True)


@pytest.mark.parametrize(
    ("given", "folder"),
    [
        ("~/data", "data"),
        ("", ".local/share"),
        ("relative", ".local/share"),
        ("~/snap/code/212/.local/share", ".local/share"),
    ],
)
def test_xdg_data_home_counts_if_it_names_a_lasting_place(tmp_path, given, folder):
    assert user_data({"HOME": str(tmp_path), "XDG_DATA_HOME": given}) == tmp_path / folder


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_makes_nothing_in_another_users_home(tmp_path):
    os.chown(tmp_path, 1000, 1000)

    assert user_data({"HOME": str(tmp_path)}) == Path(pwd.getpwuid(0).pw_dir, ".local/share")


@pytest.mark.docker
@pytest.mark.install
@pytest.mark.xdist_group("docker")
def test_a_container_starts_again_after_the_cache_is_cleared(docker, sim, host):
    cache = sim.folder / "cache"
    line = ("docker", "create", "--network=none", BASE, f"{FOLDER}/vllm-up", "--version")
    run = sim.launch(*line, env=host | {"XDG_CACHE_HOME": str(cache)})
    assert run.wait(90) == 0, run.output
    container = run.stdout.strip()

    shutil.rmtree(cache, ignore_errors=True)

    try:
        assert "vllm-up" in docker("start", "--attach", container)
    finally:
        docker("rm", "--force", container)

"""Real Podman and Apptainer, with images from the Docker engine and stores of their own."""

import os
import shutil
import subprocess

from rigs.cluster import TOOLS, tool
from rigs.process import unavailable

NOBODY = 65534


def podman_env(docker, image, folder):
    """The variables under which `podman` has `image`."""
    if not shutil.which("podman"):
        unavailable("Podman is not installed; scripts/setup dev installs it")
    store = f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/images"\nrunroot = "{folder}/run"\n'
    (folder / "storage.conf").write_text(store)
    (folder / "containers.conf").write_text(
        '[containers]\ndefault_ulimits = []\n[engine]\nruntime = "runc"\n'
        f'cgroup_manager = "cgroupfs"\nevents_logger = "file"\ntmp_dir = "{folder}/tmp"\n'
    )
    env = {
        "CONTAINERS_CONF": str(folder / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
        "XDG_CACHE_HOME": str(folder / "cache"),
        "PATH": os.environ["PATH"],
    }
    docker("save", "-o", folder / "image.tar", image)
    subprocess.run(["podman", "load", "-qi", folder / "image.tar"], env=env, check=True)
    return env


def apptainer(docker, image, folder):
    """The words that run a command as a user who may use Apptainer, and the image as a folder."""
    program, sandbox = tool("apptainer"), folder / "image"
    docker("save", "-o", folder / "image.tar", image)
    as_user = ["env", f"HOME={folder}", f"PATH={folder}:{TOOLS}/bin:{os.defpath}"]
    # As root it wants a capability that a container which runs these tests may lack.
    if os.geteuid() == 0:
        as_user[:0] = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        for path in (folder, folder / "image.tar"):
            os.chown(path, NOBODY, NOBODY)
    build = [
        program,
        "--quiet",
        "build",
        "--sandbox",
        sandbox,
        f"docker-archive:{folder}/image.tar",
    ]
    subprocess.run([*as_user, *build], cwd=folder, check=True)
    return as_user, sandbox

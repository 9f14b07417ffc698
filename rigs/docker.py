"""A real Docker engine, and images for it that need no registry."""

import contextlib
import json
import os
import shutil
import ssl
import subprocess
import tempfile
import uuid
from pathlib import Path

from rigs.installs import ROOT
from rigs.process import Running, unavailable, wait_for
from rigs.simulation import SERVE, SIM
from scripts.local_server import read_events

BASE_TAR = ROOT / ".cache/base.tar"
TOOLS = ROOT / ".cache/tools/bin"
# What is ours on an engine that others use too.
PREFIX = "vllm-up-test"
LABEL = f"{PREFIX}={uuid.uuid4().hex}"
BASE, STOCK, BARE = (f"{PREFIX}/{name}" for name in ("base", "stock", "bare"))


def make_base_tar():
    if BASE_TAR.exists():
        return
    if not shutil.which("mmdebstrap"):
        unavailable("mmdebstrap is not installed; scripts/setup dev installs it")
    BASE_TAR.parent.mkdir(exist_ok=True)
    scratch = BASE_TAR.with_name(f"{os.getpid()}.tar")
    packages = "--include=python3,python3-venv,python3-yaml,ca-certificates,libstdc++6"
    command = ["mmdebstrap", "--quiet", "--variant=essential", packages, "bookworm", scratch]
    subprocess.run(command, check=True)
    scratch.replace(BASE_TAR)


class Docker:
    def __init__(self, folder):
        self.folder = folder
        self.env = {**os.environ, "DOCKER_CONFIG": str(folder / "config")}
        self._daemon, self._root, self._images = None, None, set()
        (folder / "config").mkdir()
        plugins = [str(TOOLS), str(Path("~/.docker/cli-plugins").expanduser())]
        (folder / "config/config.json").write_text(json.dumps({"cliPluginsExtraDirs": plugins}))

    def open(self):
        if not shutil.which("docker"):
            unavailable("Docker is not installed; scripts/setup dev installs it")
        if self.attempt("info").returncode:
            self._start_daemon()
        make_base_tar()
        self("import", BASE_TAR, f"{PREFIX}/debian")
        self._images.add(f"{PREFIX}/debian")
        # pip inside a build has to trust what this machine trusts.
        bundle = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
        index = os.environ.get("PIP_INDEX_URL")
        self.derive(
            BASE,
            f"{PREFIX}/debian",
            "COPY ca.crt /etc/ca.crt",
            "ENV PIP_CERT=/etc/ca.crt PIP_DISABLE_PIP_VERSION_CHECK=1",
            *[f"ENV PIP_INDEX_URL={index}"] * bool(index),
            f"LABEL {LABEL}",
            files={"ca.crt": Path(bundle).read_text()},
        )

    def close(self):
        if self._daemon is None:
            if self._images:
                self.attempt("rmi", "--force", *self._images)
            return
        self._daemon.end()
        # The engine leaves the host's network namespace mounted there.
        subprocess.run(["umount", self._root / "exec/netns/default"], capture_output=True)
        shutil.rmtree(self._root, ignore_errors=True)

    def attempt(self, *words, **how):
        command = ["docker", *map(str, words)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, **how)

    def __call__(self, *words, **how):
        done = self.attempt(*words, **how)
        assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
        return done.stdout.strip()

    def derive(self, name, base, *lines, files=()):
        context = Path(tempfile.mkdtemp(dir=self.folder))
        (context / "Dockerfile").write_text("\n".join([f"FROM {base}", *lines]))
        for path, content in dict(files).items():
            if isinstance(content, Path):
                shutil.copytree(content, context / path)
            else:
                (context / path).write_text(content)
                (context / path).chmod(0o755)
        return self._build(name, context)

    def build_product(self, name, base):
        return self._build(name, ROOT, f"--build-arg=BASE_IMAGE={base}")

    def add_simulated_vllm(self):
        """Images without the launcher: one like vLLM's own, and one like NVIDIA's."""
        self.derive(
            BARE,
            BASE,
            "COPY sim /usr/lib/python3/dist-packages/vllm",
            "COPY vllm /usr/local/bin/vllm",
            "RUN ln -s python3 /usr/bin/python",
            'CMD ["bash"]',
            files={"sim": SIM / "vllm", "vllm": f"#!/usr/bin/python3\n{SERVE}"},
        )
        self.derive(STOCK, BARE, 'ENTRYPOINT ["vllm", "serve"]')

    def inspect(self, name):
        return json.loads(self("inspect", name))[0]

    def events(self, container, name):
        return read_events(self.attempt("logs", container).stderr, name)

    def wait_until_healthy(self, container, timeout_s=60):
        def settled():
            state = self.inspect(container)["State"]
            if not state["Running"]:
                logs = self.attempt("logs", container)
                raise AssertionError(f"{state}\n{logs.stdout[-6000:]}\n{logs.stderr[-6000:]}")
            return state["Health"]["Status"] == "healthy"

        wait_for(settled, timeout_s, every_s=0.5)

    def remove_containers(self):
        if found := self("ps", "--all", "--quiet", f"--filter=label={LABEL}").split():
            self.attempt("rm", "--force", "--volumes", *found)

    @contextlib.contextmanager
    def compose(self, file, override, folder, settings):
        """A compose file of the project's, on the host's network: there may be no bridge."""
        if self.attempt("compose", "version").returncode:
            unavailable("Docker Compose v2 is not installed")
        (folder / "override.yaml").write_text(
            json.dumps(override)
            .replace('"ports": null', '"ports": !reset []')
            .replace('"deploy": null', '"deploy": !reset null')
        )
        (folder / "env").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
        files = ("-f", ROOT / file, "-f", folder / "override.yaml", "--env-file", folder / "env")
        words = ("compose", "-p", f"{PREFIX}-{uuid.uuid4().hex[:8]}", *files)
        try:
            yield lambda *more: self(*words, *more)
        finally:
            print(self.attempt(*words, "logs", "--tail=40").stdout)
            self.attempt(*words, "down", "--volumes", "--rmi=local")

    def _build(self, name, context, *options):
        self("build", "--network=host", "--tag", name, *options, context)
        self._images.add(name)
        return name

    def _start_daemon(self):
        if not shutil.which("dockerd") or os.geteuid():
            unavailable("no Docker engine answers, and only root can start one")
        # A socket's path is limited to about 100 bytes.
        root = self._root = Path(tempfile.mkdtemp(prefix="docker-", dir="/tmp"))
        self.env["DOCKER_HOST"] = f"unix://{root}/d.sock"
        places = [
            f"--{name}={root}/{name.partition('-')[0]}" for name in ("data-root", "exec-root")
        ]
        network = ("--iptables=false", "--ip-forward=false", "--ip-masq=false", "--bridge=none")
        command = ["dockerd", "--host", self.env["DOCKER_HOST"], f"--pidfile={root}/pid"]
        self._daemon = Running([*command, *places, *network], self.env, self.folder / "dockerd")
        self._daemon.wait_until(lambda: not self.attempt("info").returncode, 120, every_s=0.3)
        if self._daemon.has_ended():
            unavailable(f"the Docker engine cannot start here: {self._daemon.stderr[-500:]}")


def sim_settings(sim):
    """The variables and volumes that show a container the simulated machine."""
    kept = ("HF_HOME", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONUNBUFFERED", "SIM_DIR")
    env = {name: sim.env[name] for name in (*kept, "VLLMUP_LOG_FORMAT")}
    return env, [f"{folder}:{folder}" for folder in (sim.folder, sim.libraries)]


def run_options(env, volumes):
    variables = (f"--env={name}={value}" for name, value in env.items())
    return ("--network=host", *variables, *(f"--volume={volume}" for volume in volumes))


if __name__ == "__main__":
    make_base_tar()

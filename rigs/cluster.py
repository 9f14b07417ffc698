"""A real Kubernetes of one node, in namespaces of its own whose only network is loopback."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from rigs.docker import BASE, PREFIX
from rigs.installs import ROOT
from rigs.process import Running, children_of, unavailable, wait_for
from scripts.local_server import read_events

TOOLS = ROOT / ".cache/cluster"
MANIFESTS = ROOT / "docker/kubernetes"
# The kubelet refuses a node's address in 127.0.0.0/8.
ADDRESS = "10.99.0.1"
PAUSE = f"{PREFIX}/pause:latest"
# The kubelet would set these for the whole machine, so it is shown copies that suit it.
SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}


def tool(name):
    if not (TOOLS / "bin" / name).exists():
        unavailable(f"{name} is not installed; scripts/setup dev installs it by micromamba")
    return TOOLS / "bin" / name


class Cluster:
    def __init__(self):
        if os.geteuid():
            unavailable("only root can run a kubelet")
        tool("kubelet")
        # A socket's path is limited to about 100 bytes.
        self.folder = Path(tempfile.mkdtemp(prefix="k8s-", dir="/tmp"))
        private = ("unshare", "-m", "-n", "-p", "-f", "--mount-proc", "--kill-child")
        env = {"PATH": f"{TOOLS}/bin:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
        command = [*private, sys.executable, "-m", "rigs.cluster"]
        self._running = Running(command, env, self.folder / "cluster")

    def open(self, docker, images):
        docker.derive(PAUSE, BASE, 'ENTRYPOINT ["sleep", "infinity"]')
        docker("save", "-o", self.folder / "images.tar", PAUSE, *images)
        (self._init,) = wait_for(lambda: children_of(self._running.pid))
        wait_for(lambda: "Ready" in self.attempt("get", "nodes").stdout.split(), 180, every_s=1)
        ctr = ("ctr", "-a", self.folder / "containerd.sock", "-n", "k8s.io")
        self.inside(*ctr, "images", "import", self.folder / "images.tar").check_returncode()
        gpus = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "4"}}})
        self("patch", "node", "localhost", "--subresource=status", "-p", gpus)

    def close(self):
        self._running.process.kill()
        self._running.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def inside(self, *command, **how):
        enter = ("nsenter", "-t", str(self._init), "-m", "-n", "-p")
        return subprocess.run([*enter, *command], capture_output=True, text=True, **how)

    def attempt(self, *words, **how):
        config = (f"--kubeconfig={self.folder}/kubeconfig", f"--cache-dir={self.folder}/cache")
        return self.inside(TOOLS / "bin/kubectl", *config, *words, **how)

    def __call__(self, *words, **how):
        done = self.attempt(*words, **how)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def deploy(self, file, images, env, folders, args=None, **pod):
        """A manifest's Deployment, changed only where this node has no network or volumes."""
        deployment = yaml.safe_load((MANIFESTS / file).read_text())
        spec = deployment["spec"]["template"]["spec"]
        spec |= {"hostNetwork": True, **pod}
        for container in (*spec.get("initContainers", ()), *spec["containers"]):
            container["image"] = images["vllm-up" not in container["image"]]
            container["imagePullPolicy"] = "Never"
        (server,) = spec["containers"]
        server["args"] = args or server["args"]
        server["env"] = [each for each in server["env"] if each["name"] not in env]
        server["env"] += [{"name": name, "value": value} for name, value in env.items()]
        spec["volumes"] = [each for each in spec["volumes"] if each["name"] != "cache"]
        for name, folder in folders.items():
            spec["volumes"].append({"name": name, "hostPath": {"path": str(folder)}})
            server["volumeMounts"] += [{"name": name, "mountPath": str(folder)}] * (name != "cache")
        for name in ("startupProbe", "readinessProbe", "livenessProbe"):
            server[name]["httpGet"]["host"] = "127.0.0.1"
        server["readinessProbe"]["periodSeconds"] = server["startupProbe"]["periodSeconds"] = 1
        self("apply", "-f", "-", input=json.dumps(deployment))

    def server(self):
        """The kubelet's status of the newest pod's container, with the pod's name."""
        pods = json.loads(self("get", "pods", "-o=json", "--sort-by=.metadata.creationTimestamp"))
        for pod in pods["items"][-1:]:
            for status in pod["status"].get("containerStatuses", ()):
                return {**status, "pod": pod["metadata"]["name"]}
        return {}

    def wait_for_server(self, condition, timeout_s=120):
        try:
            return wait_for(lambda: (s := self.server()) and condition(s) and s, timeout_s, 0.5)
        except AssertionError:
            print(self("describe", "pods"), self.attempt("logs", "deploy/llm").stdout[-6000:])
            raise

    def events(self, name):
        return read_events(self("logs", "deploy/llm", "-c", "vllm"), name)

    def remove_server(self):
        self("delete", "deployment", "llm", "--ignore-not-found", "--cascade=foreground")


def _prepare(here):
    def run(line):
        subprocess.run(line.split(), check=True)

    run("ip link set lo up")
    run(f"ip addr add {ADDRESS}/32 dev lo")
    for folder in ("/var/log", "/var/lib/kubelet", "/run/containerd"):
        Path(folder).mkdir(exist_ok=True)
        run(f"mount -t tmpfs tmpfs {folder}")
    run("mount --make-rshared /")
    for name, value in SYSCTLS.items():
        (copy := here / Path(name).name).write_text(f"{value}\n")
        run(f"mount --bind {copy} /proc/sys/{name}")
    run("openssl genrsa -out sa.key 2048")
    (here / "cni").mkdir()
    (here / "cni/lo.conf").write_text('{"cniVersion": "0.3.1", "name": "lo", "type": "loopback"}')


def _configure(here):
    token = secrets.token_hex(16)
    (here / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    cluster = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
    }
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": "127.0.0.1",
        "containerRuntimeEndpoint": f"unix://{here}/containerd.sock",
        "cgroupDriver": "cgroupfs",
        "enforceNodeAllocatable": [],
        **dict.fromkeys(("cgroupsPerQOS", "failSwapOn", "makeIPTablesUtilChains"), False),
        **dict.fromkeys(("healthzPort", "readOnlyPort", "oomScoreAdj"), 0),
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
    }
    (here / "kubeconfig").write_text(yaml.safe_dump(kubeconfig))
    (here / "kubelet.yaml").write_text(yaml.safe_dump(kubelet))
    cri = 'plugins."io.containerd.grpc.v1.cri"'
    (here / "containerd.toml").write_text(
        f'version = 2\nroot = "{here}/images"\nstate = "{here}/state"\n'
        f'[grpc]\naddress = "{here}/containerd.sock"\n'
        f'[{cri}]\nsandbox_image = "{PAUSE}"\nrestrict_oom_score_adj = true\n'
        f'[{cri}.cni]\nbin_dir = "{TOOLS}/lib/cni"\nconf_dir = "{here}/cni"\n'
    )


def _be_cluster(here):
    def start(line):
        with (here / f"{line.split()[0]}.log").open("w") as log:
            subprocess.Popen(line.split(), stdout=log, stderr=log)

    _prepare(here)
    _configure(here)
    start("etcd --data-dir=etcd --unsafe-no-fsync")
    start("containerd -c containerd.toml")
    start(
        "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 "
        f"--advertise-address={ADDRESS} --cert-dir=certs --token-auth-file=tokens.csv "
        "--authorization-mode=RBAC --service-account-key-file=sa.key "
        "--service-account-signing-key-file=sa.key --service-account-issuer=https://local "
        "--service-cluster-ip-range=10.96.0.0/24 --kubelet-preferred-address-types=Hostname"
    )
    ask = ["kubectl", "--kubeconfig=kubeconfig", "--cache-dir=cache", "get", "--raw=/readyz"]
    while subprocess.run(ask, capture_output=True).returncode:
        time.sleep(1)
    alone = "--kubeconfig=kubeconfig --secure-port=0 --leader-elect=false"
    start(f"kube-scheduler {alone}")
    start(
        f"kube-controller-manager {alone} --root-ca-file=certs/apiserver.crt "
        f"--service-account-private-key-file=sa.key --flex-volume-plugin-dir={here}/flex"
    )
    start(
        f"kubelet --config=kubelet.yaml --kubeconfig=kubeconfig --root-dir={here}/kubelet "
        f"--cert-dir={here}/certs --volume-plugin-dir={here}/flex --hostname-override=localhost "
        f"--node-ip={ADDRESS}"
    )
    # As PID 1 it inherits every orphan.
    while True:
        os.wait()


if __name__ == "__main__":
    _be_cluster(Path.cwd())

"""Real Podman and Apptainer, with images from the Docker engine and stores of their own."""

import base64
import contextlib
import hashlib
import http.server
import json
import os
import shutil
import subprocess
import tarfile
import threading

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
        "XDG_DATA_HOME": str(folder / "data"),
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


@contextlib.contextmanager
def registry(docker, image, folder, port):
    """Serves `image` on loopback, without TLS and behind a login. Gives its name and that login."""
    docker("save", "-o", folder / "served.tar", image)
    with tarfile.open(folder / "served.tar") as saved:
        (listed,) = json.load(saved.extractfile("manifest.json"))
        parts = [saved.extractfile(name).read() for name in (listed["Config"], *listed["Layers"])]
    blobs = {f"sha256:{hashlib.sha256(part).hexdigest()}": part for part in parts}
    config, *layers = ({"digest": name, "size": len(part)} for name, part in blobs.items())
    kind = "application/vnd.oci.image"
    manifest = {
        "schemaVersion": 2,
        "config": {**config, "mediaType": f"{kind}.config.v1+json"},
        "layers": [{**layer, "mediaType": f"{kind}.layer.v1.tar"} for layer in layers],
    }
    blobs["latest"] = json.dumps(manifest).encode()
    login = base64.b64encode(b"me:secret").decode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            is_known = self.headers["Authorization"] == f"Basic {login}"
            body = blobs.get(self.path.rpartition("/")[2], b"") if is_known else b""
            self.send_response(200 if is_known else 401)
            self.send_header("WWW-Authenticate", 'Basic realm="test"')
            self.send_header("Content-Type", f"{kind}.manifest.v1+json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(body)

    address = f"127.0.0.1:{port}"
    with http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"{address}/served", {"auths": {address: {"auth": login}}}
        finally:
            server.shutdown()

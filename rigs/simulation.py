"""A simulated machine with a simulated vLLM installed on it."""

import contextlib
import fcntl
import json
import os
import shutil
import subprocess
import sys
import threading
import uuid
from pathlib import Path

from rigs.hardware import GIB, L4, SMALL
from rigs.process import Running, free_port, read_proc, with_mounts
from rigs.sim.vllm import ledger

SIM = Path(__file__).parent / "sim"
SERVE = """\
import sys
from vllm.arguments import parse
from vllm.server import serve
serve(parse(sys.argv[2:], serve=True))
"""
SPAWNING = """\
import sys
from vllm.entrypoints.cli.main import main
if __name__ == "__main__":
    sys.exit(main())
"""
BEHAVIOUR = {
    # Bytes, or None for all at once.
    "allocates_per_s": None,
    # Names of `sim/vllm/parts.py`.
    "broken": (),
    "build_job_bytes": 0,
    # Or "broken" or "damaged".
    "compiler": "sound",
    "compile_s": 0,
    # These five are for the entry point that spawns: see `sim/vllm/entrypoints/cli/`.
    "child": "sound",
    "imports_leave": (),
    "worker_import": "sound",
    "numactl": None,
    "sets_for_children": {},
    "connect_s": 0,
    "error": None,
    "lacks_flags": (),
    "neighbours_leaving": 0,
    "no_bfloat16": False,
    # Or "no_ipc", "refused", "vague" or "hangs".
    "p2p": "sound",
    "ram": 64 * GIB,
    "under_load": False,
    "warm_up_bytes_per_seq": 0,
    "crash_unless_eager": False,
    "drain_s": 0,
    "falls_back_to_v0": False,
    "graph_estimate": 1,
    # The driver and seccomp let NCCL keep its buffers outside /dev/shm.
    "has_cumem_host": False,
    "health_s": 0,
    # The API server is not told of a length that the engine has fitted, whatever the release.
    "hides_fitted_length": False,
    "ignores_sigterm_while_loading": False,
    # Before vLLM binds its port or looks at a GPU.
    "import_s": 0,
    "late_neighbour": 0,
    "linger_s": 0,
    "load_s": 0,
    "nccl_gpu": 1.45 * GIB,
    # As for an embedding model, or with some KV connectors.
    "no_extensible_cache": False,
    # The indices of the GPUs, if not the first.
    "ray_gives": (),
    "sizing_bytes_per_token": 0,
    "waits_for_requests": False,
    "wind_down_s": 0,
}


def build_driver(folder):
    for name, file, flags in (("nvml", "libnvidia-ml", ()), ("cuda", "libcuda", ("-DCUDA",))):
        (folder / name).mkdir(parents=True)
        output = folder / name / f"{file}.so.1"
        subprocess.run(
            ["cc", "-shared", "-fPIC", *flags, "-o", output, SIM / "driver.c"], check=True
        )
    return folder


def uuid_of(index, prefix="GPU"):
    return f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_OID, str(index))}"


def facts_of_cards(cards):
    memory = [(card.total, card.free) for card in cards]
    small_defaults = "A100" in cards[0].name if cards else True
    return {
        "memory": memory,
        "outside": 0.47 * GIB,
        "page_cache": 0,
        "unified": False,
        "small_defaults": small_defaults,
    }


def facts_of_board(board):
    return {
        "memory": [(int(board.total_gib * GIB), int(board.available_gib * GIB))],
        "outside": board.outside_gib * GIB,
        "page_cache": int(board.page_cache_gib * GIB),
        "small_defaults": True,
        "unified": True,
    }


class Simulation:
    def __init__(self, folder, libraries, launcher):
        self.folder, self.libraries, self.launcher = folder, libraries, launcher
        self.port = free_port()
        self.running = []
        self._mounts, self._may_mount = [], False
        self._ended, self._kernel = threading.Event(), None
        for name in ("bin", "held", "site", "tmp"):
            (folder / name).mkdir()
        (folder / "site/vllm").symlink_to(SIM / "vllm")
        self.env = {
            "PATH": f"{folder}/bin:{Path(sys.executable).parent}:{os.defpath}",
            "PYTHONPATH": str(folder / "site"),
            "PYTHONUNBUFFERED": "1",
            # Nothing listens there.
            "HF_ENDPOINT": "http://127.0.0.1:1",
            "HF_HOME": str(folder / "hf"),
            "HOME": str(folder / "home"),
            "LANG": "C.UTF-8",
            "SIM_DIR": str(folder),
            "TMPDIR": str(folder / "tmp"),
            "VLLM_NO_USAGE_STATS": "1",
            "VLLMUP_LOG_FORMAT": "json",
        }
        self.env |= {k: v for k, v in os.environ.items() if k.startswith("COVERAGE_")}
        self.plug([L4])

    def plug(self, cards, drivers=("nvml", "cuda")):
        rows = [
            f"{uuid_of(index, 'MIG' if card.kind == 'slice' else 'GPU')}|{card.name}|{card.kind}|"
            f"{card.total_mib << 20}|{card.reserved_mib << 20}|{int(card.used_gib * GIB)}|"
            f"{card.capability[0]}|{card.capability[1]}|{card.parent}\n"
            for index, card in enumerate(cards)
        ]
        (self.folder / "gpus").write_text("".join(rows))
        self.env["LD_LIBRARY_PATH"] = ":".join(str(self.libraries / name) for name in drivers)
        self._hardware = facts_of_cards(cards)

    def be(self, board, drivers=("nvml", "cuda"), unowned_gib=0):
        self.plug([board.card], drivers)
        sizes = {
            "total": board.total_gib,
            "available": board.available_gib,
            "page_cache": board.page_cache_gib,
            "unowned": unowned_gib,
        }
        facts = {name: int(gib * GIB) for name, gib in sizes.items()}
        facts["more"] = {"NvMapMemUsed": 0} if "Orin" in board.name else {}
        (self.folder / "board.json").write_text(json.dumps(facts))
        (self.folder / "meminfo").touch()
        ledger.show_meminfo(self.folder)
        self._kernel = threading.Thread(target=self._give_memory_back)
        self._kernel.start()
        self._mounts.append('mount --bind "$SIM_DIR/meminfo" /proc/meminfo')
        self._hardware = facts_of_board(board)

    def _give_memory_back(self):
        while not self._ended.wait(0.05):
            ledger.show_meminfo(self.folder)

    @property
    def least_available(self):
        with (self.folder / "meminfo").open() as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return int((self.folder / "least").read_text())

    def end(self):
        for running in self.running:
            running.end()
        self._ended.set()
        if self._kernel:
            self._kernel.join()

    def reboot(self):
        """For what starts from now on, this is another boot, or another host."""
        (self.folder / "boot").write_text(str(uuid.uuid4()))
        self._mounts.append('mount --bind "$SIM_DIR/boot" /proc/sys/kernel/random/boot_id')

    def is_idle(self):
        """Whether nothing runs on this machine, not even a killed launcher's keeper."""
        mark = f"SIM_DIR={self.folder}\0".encode()
        return not any(mark in read_proc(path) for path in Path("/proc").glob("[0-9]*/environ"))

    def fill_disk(self, name):
        folder = f'"$SIM_DIR/{name}"'
        self._mounts.append(f"mount -t tmpfs -o size=4k tmpfs {folder} && echo >{folder}/full")

    def limit_shm(self, size, *, may_mount=False):
        self._mounts.append(f"mount -t tmpfs -o size={size} tmpfs /dev/shm")
        self._may_mount = may_mount

    def install(self, version="0.19.0", model=SMALL, nccl="2.27.5", **behaviour):
        assert set(behaviour) <= set(BEHAVIOUR)
        for name, number in (("vllm", version), ("nvidia_nccl_cu12", nccl)):
            for other in set(self.folder.glob(f"site/{name}-*")):
                if other.name != f"{name}-{number}.dist-info":
                    shutil.rmtree(other)
            info = self.folder / f"site/{name}-{number}.dist-info"
            info.mkdir(exist_ok=True)
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {number}\n")
        world = {**BEHAVIOUR, **behaviour, **self._hardware, "model": model}
        (self.folder / "world.json").write_text(json.dumps(world))
        if not version.startswith("0.3."):
            self.script("vllm", SERVE)

    def copy_without_bytecode(self):
        (self.folder / "site/vllm").unlink()
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(SIM / "vllm", self.folder / "site/vllm", ignore=ignore)

    @contextlib.contextmanager
    def paused(self):
        """No engine finishes its load meanwhile, however long the test takes to look at it."""
        (self.folder / "paused").touch()
        try:
            yield
        finally:
            (self.folder / "paused").unlink()

    def script(self, name, code, python=sys.executable):
        path = self.folder / "bin" / name
        path.write_text(f"#!{python}\n{code}")
        path.chmod(0o755)
        return str(path)

    def start(self, *command, env=None, **popen):
        if self._mounts:
            command = with_mounts(self._mounts, command, may_mount=self._may_mount)
        stem = self.folder / f"run{len(self.running)}"
        self.running.append(Running(command, {**self.env, **(env or {})}, stem, **popen))
        return self.running[-1]

    def launch(self, *words, **how):
        return self.start(self.launcher, *words, **how)

    def serve(self, *flags, **how):
        return self.launch(*self.line(*flags), **how)

    def line(self, *flags):
        return ("vllm", "serve", "org/model", "--port", str(self.port), *flags)

    def fails_plainly(self, *command):
        """The output of a start without the launcher, which is then forgotten."""
        plain = self.start(*command)
        assert plain.wait() != 0
        self.forget()
        return plain.output

    def forget(self):
        for path in (*self.folder.glob("*.jsonl"), *self.folder.glob("held/*")):
            path.unlink()
        ledger.show_meminfo(self.folder)
        (self.folder / "least").unlink(missing_ok=True)

    @property
    def state(self):
        return self.folder / "hf/vllm-up"

    def records(self, name):
        path = self.folder / f"{name}.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    @property
    def served(self):
        """What the engine that became ready says of itself."""
        return self.records("ready")[-1]

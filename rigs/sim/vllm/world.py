"""The machine and the model as a test described them, and all that the engine does to them."""

import functools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from importlib.metadata import entry_points, version
from pathlib import Path

from . import ledger, nccl
from .distributed.device_communicators import shm_broadcast

MIB, GIB = 1 << 20, 1 << 30
BUILD_BYTES_PER_S = 4.4 * GIB
_STEP_S = 0.02


class KilledError(Exception):
    pass


class HungError(Exception):
    pass


class World:
    """On paper: nothing is taken and no time passes, so that a test can try thousands of starts."""

    def __init__(self, facts, version, env, earlier_starts=0):
        self.facts, self.version, self.env = facts, version, env
        self.release = tuple(int(part) for part in version.split(".")[:3])
        self.earlier_starts = earlier_starts
        self.lines, self.level = [], env.get("VLLM_LOGGING_LEVEL", "INFO")

    def __getitem__(self, name):
        return self.facts[name]

    def log(self, text, level="INFO"):
        if level != "INFO" or self.level == "INFO":
            self.write(f"{level} 01-02 03:04:05 [sim.py:1] {text}")

    def write(self, line):
        self.lines.append(line)

    def record(self, name, **facts):
        pass

    def spend(self, name):
        """The time that one step of a start takes."""

    def others_bytes(self):
        """What other engines hold, living or dead."""
        return 0

    def hold(self, size, gpus):
        pass

    def build(self, size):
        if size > self["ram"]:
            self.get_killed()

    def connect(self, ranks):
        pass

    def get_killed(self):
        raise KilledError

    def hang(self):
        raise HungError


class RealWorld(World):
    """In processes of its own, on a real /dev/shm, as $SIM_DIR/world.json describes it."""

    def __init__(self):
        self.folder = Path(os.environ["SIM_DIR"])
        starts = self.folder / "starts.jsonl"
        earlier = len(starts.read_text().splitlines()) if starts.exists() else 0
        facts = json.loads((self.folder / "world.json").read_text())
        super().__init__(facts, version("vllm"), os.environ, earlier)
        self.rings = []
        self._entry, self._held, self._gpus = None, 0, 1

    def write(self, line):
        print(line, flush=True)

    def record(self, name, **facts):
        """Tell the test what happened."""
        with (self.folder / f"{name}.jsonl").open("a") as file:
            print(json.dumps(facts), file=file)

    def spend(self, name):
        time.sleep(self[name])
        while name != "import_s" and (self.folder / "paused").exists():
            time.sleep(_STEP_S)

    def others_bytes(self):
        return ledger.held_bytes(self.folder, but=self._entry and self._entry.path)

    def hold(self, size, gpus):
        if self._entry is None:
            self._entry, self._gpus = ledger.Entry(self.folder, self["linger_s"]), gpus
            threading.Thread(target=self._keep_touching, daemon=True).start()
        self._grow(size, self["allocates_per_s"])
        if self["unified"]:
            # A real engine works between its allocations, so the host sees each of them apart.
            time.sleep(0.1)

    def build(self, size):
        """On a board, compilers take from the same memory as the GPU."""
        if not (size and self["unified"]):
            super().build(size)
            return
        before = self._held
        with subprocess.Popen(["nvcc", "600"], executable="sleep") as compiler:
            self._grow(before + size, BUILD_BYTES_PER_S)
            compiler.kill()
        self._grow(before, None)

    def load_plugins(self):
        allowed = self.env.get("VLLM_PLUGINS")
        for plugin in entry_points(group="vllm.general_plugins"):
            if allowed is None or plugin.name in allowed.split(","):
                plugin.load()()

    def connect(self, ranks):
        self.load_plugins()
        if self.release >= (0, 8):
            self._make_ring(ranks, int(self.env.get("VLLM_MQ_MAX_CHUNK_BYTES_MB", "16")) * MIB, 10)
        nccl.connect(ranks, self.release, self["has_cumem_host"])
        if self.release >= (0, 8):
            self._make_ring(ranks - 1, 4 * MIB, 6)
            for _ in range(ranks):
                self._make_ring(1, 24 * MIB, 10)

    def get_killed(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def hang(self):
        while True:
            print(
                "No available shared memory broadcast block found in 60 seconds.", file=sys.stderr
            )
            time.sleep(0.2)

    def _make_ring(self, readers, chunk_bytes, chunks):
        ring, stats = (
            shm_broadcast.ShmRingBuffer(readers, chunk_bytes, chunks),
            os.statvfs("/dev/shm"),
        )
        free = stats.f_bavail * stats.f_frsize
        if self.release >= (0, 27) and ring.size > free:
            raise RuntimeError(
                f"Insufficient space in /dev/shm: {ring.size / MIB:.0f} MiB required, "
                f"{free / MIB:.0f} MiB free."
            )
        self.rings.append(ring)
        if self["under_load"]:
            for ring in self.rings:
                ring.fill()

    def _grow(self, size, rate):
        while self._held != size:
            self._held = min(size, self._held + rate * _STEP_S) if rate else size
            self._entry.write(self._held, self._gpus)
            time.sleep(_STEP_S if rate else 0)

    def _keep_touching(self):
        while True:
            time.sleep(0.05)
            self._entry.touch()


real_world = functools.cache(RealWorld)

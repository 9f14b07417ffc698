"""The engine core's start: the memory arithmetic of vLLM's five regimes, in vLLM's own order."""

import os
import threading
import time

from vllm import nccl
from vllm.world import FOLDER, GIB, MIB, RELEASE, VERSION, WORLD, log

MODEL = WORLD["model"]


class OutOfMemoryError(RuntimeError):
    pass


class Core:
    def __init__(self, args):
        self.args, self.ranks = args, args.tensor_parallel_size
        self.regime = self._regime()
        self.fraction = args.gpu_memory_utilization or {"D": 0.92, "E": 1.0}.get(self.regime, 0.9)
        self.length = args.max_model_len if (args.max_model_len or -1) > 0 else MODEL["context"]
        self.token_bytes = MODEL["token_bytes"] // self.ranks
        self.total, self.free_before = self._memory()
        self.held = 0

    @property
    def free(self):
        return self.free_before - self.held

    def start(self):
        name = "an" if RELEASE < (0, 7) else "a V0" if self.regime == "A" else "a V1"
        config = f"max_seq_len={self.length}, tensor_parallel_size={self.ranks}"
        log(f"Initializing {name} LLM engine (v{VERSION}) with config: {config}")
        threading.Thread(target=self._show_held, daemon=True).start()
        self.init_device()
        self.load_model()
        cache = self.determine_available_memory()
        if self.regime == "E":
            self.capture_model()
            cache = min(self.total * self.fraction - self.held, self.free - GIB) - MODEL["peak"]
            self.initialize_kv_cache(cache)
        else:
            self.initialize_kv_cache(cache)
            self.capture_model()
        return {"max_model_len": self.length, "left": self.free, "graphs": self._graph_bytes()}

    def init_device(self):
        self._take(WORLD["outside"])
        if self.ranks > 1:
            self._check_queues()
            nccl.connect(self.ranks)
            self._take(WORLD["nccl_gpu"])
        seen = self.free - (WORLD["page_cache"] if RELEASE <= (0, 11, 0) else 0)
        if self.regime in "CD" and seen < self.total * self.fraction:
            raise ValueError(
                f"Free memory on device {'cuda:0 ' * (RELEASE >= (0, 14))}"
                f"({seen / GIB:.2f}/{self.total / GIB:.2f} GiB) on startup is less than desired "
                f"GPU memory utilization ({self.fraction}, "
                f"{self.total * self.fraction / GIB:.2f} GiB)."
            )

    def load_model(self):
        log("Using model weights format ['*.safetensors']")
        time.sleep(WORLD["load_s"])
        if WORLD["crash_unless_eager"] and not self.args.enforce_eager:
            raise AssertionError("a kernel that this GPU lacks")
        self._take(MODEL["weights"] // self.ranks)
        if RELEASE >= (0, 5):
            log(f"Model loading took {MODEL['weights'] / self.ranks / GIB:.2f} GiB and 1 seconds")

    def determine_available_memory(self):
        self._take(MODEL["peak"])
        cache = self.total * self.fraction - MODEL["weights"] // self.ranks - MODEL["peak"]
        if self.regime == "B":
            cache = self.total * self.fraction - (self.total - self.free)
        elif self.regime == "D":
            cache -= self._graph_bytes() * WORLD["graph_estimate"]
        elif self.regime == "E":
            self.held -= MODEL["peak"]
        return self.args.kv_cache_memory_bytes or cache

    def initialize_kv_cache(self, cache):
        tokens = max(0, int(cache // self.token_bytes) // 16 * 16)
        if self.regime == "A":
            log(f"# GPU blocks: {tokens // 16}, # CPU blocks: 2048")
        elif RELEASE >= (0, 9, 1) and not self.args.kv_cache_memory_bytes:
            log(f"Available KV cache memory: {cache / GIB:.2f} GiB")
        if tokens == 0:
            raise ValueError("No available memory for the cache blocks. Try increasing it.")
        if tokens < self.length and self.args.max_model_len == -1:
            log(f"Auto-fit max_model_len: reduced from {self.length} to {tokens} to fit in memory")
            self.length = tokens
        if tokens < self.length:
            raise ValueError(self._too_small(cache, tokens))
        if self.regime != "A":
            log(f"GPU KV cache size: {tokens:,} tokens")
        self._take(tokens * self.token_bytes)

    def capture_model(self):
        if not self.args.enforce_eager:
            log("Capturing the model for CUDA graphs. If you are running out of memory, go eager.")
            self._take(self._graph_bytes())

    def _too_small(self, cache, tokens):
        if self.regime == "A":
            return (
                f"The model's max seq len ({self.length}) is larger than the maximum number of "
                f"tokens that can be stored in KV cache ({tokens})."
            )
        needed = self.length * self.token_bytes
        return (
            f"To serve at least one request with the model{'s' * (RELEASE < (0, 22))}'s max seq "
            f"len ({self.length}), ({needed / GIB:.2f} GiB KV cache is needed, "
            f"which is larger than the available KV cache memory ({cache / GIB:.2f} GiB). Based on "
            f"the available memory, the estimated maximum model length is {tokens}."
        )

    def _graph_bytes(self):
        """Half is there for any graphs at all, and half grows with the largest batch."""
        if self.args.enforce_eager:
            return 0
        largest = self.args.graph_size or min(2 * self.args.max_num_seqs, 512)
        return int(MODEL["graphs"] * (0.5 + largest / 1024))

    def _check_queues(self):
        stats = os.statvfs("/dev/shm")
        free = stats.f_bavail * stats.f_frsize // MIB
        for need in (10 * int(os.environ.get("VLLM_MQ_MAX_CHUNK_BYTES_MB", "16")), 240):
            if RELEASE >= (0, 27) and need > free:
                raise RuntimeError(
                    f"Insufficient space in /dev/shm: {need} MiB required, {free} MiB free."
                )

    def _take(self, size):
        if size > self.free:
            self.held = self.free_before
            self._write_held()
            raise OutOfMemoryError("CUDA error: out of memory")
        self.held += size
        self._write_held()

    def _regime(self):
        if RELEASE < (0, 8) or (RELEASE < (0, 11) and WORLD["falls_back_to_v0"]):
            return "A"
        if RELEASE >= (0, 34) and not self.args.kv_cache_memory_bytes:
            return "E"
        return "B" if RELEASE < (0, 9, 1) else "C" if RELEASE < (0, 20) else "D"

    def _memory(self):
        """The tightest rank's total and free memory, less what an earlier engine still holds."""
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = [WORLD["memory"][int(i)] for i in listed.split(",")] if listed else WORLD["memory"]
        total, free = min(gpus[: self.ranks], key=lambda gpu: gpu[1])
        held = FOLDER / "held"
        if held.exists() and time.time() - held.stat().st_mtime < WORLD["linger_s"]:
            free -= int(held.read_text().split()[0])
        return total, max(0, free - WORLD["late_neighbour"])

    def _write_held(self):
        scratch = FOLDER / f"held.{threading.get_native_id()}"
        scratch.write_text(f"{int(self.held)} {self.ranks} {int(WORLD['linger_s'] * 1000)}")
        scratch.replace(FOLDER / "held")

    def _show_held(self):
        while True:
            time.sleep(0.05)
            self._write_held()

"""The engine core's start: the memory arithmetic of vLLM's five regimes, in vLLM's own order."""

from pathlib import Path

from .config import Config
from .parts import KERNELS, PARTS, run_parts
from .world import GIB


class OutOfMemoryError(RuntimeError):
    pass


class InductorError(RuntimeError):
    pass


class Core:
    def __init__(self, args, world):
        self.args, self.world, self.model = args, world, world["model"]
        self.config, self.release, self.log = Config(args, world), world.release, world.log
        self.ranks, self.length = args.tensor_parallel_size, self.config.length
        self.compilation, self.eager = args.compilation_config or {}, args.enforce_eager
        run_parts(self, "config")
        self.regime = self._regime()
        self.fraction = args.gpu_memory_utilization or {"D": 0.92, "E": 1.0}.get(self.regime, 0.9)
        narrow = (args.kv_cache_dtype or "").startswith("fp8")
        self.token_bytes = self.model["token_bytes"] // self.ranks // (1 + narrow)
        text_only = args.language_model_only or args.limit_mm_per_prompt
        weights = (self.model["weights"] + self.model["encoder"] * (not text_only)) // self.ranks
        self.weights = max(0, weights - int(args.cpu_offload_gb * GIB))
        self.activations = self.model["peak"] * self.config.tokens // self.config.plain_tokens
        # As in the real code, the layers' activations are gone before the sampler runs.
        self.peak = max(self.activations, self.model["sampler"] * self.config.seqs)
        self.total, self.free_before = self._memory()
        self.held = 0

    @property
    def free(self):
        return max(0, self.free_before - self.world.others_bytes()) - self.held

    def start(self):
        name = "an" if self.release < (0, 7) else "a V0" if self.regime == "A" else "a V1"
        config = f"max_seq_len={self.length}, tensor_parallel_size={self.ranks}"
        self.log(f"Initializing {name} LLM engine (v{self.world.version}) with config: {config}")
        self.init_device()
        self.load_model()
        if self.regime == "E" and self.world["no_extensible_cache"]:
            self.disable_extensible_kv_cache()
        cache = self.determine_available_memory()
        if self.regime == "E":
            # At first against the fraction alone, however little is free.
            self._fit_context(cache, "Auto-fit max_model_len: reduced from")
            self.run_kv_cache_sizing_warmup()
            self.capture_model()
            cache = min(self.total * self.fraction - self.held, self.free - GIB) - self.peak
            self.initialize_kv_cache(cache)
        else:
            self.initialize_kv_cache(cache)
            self.capture_model()
        self.compile_or_warm_up_model()
        sizes = {"seqs": self.config.seqs, "tokens": self.config.tokens, "left": self.free}
        sizes |= {"held": self.held, "compilation": self.compilation, "cache": self.cache_tokens}
        sizes["kernels"] = self._kernels()
        is_told = self.release >= (0, 20) and not self.world["hides_fitted_length"]
        sizes["offered"] = self.length if is_told else self.config.length
        return {"max_model_len": self.length, "graphs": self._graph_bytes(), **sizes}

    def init_device(self):
        run_parts(self, "device")
        self._take(self.world["outside"])
        if self.world["no_bfloat16"] and self.args.dtype not in ("half", "float16"):
            raise ValueError(
                "Bfloat16 is only supported on GPUs with compute capability of at least 8.0."
            )
        if self.ranks > 1:
            self._connect()
        self.others_before = self.world.others_bytes()
        self.seen = self.free - (self.world["page_cache"] if self.release <= (0, 11, 0) else 0)
        self.request_memory()

    def disable_extensible_kv_cache(self):
        self.log("Disabling the extensible KV cache: this model does not support it.", "WARNING")
        self.regime, self.fraction = "D", self.args.gpu_memory_utilization or 0.92
        self.request_memory()

    def request_memory(self):
        seen = self.seen
        if self.regime in "CD" and seen < self.total * self.fraction:
            raise ValueError(
                f"Free memory on device {'cuda:0 ' * (self.release >= (0, 14))}"
                f"({seen / GIB:.2f}/{self.total / GIB:.2f} GiB) on startup is less than desired "
                f"GPU memory utilization ({self.fraction}, "
                f"{self.total * self.fraction / GIB:.2f} GiB)."
            )

    def load_model(self):
        self.log("Using model weights format ['*.safetensors']")
        self.world.spend("load_s")
        if self.world["error"]:
            raise RuntimeError(self.world["error"])
        self._take(self.weights)
        if self.release >= (0, 5):
            self.log(f"Model loading took {self.weights / GIB:.2f} GiB and 1 seconds")

    def determine_available_memory(self):
        self.profile_run()
        if self.world.earlier_starts < self.world["neighbours_leaving"]:
            raise AssertionError(
                f"Error in memory profiling. Initial free memory {self.free / GIB:.2f} GiB, "
                f"current free memory {self.free / GIB + 2:.2f} GiB."
            )
        # What a neighbour took meanwhile looks like this engine's own.
        came = max(0, self.world.others_bytes() - self.others_before)
        cache = self.total * self.fraction - self.weights - self.peak - came
        if self.regime == "B":
            cache = self.total * self.fraction - (self.total - self.free)
        elif self.regime == "D":
            cache -= self._graph_bytes() * self.world["graph_estimate"]
        elif self.regime == "E":
            self.held -= self.peak
        return self.args.kv_cache_memory_bytes or cache

    def profile_run(self):
        self._compile()
        run_parts(self, "profile")
        if self.world["crash_unless_eager"] and not self.args.enforce_eager:
            raise AssertionError("a size that was not foreseen")
        self._take(self.activations)
        self._dummy_sampler_run((self.peak - self.activations) / self.config.seqs)

    def run_kv_cache_sizing_warmup(self):
        """A full batch, in eager mode too."""
        size = self.peak + self.world["sizing_bytes_per_token"] * self.config.tokens
        self._take(size)
        self.held -= size

    def compile_or_warm_up_model(self):
        run_parts(self, "warm-up")
        self._dummy_sampler_run(self.world["warm_up_bytes_per_seq"])

    def _dummy_sampler_run(self, bytes_per_seq):
        try:
            self._take(bytes_per_seq * self.config.seqs)
        except OutOfMemoryError as error:
            if not (0, 8, 5) <= self.release < (0, 34):
                raise
            raise RuntimeError(
                f"CUDA out of memory occurred when warming up sampler with {self.config.seqs} "
                "dummy requests."
            ) from error

    def _connect(self):
        world, own_all_reduce = self.world, not self.args.disable_custom_all_reduce
        self.log("vLLM is using nccl==2.27.5")
        world.spend("connect_s")
        uses_p2p = world.env.get("NCCL_P2P_DISABLE") != "1"
        if world["p2p"] == "hangs" and (uses_p2p or own_all_reduce):
            world.hang()
        if world["p2p"] == "refused" and (uses_p2p or own_all_reduce):
            raise RuntimeError("CUDA error: peer access is not supported between these two devices")
        if world["p2p"] == "no_ipc" and own_all_reduce:
            raise RuntimeError(
                "Failed: Cuda error csrc/custom_all_reduce.cuh:455 'invalid argument'"
            )
        if world["p2p"] == "vague" and own_all_reduce:
            raise RuntimeError("NCCL error: unhandled cuda error (run with NCCL_DEBUG=INFO)")
        world.connect(self.ranks)
        self._take(world["nccl_gpu"])

    def _compile(self):
        world = self.world
        world.spend("compile_s")
        # ninja starts two jobs more than there are cores.
        world.build(world["build_job_bytes"] * int(world.env.get("MAX_JOBS", "18")))
        if self.args.enforce_eager or self.config.v0:
            return
        self._load_artifact()
        if world["compiler"] == "broken":
            raise InductorError("LoweringException: an operator that Inductor cannot lower")
        if world["compiler"] == "damaged" and world.env.get("VLLM_DISABLE_COMPILE_CACHE") != "1":
            raise FileNotFoundError(2, "No such file", "/cache/vllm/torch_compile_cache/a1/graph")

    def _load_artifact(self):
        """A test has put it there. One that is stale loads, and fails when it is run."""
        env = self.world.env
        if "VLLM_CACHE_ROOT" not in env or env.get("VLLM_DISABLE_COMPILE_CACHE") == "1":
            return
        if (artifact := Path(env["VLLM_CACHE_ROOT"], "artifact")).exists():
            self.log(f"Directly load AOT compilation from path {artifact}")
            if artifact.read_text() == "stale":
                raise AttributeError("'NoneType' object has no attribute 'size'")

    def _fit_context(self, cache, reduced):
        tokens = max(0, int(cache // self.token_bytes) // 16 * 16)
        if self.regime == "A":
            swapped = self.args.swap_space * GIB // (16 * self.token_bytes)
            self.log(f"# GPU blocks: {tokens // 16}, # CPU blocks: {swapped}")
        elif self.release >= (0, 9, 1) and not self.args.kv_cache_memory_bytes:
            self.log(f"Available KV cache memory: {cache / GIB:.2f} GiB")
        if tokens == 0:
            raise ValueError("No available memory for the cache blocks. Try increasing it.")
        if tokens < self.length and self.args.max_model_len == -1:
            self.log(f"{reduced} {self.length} to {tokens} to fit in memory")
            self.length = tokens
        if tokens < self.length:
            raise ValueError(self._too_small(cache, tokens))
        return tokens

    def initialize_kv_cache(self, cache):
        reduced = "Auto-fit max_model_len: reduced from"
        if self.regime == "E":
            reduced = "--max-model-len auto reduced max_model_len from"
        tokens = self.cache_tokens = self._fit_context(cache, reduced)
        if self.regime != "A":
            self.log(f"GPU KV cache size: {tokens:,} tokens")
        self._take(tokens * self.token_bytes)
        slots = int(cache // (self.model["state"] or 1))
        if self.release >= (0, 20) and slots < self.config.seqs and not self.args.enforce_eager:
            raise ValueError(
                f"max_num_seqs ({self.config.seqs}) exceeds available Mamba cache blocks ({slots})."
            )

    def capture_model(self):
        if not self.args.enforce_eager:
            self.log(
                "Capturing the model for CUDA graphs. If you are running out of memory, go eager."
            )
            self._take(self._graph_bytes())

    def execute_model(self, scratch_bytes):
        """A real batch can need more than the trial run did."""
        if scratch_bytes > self.free:
            raise OutOfMemoryError("CUDA error: out of memory")

    def _too_small(self, cache, tokens):
        if self.regime == "A":
            return (
                f"The model's max seq len ({self.length}) is larger than the maximum number of "
                f"tokens that can be stored in KV cache ({tokens})."
            )
        needed = self.length * self.token_bytes
        return (
            f"To serve at least one request with the model{'s' * (self.release < (0, 22))}'s max "
            f"seq len ({self.length}), ({needed / GIB:.2f} GiB KV cache is needed, "
            f"which is larger than the available KV cache memory ({cache / GIB:.2f} GiB). Based on "
            f"the available memory, the estimated maximum model length is {tokens}."
        )

    def _kernels(self):
        """The optional fast paths that are on."""
        paths = {name: PARTS[name][1](self) for name in KERNELS}
        paths["all_reduce"] = not self.args.disable_custom_all_reduce
        paths["p2p"] = self.world.env.get("NCCL_P2P_DISABLE") != "1"
        return sorted(name for name, is_on in paths.items() if is_on)

    def _graph_bytes(self):
        """Half is there for any graphs at all, and half grows with the largest batch."""
        if self.args.enforce_eager:
            return 0
        largest = self.args.graph_size or min(2 * self.config.seqs, 512)
        return int(self.model["graphs"] * (0.5 + largest / 1024))

    def _take(self, size):
        fits = size <= self.free
        self.held += min(size, self.free)
        self.world.hold(self.held, self.ranks)
        if not fits:
            raise OutOfMemoryError("CUDA error: out of memory")

    def _regime(self):
        if self.config.v0:
            return "A"
        if self.release >= (0, 34) and not self.args.kv_cache_memory_bytes:
            return "E"
        return "B" if self.release < (0, 9, 1) else "C" if self.release < (0, 20) else "D"

    def _memory(self):
        """The tightest rank's total and free memory, before any engine took of it."""
        listed, gpus = self.world.env.get("CUDA_VISIBLE_DEVICES"), self.world["memory"]
        if listed and listed.startswith("GPU-") and self.release >= (0, 24):
            listed = "0"
        gpus = [gpus[int(index)] for index in listed.split(",")] if listed else gpus
        if self.args.distributed_executor_backend == "ray" and self.world["ray_gives"]:
            gpus = [gpus[index] for index in self.world["ray_gives"]]
        total, free = min(gpus[: self.ranks], key=lambda gpu: gpu[1])
        return total, max(0, free - self.world["late_neighbour"])

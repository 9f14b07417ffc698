"""A request, a machine and an engine together, and what follows from the three."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from vllm_up._engine import features
from vllm_up._engine.release import Engine, Regime
from vllm_up._machine.measure import vendor_of
from vllm_up._machine.readings import Gpu, Machine, Vendor
from vllm_up._machine.vendors.nvidia import NVIDIA
from vllm_up._request import grammar
from vllm_up._request.grammar import TENSOR_PARALLEL, Value, flag_words, write_command
from vllm_up._request.invocation import place_model
from vllm_up._request.options import DEFAULT_STALL_TIMEOUT_S
from vllm_up._request.request import Request
from vllm_up._situation.plan import Change, Plan

DEFAULT_MIN_CONTEXT = 4096
# Tuning the kernels of a large MoE takes minutes, in which nothing but the GPU works.
_TUNING_TIMEOUT_S = 900


def runs_on_cpu(request: Request, engine: Engine) -> bool:
    return (
        engine.cpu_build
        or request.env.get("VLLM_TARGET_DEVICE", "").lower() == "cpu"
        or request.text("--device") == "cpu"
    )


# The phases of the log in which the engine is ready. In a user's program, no server follows.
UP_PHASES = ("server", "listening")


@dataclass(frozen=True)
class EngineReading:
    """Memory as the engine itself has seen it, with its CUDA context and NCCL's buffers made."""

    free_bytes: int
    total_bytes: int
    # Zero until its trial run: what its graphs will take, what its weights have left, and what it
    # takes beyond vLLM's count.
    graph_bytes: float = 0
    room_bytes: float = 0
    overrun_bytes: float = 0
    layers: int = 0


@dataclass(frozen=True)
class Threshold:
    """A model that vLLM builds for a context of at most this many tokens gives other answers."""

    family: str
    tokens: int

    def __str__(self) -> str:
        return f"{self.family} answers differently at {self.tokens} tokens or below"


# Above it, vLLM turns on the tuning of attention's temperature.
LLAMA_4 = Threshold("Llama 4", 32768)
# That tuning is only of layers without RoPE, and a model may have none.
UNTUNED_LLAMA_4 = Threshold("Llama 4", 0)


def long_rope(original_tokens: int) -> Threshold:
    """Above its original length, vLLM takes the long factors for every position."""
    return Threshold("a LongRoPE model", original_tokens)


@dataclass(frozen=True)
class Situation:
    request: Request
    machine: Machine
    engine: Engine
    # An attempt's log showed V0, which vLLM can fall back to unasked.
    seen_v0: bool = False
    # The model's config or an attempt showed that vLLM does without its extensible cache.
    seen_check: bool = False
    # What the plugin reported of a failed attempt. It goes before the machine's own readings.
    reading: EngineReading | None = None
    # Free and spare bytes of each pool as an earlier launch saw them, for making its plan again.
    earlier_memory: tuple[tuple[int, int], ...] = ()
    # How other GPUs were chosen, which `machine` and the request's variables show by now.
    moved: Change | None = None
    # The model's, as far as it is known without a log.
    threshold: Threshold | None = None

    def with_flags(self, flags: Mapping[str, Value]) -> "Situation":
        """The situation as if the line had these flags too."""
        uses = (*self.request.uses, *grammar.scan(flag_words(flags)))
        return replace(self, request=replace(self.request, uses=uses))

    def with_min_context(self, tokens: int) -> "Situation":
        options = replace(self.request.options, min_context=tokens)
        return replace(self, request=replace(self.request, options=options))

    def as_run(self, plan: Plan) -> "Situation":
        """The situation of an attempt, which may use more GPUs than the line asked for."""
        size = plan.flags.get(TENSOR_PARALLEL)
        return self.with_flags({TENSOR_PARALLEL: size}) if size else self

    @property
    def args(self) -> tuple[str, ...]:
        request, takes_flag = self.request, self.engine.has(features.SERVE_TAKES_MODEL_FLAG)
        return place_model(request.program, request.args, serve_takes_model_flag=takes_flag)

    def command(self, plan: Plan) -> list[str]:
        return write_command(self.request.program, self.args, plan.flags)

    def fraction(self, plan: Plan) -> float:
        return float(plan.flags.get(grammar.UTILIZATION, self.asked_fraction))

    @property
    def on_cpu(self) -> bool:
        return runs_on_cpu(self.request, self.engine)

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """The GPUs that vLLM will use: the first visible ones. Ray may pick the emptiest."""
        gpus = self.machine.gpus
        if self.request.names_ray:
            gpus = tuple(sorted(gpus, key=lambda gpu: -(gpu.free_bytes or 0)))
        return gpus[: self.request.workers]

    @property
    def vendor(self) -> Vendor:
        return vendor_of(self.machine.gpus, f"{self.engine.version} {self.engine.torch}")

    @property
    def unified(self) -> bool:
        return any(gpu.integrated for gpu in self.gpus)

    @property
    def one_of_several_nodes(self) -> bool:
        """Whether this machine is a part of a cluster.

        More ranks than GPUs can only be meant for a cluster, whether the line says so or not.
        """
        request, gpus = self.request, len(self.machine.gpus)
        may_use_ray = request.names_ray or (gpus > 0 and request.executor is None)
        return request.names_other_nodes or (may_use_ray and request.workers > gpus)

    @property
    def uses_v0(self) -> bool:
        has = self.engine.has
        chosen = self.request.env.get("VLLM_USE_V1", "").strip()
        if not has(features.V0) or (chosen == "1" and has(features.V1)):
            return False
        before_ampere = any(gpu.capability and gpu.capability < (8, 0) for gpu in self.gpus)
        return not has(features.V1_BY_DEFAULT) or chosen == "0" or before_ampere or self.seen_v0

    @property
    def regime(self) -> Regime:
        has = self.engine.has
        if self.uses_v0:
            return Regime.BLIND
        if not has(features.CHECKS_FREE_MEMORY):
            return Regime.SUBTRACTS
        if not has(features.COUNTS_GRAPHS):
            return Regime.CHECKS
        if not has(features.EXTENSIBLE_CACHE) or self.on_cpu or self._cache_is_not_extensible:
            return Regime.CHECKS_WITH_GRAPHS
        return Regime.MEASURES

    @property
    def reads_mem_free(self) -> bool:
        """Whether vLLM checks against MemFree, which is what CUDA reports on unified memory."""
        engine = self.engine
        by_cuda = not (engine.has(features.PAGE_CACHE_IS_FREE) or engine.reads_mem_available)
        return self.unified and self.regime.checks and by_cuda

    @property
    def asked_fraction(self) -> float:
        return self.request.utilization or self.regime.default_fraction

    @property
    def ignores_fraction(self) -> bool:
        """Whether it is an old CPU backend, which sizes its cache by a variable alone."""
        return self.on_cpu and not self.engine.has(features.CPU_USES_FRACTION)

    @property
    def cache_is_in_variable(self) -> bool:
        return self.on_cpu and "VLLM_CPU_KVCACHE_SPACE" in self.request.env

    @property
    def cache_is_fixed(self) -> bool:
        """Whether the user gave the cache's size, so that the fraction no longer decides it."""
        return (
            self.request.has(grammar.KV_CACHE_BYTES)
            or self.request.has("--num-gpu-blocks-override")
            or self.cache_is_in_variable
        )

    @property
    def cached_requests(self) -> int | None:
        """For how many requests of the full context the cache is to be, at most."""
        return None if self.cache_is_fixed else self.request.options.requests

    @property
    def may_be_capped(self) -> bool:
        # An override would hide a fraction that vLLM is about to refuse.
        mistyped = self.request.has(grammar.UTILIZATION) and self.request.utilization is None
        return not mistyped and not self.one_of_several_nodes and not self.request.is_omni

    @property
    def is_capped_first(self) -> bool:
        """Whether the first attempt gets a cap on its memory.

        Elsewhere a line runs as typed until it fails, since failing hurts no one.
        """
        options = self.request.options
        has_wish = bool(options.memory_bytes or options.reserve_bytes)
        has_one_chance = options.attempts == 1 and not self.may_be_mended
        return self.unified or self.on_cpu or has_wish or has_one_chance

    @property
    def min_context(self) -> int:
        request = self.request
        if request.options.min_context is not None:
            return request.options.min_context
        asked = request.count(grammar.MAX_MODEL_LEN)
        # Replicas behind one Service must not differ silently.
        if asked and "KUBERNETES_SERVICE_HOST" in request.env:
            return asked
        return min(asked or DEFAULT_MIN_CONTEXT, DEFAULT_MIN_CONTEXT)

    @property
    def follows_a_head(self) -> bool:
        """Whether this node runs only workers, for an engine on another."""
        return self.request.is_headless and self.request.nodes > 1

    @property
    def hides_readiness(self) -> bool:
        return self.request.is_headless and not self.request.logs_progress

    @property
    def seems_ready_early(self) -> bool:
        """Whether it has to count as ready before its start is certain to be over."""
        return self.follows_a_head or self.hides_readiness

    @property
    def ready_phases(self) -> tuple[str, ...]:
        """The phases of the log that count as ready, where there is no address to ask.

        Workers never say that they are done.
        """
        if not self.follows_a_head:
            return UP_PHASES
        phases = ("cache", "graphs", "warm-up", "server")
        return ("profile", *phases) if self.cache_is_fixed else phases

    @property
    def stall_timeout_s(self) -> float:
        # Other nodes may join at any time.
        default = math.inf if self.one_of_several_nodes else DEFAULT_STALL_TIMEOUT_S
        return self.request.options.stall_timeout_s or default

    @property
    def tuning_timeout_s(self) -> float:
        """How long the autotuner may stand still.

        One that may only be slow is ended where the next attempt can do without it.
        """
        request = self.request
        is_ours = self.engine.has_flag(grammar.AUTOTUNE) and not request.has(grammar.AUTOTUNE)
        may_retry = request.options.attempts > 1 and not self.one_of_several_nodes
        if not (is_ours and may_retry) or request.keeps("kernels"):
            return math.inf
        return request.options.stall_timeout_s or _TUNING_TIMEOUT_S

    @property
    def wants_forking(self) -> bool:
        """Whether vLLM's processes are to be forked.

        `auto` needs room to repeat a start the ordinary way, and to try a remedy after that.
        WSL's NVML does not survive a fork, and other vendors' drivers have not been tried.
        """
        options = self.request.options
        is_nvidia = bool(self.gpus) and self.vendor is NVIDIA and not self.machine.wsl
        is_safe = (self.on_cpu or is_nvidia) and options.attempts > 2 and self._starts_alone
        return options.fast == "on" or (options.fast == "auto" and is_safe)

    @property
    def keeps_parent(self) -> bool:
        """Whether a parent stays for restarts. It holds RAM, so not where the cache is in RAM."""
        return self.request.options.restarts > 0 and not (self.unified or self.on_cpu)

    @property
    def fetches_weights_early(self) -> bool:
        """Whether the weights are downloaded, or read ahead, during vLLM's imports."""
        is_known = self.engine.has(features.DOWNLOADS_INDEXED_WEIGHTS) and bool(self.engine.version)
        return self.request.options.fast != "off" and self._starts_alone and is_known

    @property
    def may_be_mended(self) -> bool:
        """Whether vLLM gets the plugin. A list of plugins is the user's."""
        request = self.request
        # Left to choose, vLLM takes its Python front end wherever it finds a stranger's plugin.
        frontend = request.env.get("VLLM_USE_RUST_FRONTEND", self.engine.default_frontend)
        is_theirs = "VLLM_PLUGINS" in request.env or frontend.strip().lower() == "auto"
        return self.engine.may_be_mended and not is_theirs and not request.is_omni

    @property
    def is_mended_at_the_cache(self) -> bool:
        """Whether the plugin may size the cache again, and not only pass the check of free memory.

        Several engines could each come to another length.
        """
        request = self.request
        is_alone = request.replicas == 1 and not request.names_ray
        return self.may_be_mended and is_alone and not self.one_of_several_nodes

    @property
    def may_check_after_all(self) -> bool:
        """Whether a vLLM that measures its memory may check it first, as older ones do.

        vLLM turns its extensible cache off for some embedding models and KV connectors.
        """
        request = self.request
        if self.seen_check or self.on_cpu or self.cache_is_fixed:
            return False
        pools = request.text("--runner") == "pooling" or request.has("--convert")
        may_turn_off = pools or request.has(grammar.KV_TRANSFER)
        return may_turn_off and self.engine.has(features.EXTENSIBLE_CACHE)

    @property
    def asks_for_auto(self) -> bool:
        return (self.request.text(grammar.MAX_MODEL_LEN) or "").strip().lower() in ("auto", "-1")

    @property
    def _starts_alone(self) -> bool:
        """Whether it is one ordinary vLLM, with no other nodes and no stages of vLLM-Omni's."""
        return not (self.one_of_several_nodes or self.request.is_omni)

    @property
    def _cache_is_not_extensible(self) -> bool:
        return (
            self.cache_is_fixed
            or self.seen_check
            or self.may_check_after_all
            or self.request.switch("--enable-extensible-kv-cache") is False
            or bool(self.request.switch("--enable-elastic-ep"))
        )

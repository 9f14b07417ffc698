"""A request, a machine and an engine together, and what follows from the three."""

import math
from dataclasses import dataclass, replace

from vllm_up._engine.release import Engine, Regime
from vllm_up._machine.readings import Gpu, Machine
from vllm_up._request import grammar
from vllm_up._request.options import DEFAULT_STALL_TIMEOUT_S
from vllm_up._request.request import Request

DEFAULT_MIN_CONTEXT = 4096


def runs_on_cpu(request: Request, engine: Engine) -> bool:
    return (
        engine.cpu_build
        or request.env.get("VLLM_TARGET_DEVICE", "").lower() == "cpu"
        or request.text("--device") == "cpu"
    )


@dataclass(frozen=True)
class Situation:
    request: Request
    machine: Machine
    engine: Engine
    # An attempt's log showed the old engine, which 0.8 to 0.10.2 fall back to unasked.
    seen_v0: bool = False
    # Free and spare bytes of each pool as an earlier launch saw them, for making its plan again.
    earlier_memory: tuple[tuple[int, int], ...] = ()

    def spread_over(self, tensor_parallel_size: int) -> "Situation":
        use = grammar.Use(grammar.TENSOR_PARALLEL, (str(tensor_parallel_size),))
        return replace(self, request=replace(self.request, uses=(*self.request.uses, use)))

    @property
    def on_cpu(self) -> bool:
        return runs_on_cpu(self.request, self.engine)

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """The GPUs that vLLM will use: the first visible ones."""
        return self.machine.gpus[: self.request.workers]

    @property
    def unified(self) -> bool:
        return any(gpu.integrated for gpu in self.gpus)

    @property
    def one_of_several_nodes(self) -> bool:
        request = self.request
        on_ray = request.executor == "ray" or "RAY_ADDRESS" in request.env
        return request.names_other_nodes or (on_ray and request.workers > len(self.machine.gpus))

    @property
    def uses_v0(self) -> bool:
        release = self.engine.release
        chosen = self.request.env.get("VLLM_USE_V1", "").strip()
        if release >= (0, 11) or (chosen == "1" and release >= (0, 6, 4)):
            return False
        before_ampere = any(gpu.capability and gpu.capability < (8, 0) for gpu in self.gpus)
        return release < (0, 8) or chosen == "0" or before_ampere or self.seen_v0

    @property
    def regime(self) -> Regime:
        release = self.engine.release
        if self.uses_v0:
            return Regime.BLIND
        if release < (0, 9, 1):
            return Regime.SUBTRACTS
        if release < (0, 20):
            return Regime.CHECKS
        if release < (0, 34) or self.on_cpu or self._cache_is_not_extensible:
            return Regime.CHECKS_WITH_GRAPHS
        return Regime.MEASURES

    @property
    def reads_mem_free(self) -> bool:
        """Up to 0.11.0 the check reads CUDA's figure, which on unified memory is MemFree."""
        return self.unified and self.regime.checks and self.engine.release <= (0, 11, 0)

    @property
    def asked_fraction(self) -> float:
        return self.request.utilization or self.regime.default_fraction

    @property
    def ignores_fraction(self) -> bool:
        """Before 0.20 the CPU backend sizes its cache by a variable alone."""
        return self.on_cpu and self.engine.release < (0, 20)

    @property
    def cache_is_in_variable(self) -> bool:
        return self.on_cpu and "VLLM_CPU_KVCACHE_SPACE" in self.request.env

    @property
    def cache_is_fixed(self) -> bool:
        """The user gave the cache's size, so the fraction no longer decides it."""
        return (
            self.request.has(grammar.KV_CACHE_BYTES)
            or self.request.has("--num-gpu-blocks-override")
            or self.cache_is_in_variable
        )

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
        """This node runs only workers, for an engine on another."""
        return bool(self.request.switch("--headless")) and (self.request.count("--nnodes") or 1) > 1

    @property
    def ready_phases(self) -> tuple[str, ...]:
        """Where there is no address to ask. Workers never say that they are done."""
        if not self.follows_a_head:
            return ("server", "listening")
        return (*["profile"] * self.cache_is_fixed, "cache", "graphs", "warm-up", "server")

    @property
    def stall_timeout_s(self) -> float:
        # Other nodes may join at any time.
        default = math.inf if self.one_of_several_nodes else DEFAULT_STALL_TIMEOUT_S
        return self.request.options.stall_timeout_s or default

    @property
    def _cache_is_not_extensible(self) -> bool:
        return (
            self.cache_is_fixed
            or self.request.switch("--enable-extensible-kv-cache") is False
            or bool(self.request.switch("--enable-elastic-ep"))
        )

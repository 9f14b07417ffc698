"""From free bytes to the fractions that vLLM may be given."""

import functools
import math
from dataclasses import dataclass, replace

from vllm_up._engine.features import CPU_READS_CGROUP
from vllm_up._engine.release import Regime
from vllm_up._machine.readings import Gpu, Ram
from vllm_up._machine.vendors.nvidia import ORIN
from vllm_up._memory.floor import reserve_bytes
from vllm_up._request.grammar import ENFORCE_EAGER
from vllm_up._situation.plan import Plan
from vllm_up._situation.situation import EngineReading, Situation
from vllm_up._units import GIB, MIB

MIN_FRACTION = 0.01
# Of a budget in bytes, the most that is set aside for graphs, and for processes in unified memory.
_BUDGET_GRAPH_SHARE, _BUDGET_PROCESS_SHARE = 0.15, 0.4
# Serving allocates beyond the profiled peak, so a fraction of our choosing stops here.
_HIGHEST_RAISE = 0.98
# From 0.34 vLLM itself leaves this much free, or this share of a batch's peak if that is more.
ENGINE_MARGIN_BYTES, ENGINE_MARGIN_SHARE = GIB, 0.75
# vLLM puts graphs at 1-3 GiB. Where they need more than this, a retry finds the room.
GRAPH_BYTES = GIB
# On a small GPU a full allowance would leave nothing to run in.
_MAX_ALLOWANCE_SHARE = 0.25
# Free memory never reads the same twice. Host RAM moves with everything else on the machine.
GPU_NOISE_BYTES = 128 * MIB
_RAM_NOISE_SHARE = 0.03


@dataclass(frozen=True)
class Allowance:
    """What vLLM takes outside its fraction. These are estimates, so there are three."""

    # No start needs less: a line that leaves this much may work as it is.
    least: float
    # Enough for most starts: used rather than lose something of the user's.
    tight: float
    # Enough for nearly all: used for a first attempt that has to be capped anyway.
    usual: float

    def plus(self, least: float, tight: float, usual: float) -> "Allowance":
        return Allowance(self.least + least, self.tight + tight, self.usual + usual)


# A CUDA context takes 0.47 GiB with lazy loading on an A100, and 0.92 without.
_ONE_GPU = Allowance(0.5 * GIB, 0.625 * GIB, GIB)
# NCCL adds 1-2 GiB on each GPU.
_SEVERAL_GPUS = Allowance(1.5 * GIB, 2 * GIB, 2.5 * GIB)
# On an idle GPU only a fraction that leaves no room for the smallest context is touched.
_IDLE_LEAST_BYTES = 0.25 * GIB
_IDLE_USED_BYTES = 128 * MIB
# Under WSL2, 1.7 GiB was missing at every start, and allocations failed with 2 GB shown free.
_WSL_EXTRA = (1.25 * GIB, 1.75 * GIB, 2.5 * GIB)
# Beside its fraction, 0.35.0 took 1.04 GiB. Before 0.33 the check also bills the worker's imports.
_CPU = Allowance(GIB, 1.75 * GIB, 2.25 * GIB)
# Beyond the engine's own reading only serving allocates. It gets this much where that costs spare
# cache, and where it costs context a share of what the weights have left.
_SERVING_BYTES, _SERVING_SHARE = GIB // 2, 0.008
# torch rounds each layer's cache up to this, and graphs took a tenth more than vLLM had found.
_SEGMENT_BYTES, _GRAPH_SLACK = 2 * MIB, 1.2


@dataclass(frozen=True)
class Pool:
    """The memory behind one worker's fraction."""

    name: str
    total_bytes: int
    # What vLLM's own check can be expected to see, before it has taken anything.
    free_bytes: int
    # What can be taken, counting the page cache. The reserve comes out of this.
    spare_bytes: int
    # Workers that each take the fraction from this same memory.
    sharers: int = 1

    def room(self, reserved_bytes: int) -> int:
        """What can be taken while `reserved_bytes` stay free."""
        return min(self.free_bytes, self.spare_bytes - reserved_bytes)


@dataclass(frozen=True)
class Budget:
    """Fractions for `--gpu-memory-utilization`. None of them is above one that the user gave."""

    tightest: Pool
    reserve_bytes: int
    allowance_bytes: float
    # The user's line may well work as it is.
    plain_fits: bool
    # Its own fraction, unless that is certain to fail or to take what has to stay free. Else 0.
    as_asked: float
    # The first attempt's fraction.
    start: float
    # The highest that keeps the reserve and every margin.
    safe: float
    # The highest once our own margins are given up.
    ceiling: float
    # The same with no room left for graphs: the last resort before giving up.
    bare_ceiling: float


def round_down(fraction: float) -> float:
    return math.floor(fraction * 1000 + 1e-9) / 1000


def round_up(fraction: float) -> float:
    return math.ceil(fraction * 1000) / 1000


def graph_bytes(situation: Situation) -> int:
    """Room for CUDA graphs, where they come on top of the fraction."""
    eager = situation.on_cpu or situation.request.switch(ENFORCE_EAGER)
    if eager or not situation.regime.graphs_on_top:
        return 0
    measured = situation.reading and situation.reading.graph_bytes * _GRAPH_SLACK
    return int(measured or GRAPH_BYTES)


def read_budget(situation: Situation) -> Budget | None:
    """The fractions that vLLM may be given. None where no memory could be measured."""
    if not (memory := _pools_to_share(situation)):
        return None
    reserve, kept = reserve_bytes(situation)
    if situation.cache_is_fixed and not situation.unified:
        # No fraction keeps memory from a cache of a given size. The guard still goes by one.
        reserve = kept = 0
    allowance = _allowance(situation, memory, reserve, graph_bytes(situation))
    # On unified memory, graphs without room would not fail: they would eat the host's reserve.
    no_graphs = allowance if situation.unified else _allowance(situation, memory, reserve, graphs=0)
    leaving = functools.partial(_fraction_leaving, situation, memory)

    asked = situation.asked_fraction
    plain_fits = asked <= leaving(allowance.least, kept)
    may_fit = plain_fits or _may_fit_narrowly(situation, memory, reserve)

    most = situation.request.utilization or max(asked, _highest_raise(situation))
    safe = min(most, leaving(allowance.usual, reserve))
    ceiling = min(most, max(leaving(allowance.tight, kept), asked if plain_fits else 0))
    bare_ceiling = max(ceiling, min(most, leaving(no_graphs.tight, kept)))

    needs_no_cap = not situation.unified and (plain_fits or _sizes_itself(situation, reserve))
    if needs_no_cap or (may_fit and _has_no_retry(situation)):
        start = asked
    else:
        start = _capped_start(situation, safe, ceiling)

    budgeted = budgeted_fraction(situation)
    return Budget(
        tightest=min(memory, key=lambda pool: pool.room(reserve) / pool.total_bytes),
        reserve_bytes=reserve,
        allowance_bytes=allowance.usual,
        plain_fits=plain_fits and asked <= budgeted,
        as_asked=asked if may_fit and asked <= budgeted else 0,
        start=min(start, budgeted),
        safe=min(safe, budgeted),
        ceiling=min(ceiling, budgeted),
        bare_ceiling=min(bare_ceiling, budgeted),
    )


def _fraction_leaving(
    situation: Situation, memory: tuple[Pool, ...], outside_bytes: float, reserved_bytes: int
) -> float:
    """The highest fraction that leaves room for a reserve, and for what vLLM takes beside it."""

    def share(pool: Pool) -> float:
        room = pool.room(reserved_bytes)
        if _counts_neighbours(situation):
            # A cap would count their use twice.
            room = pool.total_bytes - reserved_bytes
        return (room - outside_bytes) / pool.sharers / pool.total_bytes

    return round_down(min(map(share, memory)))


def _counts_neighbours(situation: Situation) -> bool:
    """Whether vLLM takes other processes' use out of the fraction itself."""
    return situation.regime is Regime.SUBTRACTS and not situation.on_cpu


def _may_fit_narrowly(situation: Situation, memory: tuple[Pool, ...], reserve: int) -> bool:
    """Whether the line could work as it is, although the estimates say that it will not."""
    if situation.may_check_after_all and not reserve:
        return True
    # A wish of the user's for free memory is kept by the estimates, for lack of anything better.
    if situation.request.options.reserve_bytes is not None:
        return False
    smallest = 0 if situation.regime is Regime.MEASURES else _IDLE_LEAST_BYTES
    return situation.asked_fraction <= _fraction_leaving(situation, memory, smallest, reserve)


def _has_no_retry(situation: Situation) -> bool:
    """Whether a cap could cost context that no failure, and so no remedy, would give back."""
    if situation.is_mended_at_the_cache and situation.unified:
        return False
    return situation.asks_for_auto or situation.request.options.attempts == 1


def _capped_start(situation: Situation, safe: float, ceiling: float) -> float:
    """The first attempt's fraction, where the line's own is not to be trusted."""
    asked = situation.asked_fraction
    if min(asked, safe) >= MIN_FRACTION:
        return min(asked, safe)
    if ceiling >= MIN_FRACTION:
        return min(asked, ceiling)
    # With no room at all, vLLM's own check is the quickest and safest way to fail.
    return asked if situation.regime.checks else MIN_FRACTION


def _pools_to_share(situation: Situation) -> tuple[Pool, ...]:
    memory = _pools_as_seen(situation)
    if not situation.request.maps_held_weights:
        return memory
    # All that is in use may be those weights, and then none of it is a neighbour's.
    return tuple(
        replace(pool, free_bytes=pool.total_bytes, spare_bytes=pool.total_bytes) for pool in memory
    )


def _highest_raise(situation: Situation) -> float:
    """How far the launcher may raise a fraction that the user did not give."""
    if situation.reading is None:
        return _HIGHEST_RAISE
    # Memory that only the engine could measure may be the host's too, as on an APU.
    return 1.0 if pools(situation) else 0


def _pools_as_seen(situation: Situation) -> tuple[Pool, ...]:
    """The pools, or in their place the engine's own reading of its fullest GPU."""
    memory, reading = pools(situation), situation.reading
    if reading is None:
        return memory
    free = reading.free_bytes
    # The engine does not see the limit of its cgroup.
    if situation.unified and memory and memory[0].free_bytes < memory[0].spare_bytes:
        free = min(free, memory[0].free_bytes - _process_bytes(memory[0]))
    name = memory[0].name if len(memory) == 1 else "the fullest GPU"
    return (Pool(name, reading.total_bytes, free, free),)


def highest_fraction(situation: Situation, plan: Plan, budget: Budget) -> float:
    """The highest that a mend or a retry would use, with the launcher's own margins given up."""
    fixed = situation.request.keeps("utilization") or situation.one_of_several_nodes
    highest = max(budget.ceiling, budget.as_asked)
    if fixed or (situation.is_capped_first and situation.fraction(plan) > highest):
        return situation.fraction(plan)
    return highest


def budgeted_fraction(situation: Situation) -> float:
    """The fraction at which the server holds no more than `--up-memory`, or 1."""
    size, memory = situation.request.options.memory_bytes, pools(situation)
    if size is None or not memory:
        return 1.0
    graphs = min(2 * graph_bytes(situation), _BUDGET_GRAPH_SHARE * size)
    if situation.on_cpu:
        outside = _CPU.least + _IDLE_LEAST_BYTES
    elif _counts_neighbours(situation):
        outside = graphs + _IDLE_LEAST_BYTES
    elif situation.unified:
        outside = min(_process_bytes(memory[0]) + graphs, _BUDGET_PROCESS_SHARE * size)
    else:
        outside = graphs + (_SEVERAL_GPUS if situation.request.workers > 1 else _ONE_GPU).tight

    def share(pool: Pool) -> float:
        others = pool.total_bytes - pool.free_bytes if _counts_neighbours(situation) else 0
        return (size - outside + others) / pool.sharers / pool.total_bytes

    return max(MIN_FRACTION, round_down(min(map(share, memory))))


def pools(situation: Situation) -> tuple[Pool, ...]:
    """The memory that was measured behind each worker."""
    if situation.on_cpu:
        measured = _cpu_pools(situation)
    else:
        found = (_gpu_pool(situation, index, gpu) for index, gpu in enumerate(situation.gpus))
        measured = tuple(pool for pool in found if pool and pool.total_bytes > 0)
    earlier = zip(measured, situation.earlier_memory, strict=False)
    then = tuple(
        replace(pool, free_bytes=free, spare_bytes=spare) for pool, (free, spare) in earlier
    )
    return then + measured[len(then) :]


def has_neighbours(situation: Situation) -> bool:
    """Whether others hold memory that they could give back."""
    memory = pools(situation)
    return any(it.total_bytes - it.spare_bytes > noise_bytes(situation, it) for it in memory)


def noise_bytes(situation: Situation, pool: Pool) -> float:
    in_ram = situation.unified or situation.on_cpu
    return pool.total_bytes * _RAM_NOISE_SHARE if in_ram else GPU_NOISE_BYTES


def _process_bytes(pool: Pool) -> int:
    """What vLLM's processes take of unified memory: "a few GiB", and less on a small board."""
    return min(4 * GIB, pool.total_bytes // 5)


def _sizes_itself(situation: Situation, reserve: int) -> bool:
    return situation.regime is Regime.MEASURES and reserve <= ENGINE_MARGIN_BYTES


def _gpu_pool(situation: Situation, index: int, gpu: Gpu) -> Pool | None:
    if not gpu.integrated:
        if gpu.total_bytes is None or gpu.free_bytes is None:
            return None
        return Pool(f"GPU {index} ({gpu.name})", gpu.total_bytes, gpu.free_bytes, gpu.free_bytes)
    ram, cgroup = situation.machine.ram, situation.machine.cgroup
    if ram is None:
        return None
    free = ram.free_bytes if situation.reads_mem_free else ram.available_bytes
    # Orin's driver can charge GPU memory to the cgroup. Thor's and Spark's do not.
    if cgroup and gpu.capability in (ORIN, None):
        free = min(free, cgroup.headroom_bytes)
    return Pool(f"unified memory ({gpu.name})", ram.total_bytes, free, ram.available_bytes)


def _cpu_pools(situation: Situation) -> tuple[Pool, ...]:
    machine, workers = situation.machine, situation.request.workers
    nodes = machine.nodes[:workers] or tuple(filter(None, [machine.ram]))
    return tuple(_cpu_pool(situation, node, math.ceil(workers / len(nodes))) for node in nodes)


def _cpu_pool(situation: Situation, node: Ram, sharers: int) -> Pool:
    cgroup, ram = situation.machine.cgroup, situation.machine.ram
    total = node.total_bytes
    free = min(node.available_bytes, (ram or node).available_bytes)
    if cgroup is None:
        return Pool("host RAM", total, free, free, sharers)
    headroom = cgroup.headroom_bytes
    if cgroup.at_top and cgroup.limit_bytes < total and situation.engine.has(CPU_READS_CGROUP):
        # vLLM then takes the limit for its total, and counts the page cache as used.
        total, headroom = cgroup.limit_bytes, max(0, cgroup.limit_bytes - cgroup.used_bytes)
    workers = situation.request.workers
    if headroom / workers < free / sharers:
        return Pool("host RAM (cgroup limit)", total, headroom, headroom, workers)
    return Pool("host RAM", total, free, free, sharers)


def _serving_allowance(situation: Situation, reading: EngineReading) -> Allowance:
    usual = min(_SERVING_BYTES, reading.free_bytes * _MAX_ALLOWANCE_SHARE)
    if situation.unified or situation.machine.wsl:
        # The API server has yet to grow, and WSL2 fails before all that it shows is taken.
        tight = min(usual, reading.total_bytes * _RAM_NOISE_SHARE)
        return Allowance(0, tight, 2 * tight)
    tight = max(_SEGMENT_BYTES * reading.layers, _SERVING_SHARE * reading.room_bytes)
    return Allowance(0, tight, max(tight, usual))


def _allowance(
    situation: Situation, memory: tuple[Pool, ...], reserve: int, graphs: int
) -> Allowance:
    """What vLLM is expected to take outside its fraction, with `graphs` bytes for its graphs."""
    if situation.on_cpu:
        return _CPU
    if situation.regime is Regime.SUBTRACTS:
        return Allowance(0, graphs, graphs)
    if _sizes_itself(situation, reserve):
        return Allowance(0, 0, 0)
    if situation.reading:
        # An extensible cache is sized after the allocator has taken its part.
        is_counted = situation.regime is Regime.MEASURES
        more = graphs + (0 if is_counted else situation.reading.overrun_bytes)
        return _serving_allowance(situation, situation.reading).plus(0, more, more)
    if situation.unified:
        # On a small board models are small, and so are their graphs.
        processes, graphs = _process_bytes(memory[0]), min(2 * graphs, memory[0].total_bytes // 50)
        return Allowance(processes / 2, processes + graphs, processes + graphs)
    base = _SEVERAL_GPUS if situation.request.workers > 1 else _ONE_GPU
    if situation.machine.wsl:
        base = base.plus(*_WSL_EXTRA)
    least = base.least
    if all(pool.total_bytes - pool.free_bytes <= _IDLE_USED_BYTES for pool in memory):
        least = _IDLE_LEAST_BYTES
    most = max(base.tight, min(pool.free_bytes for pool in memory) * _MAX_ALLOWANCE_SHARE)
    return Allowance(least, min(base.tight + graphs, most), min(base.usual + graphs, most))

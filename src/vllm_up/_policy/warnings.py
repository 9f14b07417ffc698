"""What a user should know of a start, although it changes nothing."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from vllm_up._machine.host import DROP_CACHES
from vllm_up._machine.readings import Machine
from vllm_up._memory.budget import has_neighbours, noise_bytes, pools
from vllm_up._memory.floor import unowned_bytes
from vllm_up._memory.placement import emptier_gpus
from vllm_up._policy.advice.memory import describe_holders, shrink_servers
from vllm_up._policy.lost import missing_bytes
from vllm_up._policy.recall import is_shortage
from vllm_up._request.grammar import UTILIZATION
from vllm_up._situation import Cause, Plan, Situation
from vllm_up._situation.failure import History
from vllm_up._situation.watch import read_watch
from vllm_up._units import show_bytes


def start_warnings(situation: Situation) -> Iterator[str]:
    if unowned := unowned_bytes(situation):
        yield (
            f"{show_bytes(unowned)} is in use but held by no process that can be seen from here; "
            f"unless another container uses the GPU, an earlier start left it: "
            f"free it by {DROP_CACHES}"
        )
    obstacles = {
        "no memory could be measured": not pools(situation),
        f"nodes have to match; give each the same {UTILIZATION}": situation.one_of_several_nodes,
        "--omni gives each stage its own memory": situation.request.is_omni,
        "the line gives the cache's size": situation.cache_is_fixed,
    }
    options = situation.request.options
    for flag, size in (
        ("--up-memory", options.memory_bytes),
        ("--up-reserve", options.reserve_bytes),
    ):
        if size and any(obstacles.values()):
            yield f"{flag} is not applied, because {next(filter(obstacles.get, obstacles))}"
    if options.restarts and situation.one_of_several_nodes:
        yield "--up-restarts is not applied, because all nodes have to start again together"
    if other := emptier_gpus(situation):
        yield f"others hold memory on the GPU that vLLM takes; {other.advice}"
    yield from _watch_warnings(situation)


def _watch_warnings(situation: Situation) -> Iterator[str]:
    watch, given = read_watch(situation), situation.request.options.hang_timeout_s
    if watch is None and given and given < math.inf:
        yield "--up-hang-timeout is not applied, because this vLLM has no HTTP address to ask"
    if watch is None or watch.endpoint is None:
        return
    if watch.may_block:
        yield (
            f"with {watch.may_block} a client can keep a healthy engine from answering, "
            "so only a stopped process shows a hang"
        )
    elif watch.is_stage and not watch.has_health_route:
        yield (
            f"with {watch.is_stage} this vLLM's engine cannot be asked safely, "
            "so only a silent API server shows a hang"
        )
    elif watch.no_gauges and not watch.has_health_route:
        yield f"{watch.no_gauges}, so only a stopped process or a silent API server shows a hang"


def neighbour_warnings(situation: Situation, plan: Plan, history: History) -> Iterator[str]:
    """Who holds the memory that a context was cut for, and how to get it back."""
    cut, causes = plan.context_change, {each.failure.cause for each in history}
    is_by_model = Cause.CONTEXT_OVER_MODEL in causes and not any(map(is_shortage, history))
    is_by_wish = situation.request.options.memory_bytes
    if not (cut and has_neighbours(situation)) or is_by_model or is_by_wish:
        return
    ways = [other.advice] if (other := emptier_gpus(situation)) else []
    if ways := ways + shrink_servers(*situation.gpus):
        yield f"the context is cut to {cut.new}; for more, {'; or '.join(ways)}"
    elif who := describe_holders(*situation.gpus):
        yield f"the context is cut to {cut.new} beside {who}"


def budget_warnings(before: Situation, measure: Callable[[], Machine]) -> Iterator[str]:
    """What graphs take outside the fraction is known only once they are there."""
    size, reserve = before.request.options.memory_bytes, before.request.options.reserve_bytes
    if not (size or reserve) or before.one_of_several_nodes or not pools(before):
        return
    now = replace(before, machine=measure())
    for pool in pools(now):
        if reserve and pool.spare_bytes < reserve - noise_bytes(now, pool):
            left, wanted = show_bytes(pool.spare_bytes), show_bytes(reserve)
            yield f"{pool.name} has {left} left, though --up-reserve is {wanted}"
    if size and (taken := missing_bytes(before, now.machine)) > size:
        yield (
            f"{show_bytes(taken)} less is free than before this start, though --up-memory is "
            f"{show_bytes(size)}; unless a neighbour took it, lower that, or pass --enforce-eager"
        )

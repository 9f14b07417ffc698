"""What a start learns from the deaths of earlier servers. The line keeps its context."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from vllm_up._engine.release import Regime
from vllm_up._memory.budget import ENGINE_MARGIN_BYTES, pools, round_down
from vllm_up._policy.decide import apply
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.remedies.cache import drop_spare_cache
from vllm_up._policy.remedies.graphs import go_eager
from vllm_up._policy.remedies.host import spawn_as_usual
from vllm_up._policy.remedies.kernels import use_piecewise_graphs
from vllm_up._request.grammar import KV_CACHE_BYTES, UTILIZATION
from vllm_up._situation import Cause, Death, Detail, Ending, Failure, Plan, Situation
from vllm_up._units import GIB, show_bytes

MAX_DEATHS = 20
# Faults that are further apart than this are no reason to slow a server down for good.
_REPEAT_S = 7 * 24 * 3600
_MARGIN_BYTES = GIB // 2
_OF_MEMORY = (Cause.OOM_UNKNOWN, Cause.HOST_OOM)


def worth_learning(failed: FailedAttempt, ending: Ending, at: float) -> Death | None:
    situation, cause = failed.situation, failed.failure.cause
    # A bare SIGKILL may be anyone's, and only a cache in RAM can have been at fault.
    of_ram = ending.lack_of_ram and (situation.unified or situation.on_cpu)
    of_graph = (
        cause == Cause.GPU_FAULT
        and failed.shows(Detail.GRAPHS)
        and not failed.shows(Detail.HARDWARE)
    )
    if situation.one_of_several_nodes:
        return None
    if not (cause == Cause.OOM_UNKNOWN or of_ram or of_graph):
        return Death(Failure(Cause.FORKING), at) if cause == Cause.HANG and ending.forked else None
    figures = {**failed.failure.figures, "utilization": _fraction_taken(failed)}
    figures["fixed_bytes"] = failed.fixed_cache_bytes or 0
    return Death(Failure(cause, figures=figures), at)


def with_lessons(situation: Situation, plan: Plan, deaths: Sequence[Death]) -> Plan:
    situation = situation.as_run(plan)
    for death in deaths:
        if death.failure.cause in _OF_MEMORY:
            plan = _leave_more_room(situation, plan, death.failure)
        elif death.failure.cause == Cause.FORKING:
            reason = "a server that had been forked hung"
            plan = _retold(
                plan, apply(spawn_as_usual, FailedAttempt(situation, plan, death.failure)), reason
            )
    faults = [death for death in deaths if death.failure.cause == Cause.GPU_FAULT]
    for earlier, later in itertools.pairwise(faults):
        if later.at - earlier.at <= _REPEAT_S:
            plan = _step_down(situation, plan, later.failure)
    return plan


def _fraction_taken(failed: FailedAttempt) -> float:
    """An extensible cache stops short of its fraction where less is free."""
    if failed.situation.regime is not Regime.MEASURES:
        return failed.fraction
    memory = pools(failed.situation)
    rooms = ((pool.free_bytes - ENGINE_MARGIN_BYTES) / pool.total_bytes for pool in memory)
    return max(0, round_down(min([failed.fraction, *rooms])))


def _leave_more_room(situation: Situation, plan: Plan, death: Failure) -> Plan:
    fixed, now = int(death.figures.get("fixed_bytes", 0)), FailedAttempt(situation, plan, death)
    flag, then = (KV_CACHE_BYTES, fixed) if fixed else (UTILIZATION, now.figure("utilization") or 0)
    # The remedy is that for a cache which was too large for what stood beside it.
    ran = FailedAttempt(
        situation,
        replace(plan, flags={**plan.flags, flag: then}),
        replace(death, cause=Cause.OOM_KV_ALLOC),
    )
    # Without the cache's size nothing shows what is spare, and `auto` would pay with context.
    is_blind = ran.requests_cached is None and ran.line.text("--max-model-len") in ("auto", "-1")
    if is_blind or (smaller := apply(drop_spare_cache, ran)) is None:
        return plan if fixed else _keep_margins(plan, ran)
    old = now.line.count(flag) or 0 if fixed else situation.fraction(plan)
    if not (new := smaller.flags[flag]) or float(new) >= old:
        return plan
    given_up = (then - float(new)) * (1 if fixed else ran.total_bytes or 0)
    reason = f"memory ran out under load, so {show_bytes(given_up)} of spare cache makes room"
    return replace(plan.with_flag(flag, old, new, reason), fraction_limit=smaller.fraction_limit)


def _keep_margins(plan: Plan, ran: FailedAttempt) -> Plan:
    """No cache was spare. This counts only for a context that has to be cut anyway."""
    if not ran.total_bytes:
        return plan
    limit = round_down(ran.fraction - _MARGIN_BYTES / ran.total_bytes)
    return replace(plan, serving_limit=min(plan.serving_limit, limit))


def _step_down(situation: Situation, plan: Plan, fault: Failure) -> Plan:
    failed = FailedAttempt(situation, plan, replace(fault, details=frozenset([Detail.GRAPHS])))
    fewer = apply(use_piecewise_graphs, failed) or apply(go_eager, failed)
    return _retold(
        plan, fewer, "CUDA graphs faulted again while serving; fewer of them decode more slowly"
    )


def _retold(plan: Plan, new: Plan | None, reason: str) -> Plan:
    if new is None:
        return plan
    changes = (replace(each, reason=reason) for each in new.changes_since(plan))
    return replace(new, changes=plan.changes).noting(*changes)

"""What a start learns from the deaths of earlier servers. The line keeps its context."""

import re
from dataclasses import replace

from vllm_up._engine.release import Regime
from vllm_up._memory.budget import ENGINE_MARGIN_BYTES, pools, round_down
from vllm_up._policy.decide import apply
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.remedies.cache import drop_spare_cache
from vllm_up._policy.remedies.graphs import go_eager
from vllm_up._policy.remedies.host import spawn_as_usual, use_fewer_threads
from vllm_up._policy.remedies.kernels import (
    take_named_switch,
    turn_off_component,
    use_piecewise_graphs,
)
from vllm_up._request.grammar import KV_CACHE_BYTES, MAX_MODEL_LEN, UTILIZATION
from vllm_up._situation import Cause, Detail, Ending, Failure, Plan, Situation
from vllm_up._situation.causes import GPU_OUT_OF_MEMORY
from vllm_up._situation.failure import History, Incident
from vllm_up._units import GIB, show_bytes

_MARGIN_BYTES = GIB // 2
# As with a fault, an earlier kernel may have caused it.
_REPORTED_LATE = r"(?i)(?:CUDA|HIP)(?: error:)? unknown error"
_SWITCHES = (take_named_switch, turn_off_component, use_fewer_threads)
_OF_CODE = (
    Cause.KERNEL,
    Cause.COMPILE,
    Cause.GPU_FAULT,
    Cause.HANG,
    Cause.ENGINE_BUG,
    Cause.BROKEN_INSTALL,
    Cause.OTHER,
)


def worth_learning(failed: FailedAttempt, ending: Ending) -> Failure | None:
    """What a later start may go by, if anything. It quotes no log, which may hold prompts."""
    situation, cause = failed.situation, failed.failure.cause
    if situation.one_of_several_nodes:
        return None
    if cause == Cause.HANG and ending.forked:
        return Failure(Cause.FORKING)
    if switch := _switch_lesson(failed):
        return switch
    # Only a cache in RAM can have been at fault for a lack of that.
    is_proved = cause == Cause.HOST_OOM and (ending.guard or ending.lack_of_ram)
    of_ram = is_proved and (situation.unified or situation.on_cpu)
    in_graph = failed.shows(Detail.GRAPHS) and not failed.shows(Detail.HARDWARE)
    if not (cause == Cause.OOM_UNKNOWN or of_ram or (cause == Cause.GPU_FAULT and in_graph)):
        return None
    figures = {**failed.failure.figures, "utilization": _fraction_taken(failed)}
    figures["fixed_bytes"] = failed.fixed_cache_bytes or 0
    return Failure(cause, figures=figures)


def _switch_lesson(failed: FailedAttempt) -> Failure | None:
    """A death in a part that vLLM can do without, if the launcher may switch that off."""
    death = failed.failure
    details = death.details & {Detail.THREADS}
    length = failed.plan.flags.get(MAX_MODEL_LEN)
    figures = {"fitted_len": length} if isinstance(length, int) else {}
    is_late = re.search(_REPORTED_LATE, death.exception or "")
    lesson = Failure(Cause.GPU_FAULT if is_late else death.cause, figures=figures, details=details)
    lesson = replace(lesson, component=death.component, named_switch=death.named_switch)
    return lesson if _switched(replace(failed, failure=lesson)) else None


def _switched(failed: FailedAttempt) -> Plan | None:
    # A start that fails for a switch has to be repeated without it.
    if failed.situation.request.options.attempts == 1:
        return None
    plans = (apply(remedy, failed) for remedy in _SWITCHES)
    return next((plan for plan in plans if plan and not plan.runs_like(failed.plan)), None)


def is_of_switch(incident: Incident) -> bool:
    failure = incident.failure
    has_switch = failure.component or failure.named_switch or Detail.THREADS in failure.details
    return incident.is_death and bool(has_switch)


def may_be_of_switch(failure: Failure) -> bool:
    """Whether a start can fail so for what runs in place of a part, which may take more memory."""
    return failure.cause in (*_OF_CODE, *GPU_OUT_OF_MEMORY, Cause.HOST_OOM, Cause.DRIVER)


def disproves_switches(death: Failure) -> bool:
    """Whether what runs in place of a part may itself have failed, and so may be the worse."""
    is_unexplained = not (death.component or death.named_switch or Detail.SILENT in death.details)
    return death.cause in _OF_CODE and is_unexplained


def with_lesson(situation: Situation, plan: Plan, history: History) -> Plan:
    """The plan after the death with which this history ends."""
    situation, death = situation.as_run(plan), history[-1].failure
    if is_of_switch(history[-1]):
        switched = _switched(FailedAttempt(situation, plan, death))
        alike = [it for it in history if it.is_death and it.failure.component == death.component]
        # One fault may be chance, or an earlier kernel's.
        if switched is None or (death.cause == Cause.GPU_FAULT and len(alike) == 1):
            return plan
        reason = switched.changes[-1].reason
        return _retold(plan, switched, f"an earlier server died: {reason}")
    if death.cause in (Cause.OOM_UNKNOWN, Cause.HOST_OOM):
        return _leave_more_room(situation, plan, death)
    if death.cause == Cause.FORKING:
        spawned = apply(spawn_as_usual, FailedAttempt(situation, plan, death))
        return _retold(plan, spawned, "a server that had been forked hung")
    # One fault may be chance.
    if death.cause == Cause.GPU_FAULT and count_graph_faults(history) > 1:
        return _step_down(situation, plan, death)
    return plan


def count_graph_faults(history: History) -> int:
    faults = (each for each in history if each.is_death and each.failure.cause == Cause.GPU_FAULT)
    return sum(not is_of_switch(each) for each in faults)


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
    # Without the cache's size nothing shows what is spare. `auto` would pay for a wrong guess with
    # context, and a single attempt with the server.
    is_unchecked = ran.line.text(MAX_MODEL_LEN) in ("auto", "-1") or ran.line.options.attempts == 1
    is_blind = ran.requests_cached is None and is_unchecked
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
    """The new plan, if there is one, with this as the reason for its changes."""
    if new is None:
        return plan
    changes = (replace(each, reason=reason) for each in new.changes_since(plan))
    return replace(new, changes=plan.changes).noting(*changes)

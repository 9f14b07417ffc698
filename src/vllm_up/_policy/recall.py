"""Takes up an earlier launch of the same thing, as far as its causes can be seen to hold.

What is remembered is not the plan but the failures that led to it, and the same rules make the
plan again. So a file on a shared volume can do no more than vLLM's log could: it cannot name a
flag or a variable, or cross a limit of the user's.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from vllm_up._memory.budget import graph_bytes, has_neighbours, noise_bytes, pools, read_budget
from vllm_up._policy.decide import Verdict, decide
from vllm_up._policy.responses import RESPONSES, Holds
from vllm_up._request.grammar import UTILIZATION
from vllm_up._situation import Cause, Detail, Failure, Plan, Situation
from vllm_up._units import GIB, MIB, show_bytes

TRYING, WORKED, HOPELESS = "trying", "worked", "hopeless"
HOPELESS_FOR_S = 600
MAX_STEPS = 100
_SAME_FREE_SHARE = 0.05

FirstPlan = Callable[[Situation], tuple[Plan, list[str]]]


@dataclass(frozen=True)
class Step:
    failure: Failure
    # It was answered with the surest remedy, or by no more than a guess.
    surest: bool = False
    guessed: bool = False

    @property
    def is_in_place(self) -> bool:
        return Detail.IN_PLACE in self.failure.details


@dataclass(frozen=True)
class Record:
    outcome: str
    steps: tuple[Step, ...]
    # Free and spare bytes of each pool of memory, as the launch measured them.
    memory: tuple[tuple[int, int], ...]
    # This boot and these GPUs, and the time.
    place: str
    saved_at: float
    # A digest of the model's files, and the free space in /dev/shm. Early records lack both.
    model: str | None = None
    shm_free_bytes: int | None = None


@dataclass(frozen=True)
class Present:
    """What a record is compared with, beside the machine."""

    place: str = ""
    time: float = 0
    model: str | None = None
    model_is_folder: bool = False


@dataclass(frozen=True)
class Recalled:
    # With only those steps that still hold.
    record: Record
    plan: Plan
    # If it gave up: why, and each attempt that it made.
    verdict: Verdict | None = None
    tried: tuple[tuple[Plan, Failure], ...] = ()

    @property
    def outcome(self) -> str:
        return self.record.outcome if self.verdict or self.record.outcome == WORKED else TRYING


def memory_of(situation: Situation) -> tuple[tuple[int, int], ...]:
    return tuple((pool.free_bytes, pool.spare_bytes) for pool in pools(situation))


def recall(situation: Situation, record: Record, first: FirstPlan, now: Present) -> Recalled | None:
    hopeless, is_here = record.outcome == HOPELESS, record.place == now.place
    is_recent = is_here and 0 <= now.time - record.saved_at < HOPELESS_FOR_S
    if situation.request.options.fresh or (hopeless and not is_recent):
        return None
    holds = _what_holds(situation, record, now)
    steps = tuple(step for step in record.steps if RESPONSES[step.failure.cause].holds in holds)
    end = record.steps[-1] if hopeless and steps and steps[-1] is record.steps[-1] else None
    memory = record.memory if _same_memory(situation, record) else memory_of(situation)
    then = replace(situation, earlier_memory=memory)
    plan, used = replay(then, first(then)[0], steps[:-1] if end else steps)
    verdict = None
    if end:
        left = max(0, situation.request.options.attempts - len(attempts_among(plan.history)) - 1)
        decision = decide(then, plan, end.failure, attempts_left=left, exit_code=None)
        verdict = decision if isinstance(decision, Verdict) else None
    if not used and not verdict:
        return None
    tried = (*plan.history, (plan, end.failure)) if end and verdict else ()
    if verdict and is_of_memory(verdict.failure):
        # If the shortage has ended unseen, cuts that never helped must not be what is served.
        used = tuple(itertools.takewhile(lambda step: not is_of_memory(step.failure), used))
        plan = tried[len(used)][0]
    # The plugin caps by CUDA's own figures, where vLLM would fail.
    if situation.is_capped_first or (UTILIZATION in plan.flags and not situation.may_be_mended):
        plan = fit_to_present(situation, plan, "a little less is free now") or plan
    return Recalled(replace(record, steps=used, memory=memory), plan, verdict, tried)


def attempts_among(history: Sequence[tuple[Plan, Failure]]) -> tuple[tuple[Plan, Failure], ...]:
    """The failures that ended an attempt."""
    return tuple(each for each in history if Detail.IN_PLACE not in each[1].details)


def replay(
    situation: Situation, plan: Plan, steps: Sequence[Step]
) -> tuple[Plan, tuple[Step, ...]]:
    """The plan that these failures lead to, and those of them that led anywhere."""
    used = []
    for step in steps:
        left = 1 if step.surest else 2
        decision = decide(situation, plan, step.failure, attempts_left=left, exit_code=None)
        if isinstance(decision, Plan):
            plan = decision
            used.append(step)
    return plan, tuple(used)


def _what_holds(situation: Situation, record: Record, now: Present) -> set[Holds]:
    shm, then_free = situation.machine.shm, record.shm_free_bytes
    same_model = None in (record.model, now.model) or record.model == now.model
    # A cache of a given size is the same, however much RAM is free.
    shortages = (s.failure for s in record.steps if is_of_memory(s.failure))
    is_fixed = situation.on_cpu and all(is_of_fixed_cache(situation, each) for each in shortages)
    # A neighbour may leave during vLLM's imports, and something has to show when those are over.
    is_shown = situation.request.logs_progress or situation.may_be_mended
    is_sure = is_shown or not has_neighbours(situation)
    seen = {
        Holds.LINE: True,
        Holds.MEMORY: same_model and (is_fixed or (is_sure and _same_memory(situation, record))),
        Holds.HOST: record.place == now.place,
        Holds.SHM: shm and then_free is not None and shm.free_bytes <= then_free + MIB,
        Holds.FOLDER: now.model_is_folder and same_model,
    }
    return {holds for holds, is_seen in seen.items() if is_seen}


def is_of_memory(failure: Failure) -> bool:
    return RESPONSES[failure.cause].holds is Holds.MEMORY


def is_of_fixed_cache(situation: Situation, failure: Failure) -> bool:
    return situation.cache_is_fixed and failure.cause == Cause.KV_TOO_SMALL


def fit_to_present(situation: Situation, plan: Plan, why: str) -> Plan | None:
    """A lower fraction, if a plan that rests on an earlier reading needs one."""
    budget = read_budget(situation.as_run(plan))
    fraction = situation.fraction(plan)
    if budget is None or fraction <= max(budget.bare_ceiling, budget.as_asked):
        return None
    if not situation.request.may_change(UTILIZATION):
        return None
    if situation.on_cpu and (situation.cache_is_fixed or situation.ignores_fraction):
        return None
    reason = f"{why}: {show_bytes(budget.tightest.free_bytes)}"
    return plan.with_flag(UTILIZATION, fraction, max(budget.start, budget.ceiling), reason)


def _same_memory(situation: Situation, record: Record) -> bool:
    """A little less may be free, but no more: that could be all that the line had lacked."""
    now, budget = pools(situation), read_budget(situation)
    if len(now) != len(record.memory):
        return False
    # Where vLLM saw far less than we had, a neighbour had come, and the plan is for living with it.
    refusals = (step.failure for step in record.steps if step.failure.cause == Cause.FREE_MEMORY)
    seen = min(filter(None, (each.figures.get("free_gib") for each in refusals)), default=math.inf)
    most = seen * GIB + (max(GIB, budget.allowance_bytes - graph_bytes(situation)) if budget else 0)
    return min((pool.free_bytes for pool in now), default=0) <= most and all(
        then * (1 - _SAME_FREE_SHARE) <= pool.spare_bytes <= then + noise_bytes(situation, pool)
        for pool, (_free, then) in zip(now, record.memory, strict=True)
    )

"""Takes up an earlier launch of the same thing. Pure.

What is remembered is not the plan but the failures that led to it, and the same rules make the
plan again. So a file on a shared volume can do no more than vLLM's log could: it cannot name a
flag or a variable, or cross a limit of the user's.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from vllm_up._diagnosis.causes import BY_NAME
from vllm_up._policy.decide import Verdict, decide
from vllm_up._request.grammar import UTILIZATION
from vllm_up._situation import Failure, Plan, Situation
from vllm_up._situation.budget import pools, read_budget
from vllm_up._units import GIB, show_bytes

TRYING, WORKED, HOPELESS = "trying", "worked", "hopeless"
HOPELESS_FOR_S = 600
MAX_STEPS = 100
_SAME_FREE_SHARE = 0.05
# A little more free memory may be all that a hopeless start lacked.
_HOPEFUL_SHARE = 0.01

FirstPlan = Callable[[Situation], tuple[Plan, list[str]]]


@dataclass(frozen=True)
class Step:
    failure: Failure
    # It was answered with the surest remedy, or by no more than a guess.
    surest: bool = False
    guessed: bool = False


@dataclass(frozen=True)
class Record:
    outcome: str
    steps: tuple[Step, ...]
    # Free and spare bytes of each pool of memory, as the launch measured them.
    memory: tuple[tuple[int, int], ...]
    # This boot and these GPUs, and the time.
    place: str
    saved_at: float


@dataclass(frozen=True)
class Recalled:
    record: Record
    plan: Plan
    verdict: Verdict | None = None

    @property
    def outcome(self) -> str:
        return self.record.outcome if self.verdict or self.record.outcome == WORKED else TRYING


def memory_of(situation: Situation) -> tuple[tuple[int, int], ...]:
    return tuple((pool.free_bytes, pool.spare_bytes) for pool in pools(situation))


def is_hopeless(situation: Situation, failure: Failure) -> bool:
    if failure.cause == "host_oom":
        # Elsewhere the host's RAM is no part of what is measured.
        return situation.unified or situation.machine.cgroup is not None
    return not BY_NAME[failure.cause].may_heal


def recall(
    situation: Situation, record: Record, first: FirstPlan, place: str, now: float
) -> Recalled | None:
    if situation.request.options.fresh:
        return None
    hopeless = record.outcome == HOPELESS
    is_recent = record.place == place and 0 <= now - record.saved_at < HOPELESS_FOR_S
    if not _same_memory(situation, record, hopeless=hopeless) or (hopeless and not is_recent):
        return None
    then = replace(situation, earlier_memory=record.memory)
    plan, attempts = first(then)[0], situation.request.options.attempts
    for number, step in enumerate(record.steps, 1):
        left = 1 if step.surest else 2
        if hopeless and number == len(record.steps):
            left = max(0, attempts - number)
        decision = decide(then, plan, step.failure, attempts_left=left, exit_code=None)
        if isinstance(decision, Verdict):
            is_its_end = hopeless and number == len(record.steps)
            return Recalled(record, plan, decision) if is_its_end else None
        plan = decision
    return Recalled(record, fit_to_present(situation, plan, "a little less is free now") or plan)


def fit_to_present(situation: Situation, plan: Plan, why: str) -> Plan | None:
    """A lower fraction, if a plan that rests on an earlier reading needs one."""
    budget = read_budget(situation.as_run(plan))
    fraction = situation.fraction(plan)
    if budget is None or fraction <= budget.utmost or situation.request.keeps("utilization"):
        return None
    if situation.on_cpu and (situation.cache_is_fixed or situation.ignores_fraction):
        return None
    reason = f"{why}: {show_bytes(budget.tightest.free_bytes)}"
    return plan.with_flag(UTILIZATION, fraction, max(budget.start, budget.ceiling), reason)


def _same_memory(situation: Situation, record: Record, *, hopeless: bool) -> bool:
    # A cache of a given size is the same, however much RAM is free.
    if situation.on_cpu and situation.cache_is_fixed and _only_of_cache(record.steps):
        return True
    now, budget = memory_of(situation), read_budget(situation)
    if len(now) != len(record.memory):
        return False
    # Where vLLM saw far less than we had, a neighbour had come, and the plan is for living with it.
    refusals = (step.failure for step in record.steps if step.failure.cause == "free_memory")
    seen = min(filter(None, (each.figures.get("free_gib") for each in refusals)), default=math.inf)
    most = seen * GIB + (budget.allowance_bytes if budget else 0)
    above = _HOPEFUL_SHARE if hopeless else _SAME_FREE_SHARE
    tightest_now = min((free for free, _spare in now), default=0)
    return tightest_now <= most * (1 + _SAME_FREE_SHARE) and all(
        then * (1 - _SAME_FREE_SHARE) <= free <= then * (1 + above)
        for (_, free), (_, then) in zip(now, record.memory, strict=True)
    )


def _only_of_cache(steps: Sequence[Step]) -> bool:
    return all(step.failure.cause in ("kv_too_small", "context_over_model") for step in steps)

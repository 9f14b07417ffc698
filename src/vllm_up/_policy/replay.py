"""The plan of a launch, which is always its first plan with its history replayed on it."""

from dataclasses import dataclass, field, replace

from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._memory.budget import pools
from vllm_up._policy import lost
from vllm_up._policy.decide import Verdict, blamed_flags, decide
from vllm_up._policy.failed import FailedAttempt, Tried
from vllm_up._policy.first import opening_plan
from vllm_up._policy.lessons import with_lesson
from vllm_up._policy.threshold import with_threshold
from vllm_up._request.grammar import UTILIZATION
from vllm_up._situation import Detail, Plan, Situation
from vllm_up._situation.failure import History, Incident


@dataclass(frozen=True)
class Course:
    """What a history comes to."""

    plan: Plan = field(default_factory=Plan)
    # Those of the first plan.
    warnings: tuple[str, ...] = ()
    # Each failure of a start that counted, with the plan that met it.
    tried: tuple[Tried, ...] = ()
    # No plan follows the last failure, so `plan` is still the one that met it.
    verdict: Verdict | None = None
    # The settings that deaths have changed.
    learned: frozenset[str] = frozenset()
    # What the driver has kept of unified memory, and whether a plan has been lowered for that.
    lost_bytes: float = 0
    was_lowered: bool = False

    @property
    def answered(self) -> tuple[Tried, ...]:
        """Those that led to the plan. A failure that led nowhere does not bear on later ones."""
        return self.tried[:-1] if self.verdict else self.tried


def replay(situation: Situation, checkpoint: Checkpoint | None, history: History) -> Course:
    """Answers each failure in the memory that was free then, so the same plan comes out again."""
    situation = with_threshold(situation, checkpoint)
    moments = [replace(situation, earlier_memory=each.seen.memory) for each in history]
    moments.append(situation)
    plan, warnings = opening_plan(moments[0], checkpoint)
    course = Course(plan, tuple(warnings))
    for index, incident in enumerate(history):
        then, later = moments[index], moments[index + 1]
        if incident.is_death:
            course = _after_death(course, then, history[: index + 1])
        else:
            course = _after_failure(course, then, incident)
        if incident.lost_bytes and not course.verdict:
            course = _after_loss(course, later, incident)
        elif pools(later) != pools(then):
            course = _after_drift(course, later)
    return course


def _after_death(course: Course, situation: Situation, so_far: History) -> Course:
    plan = with_lesson(situation, course.plan, so_far)
    changed = {change.setting for change in plan.changes_since(course.plan)}
    return replace(course, plan=plan, learned=course.learned | changed)


def _after_failure(course: Course, situation: Situation, incident: Incident) -> Course:
    earlier = course.answered
    failed = FailedAttempt(situation, course.plan, incident.failure, earlier)
    decision = decide(situation, course.plan, incident, earlier)
    if course.lost_bytes:
        decision = lost.review(decision, failed.failure, course.lost_bytes, course.was_lowered)
    tried = (*earlier, Tried(course.plan, incident, was_refusal=bool(blamed_flags(failed))))
    if isinstance(decision, Verdict):
        return replace(course, tried=tried, verdict=decision)
    return replace(course, tried=tried, verdict=None, plan=decision)


def _after_loss(course: Course, now: Situation, incident: Incident) -> Course:
    """Fits the plan to memory that an attempt did not give back."""
    if not now.unified:
        return replace(course, plan=lost.make_way(now, course.plan, incident.lost_bytes))
    course = replace(course, lost_bytes=course.lost_bytes + incident.lost_bytes)
    lower = lost.lower_fraction(now, course.plan, "memory did not come back, and less is free")
    if lower is None:
        return course
    failed = FailedAttempt(now, course.tried[-1].plan, incident.failure)
    failed = _without_visitor(failed, incident.lost_bytes)
    # The line's own `auto` finds its context in the smaller cache, where a number would be a guess.
    is_fitted = failed.shows(Detail.FITTED)
    plan = lower if is_fitted else lost.with_fitting_context(failed, lower)
    if plan and not course.was_lowered:
        return replace(course, plan=plan, was_lowered=True)
    return replace(course, verdict=lost.verdict_for(incident.failure, course.lost_bytes))


def _without_visitor(failed: FailedAttempt, lost_bytes: float) -> FailedAttempt:
    """The attempt at the fraction that was its own, if a neighbour took the rest as it loaded.

    vLLM counts such a neighbour against its cache, so a lower fraction does not cost that again.
    What the driver keeps, or what is taken after the sizing, leaves no such gap in vLLM's figures.
    """
    weights, cache, budget = failed.figure_bytes("weights_gib"), failed.cache_bytes, failed.budget
    if not (weights and cache and budget):
        return failed
    total = budget.tightest.total_bytes
    gap = failed.fraction * total - weights - cache
    taken = min(lost_bytes, gap - budget.allowance_bytes)
    if gap < lost_bytes or taken <= 0:
        return failed
    return failed.with_plan(failed.at_fraction(failed.fraction - taken / total, ""))


def _after_drift(course: Course, now: Situation) -> Course:
    """Fits a remembered plan to a little less memory. Elsewhere the plugin does, by CUDA's own."""
    if now.is_capped_first or (UTILIZATION in course.plan.flags and not now.may_be_mended):
        lower = lost.lower_fraction(now, course.plan, "a little less is free now")
        return replace(course, plan=lower or course.plan)
    return course

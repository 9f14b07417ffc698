"""A launch as one pure state machine: `step(state, event)` gives the next state and its actions.

    Began -> STARTING -> Ready -> SERVING -> Ended -> exit
               ^   |
        Measured   Ended, with a remedy left (else exit)
               |   v
             RECOVERING

An event that a stage has no rule for changes nothing.
"""

import enum
import functools
from dataclasses import dataclass, field, replace

from vllm_up._diagnosis.advice import DROP_CACHES
from vllm_up._diagnosis.diagnose import chose_too_little, diagnose_attempt
from vllm_up._diagnosis.log import LogSummary
from vllm_up._errors import EXIT_FAILURE, EXIT_NO_FIT, StoppedError
from vllm_up._policy.actions import Action, Do, Exit, Remember, Warn
from vllm_up._policy.decide import Verdict, decide
from vllm_up._policy.events import Began, Ended, Event, Logged, Measured, Ready
from vllm_up._policy.first import opening_plan
from vllm_up._policy.lost import LostMemory, missing_bytes
from vllm_up._policy.recall import (
    HOPELESS,
    MAX_STEPS,
    TRYING,
    WORKED,
    Step,
    is_hopeless,
    memory_of,
    recall,
)
from vllm_up._policy.remedies.context import context_warning
from vllm_up._request.grammar import ENFORCE_EAGER, MAX_MODEL_LEN
from vllm_up._request.secrets import quote
from vllm_up._situation import Change, Failure, Plan, Situation
from vllm_up._units import show_bytes


class Stage(enum.Enum):
    NEW = enum.auto()
    STARTING = enum.auto()
    RECOVERING = enum.auto()
    SERVING = enum.auto()


@dataclass(frozen=True)
class Launch:
    situation: Situation
    stage: Stage = Stage.NEW
    plan: Plan = field(default_factory=Plan)
    # The attempts that count against the limit.
    tried: tuple[tuple[Plan, Failure], ...] = ()
    # What a record of this launch holds: its failures, and the memory that its plans rest on.
    steps: tuple[Step, ...] = ()
    memory: tuple[tuple[int, int], ...] = ()
    lost: LostMemory = field(default_factory=LostMemory)

    @property
    def attempt(self) -> int:
        return len(self.tried) + 1


Transition = tuple[Launch, list[Action]]


def step(launch: Launch, event: Event) -> Transition:
    match launch.stage, event:
        case Stage.NEW, Began():
            return _begin(launch, event)
        case Stage.STARTING, Logged(summary) if chose_too_little(summary, _least_tokens(launch)):
            return launch, [Do.ABORT]
        case Stage.STARTING, Ready(summary):
            return _serve(launch, summary)
        case Stage.STARTING | Stage.SERVING, Ended():
            return _end(launch, event)
        case Stage.RECOVERING, Measured(machine):
            return _recover(launch, replace(launch.situation, machine=machine))
    return launch, []


def _begin(launch: Launch, began: Began) -> Transition:
    situation = launch.situation
    launch = replace(launch, stage=Stage.STARTING, memory=memory_of(situation))
    first = functools.partial(opening_plan, checkpoint=began.checkpoint)
    recalled = began.record and recall(situation, began.record, first, began.place, began.now)
    if not recalled:
        plan, warnings = first(situation)
        return _adopt(launch, plan, [*map(Warn, warnings)], Do.START)
    record, plan = recalled.record, recalled.plan
    launch = replace(launch, steps=record.steps, memory=record.memory)
    if recalled.verdict:
        tried = (*plan.history, (plan, record.steps[-1].failure))
        return _give_up(replace(launch, plan=plan, tried=tried), recalled.verdict, [recalled])
    if recalled.outcome == TRYING:
        launch = replace(launch, tried=plan.history[: situation.request.options.attempts - 1])
    return _adopt(launch, plan, [recalled], Do.START)


def _serve(launch: Launch, summary: LogSummary) -> Transition:
    figures, plan = summary.figures, launch.plan
    if plan.flags.get(MAX_MODEL_LEN) == "auto" and "fitted_len" in figures:
        reason = "vLLM chose the longest that fits" + context_warning(launch.situation)
        length, fitted = int(figures["max_model_len"]), int(figures["fitted_len"])
        plan = plan.noting(Change(MAX_MODEL_LEN, length, fitted, reason))
    launch = replace(launch, stage=Stage.SERVING)
    return _adopt(launch, plan, [_remember(launch, WORKED)], Do.SERVE)


def _end(launch: Launch, ended: Ended) -> Transition:
    ending, code = ended.ending, ended.ending.exit_code
    if ended.stopped_by and ended.was_ready:
        return launch, [Exit(code or 0, "stopped")]
    if ended.stopped_by:
        # A loading vLLM turns SIGTERM into a traceback and 1, or into SIGINT. Neither tells why.
        stop = StoppedError(ended.stopped_by)
        return launch, [Exit(0 if code == 0 else stop.exit_code, "stopped", stop)]
    # A node that has only workers seems ready by its log before its start is over.
    if ended.was_ready and not (launch.situation.follows_a_head and ended.summary.named):
        # vLLM exits with 0 when its engine has died, and no restart policy would act on that.
        code = EXIT_NO_FIT if ending.guard else code or EXIT_FAILURE
        return launch, [Exit(code, "failed", ending)]
    failure = diagnose_attempt(ended.summary, ending, _least_tokens(launch))
    evidence = quote(failure.evidence, launch.situation.request.secrets)
    return _retry(launch, replace(failure, evidence=evidence), code)


def _retry(launch: Launch, failure: Failure, exit_code: int | None) -> Transition:
    situation, plan = launch.situation, launch.plan
    left = situation.request.options.attempts - launch.attempt
    launch = replace(launch, stage=Stage.RECOVERING, tried=(*launch.tried, (plan, failure)))
    decision = decide(situation, plan, failure, attempts_left=left, exit_code=exit_code)
    decision = launch.lost.review(decision, failure)
    if isinstance(decision, Verdict):
        launch = replace(launch, steps=(*launch.steps, Step(failure)))
        outcome = HOPELESS if is_hopeless(situation, decision.failure) else None
        return _give_up(launch, decision, [_remember(launch, outcome)])
    guessed = failure.cause == "other" and ENFORCE_EAGER in decision.flags.keys() - plan.flags
    launch = replace(launch, steps=(*launch.steps, Step(failure, left == 1, guessed)))
    return _adopt(launch, decision, [_remember(launch, TRYING), failure], Do.AWAIT_MEMORY)


def _recover(launch: Launch, now: Situation) -> Transition:
    launch, (failed_plan, failure) = replace(launch, stage=Stage.STARTING), launch.tried[-1]
    if not (missing := missing_bytes(launch.situation.as_run(failed_plan), now.machine, failure)):
        return launch, [Do.START]
    less = f"{show_bytes(missing)} less is free than before the attempt"
    if not now.unified:
        return launch, [Warn(f"{less}; going on"), Do.START]
    lost, decision = launch.lost.face(missing, now, launch.plan, failure)
    launch = replace(launch, situation=now, lost=lost)
    warning = Warn(f"{less}; the driver may have kept it: free it by {DROP_CACHES}")
    if isinstance(decision, Verdict):
        return _give_up(launch, decision, [warning, Remember(None)])
    return _adopt(launch, decision, [warning, Remember(None)], Do.START)


def _adopt(launch: Launch, plan: Plan, before: list[Action], then: Do) -> Transition:
    return replace(launch, plan=plan), [*before, *plan.changes_since(launch.plan), then]


def _give_up(launch: Launch, verdict: Verdict, before: list[Action]) -> Transition:
    return launch, [*before, Exit(verdict.exit_code, "failed", verdict)]


def _remember(launch: Launch, outcome: str | None) -> Remember:
    steps = launch.steps
    if outcome == WORKED:
        steps = tuple(s for s in steps if not s.guessed and s.failure.cause != "memory_changed")
    # Nodes have to match, so none may go by what it alone has learned.
    is_unusual = launch.situation.one_of_several_nodes or launch.lost.missing_bytes
    return Remember(outcome if 0 < len(steps) <= MAX_STEPS and not is_unusual else None, steps)


def _least_tokens(launch: Launch) -> int:
    """The least length that vLLM may choose for itself: `auto` has no minimum of its own."""
    if launch.plan.flags.get(MAX_MODEL_LEN) == "auto":
        return launch.situation.min_context
    return launch.situation.request.options.min_context or 0

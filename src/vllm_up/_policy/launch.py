"""A launch as one pure state machine: `step(state, event)` gives the next state and its actions.

    Began -> STARTING -> SERVING -> exit, or RESTARTING and then as from the beginning
              ^    |
              |    +--> [INSPECTING ->] RECOVERING, after a failure -> exit, if no remedy is left
              |    +--> REPLANNING, once more memory is free or a remembered cut is disproved
              +-------- either of them, when the memory has been measured again

Nothing is cut or given up on an old reading. An event that a stage has no rule for changes nothing.
"""

import functools
from dataclasses import replace

from vllm_up._errors import StoppedError
from vllm_up._logs.diagnose import chose_too_little, diagnose_attempt
from vllm_up._logs.events import Ended, Logged, Ready, Reported, Suspected
from vllm_up._logs.log import LogSummary
from vllm_up._machine.host import DROP_CACHES
from vllm_up._machine.readings import Machine
from vllm_up._memory.budget import has_neighbours, pools
from vllm_up._policy.actions import (
    Action,
    Do,
    Exit,
    Pause,
    Remember,
    RememberDeaths,
    SetCodeAside,
    Warn,
    but_context,
)
from vllm_up._policy.death import after_death, restarted
from vllm_up._policy.decide import Verdict, decide, may_be_of_estimate
from vllm_up._policy.events import Began, Event, Inspected, Measured
from vllm_up._policy.first import opening_plan
from vllm_up._policy.inspected import with_findings
from vllm_up._policy.kept_code import for_next_start, suspects_kept_code
from vllm_up._policy.lessons import with_lessons
from vllm_up._policy.lost import gained_bytes, make_way, missing_bytes
from vllm_up._policy.mend import Transition, answer_report
from vllm_up._policy.offered import mismatch_warning, offered_too_much
from vllm_up._policy.recall import (
    HOPELESS,
    TRYING,
    WORKED,
    Step,
    attempts_among,
    is_of_fixed_cache,
    is_of_memory,
    memory_of,
    recall,
    replay,
)
from vllm_up._policy.remedies.context import context_warning
from vllm_up._policy.responses import RESPONSES
from vllm_up._policy.shortcuts import blame_shortcut, without_cleared
from vllm_up._policy.state import Launch, Stage
from vllm_up._policy.told import Told
from vllm_up._request.grammar import MAX_MODEL_LEN
from vllm_up._situation import Cause, Change, Detail, Ending, Failure, Plan, Situation
from vllm_up._units import show_bytes

# A neighbour that keeps freeing memory must not keep the server from starting.
_MAX_REPLANS = 3
# Memory that takes longer to come back after an attempt may have been a neighbour's.
_OWN_MEMORY_S = 5
_KILLED = Failure(
    Cause.HOST_OOM,
    ("the last attempt began and never ended",),
    details=frozenset([Detail.UNFINISHED]),
)


def step(launch: Launch, event: Event) -> Transition:
    match launch.stage, event:
        case Stage.NEW, Began():
            return _begin(replace(launch, began=event))
        case Stage.STARTING | Stage.SERVING | Stage.REPLANNING, Ended():
            return _end(launch, event)
        case Stage.STARTING, _:
            return _follow(launch, event)
        case Stage.SERVING, Suspected():
            return launch, [event]
        case Stage.RESTARTING, Measured(machine):
            return _begin(restarted(launch, replace(launch.situation, machine=machine)))
        case Stage.INSPECTING, Inspected() if launch.inspecting:
            failure, ending = launch.inspecting
            return _retry(launch, with_findings(failure, event), ending)
        case Stage.RECOVERING | Stage.REPLANNING, Measured(machine, waited_s):
            was_visited = launch.disturbed or waited_s > _OWN_MEMORY_S
            return _recover(replace(launch, disturbed=was_visited), machine)
    return launch, []


def _follow(launch: Launch, event: Event) -> Transition:
    match event:
        case Logged(summary):
            return _watch(replace(launch, log=summary))
        case Measured(machine):
            return _reconsider(launch, machine)
        case Reported():
            return answer_report(launch, event)
        case Ready(summary, offered_tokens):
            launch = replace(launch, log=summary)
            if failure := offered_too_much(launch, offered_tokens):
                return replace(launch, rejected=failure), [Do.ABORT]
            return _serve(launch, offered_tokens)
    return launch, []


def _begin(launch: Launch) -> Transition:
    forgets = bool(launch.situation.request.options.fresh and launch.began.deaths)
    if forgets:
        launch = replace(launch, began=replace(launch.began, deaths=()))
    launch, said = _planned(launch, launch.situation)
    said += [RememberDeaths(())] * forgets
    if launch.began.was_killed:
        plan, used = replay(launch.situation, launch.plan, [Step(_KILLED, guessed=True)])
        launch = replace(launch, plan=plan, steps=(*launch.steps, *used))
        why = "the last start never ended, as when the kernel kills a container for lack of RAM"
        said += [Warn(why), Remember(launch.record(TRYING))]
    return _start(launch, [*said, *launch.plan.changes])


def _planned(launch: Launch, situation: Situation) -> Transition:
    new, actions = _planned_to_start(launch, situation)
    plan = with_lessons(situation, new.plan, launch.began.deaths)
    learned = frozenset(change.setting for change in plan.changes_since(new.plan))
    kept = replace(new, restarts=launch.restarts, said_tokens=launch.said_tokens)
    return replace(kept, plan=plan, learned=learned), actions


def _planned_to_start(launch: Launch, situation: Situation) -> Transition:
    """From the beginning, but for what has failed for other reasons than free memory."""
    began, first = launch.began, functools.partial(opening_plan, checkpoint=launch.began.checkpoint)
    kept = [
        s
        for s in launch.steps
        if not is_of_memory(s.failure) or is_of_fixed_cache(situation, s.failure)
    ]
    new = Launch(situation, began=began, memory=memory_of(situation), replans=launch.replans)
    # The failures of this launch go before those of an earlier one.
    recalled = None
    if began.record and (launch.recalled or not kept):
        recalled = recall(situation, began.record, first, began.present)
    if recalled is None:
        plan, warnings = first(situation)
        plan, steps = replay(situation, plan, () if launch.recalled else kept)
        return replace(new, plan=plan, steps=steps, tried=attempts_among(plan.history)), [
            *map(Warn, warnings)
        ]
    record, plan, limit = recalled.record, recalled.plan, situation.request.options.attempts
    tried = attempts_among(plan.history)[: limit - 1] if recalled.outcome == TRYING else ()
    new = replace(new, plan=plan, tried=tried, steps=record.steps, memory=record.memory)
    return replace(new, recalled=recalled), [recalled]


def _start(launch: Launch, before: list[Action]) -> Transition:
    may_replan = has_neighbours(launch.situation) and launch.replans < _MAX_REPLANS
    launch = replace(launch, stage=Stage.STARTING, log=LogSummary(), told=Told(), looks={})
    launch = replace(launch, was_fitted=False, awaits_reading=may_replan)
    launch, context = _say_context(launch)
    return launch, [*but_context(before), *context, Do.START]


def _say_context(launch: Launch) -> Transition:
    """Reports the plan's context if it is a number, and has not been reported."""
    change, said = launch.plan.context_change, launch.said_tokens
    if change and change.new != said:
        return replace(launch, said_tokens=change.new), [change]
    if said and MAX_MODEL_LEN not in launch.plan.flags:
        undone = Change(MAX_MODEL_LEN, said, None, "no longer needed")
        return replace(launch, said_tokens=None), [undone]
    return launch, []


def _watch(launch: Launch) -> Transition:
    summary = launch.summary
    if chose_too_little(summary, launch.least_tokens):
        return launch, [Do.ABORT]
    # Such a server need not be asked, so the rest of its start is saved.
    situation, figures = launch.situation, summary.figures
    may_learn = situation.engine.shares_fitted_length or situation.may_be_mended
    is_untold = "fitted_len" in figures and not may_learn
    if is_untold and (failure := offered_too_much(launch, figures["max_model_len"])):
        return replace(launch, rejected=failure), [Do.ABORT]
    if launch.recalled and launch.cut_is_disproved:
        launch = replace(launch, stage=Stage.REPLANNING, began=replace(launch.began, record=None))
        why = "the cache is larger than it was last time, so the start is planned again"
        return launch, [Warn(why), Remember(None), Do.ABORT]
    if launch.awaits_reading and (summary.core_began or launch.told.workers):
        return replace(launch, awaits_reading=False), [Do.MEASURE]
    return launch, []


def _reconsider(launch: Launch, machine: Machine) -> Transition:
    """Plain vLLM would look at memory only now, when a neighbour may have left."""
    now = replace(launch.situation, machine=machine)
    if not gained_bytes(launch.situation.as_run(launch.plan), machine):
        return launch, []
    if _planned(launch, now)[0].plan.runs_like(launch.plan):
        return replace(launch, situation=now), []
    return replace(launch, stage=Stage.REPLANNING), [Do.ABORT]


def _serve(launch: Launch, offered_tokens: int | None) -> Transition:
    record = launch.record(WORKED)
    launch = replace(launch, stage=Stage.SERVING, plan=_as_served(launch))
    launch, context = _say_context(launch)
    actions: list[Action] = [Remember(record), *context]
    if warning := mismatch_warning(launch, offered_tokens):
        actions.append(Warn(warning))
    return launch, [*actions, Do.SERVE]


def _as_served(launch: Launch) -> Plan:
    """The plan with a number in place of `auto`, so that its flags give the same server again."""
    plan, figures = launch.plan, launch.summary.figures
    if plan.flags.get(MAX_MODEL_LEN) != "auto":
        return plan
    if "fitted_len" not in figures:
        flags = {flag: value for flag, value in plan.flags.items() if flag != MAX_MODEL_LEN}
        return replace(plan, flags=flags)
    reason = "vLLM chose the longest that fits" + context_warning(launch.situation)
    return plan.with_flag(MAX_MODEL_LEN, "auto", int(figures["fitted_len"]), reason)


def _end(launch: Launch, ended: Ended) -> Transition:
    ending, code = ended.ending, ended.ending.exit_code
    if (ended.stopped_by and ended.was_ready) or (launch.rejected and ended.is_unwanted):
        return launch, [Exit(code or 0, "stopped")]
    if ended.stopped_by:
        # A loading vLLM turns SIGTERM into a traceback and 1, or into SIGINT. Neither tells why.
        stop = StoppedError(ended.stopped_by)
        return launch, [Exit(0 if code == 0 else stop.exit_code, "stopped", stop)]
    if launch.stage is Stage.REPLANNING:
        return launch, [Do.AWAIT_MEMORY]
    if launch.rejected:
        return _retry(replace(launch, rejected=None), launch.rejected, ending)
    if ended.was_ready and not (launch.situation.seems_ready_early and ended.summary.named):
        return after_death(launch, ended)
    failure = diagnose_attempt(launch.with_told(ended.summary), ending, launch.least_tokens)
    failure = failure.quoted(launch.situation.request.secrets)
    cause = RESPONSES[failure.cause]
    lacks_that_cache = cause.wants_cache and launch.has_learned_less_cache
    if lacks_that_cache or (launch.learned and cause.may_be_our_flag):
        launch = replace(launch, stage=Stage.REPLANNING, began=replace(launch.began, deaths=()))
        why = "the start failed with what earlier deaths had taught, so that is forgotten"
        return launch, [Warn(why), RememberDeaths(()), Do.AWAIT_MEMORY]
    if cause.inspects:
        return replace(launch, stage=Stage.INSPECTING, inspecting=(failure, ending)), [Do.INSPECT]
    return _retry(launch, failure, ending)


def _retry(launch: Launch, failure: Failure, ending: Ending) -> Transition:
    situation, plan, earlier = launch.situation, launch.plan, launch.recalled
    limit = situation.request.options.attempts
    # A launch that gave up has had its other attempts, if it fails in the same way again.
    ahead = launch.failures_ahead
    if earlier and ahead and ahead[0].cause == failure.cause:
        if len(ahead) > 1:
            ended = replace(launch, stage=Stage.RECOVERING, tried=attempts_among(earlier.tried))
            return replace(ended, verdict=earlier.verdict), [Do.MEASURE]
        if not may_be_of_estimate(situation, plan, failure):
            launch = replace(launch, tried=attempts_among(plan.history)[: limit - 1])
    left = launch.attempts_left
    answer = functools.partial(
        decide, situation, plan, attempts_left=left, exit_code=ending.exit_code
    )
    decision = answer(failure)
    launch = replace(launch, steps=without_cleared(launch.steps, failure))
    blamed = blame_shortcut(failure, ending)
    if blamed and left and not situation.one_of_several_nodes:
        failure, decision = blamed, answer(blamed)
    elif isinstance(decision, Verdict) and suspects_kept_code(failure, ending):
        # Nothing is remembered of a failure that the next start may not have.
        launch = replace(launch, tried=(*launch.tried, (plan, failure)))
        verdict = for_next_start(decision)
        return launch, [SetCodeAside(failure.cause), Exit(verdict.exit_code, "failed", verdict)]
    decision = launch.lost.review(decision, failure)
    tried = (*launch.tried, (plan, failure))
    launch = replace(launch, stage=Stage.RECOVERING, tried=tried, recalled=None)
    if isinstance(decision, Verdict):
        launch = replace(launch, steps=(*launch.steps, Step(failure)), verdict=decision)
        if not is_of_memory(decision.failure) or not pools(situation):
            return _give_up(launch, decision)
        return launch, [Do.AWAIT_MEMORY]
    launch = replace(launch, plan=decision, steps=(*launch.steps, Step(failure, left == 1)))
    changes = but_context(decision.changes_since(plan))
    pause_s = RESPONSES[failure.cause].pause_s * 2 ** plan.failures_of(failure.cause)
    pause = [Pause(pause_s)] if pause_s and decision.runs_like(plan) else []
    return launch, [Remember(launch.record(TRYING)), failure, *changes, *pause, Do.AWAIT_MEMORY]


def _recover(launch: Launch, machine: Machine) -> Transition:
    now = replace(launch.situation, machine=machine)
    if launch.stage is Stage.REPLANNING:
        return _replan(launch, now)
    failed_plan, failure = launch.tried[-1]
    before = launch.situation.as_run(failed_plan)
    may_replan = launch.replans < _MAX_REPLANS and not before.one_of_several_nodes
    if may_replan and gained_bytes(before, machine) and not is_of_fixed_cache(now, failure):
        return _replan(launch, now)
    missing = missing_bytes(before, machine, failure)
    launch = replace(launch, disturbed=launch.disturbed or missing > 0)
    if launch.verdict:
        return _give_up(launch, launch.verdict)
    if not missing:
        return _start(launch, [])
    less = f"{show_bytes(missing)} less is free than before the attempt"
    forget = Remember(launch.record(TRYING))
    if not now.unified:
        plan = launch.plan if now.may_be_mended else make_way(now, launch.plan, missing)
        said: list[Action] = [Warn(f"{less}; going on"), forget, *plan.changes_since(launch.plan)]
        return _start(replace(launch, situation=now, plan=plan), said)
    lost, decision = launch.lost.face(missing, now, launch.plan, failure)
    launch = replace(launch, situation=now, lost=lost)
    warning = Warn(f"{less}; the driver may have kept it: free it by {DROP_CACHES}")
    if isinstance(decision, Verdict):
        return launch, [warning, Remember(None), Exit(decision.exit_code, "failed", decision)]
    changes = decision.changes_since(launch.plan)
    return _start(replace(launch, plan=decision), [warning, forget, *changes])


def _replan(launch: Launch, now: Situation) -> Transition:
    new, notes = _planned(replace(launch, replans=launch.replans + 1), now)
    if gained := gained_bytes(launch.situation.as_run(launch.plan), now.machine):
        why = f"{show_bytes(gained)} more is free than was measured, so the start is planned again"
        notes.insert(0, Warn(why))
    old, kept = launch.plan.settings, new.plan.settings
    undone = [Change(name, old[name], None, "no longer needed") for name in old if name not in kept]
    changes = [change for change in new.plan.changes if change not in launch.plan.changes]
    return _start(new, [*notes, *undone, *changes])


def _give_up(launch: Launch, verdict: Verdict) -> Transition:
    """A verdict that is only repeated keeps its age, so the remedies are tried again in time."""
    remember = [] if launch.recalled else [Remember(launch.record(HOPELESS))]
    return launch, [*remember, Exit(verdict.exit_code, "failed", verdict)]

"""A launch as one pure state machine: `step(state, event)` gives the next state and its actions.

    NEW -> [WAITING ->] STARTING -> SERVING -> DEAD -> exit, or RESTARTING and then as from NEW
                         ^    |
                         |    +--> [INSPECTING ->] RECOVERING, after a failure -> exit, at a verdict
                         |    +--> REPLANNING, once more is free or what was remembered is disproved
                         +-------- either of them, when the memory has been measured again

No rule here makes a plan. Each changes the history, of which the plan is the replay. Nothing is cut
or given up on an old reading. An event that a stage has no rule for changes nothing.
"""

from collections.abc import Sequence
from dataclasses import replace

from vllm_up._errors import StoppedError
from vllm_up._logs.diagnose import chose_too_little, diagnose_attempt
from vllm_up._logs.events import Ended, Logged, Ready, Reported
from vllm_up._logs.log import LogSummary
from vllm_up._machine.host import DROP_CACHES
from vllm_up._machine.readings import Machine
from vllm_up._memory.budget import has_neighbours, pools, read_budget
from vllm_up._policy.actions import (
    Action,
    AwaitMemory,
    Began,
    Do,
    Event,
    Exit,
    Inspected,
    Measured,
    Noticed,
    Pause,
    Recalled,
    Remember,
    SetCodeAside,
    Warn,
    await_return,
)
from vllm_up._policy.death import after_death, follow_server
from vllm_up._policy.decide import Verdict
from vllm_up._policy.disproof import shows_others
from vllm_up._policy.failed import CONTEXT_BYTES
from vllm_up._policy.inspected import with_findings, with_line_findings
from vllm_up._policy.lessons import is_of_switch, may_be_of_switch
from vllm_up._policy.lost import gained_bytes, missing_bytes
from vllm_up._policy.mend import answer_report, mismatch_warning, offered_too_much, shortened_by_cap
from vllm_up._policy.recall import (
    is_of_fixed_cache,
    is_of_memory,
    is_shortage,
    may_outlast_cause,
    recall,
    shows_visitor,
    without_in_vain,
    without_shortages,
)
from vllm_up._policy.replay import replay
from vllm_up._policy.requests import spare_cache
from vllm_up._policy.responses import RESPONSES
from vllm_up._policy.shortcuts import (
    blame_shortcut,
    for_next_start,
    is_code_at_fault,
    suspects_kept_code,
)
from vllm_up._policy.state import Launch, Stage, Told, Transition, report_changes, report_ready
from vllm_up._request.grammar import UTILIZATION
from vllm_up._situation import Cause, Detail, Failure, Situation
from vllm_up._situation.failure import History, Incident, Outcome, Record
from vllm_up._units import show_bytes

# A neighbour that keeps freeing memory must leave some starts for the remedies.
_MAX_REPLANS = 3
# Memory that takes longer to come back after an attempt may have been a neighbour's.
_OWN_MEMORY_S = 5
# About as long as vLLM's imports take, after which plain vLLM would look at the memory.
_IMPORTS_S = 15
# An attempt tells its log ten times a second, so this is every 2 s for the slowest imports' minute.
_QUIET_READINGS = range(0, 600, 20)
_UNFINISHED = Failure(
    Cause.HOST_OOM,
    ("the last attempt began and never ended",),
    details=frozenset([Detail.UNFINISHED]),
)


def step(launch: Launch, event: Event) -> Transition:
    match launch.stage, event:
        case Stage.NEW, Began():
            return _open(replace(launch, began=event))
        case Stage.WAITING, Measured(machine):
            return _start(*begin(launch.with_machine(machine)))
        case _, Noticed(problem):
            return replace(launch, findings=(*launch.findings, problem)), []
        case Stage.STARTING | Stage.SERVING | Stage.REPLANNING, Ended():
            return _end(replace(launch, ended=event), event)
        case Stage.STARTING, _:
            return _follow(launch, event)
        case Stage.INSPECTING, Inspected() if launch.failure and launch.ended:
            return _fail(launch, with_findings(launch.failure, event), launch.ended)
        case Stage.RECOVERING, Measured():
            return _recover(launch, event)
        case Stage.REPLANNING, Measured(machine):
            return _replan(launch, machine)
        case Stage.RESTARTING, Began():
            # Its own history, since there may have been nowhere to write it down.
            began = replace(event, record=launch.record(Outcome.WORKED))
            return _open(Launch(launch.situation, began=began, restarts=launch.restarts))
    return follow_server(launch, event)


def begin(launch: Launch) -> Transition:
    """Takes up what is remembered, and so makes the plan of the first attempt."""
    began, now = launch.began, launch.seen()
    is_fresh = launch.situation.request.options.fresh and not launch.restarts
    history = () if is_fresh else recall(launch.situation, began, now)
    in_vain = [each for each in history if each.was_in_vain]
    verdict = replay(launch.situation, began.checkpoint, history).verdict if in_vain else None
    if verdict is None:
        # With more attempts allowed, or by other rules, there may be a remedy after all.
        history = without_in_vain(history)
    launch = launch.with_history(history)
    if may_outlast_cause(launch.situation, launch.plan):
        history = tuple(each for each in history if each.was_in_vain or not is_shortage(each))
        launch = launch.with_history(history)
    actions: list[Action] = [Remember(Record())] if is_fresh else []
    if verdict:
        actions.append(Recalled(Outcome.HOPELESS, verdict, now.time - in_vain[-1].seen.time))
    elif launch.course.answered:
        has_worked = began.record.outcome is Outcome.WORKED
        actions.append(Recalled(Outcome.WORKED if has_worked else Outcome.TRYING))
    else:
        actions += map(Warn, launch.course.warnings)
    # These two are not in the record, but in marks beside the kept code and beside the record.
    marked = [began.code_set_aside, _UNFINISHED if began.was_killed and not is_fresh else None]
    if incidents := [Incident(failure, now, is_remembered=True) for failure in marked if failure]:
        launch = launch.with_history((*history, *incidents))
    if _UNFINISHED in marked:
        why = "the last start never ended, as when the kernel kills a container for lack of RAM"
        actions += [Warn(why), Remember(launch.record(Outcome.TRYING))]
    return launch, actions


def _open(launch: Launch) -> Transition:
    """Starts, unless the only start allowed would be cut for a neighbour that may be leaving."""
    situation, options = launch.situation, launch.situation.request.options

    def is_short(machine: Machine) -> bool:
        return not _fits_as_typed(replace(situation, machine=machine))

    planned, actions = begin(launch)
    is_wished = options.memory_bytes or options.reserve_bytes
    is_cut = UTILIZATION in planned.plan.flags and has_neighbours(situation) and not is_wished
    if options.attempts > 1 or not (is_cut and is_short(situation.machine)):
        return _start(planned, actions)
    why = f"too little is free for this line; with --up-attempts 1, waiting {_IMPORTS_S} s for more"
    return replace(launch, stage=Stage.WAITING), [
        Warn(why),
        AwaitMemory(is_short, _IMPORTS_S, may_move=lambda _machine: True),
    ]


def _fits_as_typed(situation: Situation) -> bool:
    """Whether the line's own fraction may well be free."""
    budget = read_budget(situation)
    return budget is None or budget.plain_fits


def _start(launch: Launch, before: list[Action]) -> Transition:
    launch = replace(launch, stage=Stage.STARTING, starts=launch.starts + 1)
    launch = replace(launch, log=LogSummary(), told=Told(), failure=None, ended=None)
    may_gain = has_neighbours(launch.situation) and _may_replan(launch)
    launch, changes = report_changes(replace(launch, awaits_reading=may_gain, quiet_ticks=0))
    return launch, [*before, *changes, Do.START]


def _may_replan(launch: Launch) -> bool:
    replans = launch.starts - len(launch.tried) - (launch.stage is Stage.STARTING)
    return launch.attempts_left > 0 and replans < _MAX_REPLANS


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
                return replace(launch, failure=failure), [Do.ABORT]
            return _serve(launch, offered_tokens)
    return launch, []


def _watch(launch: Launch) -> Transition:
    """Ends an attempt whose log shows that it is of no use, or measures beside it."""
    summary = launch.summary
    if chose_too_little(summary, launch.least_tokens):
        return launch, [Do.ABORT]
    if failure := shortened_by_cap(launch):
        return replace(launch, failure=failure), [Do.ABORT]
    # Such a server need not be asked, so the rest of its start is saved.
    situation, figures = launch.situation, summary.figures
    may_learn = situation.engine.shares_fitted_length or situation.may_be_mended
    is_untold = "fitted_len" in figures and not may_learn
    if is_untold and (failure := offered_too_much(launch, figures["max_model_len"])):
        return replace(launch, failure=failure), [Do.ABORT]
    # One more attempt has to be left, for a cache that turns out too small after all.
    causes = [each.failure.cause for each in launch.history]
    may_trim = launch.attempts_left > 1 and Cause.SPARE_CACHE not in causes
    if may_trim and (failure := spare_cache(situation, launch.plan, figures)):
        return replace(launch, failure=failure), [Do.ABORT]
    shortages = [each for each in launch.history if is_shortage(each)]
    is_remembered = any(each.is_remembered for each in shortages) and not launch.tried
    if is_remembered and launch.attempts_left and launch.cut_is_disproved:
        why = "the cache is larger than it was last time, so the start is planned again"
        launch, actions = _forget(launch, shortages, why)
        return launch, [*actions, Do.ABORT]
    return _measure_again(launch) if launch.awaits_reading else (launch, [])


def _measure_again(launch: Launch) -> Transition:
    """Measures as the engine begins, or repeatedly if a quiet log hides that under a first cap."""
    if launch.log.core_began or launch.told.workers:
        return replace(launch, awaits_reading=False), [Do.MEASURE]
    is_capped = launch.situation.unified and UTILIZATION in launch.plan.flags
    if launch.situation.request.logs_progress or not is_capped:
        return launch, []
    is_due = launch.quiet_ticks in _QUIET_READINGS
    return replace(launch, quiet_ticks=launch.quiet_ticks + 1), [Do.MEASURE] if is_due else []


def _forget(launch: Launch, disproved: Sequence[Incident], why: str) -> Transition:
    history = tuple(each for each in launch.history if each not in disproved)
    launch = replace(launch.with_history(history), stage=Stage.REPLANNING)
    record = launch.record(Outcome.TRYING)
    return replace(launch, began=replace(launch.began, record=record)), [
        Warn(why),
        Remember(record),
    ]


def _reconsider(launch: Launch, machine: Machine) -> Transition:
    """Plans again if a neighbour has left. Plain vLLM would look at memory only now."""
    if not gained_bytes(launch.situation.as_run(launch.plan), machine):
        return launch, []
    anew, _actions = _with_more_memory(launch, machine)
    if anew.plan.runs_like(launch.plan):
        return anew, []
    if launch.attempts_left == 1 and _is_sure_to_be_refused(anew):
        return launch, []
    return replace(launch, stage=Stage.REPLANNING), [Do.ABORT]


def _is_sure_to_be_refused(launch: Launch) -> bool:
    """Whether its fraction is not free, even without what the running engine holds so far."""
    budget, fraction = read_budget(launch.situation), launch.situation.fraction(launch.plan)
    if budget is None or not launch.situation.regime.checks:
        return False
    return fraction * budget.tightest.total_bytes > budget.tightest.free_bytes + CONTEXT_BYTES


def _with_more_memory(launch: Launch, machine: Machine) -> Transition:
    launch = launch.with_machine(machine)
    if not launch.tried:
        # What is remembered may hold no longer, or only now.
        return begin(launch)
    history = without_shortages(launch.situation, launch.history, launch.seen().memory)
    return launch.with_history(history), []


def _replan(launch: Launch, machine: Machine) -> Transition:
    actions: list[Action] = []
    if gained := gained_bytes(launch.situation.as_run(launch.said), machine):
        why = f"{show_bytes(gained)} more is free than was measured, so the start is planned again"
        actions.append(Warn(why))
    launch, recalled = _with_more_memory(launch, machine)
    return _start(launch, [*actions, *recalled])


def _serve(launch: Launch, offered_tokens: int | None) -> Transition:
    remember = Remember(launch.record(Outcome.WORKED))
    launch, changes = report_ready(launch)
    if warning := mismatch_warning(launch, offered_tokens):
        changes.append(Warn(warning))
    return launch, [remember, *changes, Do.SERVE]


def _end(launch: Launch, ended: Ended) -> Transition:
    """Tells a stop, an abort of ours, a death and a failed start apart."""
    code = ended.ending.exit_code
    if (ended.stopped_by and ended.was_ready) or (launch.failure and ended.is_unwanted):
        return launch, [Exit(code or 0, "stopped")]
    if ended.stopped_by:
        # A loading vLLM turns SIGTERM into a traceback and 1, or into SIGINT. Neither tells why.
        stop = StoppedError(ended.stopped_by)
        return launch, [Exit(0 if code == 0 else stop.exit_code, "stopped", stop)]
    if launch.stage is Stage.REPLANNING:
        return launch, await_return(launch.situation.as_run(launch.said))
    if launch.failure:
        return _fail(launch, launch.failure, ended)
    if ended.was_ready and not (launch.situation.seems_ready_early and ended.summary.named):
        return after_death(launch, ended)
    ending, summary = ended.ending, launch.with_told(ended.summary)
    failure = diagnose_attempt(summary, ending, launch.least_tokens)
    has_vanished = [Detail.VANISHED in each.failure.details for each in launch.tried]
    if Detail.VANISHED in failure.details and any(has_vanished):
        # What vanishes a second time has crashed.
        failure = diagnose_attempt(summary, replace(ending, first_exit=None), launch.least_tokens)
    failure = failure.quoted(launch.situation.request.secrets)
    response = RESPONSES[failure.cause]
    lacks_that_cache = response.wants_cache and launch.has_learned_less_cache
    may_be_lesson = lacks_that_cache or (launch.course.learned and response.may_be_our_flag)
    may_be_switch = launch.learned_switches and may_be_of_switch(failure)
    if (may_be_lesson or may_be_switch) and launch.attempts_left:
        why = "the start failed with what earlier deaths had taught, so that is forgotten"
        deaths = [each for each in launch.history if each.is_death]
        # The switches go first, if an attempt is left to do without the rest.
        switches = list(filter(is_of_switch, deaths)) if launch.attempts_left > 1 else []
        launch, actions = _forget(launch, switches or deaths, why)
        return launch, [*actions, *await_return(launch.situation.as_run(launch.said))]
    if response.inspects:
        return replace(launch, stage=Stage.INSPECTING, failure=failure), [Do.INSPECT]
    return _fail(launch, failure, ended)


def _fail(launch: Launch, failure: Failure, ended: Ended) -> Transition:
    """Adds a failed start to the history, and goes where its replay leads."""
    before, plan = launch.situation.as_run(launch.plan), launch.plan
    launch = replace(
        launch.with_history(_history_after(launch, failure, ended)), stage=Stage.RECOVERING
    )
    failure, verdict = launch.history[-1].failure, launch.course.verdict
    if verdict and suspects_kept_code(failure, ended.ending):
        # Nothing is remembered of a failure that the next start may not have.
        verdict = for_next_start(verdict)
        return launch, [SetCodeAside(failure.cause), _exit_with(launch, verdict)]
    if verdict and not (is_of_memory(verdict.failure) and pools(before)):
        return _give_up(launch, verdict)
    actions: list[Action] = []
    if not verdict:
        actions += [Remember(launch.record(Outcome.TRYING)), failure]
        repeats = sum(each.failure.cause == failure.cause for each in launch.course.tried[:-1])
        if (pause_s := RESPONSES[failure.cause].repeats_after_s) and launch.plan.runs_like(plan):
            actions.append(Pause(pause_s * 2**repeats))
    return launch, [*actions, *await_return(before, failure)]


def _history_after(launch: Launch, failure: Failure, ended: Ended) -> History:
    if launch.gave_up_after(failure):
        # What followed then would follow again, so a crash loop is saved those loads.
        before = (each for each in without_in_vain(launch.history) if each.is_remembered)
        again = (each for each in launch.history if each.was_in_vain)
        return (*before, *(replace(it, was_in_vain=False, is_remembered=False) for it in again))
    if launch.attempts_left and not launch.situation.one_of_several_nodes:
        failure = blame_shortcut(failure, ended.ending) or failure
    incident = Incident(
        failure,
        launch.seen(ended.at),
        attempts_left=launch.attempts_left,
        exit_code=ended.ending.exit_code,
        had_visitor=shows_visitor(launch.situation, failure),
    )
    return (*without_in_vain(launch.history), incident)


def _recover(launch: Launch, measured: Measured) -> Transition:
    """Completes the last failure with the memory that is free after it."""
    *earlier, last = launch.history
    before = launch.situation.as_run(launch.said)
    if _is_outdated(launch, before, measured.machine):
        return _replan(launch, measured.machine)
    lost = missing_bytes(before, measured.machine, last.failure)
    was_over, actions = launch.course.verdict is not None, list[Action]()
    if shows_others(before, launch.course, measured.machine) or measured.waited_s > _OWN_MEMORY_S:
        launch = launch.with_machine(measured.machine) if lost else launch
        launch = launch.with_history((*earlier, replace(last, had_visitor=True, lost_bytes=lost)))
        actions.append(Remember(launch.record(Outcome.TRYING)))
    if lost and not was_over:
        then = (
            f"the driver may have kept it: free it by {DROP_CACHES}"
            if before.unified
            else "going on"
        )
        actions.append(Warn(f"{show_bytes(lost)} less is free than before the attempt; {then}"))
    if launch.course.verdict:
        launch, end = _give_up(launch, launch.course.verdict)
        return launch, [*actions, *end]
    return _start(launch, actions)


def _is_outdated(launch: Launch, before: Situation, now: Machine) -> bool:
    """Whether so much has come free since the last failure that it is better tried anew."""
    if before.one_of_several_nodes or is_of_fixed_cache(before, launch.history[-1].failure):
        return False
    if not (_may_replan(launch) and gained_bytes(before, now)):
        return False
    if launch.attempts_left > 1 or launch.course.verdict or launch.said.changes_engine:
        return True
    # The last start is not spent on a line that has failed as typed, unless its obstacle has gone.
    return _fits_as_typed(replace(before, machine=now)) and not _fits_as_typed(before)


def _give_up(launch: Launch, verdict: Verdict) -> Transition:
    actions: list[Action] = []
    if verdict.failure.cause != Cause.KILLED:
        actions.append(Remember(launch.record(Outcome.HOPELESS)))
    if launch.began.code_set_aside and not is_code_at_fault(launch.history):
        # It still stays aside until a start has worked, or nodes could take turns at failing.
        actions.append(SetCodeAside(None))
    return launch, [*actions, _exit_with(launch, verdict)]


def _exit_with(launch: Launch, verdict: Verdict) -> Exit:
    return Exit(verdict.exit_code, "failed", with_line_findings(verdict, launch.findings))

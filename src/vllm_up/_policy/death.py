"""What follows when a server dies or hangs: its cause, a lesson, and an exit or a restart."""

import functools
from dataclasses import replace

from vllm_up._errors import EXIT_FAILURE, EXIT_NO_FIT
from vllm_up._logs.death import diagnose_death
from vllm_up._logs.events import Ended, Suspected
from vllm_up._logs.log import LogSummary
from vllm_up._machine.readings import Machine
from vllm_up._policy.actions import (
    Action,
    AwaitMemory,
    Died,
    Do,
    Event,
    Exit,
    Measured,
    Remember,
    SetCodeAside,
    Warn,
    await_return,
)
from vllm_up._policy.decide import Verdict
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.lessons import (
    count_graph_faults,
    disproves_switches,
    is_of_switch,
    worth_learning,
)
from vllm_up._policy.lost import has_less_free, missing_bytes
from vllm_up._policy.recall import is_of_memory, shows_visitor
from vllm_up._policy.responses import advice_for
from vllm_up._policy.shortcuts import for_next_start, suspects_kept_code_of_death
from vllm_up._policy.state import Launch, Stage, Transition
from vllm_up._situation import Cause, Ending
from vllm_up._situation.failure import Incident, Outcome

_HOUR_S = 3600
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1, 60
# The longest that an exit is put off, to tell a server's own memory from a neighbour's.
_MEMORY_BACK_S = 10


def follow_server(launch: Launch, event: Event) -> Transition:
    match launch.stage, event:
        case Stage.SERVING, Suspected():
            return launch, [event]
        case Stage.DEAD, Measured(machine) if launch.ended:
            code = exit_code_of_death(launch.ended.ending)
            launch, actions = _learn(launch, machine)
            return launch, [*actions, Exit(code, "failed")]
        case Stage.RESTARTING, Measured(machine):
            launch, actions = _learn(launch, machine)
            return launch.with_machine(machine), [*actions, Do.RECALL]
    return launch, []


def after_death(launch: Launch, ended: Ended) -> Transition:
    situation, ending = launch.situation.as_run(launch.plan), ended.ending
    is_node = situation.one_of_several_nodes
    failure = diagnose_death(ended.summary, ended.tail, ending, is_node=is_node)
    failure = failure.quoted(situation.request.secrets)
    failed = FailedAttempt(situation, launch.plan, failure)
    verdict, actions = (
        Verdict(failure, advice_for(failed), exit_code_of_death(ending)),
        list[Action](),
    )
    lesson = None if shows_visitor(situation, failure) else worth_learning(failed, ending)
    if suspects_kept_code_of_death(failure, ending):
        verdict = for_next_start(verdict)
        actions.append(SetCodeAside(failure.cause))
        # A second fault would cost graphs before a server without that code has been tried.
        if failure.cause == Cause.GPU_FAULT and count_graph_faults(launch.history):
            lesson = None
    if disproves_switches(failure) and launch.learned_switches:
        launch = launch.with_history(tuple(it for it in launch.history if not is_of_switch(it)))
        actions.append(Remember(launch.record(Outcome.WORKED)))
    launch = replace(launch, stage=Stage.DEAD, failure=lesson)
    # A lack of memory teaches only once it is known that no neighbour has taken any.
    if not (lesson and is_of_memory(lesson)):
        launch, remember = _learn(launch, situation.machine)
        actions += remember
    limit = 0 if is_node else situation.request.options.restarts
    recent = tuple(at for at in launch.restarts if ended.at - at < _HOUR_S)
    if len(recent) < limit and not ended.is_unwanted:
        pause_s = min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S * 2 ** len(recent))
        launch = replace(launch, stage=Stage.RESTARTING, restarts=(*recent, ended.at))
        return launch, [*actions, Died(verdict, pause_s), *await_return(situation)]
    if 0 < limit <= len(recent):
        actions.append(Warn(f"--up-restarts {limit} is used up for this hour"))
    if launch.failure and not ended.is_unwanted:
        wait = AwaitMemory(functools.partial(missing_bytes, situation), _MEMORY_BACK_S)
        return launch, [*actions, Died(verdict), wait]
    return launch, [*actions, Died(verdict), Exit(verdict.exit_code, "failed")]


def _learn(launch: Launch, now: Machine) -> Transition:
    """Adds the lesson that waits, if one does, unless a neighbour may have been the cause."""
    lesson, ended, launch = launch.failure, launch.ended, replace(launch, failure=None)
    if lesson is None or ended is None or has_less_free(launch.situation.as_run(launch.plan), now):
        return launch, []
    death = Incident(lesson, launch.seen(ended.at), is_death=True)
    history = (*launch.record(Outcome.WORKED).history, death)
    # The dead server's figures say nothing of the plan that follows.
    launch = replace(launch, log=LogSummary()).with_history(history)
    return launch, [Remember(launch.record(Outcome.WORKED))]


def exit_code_of_death(ending: Ending) -> int:
    """vLLM exits with 0 when its engine has died, and no restart policy would act on that."""
    return EXIT_NO_FIT if ending.guard else ending.exit_code or EXIT_FAILURE

"""What follows when a server dies or hangs: its cause, a lesson, and an exit or a restart."""

import functools
from dataclasses import replace

from vllm_up._errors import EXIT_FAILURE, EXIT_NO_FIT
from vllm_up._logs.death import diagnose_death
from vllm_up._logs.events import Ended
from vllm_up._logs.log import LogSummary
from vllm_up._machine.readings import Machine
from vllm_up._memory.budget import pools
from vllm_up._policy.actions import (
    Action,
    AwaitMemory,
    Died,
    Exit,
    Remember,
    SetCodeAside,
    Warn,
    await_return,
)
from vllm_up._policy.decide import Verdict
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.lessons import count_graph_faults, worth_learning
from vllm_up._policy.lost import gained_bytes, missing_bytes
from vllm_up._policy.recall import is_of_memory, shows_visitor
from vllm_up._policy.responses import advice_for
from vllm_up._policy.shortcuts import for_next_start, suspects_kept_code
from vllm_up._policy.state import Launch, Stage, Transition
from vllm_up._situation import Cause, Failure
from vllm_up._situation.failure import Incident, Outcome

_HOUR_S = 3600
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1, 60
# Whoever restarts a dead server waits this much longer at most.
_MEMORY_BACK_S = 3


def after_death(launch: Launch, ended: Ended) -> Transition:
    """Names the cause. If memory ran out, it first looks whether a neighbour has taken some."""
    situation = launch.situation.as_run(launch.plan)
    is_node = situation.one_of_several_nodes
    failure = diagnose_death(ended.summary, ended.tail, ended.ending, is_node=is_node)
    failure = failure.quoted(situation.request.secrets)
    launch = replace(launch, stage=Stage.DEAD, failure=failure)
    if is_of_memory(failure) and pools(situation) and not (is_node or ended.is_unwanted):
        return launch, [AwaitMemory(functools.partial(missing_bytes, situation), _MEMORY_BACK_S)]
    return conclude_death(launch, failure, ended, situation.machine)


def conclude_death(launch: Launch, failure: Failure, ended: Ended, now: Machine) -> Transition:
    situation, ending = launch.situation.as_run(launch.plan), ended.ending
    failed = FailedAttempt(situation, launch.plan, failure)
    # vLLM exits with 0 when its engine has died, and no restart policy would act on that.
    code = EXIT_NO_FIT if ending.guard else ending.exit_code or EXIT_FAILURE
    verdict, actions = Verdict(failure, advice_for(failed), code), list[Action]()
    lesson = worth_learning(failed, ending)
    if suspects_kept_code(failure, ending):
        verdict = for_next_start(verdict)
        actions.append(SetCodeAside(failure.cause))
        # A second fault would cost graphs before a server without that code has been tried.
        if failure.cause == Cause.GPU_FAULT and count_graph_faults(launch.history):
            lesson = None
    less_is_free = gained_bytes(replace(situation, machine=now), situation.machine)
    if lesson and not (less_is_free or shows_visitor(situation, failure)):
        death = Incident(lesson, launch.seen(ended.at), is_death=True)
        history = (*launch.record(Outcome.WORKED).history, death)
        launch = replace(launch, log=LogSummary()).with_history(history)
        actions.append(Remember(launch.record(Outcome.WORKED)))
    limit = 0 if situation.one_of_several_nodes else situation.request.options.restarts
    recent = tuple(at for at in launch.restarts if ended.at - at < _HOUR_S)
    if len(recent) >= limit or ended.is_unwanted:
        if 0 < limit <= len(recent):
            actions.append(Warn(f"--up-restarts {limit} is used up for this hour"))
        return launch, [*actions, Exit(code, "failed", Died(verdict))]
    pause_s = min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S * 2 ** len(recent))
    launch = replace(launch, stage=Stage.RESTARTING, restarts=(*recent, ended.at))
    return launch, [*actions, Died(verdict, pause_s), *await_return(situation)]

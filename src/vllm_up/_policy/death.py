"""What follows when a server dies or hangs: its cause, a lesson, and an exit or a restart."""

from dataclasses import replace

from vllm_up._errors import EXIT_FAILURE, EXIT_NO_FIT
from vllm_up._logs.death import diagnose_death
from vllm_up._logs.events import Ended
from vllm_up._policy.actions import Action, Died, Do, Exit, RememberDeaths, SetCodeAside, Warn
from vllm_up._policy.decide import Verdict
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.kept_code import for_next_start, suspects_kept_code
from vllm_up._policy.lessons import MAX_DEATHS, worth_learning
from vllm_up._policy.recall import WORKED
from vllm_up._policy.responses import advice_for
from vllm_up._policy.state import Launch, Stage
from vllm_up._situation import Cause, Situation

_HOUR_S = 3600
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1, 60


def after_death(launch: Launch, ended: Ended) -> tuple[Launch, list[Action]]:
    situation, ending = launch.situation.as_run(launch.plan), ended.ending
    is_node = situation.one_of_several_nodes
    failure = diagnose_death(ended.summary, ended.tail, ending, is_node=is_node)
    failure = failure.quoted(situation.request.secrets)
    failed = FailedAttempt(situation, launch.plan, failure)
    # vLLM exits with 0 when its engine has died, and no restart policy would act on that.
    code = EXIT_NO_FIT if ending.guard else ending.exit_code or EXIT_FAILURE
    verdict, actions = Verdict(failure, advice_for(failed), code), list[Action]()
    death = worth_learning(failed, ending, ended.at)
    if suspects_kept_code(failure, ending):
        verdict = for_next_start(verdict)
        actions.append(SetCodeAside(failure.cause))
        # A second fault would cost graphs before a server without that code has been tried.
        if any(
            each.failure.cause == failure.cause == Cause.GPU_FAULT for each in launch.began.deaths
        ):
            death = None
    if death:
        deaths = (*launch.began.deaths, death)[-MAX_DEATHS:]
        launch = replace(launch, began=replace(launch.began, deaths=deaths))
        actions.append(RememberDeaths(deaths))
    limit = 0 if is_node else situation.request.options.restarts
    recent = tuple(at for at in launch.restarts if ended.at - at < _HOUR_S)
    if len(recent) >= limit or ended.is_unwanted:
        if 0 < limit <= len(recent):
            actions.append(Warn(f"--up-restarts {limit} is used up for this hour"))
        return launch, [*actions, Exit(code, "failed", Died(verdict))]
    pause_s = min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S * 2 ** len(recent))
    launch = replace(launch, stage=Stage.RESTARTING, restarts=(*recent, ended.at))
    return launch, [*actions, Died(verdict, pause_s), Do.AWAIT_MEMORY]


def restarted(launch: Launch, now: Situation) -> Launch:
    """As a new launch would begin, even where nothing could be written down for it."""
    request = replace(now.request, options=replace(now.request.options, fresh=False))
    began = replace(launch.began, record=launch.record(WORKED), was_killed=False)
    return Launch(replace(now, request=request), began=began, restarts=launch.restarts)

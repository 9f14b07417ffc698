"""What the launcher would have done about a line that `--up-observe` runs untouched."""

import shlex
from dataclasses import dataclass, replace

from vllm_up._logs.events import Ended, Logged
from vllm_up._logs.log import LogSummary
from vllm_up._policy.actions import Began, Died, Measured
from vllm_up._policy.death import after_death, follow_server
from vllm_up._policy.decide import Verdict, as_failed, decide
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.launch import begin, step
from vllm_up._policy.requests import with_kept_requests
from vllm_up._policy.responses import advice_for
from vllm_up._policy.state import Launch, Stage
from vllm_up._situation import Cause, Change, Failure, Plan, Situation
from vllm_up._situation.failure import Incident


@dataclass(frozen=True)
class Would:
    # One of `wait`, `change`, `retry`, `end`, `restart` and `learn`.
    action: str
    # It follows "would have".
    what: str
    changes: tuple[Change, ...] = ()


def at_first(situation: Situation, began: Began) -> list[Would]:
    """The first plan, with what earlier launches have left."""
    launch, _actions = begin(Launch(situation, began=began))
    changes = tuple(launch.plan.net_changes)
    return [Would("change", "started vLLM with changes", changes)] if changes else []


def once_ready(situation: Situation, summary: LogSummary) -> list[Would]:
    """What follows from the figures of a start that has worked, which no first plan can know."""
    if situation.may_be_mended:
        return _by_plugin(situation, summary)
    launch, _actions = step(Launch(situation, Stage.STARTING, starts=1), Logged(summary))
    if failure := launch.failure:
        decision = decide(situation, Plan(), Incident(failure, attempts_left=launch.attempts_left))
        if isinstance(decision, Plan):
            what = f"started vLLM again, because {failure.cause.summary}"
            return [Would("retry", what, decision.changes)]
    return []


def _by_plugin(situation: Situation, summary: LogSummary) -> list[Would]:
    """The spare cache that it leaves out. A quiet log does not tell whether there is any."""
    if not (wanted := situation.cached_requests):
        return []
    spare = Failure(Cause.SPARE_CACHE, (), summary.figures)
    if not (held := FailedAttempt(situation, Plan(), spare).requests_cached):
        return [Would("change", f"left out any cache beyond --up-requests {wanted}")]
    figures = {"possible_requests": held, "kept_requests": min(held, wanted)}
    changes = with_kept_requests(Plan(), figures).changes
    return [Would("change", "left out spare cache", changes)] if changes else []


def after_failed_start(
    situation: Situation, failure: Failure, exit_code: int
) -> tuple[Verdict, list[Would]]:
    """The remedy is that for the line as it ran, whatever the first plan was."""
    left = situation.request.options.attempts - 1
    decision = decide(situation, Plan(), Incident(failure, attempts_left=left, exit_code=exit_code))
    if isinstance(decision, Verdict):
        return replace(decision, exit_code=exit_code), []
    if words := shlex.join(decision.words):
        way, what = f"add {words}", "mended the start, or tried again"
    else:
        way, what = "start it again", "tried again"
    advice = advice_for(as_failed(situation, Plan(), failure))
    verdict = Verdict(failure, f"leave out --up-observe, or {way}\nelse {advice}", exit_code)
    return verdict, [Would("retry", what, decision.changes)]


def after_serving(situation: Situation, ended: Ended) -> tuple[Verdict, list[Would]]:
    serving = Launch(situation, Stage.SERVING, log=ended.summary, ended=ended)
    launch, actions = after_death(serving, ended)
    launch, _actions = follow_server(launch, Measured(situation.machine))
    died = next(action for action in actions if isinstance(action, Died))
    woulds = [Would("restart", "restarted the server")] if died.restart_in_s else []
    if lessons := tuple(it for it in launch.plan.changes if it.setting in launch.course.learned):
        woulds.append(Would("learn", "changed the next start", lessons))
    return replace(died.verdict, exit_code=ended.ending.exit_code or 0), woulds

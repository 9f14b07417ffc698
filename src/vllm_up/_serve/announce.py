"""Says what the policy has found or decided: as an event, and in the launcher's status."""

from collections.abc import Mapping
from typing import Any

from vllm_up._errors import StoppedError
from vllm_up._logs.events import Suspected
from vllm_up._policy.actions import Died, Exit, Recalled, Report, Warn
from vllm_up._policy.decide import Verdict
from vllm_up._policy.state import Launch
from vllm_up._serve import events
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.status import HUNG, StatusFile
from vllm_up._situation import Cause, Change, Failure

NO_FAILURE: Mapping[str, Any] = {"cause": None, "evidence": [], "fix": None}


def announce(what: Report | Exit, launch: Launch, reporter: Reporter, status: StatusFile) -> None:
    """The status comes first, so that whoever sees the event finds it up to date."""
    match what:
        case Warn(message):
            reporter.warn(message)
        case Recalled():
            reporter.emit(events.recalled(what))
        case Failure():
            reporter.emit(events.attempt_failed(len(launch.tried), what))
        case Change():
            changes = map(events.change_as_json, launch.plan.net_changes)
            status.update(changes=reporter.masked(list(changes)))
            reporter.emit(events.changed(what))
        case Suspected():
            _note_suspicion(what, status)
            reporter.emit(events.suspected(what))
        case Died(verdict):
            restarts = _counted(status.current.restarts, verdict.failure.cause)
            anew = {"state": "starting", "phase": "retry", "changes": [], "restarts": restarts}
            status.update(**anew, phases_s={}, saved=None, **_failure(verdict, reporter))
            reporter.emit(events.engine_died(what))
        case Exit():
            _announce_exit(what, launch, reporter, status)


def _announce_exit(end: Exit, launch: Launch, reporter: Reporter, status: StatusFile) -> None:
    verdict = end.why.verdict if isinstance(end.why, Died) else end.why
    why = _failure(verdict, reporter) if isinstance(verdict, Verdict) else {}
    status.update(state=end.state, **why)
    match end.why:
        case Verdict() as verdict:
            reporter.emit(events.gave_up(verdict, launch.tried))
        case Died() as died:
            reporter.emit(events.engine_died(died))
        case StoppedError() as stop:
            reporter.emit(events.error(stop, end.code))


def _note_suspicion(suspicion: Suspected, status: StatusFile) -> None:
    if suspicion.sign is None:
        status.update(phase="serving", **NO_FAILURE)
    else:
        hangs = _counted(status.current.hangs, suspicion.sign)
        status.update(phase=HUNG, cause=Cause.HANG, evidence=[suspicion.seen], hangs=hangs)


def _failure(verdict: Verdict, reporter: Reporter) -> Any:
    failure = verdict.failure
    return reporter.masked(
        {"cause": failure.cause, "evidence": failure.evidence, "fix": verdict.fix}
    )


def _counted(counts: Mapping[str, int], name: str) -> dict[str, int]:
    return {**counts, name: counts.get(name, 0) + 1}

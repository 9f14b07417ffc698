"""`--up-observe`: runs the line once, untouched, and reports what the runner would have done.

It has nothing to act with: no plan, plugin, kept code, turn or record to write.
"""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from vllm_up._logs.diagnose import diagnose_attempt
from vllm_up._logs.events import AttemptEvent, Ended, Logged, Ready, Suspected
from vllm_up._memory.placement import on_permitted_gpus
from vllm_up._policy import would
from vllm_up._policy.actions import Died, Exit
from vllm_up._policy.decide import Verdict
from vllm_up._policy.inspected import with_findings, with_line_findings
from vllm_up._policy.responses import RESPONSES
from vllm_up._policy.state import Launch
from vllm_up._policy.would import Would
from vllm_up._process.endpoint import is_taken, read_offer
from vllm_up._process.supervisor import Supervisor, trim_heap
from vllm_up._process.untouched import UntouchedAttempt
from vllm_up._request.folders import model_folder, state_folder
from vllm_up._request.request import read_endpoint
from vllm_up._serve import events
from vllm_up._serve.address import find_holder
from vllm_up._serve.findings import Findings
from vllm_up._serve.heartbeat import Heartbeat
from vllm_up._serve.neighbours import own_entry
from vllm_up._serve.observe import HostProbes, report_situation
from vllm_up._serve.ready import ReadyReport
from vllm_up._serve.record_file import RecordFile
from vllm_up._serve.reporter import Notice, Reporter
from vllm_up._serve.status import NotDone, StatusFile
from vllm_up._serve.systemd import Notifier
from vllm_up._situation import Situation
from vllm_up._store.roster import enter, roster_folders
from vllm_up._threads import contained

_FEATURE = "observing"
# How long the exit waits for a diagnosis, which may look at files on a volume that hangs.
_DIAGNOSIS_S = 10.0


class Observer:
    def __init__(
        self,
        situation: Situation,
        command: Sequence[str],
        supervisor: Supervisor,
        reporter: Reporter,
        status: StatusFile,
        notifier: Notifier,
    ) -> None:
        self._situation, self._supervisor, self._probes = situation, supervisor, HostProbes()
        self._reporter, self._status = reporter, status
        self._began, self._findings = supervisor.monotonic(), Findings(reporter.warn)
        self._heartbeat = Heartbeat(
            model_folder(situation.request), None, reporter, status, notifier
        )
        self._listing = contextlib.ExitStack()
        self._attempt = UntouchedAttempt(
            supervisor, reporter.outputs, situation, command, self._note_spared
        )

    def run(self) -> int:
        """Returns vLLM's own exit code."""
        try:
            with contained("the list of this machine's servers"):
                self._supervisor.perform(self._enter_roster)
            with contained(_FEATURE):
                self._supervisor.perform(self._begin)
            for event in self._attempt.run():
                with contained(_FEATURE):
                    self._follow(event)
        finally:
            self._supervisor.in_background(self._listing.close)
        assert isinstance(event, Ended)
        return event.ending.exit_code or 0

    def _enter_roster(self) -> None:
        request = self._situation.request
        entry = own_entry(self._situation, self._reporter.masked(request.model or "vLLM"))
        if entry.endpoint and is_taken(entry.endpoint):
            entry = replace(entry, endpoint=None)
        # Containers meet in this folder. Where its parent is missing, they share no volume.
        with contextlib.suppress(OSError):
            state_folder(request).mkdir()
        self._listing = enter(roster_folders(request), entry)

    def _begin(self) -> None:
        situation, reporter, probes = self._situation, self._reporter, self._probes
        self._status.update(attempt=1, phase="launch", vllm_version=situation.engine.version)
        self._heartbeat.attempt = self._attempt
        self._heartbeat.start()
        report_situation(situation, reporter)
        if (endpoint := read_endpoint(situation.request)) and is_taken(endpoint):
            holder = find_holder(endpoint, situation.request)
            self._tell([Would("wait", f"waited for {endpoint}, which {holder} holds")])
        placed = on_permitted_gpus(situation)
        began = RecordFile(placed, probes, self._supervisor.time, reporter).began()
        self._tell(would.at_first(placed, began))
        message = "starting vLLM, attempt 1 of 1, untouched (--up-observe)"
        reporter.emit(Notice("attempt", message, {"attempt": 1, "plugin": False}))
        self._supervisor.in_background(
            lambda: self._findings.look(lambda: probes.find_problems(situation)), 0
        )

    def _follow(self, event: AttemptEvent) -> None:
        supervisor, status = self._supervisor, self._status
        match event:
            case Logged(summary) if summary.phase != status.current.phase:
                status.update(phase=summary.phase)
            case Ready(summary):
                self._heartbeat.stop()
                with contained(_FEATURE):
                    self._tell(would.once_ready(self._situation, summary))
                report = ReadyReport(supervisor, self._probes, self._reporter, status)
                launch = Launch(self._situation, log=summary)
                ask = partial(read_offer, status.current.endpoint, self._situation.request.api_key)
                report.give(launch, None, supervisor.monotonic() - self._began, ask)
                trim_heap()
            case Suspected():
                self._announce(event)
            case Ended():
                self._heartbeat.stop()
                status.update(state="stopped" if event.stopped_by else "failed")
                if not event.stopped_by:
                    supervisor.in_background(lambda: self._diagnose(event), _DIAGNOSIS_S)

    def _diagnose(self, ended: Ended) -> None:
        situation = self._situation
        if ended.was_ready and not (situation.seems_ready_early and ended.summary.named):
            verdict, woulds = would.after_serving(situation, ended)
            self._tell(woulds)
            self._announce(Died(verdict))
        else:
            verdict = self._diagnose_start(ended)
            self._announce(Exit(verdict.exit_code, "failed", verdict))

    def _diagnose_start(self, ended: Ended) -> Verdict:
        situation = self._situation
        failure = diagnose_attempt(ended.summary, ended.ending).quoted(situation.request.secrets)
        if RESPONSES[failure.cause].inspects:
            with contained("the look at the installation"):
                failure = with_findings(failure, self._probes.inspect(situation))
        verdict, woulds = would.after_failed_start(situation, failure, ended.ending.exit_code or 0)
        self._tell(woulds)
        return with_line_findings(verdict, list(self._findings.take()))

    def _announce(self, what: Suspected | Died | Exit) -> None:
        events.announce(what, Launch(self._situation), self._reporter, self._status)

    def _note_spared(self, why: str) -> None:
        self._tell([Would("end", f"ended vLLM: {why}")])

    def _tell(self, woulds: Iterable[Would]) -> None:
        for each in woulds:
            notice = events.not_done(each)
            entry = NotDone(each.action, self._reporter.masked(notice.message))
            self._status.update(not_done=[*self._status.current.not_done, entry])
            self._reporter.emit(notice)

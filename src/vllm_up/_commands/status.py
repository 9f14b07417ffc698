"""`vllm-up status`: finds the launcher that is meant, waits for it if asked to, and shows it."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

from vllm_up._errors import EXIT_FAILURE
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.status import HANDED_OVER, HUNG, Status, is_entrypoint, read_statuses
from vllm_up._serve.status_report import (
    describe_server,
    describe_status,
    is_healthy,
    status_as_json,
)
from vllm_up._waiting import wait_while

_POLL_S = 0.2
# How long a launcher that was started together with us may take to show itself.
_APPEAR_S = 10.0


@dataclass(frozen=True)
class Question:
    as_json: bool
    check: bool
    allow_absent: bool
    wait_s: float | None
    # Which of several servers.
    port: int | None
    model: str | None
    pid: int | None

    def find(self, env: Mapping[str, str]) -> list[Status]:
        return [
            status
            for status in read_statuses(env, self.pid)
            if self.port in (None, status.endpoint and status.endpoint.port)
            and self.model in (None, status.model)
            and self.pid in (None, status.pid)
        ]


def show_status(question: Question, env: Mapping[str, str], reporter: Reporter) -> int:
    if question.wait_s is not None:
        _wait(question, env, question.wait_s)
    found, *others = question.find(env) or [Status(state="stopped", phase="none")]
    checks = question.check or question.wait_s is not None
    is_well = bool(found.pid) and (not checks or is_healthy(found))
    lines = [describe_status(found) if found.pid else "no such launcher has run here"]
    if not is_well and found.state == "ready":
        lines.append(
            "its engine seems hung" if found.phase == HUNG else "the server does not answer"
        )
    lines += [
        f"also here, by --port, --model or --pid: {describe_server(other)}"
        for other in others
        if other.alive and other.phase != HANDED_OVER
    ]
    reporter.show(status_as_json(found) if question.as_json else "\n".join(lines))
    may_be_absent = question.allow_absent and not found.alive and not is_entrypoint()
    return 0 if is_well or may_be_absent else EXIT_FAILURE


def _wait(question: Question, env: Mapping[str, str], timeout_s: float) -> None:
    began = time.monotonic()
    # What an earlier launcher left says nothing of one that is on its way.
    stale = {(status.pid, status.born) for status in read_statuses(env) if not status.alive}

    def is_open() -> bool:
        found = question.find(env)
        if not (fresh := [status for status in found if (status.pid, status.born) not in stale]):
            is_patient = timeout_s < math.inf and not found
            return is_patient or time.monotonic() - began < _APPEAR_S
        return fresh[0].state in ("starting", "ready") and not is_healthy(fresh[0])

    wait_while(is_open, timeout_s, _POLL_S)

"""`vllm-up status`: finds the launcher that is meant, waits for it if asked to, and shows it."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import click

from vllm_up._commands.launcher import JSON_OPTION, Context
from vllm_up._errors import EXIT_FAILURE
from vllm_up._serve.events import describe_cause, describe_change, describe_times
from vllm_up._serve.reporter import printable
from vllm_up._serve.status import (
    HANDED_OVER,
    HUNG,
    Status,
    is_entrypoint,
    is_healthy,
    read_statuses,
    status_as_json,
)
from vllm_up._situation import Cause
from vllm_up._units import show_bytes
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


@click.command()
@JSON_OPTION
@click.option("--check", is_flag=True, help="Exit 0 only if the server answers now.")
@click.option("--allow-absent", is_flag=True, help="Exit 0 also where no launcher is running.")
@click.option(
    "--wait",
    "wait_s",
    type=click.FloatRange(0),
    is_flag=False,
    flag_value=math.inf,
    metavar="[SECONDS]",
    help="Return when the server is ready (0), or has failed or is late (1).",
)
@click.option("--port", type=int, help="Of several servers, the one on this port.")
@click.option("--model", help="Of several servers, the one with this model.")
@click.option("--pid", type=int, help="Of several servers, the one with this launcher.")
@click.pass_obj
def command(context: Context, /, **given: Any) -> int:
    """Show the state, phase, changes and last failure of this container's launcher."""
    question, env = Question(**given), context.env
    if question.wait_s is not None:
        _wait(question, env, question.wait_s)
    found, *others = question.find(env) or [Status(state="stopped", phase="none")]
    checks = question.check or question.wait_s is not None
    is_well = bool(found.pid) and (not checks or is_healthy(found))
    lines = [_describe_status(found) if found.pid else "no such launcher has run here"]
    if not is_well and found.state == "ready":
        lines.append(
            "its engine seems hung" if found.phase == HUNG else "the server does not answer"
        )
    lines += [
        f"also here, by --port, --model or --pid: {_describe_server(other)}"
        for other in others
        if other.alive and other.phase != HANDED_OVER
    ]
    context.reporter.show(status_as_json(found) if question.as_json else "\n".join(lines))
    may_be_absent = question.allow_absent and not found.alive and not is_entrypoint()
    return 0 if is_well or may_be_absent else EXIT_FAILURE


def _wait(question: Question, env: Mapping[str, str], timeout_s: float) -> None:
    """Returns once the server is healthy or has ended, or no launcher has appeared in time."""
    began = time.monotonic()
    # What an earlier launcher left says nothing of one that is on its way.
    stale = {(status.pid, status.born) for status in read_statuses(env) if not status.alive}

    def is_undecided() -> bool:
        found = question.find(env)
        if not (fresh := [status for status in found if (status.pid, status.born) not in stale]):
            is_patient = timeout_s < math.inf and not found
            return is_patient or time.monotonic() - began < _APPEAR_S
        return fresh[0].state in ("starting", "ready") and not is_healthy(fresh[0])

    wait_while(is_undecided, timeout_s, _POLL_S)


def _describe_server(status: Status) -> str:
    where = f" on {status.endpoint}" if status.endpoint else ""
    return printable(f"{status.model or 'vLLM'}{where}, pid {status.pid}")


def _describe_status(status: Status) -> str:
    if status.phase == HANDED_OVER:
        return f"{status.state}: handed over to another command"
    parts, times = [f"phase {status.phase}", f"attempt {status.attempt}"], status_as_json(status)
    if times["elapsed_s"] is not None:
        parts += ["{phase_elapsed_s:.0f} s in this phase, {elapsed_s:.0f} s in all".format(**times)]
    if status.waiting_for:
        parts.append(f"waiting for {status.waiting_for}")
    if status.downloaded_bytes is not None:
        parts.append(f"{show_bytes(status.downloaded_bytes)} downloaded")
    if count := sum(status.restarts.values()):
        parts.append("1 restart" if count == 1 else f"{count} restarts")
    lines = [f"{status.state}: {', '.join(parts)}", f"server: {_describe_server(status)}"]
    lines += describe_times(status)
    if status.cause in set(Cause):
        lines.append(f"cause: {describe_cause(Cause(status.cause))}")
    lines += [f"evidence: {line}" for line in status.evidence]
    if status.fix:
        lines.append(f"fix: {status.fix}".replace("\n", "\n       "))
    return printable("\n  ".join([*lines, *map(describe_change, status.changes)]))

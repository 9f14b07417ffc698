"""`vllm-up status`: finds the launcher that is meant, waits for it if asked to, and shows it."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import click

from vllm_up._commands.launcher import JSON_OPTION, Context
from vllm_up._errors import EXIT_FAILURE, UsageError
from vllm_up._serve.events import (
    describe_cause,
    describe_change,
    describe_last_ends,
    describe_server,
    describe_times,
)
from vllm_up._serve.reporter import printable
from vllm_up._serve.status import (
    ACTIVE,
    DISABLED,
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
_NOT_FOUND = "no such launcher has run here; `vllm-up status --all` looks in containers too"


@dataclass(frozen=True)
class Question:
    as_json: bool
    check: bool
    allow_absent: bool
    wait_s: float | None
    every: bool
    no_containers: bool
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

    def is_meant(self, status: Mapping[str, Any]) -> bool:
        """The same choice, for a status object from a container."""
        is_on_port = self.port is None or str(status.get("address")).endswith(f":{self.port}")
        return is_on_port and self.model in (None, status.get("model"))


@click.command()
@JSON_OPTION
@click.option("--all", "every", is_flag=True, help="List every running server, in containers too.")
@click.option("--no-containers", is_flag=True, help="With --all, do not ask Docker or Podman.")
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
    """Show a server's state, phase, changes and last failure, or list all servers."""
    question, env = Question(**given), context.env
    if question.every:
        return _show_all(question, context)
    if question.wait_s is not None:
        _wait(question, env, question.wait_s)
    found, *others = question.find(env) or [Status(state="stopped", phase="none")]
    checks = question.check or question.wait_s is not None
    is_well = bool(found.pid) and (not checks or is_healthy(found))
    lines = [_describe_status(found) if found.pid else _NOT_FOUND]
    if not is_well and found.state == "ready":
        lines.append(
            "its engine seems hung" if found.phase == HUNG else "the server does not answer"
        )
    lines += [
        f"also here, by --port, --model or --pid: {_name_server(other)}"
        for other in others
        if _is_server(status_as_json(other))
    ]
    context.reporter.show(status_as_json(found) if question.as_json else "\n".join(lines))
    may_be_absent = question.allow_absent and not found.alive and not is_entrypoint()
    return 0 if is_well or may_be_absent else EXIT_FAILURE


def _show_all(question: Question, context: Context) -> int:
    # Not at the top: a health check has no need of these.
    from vllm_up._commands.servers import describe_servers
    from vllm_up._containers.survey import Survey, survey

    if question.wait_s is not None:
        raise UsageError("--wait is for one server: name it by --port, --model or --pid, not --all")
    found = question.find(context.env)
    here = [each for each in found if _is_server(status_as_json(each))]
    here.sort(key=lambda each: each.began)
    # A process of this machine has no such id in a container.
    is_asked = not question.no_containers and question.pid is None
    inside = survey(context.env, _is_server, check=question.check) if is_asked else Survey()
    for warning in inside.warnings:
        context.reporter.warn(warning)
    contained = list(filter(question.is_meant, inside.statuses))
    servers = [*({**status_as_json(each), "container": None} for each in here), *contained]
    context.reporter.show(cast("Any", servers) if question.as_json else describe_servers(servers))
    if not question.check:
        return 0
    unwell = [_name_server(each) for each in here if not is_healthy(each)]
    names = {each["container"] for each in contained}
    is_narrowed = question.port is not None or question.model is not None
    unwell += [f"container {it}" for it in inside.unwell if it in names or not is_narrowed]
    for each in unwell:
        context.reporter.warn(f"not answering: {each}")
    return EXIT_FAILURE if unwell or not (servers or question.allow_absent) else 0


def _is_server(status: Mapping[str, Any]) -> bool:
    """Whether a status object tells of a running server.

    A launcher that has handed over to plain vLLM leaves its address if it has a status port.
    """
    is_plain = status.get("mode") == DISABLED and bool(status.get("address"))
    is_running = status.get("state") in ("starting", "ready")
    return is_running and (status.get("phase") != HANDED_OVER or is_plain)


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


def _name_server(status: Status) -> str:
    where = f" on {status.endpoint}" if status.endpoint else ""
    return printable(f"{status.model or 'vLLM'}{where}, pid {status.pid}")


def _describe_launcher(status: Status) -> list[str]:
    mode = "" if status.mode == ACTIVE else f" (mode: {status.mode})"
    engine = f", with vLLM {status.vllm_version}" if status.vllm_version else ""
    return [f"launcher: vllm-up {status.version}{mode}{engine}"] if status.version else []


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
    lines = [f"{status.state}: {', '.join(parts)}", f"server: {_name_server(status)}"]
    lines += [*describe_server(status), *_describe_launcher(status), *describe_times(status)]
    lines += [*describe_last_ends(status), *(each.message for each in status.not_done)]
    if status.cause in set(Cause):
        lines.append(f"cause: {describe_cause(Cause(status.cause))}")
    lines += [f"evidence: {line}" for line in status.evidence]
    if status.fix:
        lines.append(f"fix: {status.fix}".replace("\n", "\n       "))
    return printable("\n  ".join([*lines, *map(describe_change, status.changes)]))

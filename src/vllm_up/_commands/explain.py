"""`vllm-up explain`: the cause of the last failure in a saved log, and the fix."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import click

from vllm_up._commands.launcher import JSON_OPTION, Context
from vllm_up._commands.table import Row, table
from vllm_up._engine.release import describe_engine
from vllm_up._logs.causes import RULES
from vllm_up._logs.diagnose import diagnose_saved
from vllm_up._logs.log import LogSummary
from vllm_up._logs.saved import read_log
from vllm_up._machine.readings import Gpu, Machine, Ram
from vllm_up._policy.failed import FailedAttempt, Tried
from vllm_up._policy.responses import advice_for
from vllm_up._request.grammar import TENSOR_PARALLEL, flag_words, scan
from vllm_up._request.options import Options
from vllm_up._request.request import Request
from vllm_up._serve.events import describe_cause, describe_origin, origin_as_json
from vllm_up._situation import Cause, Detail, Failure, Plan, Situation
from vllm_up._situation.failure import Incident
from vllm_up._store.stored import pick
from vllm_up._units import GIB

# What CUDA gives as the memory of an Orin of 8, 16, 32 and 64 GB. No common card comes near.
_ORIN_GIB = ((7.3, 7.5), (15.2, 15.35), (29.7, 30.7), (61.2, 61.5))


@dataclass(frozen=True)
class Explanation:
    cause: Cause | None
    evidence: tuple[str, ...]
    figures: Mapping[str, float]
    advice: str
    # The cause of each start in the log, oldest first.
    attempts: tuple[Cause | None, ...]
    failure: Failure | None = None


@click.command()
@JSON_OPTION
@click.argument("log")
@click.pass_obj
def command(context: Context, as_json: bool, log: str) -> None:
    """Name the cause of the last failure in LOG, with its evidence and the fix.

    \b
      vllm-up explain vllm.log
      docker logs NAME 2>&1 | vllm-up explain -
    """
    found = explain(read_log(log, RULES), context.reporter.secrets)
    context.reporter.show(describe_log(found, as_json=as_json))


def explain(starts: Sequence[LogSummary], secrets: Collection[str] = ()) -> Explanation:
    """Finds the failure that matters among a log's starts, and the advice for it."""
    found = [(summary, diagnose_saved(summary)) for summary in starts]
    attempts = tuple(failure.cause if failure else None for _summary, failure in found)
    # In a crash loop, the copy usually ends in the middle of the next start.
    ended = [(summary, failure) for summary, failure in found if failure or summary.came_up]
    # A bare tail belongs to the start before it.
    told = [pair for pair in ended if not (pair[1] and Detail.TAIL_ONLY in pair[1].details)]
    summary, failure = (told if told and told[-1][1] else ended or found)[-1]
    if failure is None:
        return Explanation(None, (), summary.figures, _describe_no_failure(summary), attempts)
    failure = failure.quoted(secrets)
    # What earlier starts had when they failed alike has been tried.
    tried = tuple(
        Tried(Plan(flags=each.settings), Incident(same))
        for each, same in found
        if same and same.cause == failure.cause
    )
    shown = replace(failure, details=failure.details | _signs(summary, failure.figures))
    advice = advice_for(FailedAttempt(_situation(summary, failure), Plan(), shown, tried))
    if summary.served and failure.cause != Cause.PORT_IN_USE:
        verb = "hung" if failure.cause == Cause.HANG else "died"
        advice = f"vLLM had started, and {verb} while serving\n{advice}"
    return Explanation(failure.cause, failure.evidence, failure.figures, advice, attempts, failure)


def _describe_no_failure(summary: LogSummary) -> str:
    if summary.came_up:
        return "vLLM started, and was asked to stop" if summary.stopped else "vLLM started"
    if summary.stopped:
        return (
            "vLLM was asked to stop while it was starting\n"
            "if not by you, look for a liveness probe or a time limit that is too short"
        )
    if summary == LogSummary():
        return "nothing here shows a start of vLLM; check that this is its log, stderr included"
    return (
        f"the log ends in the {summary.phase} phase, with no error\n"
        "vLLM may still be starting, it may have been killed, or the log is cut off"
    )


def _situation(summary: LogSummary, failure: Failure) -> Situation:
    """What a log tells of the machine and the line, which is little."""
    figures = failure.figures
    on_cpu = summary.on_cpu or "cache_gib" in figures or "used_gib" in figures
    flags = {name: value for name, value in summary.settings.items() if name.startswith("-")}
    if size := figures.get("tensor_parallel_size"):
        flags[TENSOR_PARALLEL] = int(size)
    env = {name: str(value) for name, value in summary.settings.items() if name not in flags}
    if on_cpu:
        env["VLLM_TARGET_DEVICE"] = "cpu"
    args = tuple(flag_words(flags))
    # This is advice, so it need not stop at a minimum context.
    request = Request(Options(min_context=1), env, tuple(scan(args)), args=args)
    engine = describe_engine(summary.version, None, lambda _name: None)
    return Situation(
        request,
        _machine(summary, figures),
        engine,
        seen_v0="kv_blocks" in figures,
        seen_check=failure.cause == Cause.FREE_MEMORY,
    )


def _signs(summary: LogSummary, figures: Mapping[str, float]) -> set[Detail]:
    """No log names unified memory, but its size tells a Thor or a Spark, and on ARM an Orin."""
    total_gib = 0 if summary.on_cpu else figures.get("total_gib", 0)
    is_orin = any(low < total_gib < high for low, high in _ORIN_GIB)
    signs = {
        Detail.NO_LINE: not summary.has_all_flags,
        Detail.UNIFIED: 115 < total_gib < 124,
        Detail.TEGRA: 0 < total_gib < 64 and (summary.on_arm or is_orin),
    }
    return {detail for detail, holds in signs.items() if holds} | summary.platform


def _machine(summary: LogSummary, figures: Mapping[str, float]) -> Machine:
    """A machine with unified memory if the log suggests one, or else an unknown one."""
    total, free = (int(figures.get(name, 0) * GIB) for name in ("total_gib", "free_gib"))
    is_board = _signs(summary, figures) & {Detail.UNIFIED, Detail.TEGRA}
    if not (is_board and total and "utilization" in figures):
        return Machine()
    return Machine((Gpu("this host", integrated=True),), Ram(total, free, free))


def describe_log(found: Explanation, *, as_json: bool) -> Any:
    if as_json:
        names = ("cause", "evidence", "figures", "advice", "attempts")
        return {**pick(found, *names), **origin_as_json(found.failure)}
    figures = ", ".join(
        f"engine V{value}" if name == "generation" else f"{name} {value}"
        for name, value in found.figures.items()
    )
    starts = ", ".join(name or "no failure" for name in found.attempts)
    rows: list[Row] = [
        ("cause", [describe_cause(found.cause) if found.cause else "none"]),
        ("evidence", found.evidence),
        ("raised", describe_origin(found.failure) if found.failure else []),
        ("figures", [figures] if found.cause and figures else []),
        ("fix" if found.cause else "note", found.advice.split("\n")),
        ("starts", [starts] if len(found.attempts) > 1 else []),
    ]
    return table(rows)

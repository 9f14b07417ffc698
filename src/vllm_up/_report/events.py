"""What the launcher says, as events. Their names and fields are in docs/reference.md."""

import shlex
from collections.abc import Sequence

from vllm_up._errors import LauncherError
from vllm_up._policy.advice import DROP_CACHES
from vllm_up._policy.budget import pools
from vllm_up._policy.causes import BY_NAME
from vllm_up._policy.decide import Verdict
from vllm_up._policy.failure import Failure
from vllm_up._policy.plan import Change, Plan
from vllm_up._policy.recall import HOPELESS, TRYING, WORKED
from vllm_up._policy.situation import Situation
from vllm_up._report.reporter import Event
from vllm_up._request.command import Value, flag_words
from vllm_up._units import GIB, show_bytes

_MAX_LAST_LINES = 14
_MAX_EVIDENCE_LINES = 3


def measured(situation: Situation) -> Event:
    memory, shm = pools(situation), situation.machine.shm
    parts = [f"vLLM {situation.engine.version}"] if situation.engine.version else []
    if memory:
        pool = min(memory, key=lambda pool: pool.free_bytes / pool.total_bytes)
        which = f", the tightest of {len(memory)}," if len(memory) > 1 else ""
        free, total = show_bytes(pool.free_bytes), show_bytes(pool.total_bytes)
        parts.append(f"{pool.name}{which} has {free} of {total} free")
    if shm:
        parts.append(f"/dev/shm has {show_bytes(shm.free_bytes)} free")
    fields = {
        "vllm_version": situation.engine.version,
        "memory": [
            {"name": pool.name, "free_bytes": pool.free_bytes, "total_bytes": pool.total_bytes}
            for pool in memory
        ],
        "shm_free_bytes": shm.free_bytes if shm else None,
    }
    return Event("measured", "; ".join(parts) or "nothing could be measured", fields)


def changed(change: Change) -> Event:
    return Event("change", describe_change(change), change.as_json())


def describe_change(change: Change) -> str:
    return f"{change.setting}: {_show(change.old)} -> {_show(change.new)} ({change.reason})"


def attempt_began(number: int, limit: int) -> Event:
    return Event("attempt", f"starting vLLM, attempt {number} of {limit}", {"attempt": number})


def attempt_failed(number: int, failure: Failure) -> Event:
    message = f"attempt {number} failed: {_cause(failure)}"
    return Event("attempt_failed", message, {"attempt": number, **_facts(failure)}, "warning")


def ready(number: int, plan: Plan, address: str | None, elapsed_s: float) -> Event:
    where = f" on {address}" if address else ""
    lines = [f"ready{where} after {elapsed_s:.0f} s, on attempt {number}"]
    if plan.flags:
        lines.append(
            f"flags that worked, to add to your line: {shlex.join(flag_words(plan.flags))}"
        )
    if plan.env:
        lines.append(f"variables that worked: {shlex.join(flag_words(plan.env))}")
    if plan.shm_bytes:
        lines.append(f"/dev/shm that worked: --shm-size={plan.shm_bytes // GIB}g")
    if not plan.changes:
        lines[0] += ", with nothing changed"
    fields = {
        "attempt": number,
        "address": address,
        "elapsed_s": round(elapsed_s, 3),
        "flags": flag_words(plan.flags),
        "env": dict(plan.env),
    }
    return Event("ready", "\n".join(lines), fields)


def gave_up(verdict: Verdict, tried: Sequence[tuple[Plan, Failure]]) -> Event:
    attempts = [
        {"flags": flag_words(plan.flags), "env": dict(plan.env), "cause": failure.cause}
        for plan, failure in tried
    ]
    tries = [
        f"  tried {number}: {shlex.join(plan.words) or 'your line'} -> {failure.cause}"
        for number, (plan, failure) in enumerate(tried, 1)
    ]
    first, *more = verdict.fix.split("\n")
    evidence = verdict.failure.evidence[:_MAX_EVIDENCE_LINES]
    lines = [
        f"giving up: {_cause(verdict.failure)}",
        *(f"  evidence: {line}" for line in evidence),
        # The earliest attempts make way: each later one includes their cures.
        *tries[-max(1, _MAX_LAST_LINES - 2 - len(evidence) - len(more)) :],
        f"  fix: {first}",
        *(f"       {line}" for line in more),
    ]
    fields = {"tried": attempts, "fix": verdict.fix, "exit_code": verdict.exit_code}
    return Event("gave_up", "\n".join(lines), {**_facts(verdict.failure), **fields}, "error")


def engine_died(exit_code: int, why: str | None) -> Event:
    what = why or "vLLM ended while serving, without being asked to"
    message = f"{what}; exiting with {exit_code}"
    return Event("engine_died", message, {"exit_code": exit_code}, "error")


def waiting(holder: str, excuse: str | None) -> Event:
    message = f"waiting for {holder}, which is starting on the same GPU"
    if excuse:
        message = f"not waiting for {holder}, which {excuse}"
    return Event("waiting", message, {"holder": holder})


def recalled(outcome: str, age_s: float) -> Event:
    what = {
        WORKED: "using the plan that worked last time",
        TRYING: "going on where an earlier launch of this ended",
        HOPELESS: f"this failed {age_s:.0f} s ago and nothing has changed, so it is not retried",
    }
    return Event("recalled", f"{what[outcome]}; --up-fresh starts anew", {"outcome": outcome})


def heartbeat(phase: str, silent_s: float, downloaded_bytes: int | None, rate: float) -> Event:
    message = f"still in the {phase} phase; vLLM has been silent for {silent_s:.0f} s"
    if downloaded_bytes:
        message = f"downloading: {show_bytes(downloaded_bytes)} so far, {show_bytes(rate)} a second"
    fields = {"phase": phase, "silent_s": round(silent_s), "downloaded_bytes": downloaded_bytes}
    return Event("heartbeat", message, fields)


def memory_unowned(size: int) -> Event:
    message = (
        f"{show_bytes(size)} is in use but held by no process that can be seen from here; unless "
        f"another container uses the GPU, an earlier start left it: free it by {DROP_CACHES}"
    )
    return Event("warning", message, level="warning")


def memory_missing(size: float, *, unified: bool) -> Event:
    then = f"the driver may have kept it: free it by {DROP_CACHES}" if unified else "going on"
    message = f"{show_bytes(size)} less is free than before the attempt; {then}"
    return Event("warning", message, level="warning")


def stopped(exit_code: int) -> Event:
    return Event("stopped", "stopped before vLLM was ready", {"exit_code": exit_code})


def error(problem: LauncherError) -> Event:
    return Event("error", str(problem), {"exit_code": problem.exit_code}, "error")


def _cause(failure: Failure) -> str:
    return f"{BY_NAME[failure.cause].summary} ({failure.cause})"


def _facts(failure: Failure) -> dict[str, object]:
    return {"cause": failure.cause, "evidence": failure.evidence, "figures": failure.figures}


def _show(value: Value | None) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unset" if value is None else str(value)

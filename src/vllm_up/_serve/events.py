"""What the launcher says, as events and in its status. docs/reference.md has their fields."""

import shlex
import time
from collections.abc import Mapping, Sequence
from typing import Any

from vllm_up import __version__
from vllm_up._errors import LauncherError, StoppedError
from vllm_up._logs.events import Suspected
from vllm_up._memory.budget import pools
from vllm_up._policy.actions import Died, Exit, Recalled, Report, Warn
from vllm_up._policy.decide import Verdict
from vllm_up._policy.failed import Tried
from vllm_up._policy.losses import cost_of, losses
from vllm_up._policy.state import Launch
from vllm_up._policy.would import Would
from vllm_up._request.grammar import Value, flag_words
from vllm_up._request.secrets import quote
from vllm_up._serve.reporter import Notice, Reporter
from vllm_up._serve.status import (
    HUNG,
    OBSERVING,
    LastEnd,
    Saved,
    Status,
    StatusFile,
    server_as_json,
)
from vllm_up._situation import Cause, Change, Failure, Plan, Situation
from vllm_up._situation.failure import Outcome
from vllm_up._store.stored import pick
from vllm_up._units import GIB, show_bytes

_MAX_LAST_LINES = 14
_MAX_EVIDENCE_LINES = 3
NO_FAILURE: Mapping[str, Any] = {"cause": None, "evidence": [], "fix": None}
_NO_SERVER: Mapping[str, Any] = dict.fromkeys(
    ("context_tokens", "asked_tokens", "cache_tokens", "held_bytes", "curl", "saved")
)


def measured(situation: Situation) -> Notice:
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
        "memory": [pick(pool, "name", "free_bytes", "total_bytes") for pool in memory],
        "shm_free_bytes": shm.free_bytes if shm else None,
    }
    found = "; ".join(parts) or "nothing could be measured"
    return Notice("measured", f"version {__version__}; {found}", fields)


def changed(change: Change) -> Notice:
    fields, loss = change_as_json(change), cost_of(change)
    level = "warning" if loss else "info"
    return Notice("change", describe_change(fields), {**fields, "loss": loss}, level)


def change_as_json(change: Change) -> dict[str, Any]:
    values = {"from": change.old, "to": change.new}
    return {"setting": change.setting, **values, "reason": change.reason}


def describe_change(change: Mapping[str, Any]) -> str:
    old, new = _show(change["from"]), _show(change["to"])
    return f"{change['setting']}: {old} -> {new} ({change['reason']})"


def attempt_began(number: int, situation: Situation) -> Notice:
    limit, with_plugin = situation.request.options.attempts, situation.may_be_mended
    message = f"starting vLLM, attempt {number} of {limit}"
    if with_plugin:
        message += ", with a plugin on PYTHONPATH that can mend it in place"
    return Notice("attempt", message, {"attempt": number, "plugin": with_plugin})


def attempt_failed(number: int, failure: Failure) -> Notice:
    message = f"attempt {number} failed: {describe_cause(failure.cause)}"
    return Notice("attempt_failed", message, {"attempt": number, **_facts(failure)}, "warning")


def ready(number: int, plan: Plan, status: Status, elapsed_s: float) -> Notice:
    address = str(status.endpoint) if status.endpoint else None
    server = server_as_json(status)
    # A socket file's URL does not name it.
    shown = address if status.endpoint and status.endpoint.uds else server["url"] or address
    where = f" on {shown}" if shown else ""
    lines = [f"ready{where} after {elapsed_s:.0f} s, on attempt {number}"]
    lines += [*describe_server(status), *describe_times(status)]
    if plan.flags:
        lines.append(
            f"flags that worked, to add to your line: {shlex.join(flag_words(plan.flags))}"
        )
    if plan.env:
        lines.append(f"variables that worked: {shlex.join(flag_words(plan.env))}")
    if plan.shm_bytes:
        lines.append(f"/dev/shm that worked: --shm-size={plan.shm_bytes // GIB}g")
    if not plan.net_changes:
        lines[0] += ", with nothing changed"
    if status.curl:
        lines.append(f"try: {status.curl}")
    fields = {
        "attempt": number,
        "address": address,
        "elapsed_s": round(elapsed_s, 3),
        "flags": flag_words(plan.flags),
        "env": dict(plan.env),
    }
    return Notice("ready", "\n".join(lines), {**fields, **times_as_json(status), **server})


def describe_server(status: Status) -> list[str]:
    """What the server really has, as far as that is known."""
    context, asked, cache = status.context_tokens, status.asked_tokens, status.cache_tokens
    parts = []
    if context:
        cut = f", cut from {asked:,}" if asked and asked > context else ""
        parts.append(f"a context of {context:,} tokens{cut}")
    if cache:
        # Rounded down, so that 1.99 does not promise two.
        fit = f", enough for {10 * cache // context / 10:g} x that context" if context else ""
        parts.append(f"a cache of {cache:,} tokens{fit}")
    if status.held_bytes:
        parts.append(f"{show_bytes(status.held_bytes)} of memory")
    return [f"it has {'; '.join(parts)}"] if parts else []


def describe_last_ends(status: Status) -> list[str]:
    ends = {"last death": status.last_death, "last failed start": status.last_failed_start}
    return [
        f"{title}: {end.cause}, {max(0, time.time() - end.at):.0f} s ago"
        for title, end in ends.items()
        if end
    ]


def times_as_json(status: Status) -> dict[str, Any]:
    saved = pick(status.saved, "forks", "imports_s", "fitted_in_place", "compiled_code", "note")
    return {"phases_s": status.phases_s, "saved": saved}


def describe_times(status: Status) -> list[str]:
    saved = status.saved or Saved()
    phases = [f"{name} {s:.0f} s" for name, s in status.phases_s.items() if round(s)]
    gains = {
        f"{saved.forks} x {saved.imports_s:.0f} s of imports, by forking": saved.forks,
        "a retry, by mending the start in place": saved.fitted_in_place,
        "compiling, by the code that was kept": saved.compiled_code,
    }
    lists = {"time": ", ".join(phases), "saved": "; ".join(filter(gains.get, gains))}
    lines = [f"{title}: {text}" for title, text in lists.items() if text]
    return [*lines, saved.note] if saved.note else lines


def caches(folder: str, env: Mapping[str, str], is_warm: bool) -> Notice:
    message = f"{'using the' if is_warm else 'keeping'} compiled code in {folder} (--up-cache-dir)"
    return Notice("caches", message, {"folder": folder, "env": dict(env), "warm": is_warm})


def gave_up(verdict: Verdict, tried: Sequence[Tried]) -> Notice:
    attempts = [
        {"flags": flag_words(it.plan.flags), "env": dict(it.plan.env), "cause": it.failure.cause}
        for it in tried
    ]
    tries = [
        f"  tried {number}: {shlex.join(it.plan.words) or 'your line'} -> {it.failure.cause}"
        for number, it in enumerate(tried, 1)
    ]
    message = _last_words(f"giving up: {describe_cause(verdict.failure.cause)}", verdict, tries)
    fields = {"tried": attempts, "fix": verdict.fix, "exit_code": verdict.exit_code}
    return Notice("gave_up", message, {**_facts(verdict.failure), **fields}, "error")


def engine_died(died: Died) -> Notice:
    verdict, pause_s = died.verdict, died.restart_in_s
    then = f"exiting with {verdict.exit_code}" if pause_s is None else f"restarting in {pause_s} s"
    head = f"vLLM ended while serving: {describe_cause(verdict.failure.cause)}; {then}"
    fields = {"fix": verdict.fix, "exit_code": verdict.exit_code, "restart_in_s": pause_s}
    message = _last_words(head, verdict, ())
    return Notice("engine_died", message, {**_facts(verdict.failure), **fields}, "error")


def not_done(would: Would) -> Notice:
    changes = list(map(change_as_json, would.changes))
    head = f"not done (--up-observe): the launcher would have {would.what}"
    message = "\n".join([head, *(f"  would set {describe_change(each)}" for each in changes)])
    level = "info" if would.action == "change" else "warning"
    return Notice("not_done", message, {"action": would.action, "changes": changes}, level)


def suspected(suspicion: Suspected, *, is_observing: bool) -> Notice:
    if suspicion.sign is None:
        return Notice("hang_cleared", "the engine is making progress again")
    fate = "but for --up-observe it would be" if is_observing else "it is"
    message = (
        f"the engine seems hung: {suspicion.seen}; "
        f"{fate} ended in {max(0, suspicion.left_s):.0f} s unless it goes on (--up-hang-timeout)"
    )
    return Notice("hang_suspected", message, {"sign": suspicion.sign}, "warning")


def _last_words(head: str, verdict: Verdict, tries: Sequence[str]) -> str:
    first, *more = verdict.fix.split("\n")
    evidence = verdict.failure.evidence[:_MAX_EVIDENCE_LINES]
    origin = describe_origin(verdict.failure)
    lines = [
        head,
        *(f"  evidence: {line}" for line in evidence),
        *(f"  raised: {line}" for line in origin),
        # The earliest attempts make way: each later one includes their changes.
        *tries[-max(1, _MAX_LAST_LINES - 2 - len(origin) - len(evidence) - len(more)) :],
        f"  fix: {first}",
        *(f"       {line}" for line in more),
    ]
    return "\n".join(lines)


def waiting(holder: str, skip_reason: str | None) -> Notice:
    message = f"waiting for {holder}, which is starting on the same GPU"
    if skip_reason:
        message = f"not waiting for {holder}, which {skip_reason}"
    return Notice("waiting", message, {"holder": holder})


def waiting_for_address(address: str, holder: str, timeout_s: float) -> Notice:
    message = f"waiting up to {timeout_s:.0f} s for {address}, which {holder} holds"
    return Notice("waiting", message, {"holder": holder})


def recalled(earlier: Recalled) -> Notice:
    outcome, age_s = earlier.outcome, earlier.age_s
    what = {
        Outcome.WORKED: "using the plan that worked last time",
        Outcome.TRYING: "going on where the last launch of this line ended",
        Outcome.HOPELESS: f"this line failed {age_s:.0f} s ago, so one more such failure ends it",
    }
    return Notice(
        "recalled", f"{what[outcome]}; --up-fresh starts anew", {"outcome": outcome.value}
    )


def heartbeat(
    phase: str, elapsed_s: float, silent_s: float, downloaded_bytes: int | None, rate: float
) -> Notice:
    message = f"still in the {phase} phase; vLLM has been silent for {silent_s:.0f} s"
    if downloaded_bytes:
        message = f"downloading: {show_bytes(downloaded_bytes)} so far, {show_bytes(rate)} a second"
    fields = {"phase": phase, "silent_s": round(silent_s), "downloaded_bytes": downloaded_bytes}
    message += f"; {elapsed_s:.0f} s since the start"
    return Notice("heartbeat", message, {**fields, "elapsed_s": round(elapsed_s)})


def error(problem: LauncherError, exit_code: int) -> Notice:
    name, level = ("stopped", "info") if isinstance(problem, StoppedError) else ("error", "error")
    return Notice(name, str(problem), {"exit_code": exit_code}, level)


def describe_cause(cause: Cause) -> str:
    return f"{cause.summary} ({cause})"


def _facts(failure: Failure) -> dict[str, object]:
    return {**pick(failure, "cause", "evidence", "figures"), **origin_as_json(failure)}


def origin_as_json(failure: Failure | None) -> dict[str, object]:
    if failure is None:
        return dict.fromkeys(("exception", "raised_in", "phase", "component"))
    exception = failure.exception and quote([failure.exception], ())[0]
    known = {"exception": exception, "raised_in": failure.raised_in, "phase": _phase(failure)}
    return {**known, "component": failure.component}


def describe_origin(failure: Failure) -> list[str]:
    if not failure.raised_in:
        return []
    path, _, function = failure.raised_in.partition(":")
    return [f"in {function} of {path}, in the {_phase(failure)} phase"]


def _phase(failure: Failure) -> str:
    return "serving" if failure.phase == "listening" else failure.phase


def _show(value: Value | None) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unset" if value is None else str(value)


def announce(what: Report | Exit, launch: Launch, reporter: Reporter, status: StatusFile) -> None:
    """The status comes first, so that whoever sees the event finds it up to date."""
    match what:
        case Warn(message):
            reporter.warn(message)
        case Recalled():
            reporter.emit(recalled(what))
        case Failure():
            reporter.emit(attempt_failed(len(launch.tried), what))
        case Change():
            changes = map(change_as_json, launch.plan.net_changes)
            lost = [change.setting for change in losses(launch.plan)]
            status.update(changes=reporter.masked(list(changes)), losses=lost)
            reporter.emit(changed(what))
        case Suspected():
            _note_suspicion(what, status)
            reporter.emit(suspected(what, is_observing=status.current.mode == OBSERVING))
        case Died(verdict, None):
            status.update(state="failed", last_death=_now(verdict), **_failure(verdict, reporter))
            reporter.emit(engine_died(what))
        case Died(verdict):
            restarts = _counted(status.current.restarts, verdict.failure.cause)
            anew = {"state": "starting", "phase": "retry", "changes": [], "restarts": restarts}
            anew |= {"phases_s": {}, "losses": [], **_NO_SERVER}
            status.update(**anew, last_death=_now(verdict), **_failure(verdict, reporter))
            reporter.emit(engine_died(what))
        case Exit():
            _announce_exit(what, launch, reporter, status)


def _announce_exit(end: Exit, launch: Launch, reporter: Reporter, status: StatusFile) -> None:
    why = {}
    if isinstance(end.why, Verdict):
        why = {**_failure(end.why, reporter), "last_failed_start": _now(end.why)}
    status.update(state=end.state, **why)
    match end.why:
        case Verdict() as verdict:
            reporter.emit(gave_up(verdict, launch.tried))
        case StoppedError() as stop:
            reporter.emit(error(stop, end.code))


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


def _now(verdict: Verdict) -> LastEnd:
    return LastEnd.now(verdict.failure.cause.value)


def _counted(counts: Mapping[str, int], name: str) -> dict[str, int]:
    return {**counts, name: counts.get(name, 0) + 1}

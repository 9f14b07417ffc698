"""A launcher's status, as text or JSON."""

import time
from typing import Any

from vllm_up._process.endpoint import answers
from vllm_up._serve.events import describe_cause, describe_change, describe_times, times_as_json
from vllm_up._serve.reporter import printable
from vllm_up._serve.status import HANDED_OVER, HUNG, Status
from vllm_up._situation import Cause
from vllm_up._store.stored import pick
from vllm_up._units import show_bytes


def status_as_json(status: Status) -> dict[str, Any]:
    names = ("state", "phase", "attempt", "changes", "waiting_for", "downloaded_bytes")
    times = {"elapsed_s": status.began, "phase_elapsed_s": status.phase_began}
    running, now = status.state in ("starting", "ready"), time.time()
    elapsed = {name: round(max(0, now - at), 1) if running else None for name, at in times.items()}
    which = {"address": status.endpoint and str(status.endpoint), "pid": status.pid or None}
    more = pick(status, "model", "cause", "evidence", "fix", "restarts", "hangs")
    return {**pick(status, *names), **elapsed, **which, **more, **times_as_json(status)}


def describe_server(status: Status) -> str:
    where = f" on {status.endpoint}" if status.endpoint else ""
    return printable(f"{status.model or 'vLLM'}{where}, pid {status.pid}")


def describe_status(status: Status) -> str:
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
        parts.append(f"{count} restart{'s' * (count > 1)}")
    lines = [f"{status.state}: {', '.join(parts)}", f"server: {describe_server(status)}"]
    lines += describe_times(status)
    lines += [f"cause: {describe_cause(Cause(status.cause))}"] if status.cause in set(Cause) else []
    lines += [f"evidence: {line}" for line in status.evidence]
    lines += [f"fix: {status.fix}".replace("\n", "\n       ")] if status.fix else []
    return printable("\n  ".join([*lines, *map(describe_change, status.changes)]))


def is_healthy(status: Status) -> bool:
    """Whether the server answers now, where there is one to ask, and no hang is suspected."""
    is_up = status.state == "ready" and status.phase != HUNG
    return is_up and (status.endpoint is None or answers(status.endpoint))

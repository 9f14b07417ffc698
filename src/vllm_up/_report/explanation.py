"""What `explain` shows, as text or JSON."""

from dataclasses import replace
from typing import Any

from vllm_up._diagnosis.explanation import Explanation
from vllm_up._report.events import describe_cause
from vllm_up._report.table import Row, table
from vllm_up._request.secrets import quote
from vllm_up._state.stored import pick

_MAX_EVIDENCE_CHARS = 1000


def describe_log(found: Explanation, secrets: frozenset[str], *, as_json: bool) -> Any:
    found = replace(found, evidence=quote(found.evidence, secrets, _MAX_EVIDENCE_CHARS))
    if as_json:
        return pick(found, "cause", "evidence", "figures", "advice", "attempts")
    figures = ", ".join(
        f"engine V{value}" if name == "generation" else f"{name} {value}"
        for name, value in found.figures.items()
    )
    starts = ", ".join(name or "no failure" for name in found.attempts)
    rows: list[Row] = [
        ("cause", [describe_cause(found.cause) if found.cause else "none"]),
        ("evidence", found.evidence),
        ("figures", [figures] if found.cause and figures else []),
        ("fix" if found.cause else "note", found.advice.split("\n")),
        ("starts", [starts] if len(found.attempts) > 1 else []),
    ]
    return table(rows)

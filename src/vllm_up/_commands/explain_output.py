"""What `explain` shows, as text or JSON."""

from typing import Any

from vllm_up._commands.explain import Explanation
from vllm_up._commands.table import Row, table
from vllm_up._serve.events import describe_cause, describe_origin, origin_as_json
from vllm_up._store.stored import pick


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

"""`vllm-up explain`: the cause, the evidence and the fix for a saved log."""

import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import BinaryIO

from vllm_up._engine.saved import read_starts
from vllm_up._errors import UsageError
from vllm_up._policy.causes import BY_NAME, RULES
from vllm_up._policy.explanation import Explanation, explain
from vllm_up._report.reporter import Reporter, printable

_CHUNK_BYTES = 256 * 1024
_MAX_EVIDENCE_CHARS = 1000
_COMPRESSED = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh91AY")


def explain_log(name: str, reporter: Reporter, *, as_json: bool) -> str:
    if name == "-" and sys.stdin is None:
        raise UsageError("log '-' cannot be read: stdin is closed")
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            found = explain(read_starts(_chunks(file, name), RULES))
    except OSError as error:
        raise UsageError(f"log {name!r} cannot be read: {error.strerror}") from None
    evidence = tuple(reporter.quote(line, _MAX_EVIDENCE_CHARS) for line in found.evidence)
    found = replace(found, evidence=evidence)
    return json.dumps(asdict(found)) if as_json else printable(_as_text(found))


def _chunks(file: BinaryIO, name: str) -> Iterator[bytes]:
    first = file.read(_CHUNK_BYTES)
    if first.startswith(_COMPRESSED):
        raise UsageError(
            f"log {name!r} is compressed; unpack it, as in `zcat LOG | vllm-up explain -`"
        )
    return itertools.chain([first], iter(lambda: file.read(_CHUNK_BYTES), b""))


def _as_text(found: Explanation) -> str:
    cause = f"{BY_NAME[found.cause].summary} ({found.cause})" if found.cause else "none"
    figures = ", ".join(f"{name} {value}" for name, value in found.figures.items())
    starts = ", ".join(name or "no failure" for name in found.attempts)
    rows = {
        "cause": [cause],
        "evidence": found.evidence,
        "figures": [figures] if found.cause and figures else [],
        "fix" if found.cause else "note": found.advice.split("\n"),
        "starts": [starts] if len(found.attempts) > 1 else [],
    }
    return "\n".join(
        f"{'' if index else label + ':':10}{line}"
        for label, lines in rows.items()
        for index, line in enumerate(lines)
    )

"""The words in which the tables of signs are written."""

from typing import Any

from vllm_up._engine.log import Sign, Weight
from vllm_up._engine.release import Wording, said

HINT, ECHO, GENERAL = Weight.HINT, Weight.ECHO, Weight.GENERAL


def sign(source: str, *rows: str | Wording, **how: Any) -> Sign:
    """Messages of `source`. Any of vLLM's own among them is marked by `said`."""
    patterns = tuple(row if isinstance(row, str) else row.pattern for row in rows)
    wordings = tuple(row for row in rows if isinstance(row, Wording))
    return Sign(source, patterns, wordings=wordings, **how)


def own(releases: str, *rows: str | Wording, **how: Any) -> Sign:
    """Messages of vLLM's own, in these releases unless `said` gives others."""
    return sign("", *(said(releases, row) if isinstance(row, str) else row for row in rows), **how)


def count(name: str) -> str:
    return rf"(?P<{name}>\d{{1,18}})"

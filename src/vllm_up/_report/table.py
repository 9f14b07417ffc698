"""Labelled rows for a terminal."""

import textwrap
from collections.abc import Iterable, Sequence

Row = tuple[str, Sequence[str]]

_LABEL_CHARS = 10
_LINE_CHARS = 100


def wrapped(text: str) -> list[str]:
    """Prose. A command is never wrapped, so that it can be copied."""
    return textwrap.wrap(
        text,
        _LINE_CHARS - _LABEL_CHARS,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(rows: Iterable[Row]) -> str:
    """A row without lines is left out."""
    return "\n".join(
        f"{'' if index or not label else label + ':':{_LABEL_CHARS}}{line}".rstrip()
        for label, lines in rows
        for index, line in enumerate(lines)
    )

"""Labelled rows for a terminal."""

import textwrap
from collections.abc import Iterable, Sequence

Row = tuple[str, Sequence[str]]

_LABEL_CHARS = 10
_LINE_CHARS = 100


def wrapped(*paragraphs: str) -> list[str]:
    """Wraps prose to the width beside the labels. Leave a command whole, so it can be copied."""
    wrapper = textwrap.TextWrapper(_LINE_CHARS - _LABEL_CHARS, subsequent_indent="  ")
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return [line for text in paragraphs for line in wrapper.wrap(text)]


def table(rows: Iterable[Row]) -> str:
    """Puts each label beside its first line. A row without lines is left out."""
    return "\n".join(
        f"{'' if index or not label else label + ':':{_LABEL_CHARS}}{line}".rstrip()
        for label, lines in rows
        for index, line in enumerate(lines)
    )

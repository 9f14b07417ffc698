"""How a cause shows in a log: the forms that the rows in `causes/` are written in."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from vllm_up._engine.features import Releases
from vllm_up._situation import Cause, Detail


class Weight(enum.IntEnum):
    """How far a signature is to be believed. A lower one gives way to a higher one anywhere."""

    # Tells the cause only if no error follows, as in a log that is cut off. It may be a warning.
    HINT = 1
    # Also follows another process's failure, so it gives way to any error before it.
    ECHO = 2
    # True, but may wrap a more exact cause.
    GENERAL = 3
    EXACT = 4


HINT, ECHO, GENERAL = Weight.HINT, Weight.ECHO, Weight.GENERAL


@dataclass(frozen=True, eq=False)
class VllmMessage:
    """A pattern for a message of vLLM's own. scripts/check-release looks for it in each wheel."""

    releases: Releases
    pattern: str
    # The releases that print a figure, where those are fewer.
    figures: Mapping[str, str]
    # The pattern matches only when the message's values are this.
    value: str = ""


def only_in(releases: str, pattern: str, value: str = "", **figures: str) -> VllmMessage:
    """A message that only these releases of vLLM print."""
    return VllmMessage(Releases(releases), pattern, figures, value)


@dataclass(frozen=True, eq=False)
class Signature:
    """Messages that point to a cause. See `scan` for how their patterns are matched."""

    # Who prints those of them that are not vLLM's own.
    source: str
    patterns: tuple[str, ...]
    weight: Weight
    detail: Detail | None
    advice: str
    # The start cannot succeed after this line, even if vLLM hangs instead of exiting.
    fatal: bool
    # It is also what other errors are wrapped in, so a known origin of the root goes first.
    wraps: bool
    # It explains another message of the same weight, whichever of them is printed first.
    explains: bool
    # It counts only under one of these frames, or only on a line that matches this.
    within: tuple[str, ...]
    line: str
    # Those of the patterns that are vLLM's own.
    vllm_messages: tuple[VllmMessage, ...]


def signature(
    source: str,
    *rows: str | VllmMessage,
    weight: Weight = Weight.EXACT,
    detail: Detail | None = None,
    advice: str = "",
    fatal: bool = False,
    wraps: bool = False,
    explains: bool = False,
    within: tuple[str, ...] = (),
    line: str = "",
) -> Signature:
    """Messages of `source`. Any of vLLM's own among them is marked by `only_in`."""
    patterns = tuple(row if isinstance(row, str) else row.pattern for row in rows)
    vllm_messages = tuple(row for row in rows if isinstance(row, VllmMessage))
    return Signature(
        source,
        patterns,
        weight,
        detail,
        advice,
        fatal,
        wraps,
        explains,
        within,
        line,
        vllm_messages,
    )


def from_vllm(
    releases: str,
    *rows: str | VllmMessage,
    weight: Weight = Weight.EXACT,
    detail: Detail | None = None,
    advice: str = "",
    wraps: bool = False,
    explains: bool = False,
) -> Signature:
    """Messages of vLLM's own, in these releases unless `only_in` gives others."""
    messages = [only_in(releases, row) if isinstance(row, str) else row for row in rows]
    return signature(
        "", *messages, weight=weight, detail=detail, advice=advice, wraps=wraps, explains=explains
    )


def count(name: str) -> str:
    """A pattern for a whole number, which becomes the figure `name`."""
    return rf"(?P<{name}>\d{{1,18}})"


@dataclass(frozen=True)
class Symptoms:
    cause: Cause
    signatures: tuple[Signature, ...] = ()
    # It can end a server that has begun to listen. Other errors then are those of single requests.
    ends_a_server: bool = False
    # Once it serves, only a single request fails so, and the server goes on.
    of_requests: bool = False
    # Rows that share a signature are told apart by its traceback, in the order of the table: by the
    # frames that are theirs alone, then by those that others run under too. Else by the phase.
    frames: tuple[str, ...] = ()
    outer_frames: tuple[str, ...] = ()
    phases: tuple[str, ...] = ()
    # Where no message is known, the frames of an error or a fatal signal still tell the cause.
    raised_in: tuple[str, ...] = ()
    signal: int | None = None


class Rows(list[Symptoms]):
    """One file's part of the table, in the order in which it is written."""

    def add(
        self,
        cause: Cause,
        *signatures: Signature,
        ends_a_server: bool = False,
        of_requests: bool = False,
        frames: tuple[str, ...] = (),
        outer_frames: tuple[str, ...] = (),
        phases: tuple[str, ...] = (),
        raised_in: tuple[str, ...] = (),
        signal: int | None = None,
    ) -> None:
        row = Symptoms(
            cause,
            signatures,
            ends_a_server,
            of_requests,
            frames,
            outer_frames,
            phases,
            raised_in,
            signal,
        )
        self.append(row)

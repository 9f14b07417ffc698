"""The table of symptoms, by which a log tells its cause."""

import re

from vllm_up._logs import markers
from vllm_up._logs.causes import host, memory, model, runtime, software
from vllm_up._logs.log import Frame, Meaning
from vllm_up._logs.scan import Rule
from vllm_up._logs.signature import Symptoms
from vllm_up._situation import Cause

SYMPTOMS: tuple[Symptoms, ...] = (
    *memory.ROWS,
    *runtime.ROWS,
    *software.ROWS,
    *model.ROWS,
    *host.ROWS,
)
SIGNATURES = tuple(dict.fromkeys(each for row in SYMPTOMS for each in row.signatures))

_FRAMES = (
    *(frame for row in SYMPTOMS for frame in (*row.frames, *row.outer_frames, *row.raised_in)),
    *(frame for signature in SIGNATURES for frame in signature.within),
    *memory.DETAIL_FRAMES,
)
# `line 7, in _name`, and a notebook's or Rich's `worker.py:7, in Class.name`.
_CALLED = r"\d,? in (?:\w{1,60}\.)?_?"


def _frame_rule(name: str) -> Rule[Meaning]:
    """Finds a frame: as part of a path if it has a slash or a dot, and else as a function."""
    return Rule(name, Frame(name), after="" if re.search(r"[/.]", name) else _CALLED)


RULES: tuple[Rule[Meaning], ...] = (
    *markers.RULES,
    *(Rule(pattern, signature) for signature in SIGNATURES for pattern in signature.patterns),
    *map(_frame_rule, dict.fromkeys(_FRAMES)),
)


def symptoms_of(cause: Cause) -> Symptoms:
    return next((row for row in SYMPTOMS if row.cause == cause), Symptoms(cause))

"""Generated logs, against what their reader promises."""

import json
import re

from hypothesis import example, given
from hypothesis import strategies as st

from rigs.fuzzing import quick
from rigs.logs import CASES, REAL, real
from vllm_up._commands.explain import describe_log, explain
from vllm_up._logs.causes import RULES
from vllm_up._logs.diagnose import diagnose
from vllm_up._logs.reader import LogReader
from vllm_up._logs.saved import read_starts
from vllm_up._logs.scan import Scanner
from vllm_up._situation import Cause

LOGS = [*(case["log"] for case in CASES), *map(real, REAL)]
LINES = sorted(
    {
        line
        for log in LOGS
        for line in log.splitlines()
        if re.search(r"Error|ERROR.*[Ff]ail|GiB|Traceback|Captur|Loading|Initializing|nccl", line)
    }
)
NUMBERS = st.sampled_from(["0", "1", "-1", "0.0", "7", "1,000", "9" * 18, "9" * 400, "1e999", "."])
PREFIXES = st.sampled_from(
    ["", "", "(Worker_TP1 pid=2) ", "WARNING 01-02 03:04:05 [a.py:1] ", "a-1  | ", "\x1b[1;3m"]
)
ODD = st.sampled_from(["\\", "\\n", "\\u00", "\r", "\0", "\x1b[", '{"', "\ufeff", "#012", "&quot;"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(LINES),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=3,
)
KEYS = st.sampled_from(["message", "log", "MESSAGE", "level", "name", "process", "time", "event"])


@st.composite
def damaged(draw, texts):
    text = draw(texts)
    numbers = [found.span() for found in re.finditer(r"\d+(?:\.\d+)?(?=[ ),/.]|$)", text)]
    if numbers:
        for start, end in sorted(draw(st.sets(st.sampled_from(numbers), max_size=4)), reverse=True):
            text = text[:start] + draw(NUMBERS) + text[end:]
    at = draw(st.integers(0, len(text)))
    forms = [text, text, text[:at], text[at:], f"{text[:at]}\n{text[at:]}"]
    return draw(PREFIXES) + draw(st.sampled_from([*forms, text[:at] + draw(ODD) + text[at:]]))


PIECES = st.one_of(
    damaged(st.sampled_from(LINES)),
    damaged(st.sampled_from([case["log"] for case in CASES])),
    st.dictionaries(KEYS, JSON, max_size=4).map(json.dumps),
).map(str.encode)
MIXTURES = st.lists(PIECES | st.binary(max_size=20), max_size=6).map(b"\n".join)


def in_chunks(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def live(chunks):
    reader, scanner = LogReader(), Scanner(RULES)
    for chunk in [*chunks, b""]:
        for hit in scanner.feed(chunk):
            reader.take(hit)
    failure = diagnose(reader.summary, 1)
    return failure.cause, failure.figures, failure.phase, bool(reader.summary.fatal)


def saved(chunks):
    found = explain(read_starts(chunks, RULES))
    return found.cause, found.figures, found.attempts


@quick
@given(MIXTURES)
def test_any_log_gets_an_explanation_that_is_valid_json(log):
    found = explain(read_starts([log], RULES))

    assert found.cause in (None, *Cause)
    assert found.advice
    assert bool(found.evidence) == bool(found.cause)
    shown = describe_log(found, as_json=True)
    assert json.loads(json.dumps(shown, allow_nan=False, ensure_ascii=False).encode())


@quick
@given(MIXTURES, st.integers(1, 300))
def test_chunk_boundaries_never_change_a_live_reading(log, size):
    assert live(in_chunks(log, size)) == live([log] if log else [])


@quick
@given(MIXTURES, st.integers(1, 300), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
@example("CUDA out of\u00a0memory".encode(), 1, "utf-16")
def test_neither_chunks_nor_the_encoding_change_a_saved_reading(log, size, encoding):
    text = log.decode(errors="replace")

    assert saved(in_chunks(text.encode(encoding), size)) == saved([text.encode()])


@quick
@given(st.sampled_from([case for case in CASES if case["decidable"]]), st.data())
def test_lines_of_other_programs_around_a_log_do_not_change_its_cause(case, data):
    chatter = st.lists(st.text("xyz0123456789 :[](){}\\\"'\x1b\0\xe9", max_size=40), max_size=4)
    log = "\n".join([*data.draw(chatter), case["log"], *data.draw(chatter)])

    assert saved([log.encode()])[0] == case["cause"]

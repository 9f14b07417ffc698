"""A dataclass is written as JSON and read back by its annotations, whatever the file holds."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_up._situation import Cause, Detail
from vllm_up._store.stored import FieldError, from_json, to_json


@dataclass(frozen=True)
class Part:
    size: int
    path: str = ""

    def __post_init__(self):
        if self.size == 13:
            raise FieldError("size")


@dataclass(frozen=True)
class Whole:
    cause: Cause | None = None
    part: Part | None = None
    parts: tuple[Part, ...] = ()
    pair: tuple[int, int] | None = None
    pairs: tuple[tuple[int, int], ...] = ()
    words: frozenset[str] = frozenset()
    details: frozenset[Detail] = frozenset()
    figures: Mapping[str, float] = field(default_factory=dict)
    on: bool = False


def test_what_is_written_is_read_back():
    parts = (Part(1, "a"), Part(2))
    sets = (frozenset("ba"), frozenset(Detail))
    whole = Whole(Cause.HANG, Part(0), parts, (8, 9), ((1, 2),), *sets, {"a": -0.5, "b": 2}, True)

    written = json.loads(json.dumps(to_json(whole)))

    assert (written["cause"], written["words"]) == ("hang", ["a", "b"])
    assert repr(from_json(Whole, written).cause) == repr(Cause.HANG)
    assert from_json(Whole, written) == whole


def test_a_file_of_another_release_opens():
    data = {"new": float("nan"), "details": ["new", Detail.TAIL_ONLY.value], "part": {"size": 2.0}}

    assert from_json(Whole, data) == Whole(part=Part(2), details=frozenset([Detail.TAIL_ONLY]))


def test_an_omitted_field_is_neither_written_nor_read():
    whole, omit = Whole(part=Part(1, "a"), parts=(Part(2, "b"),), on=True), {Part: ["path"]}
    omit[Whole] = ["on"]

    assert to_json(whole, omit)["parts"] == [{"size": 2}]
    assert from_json(Whole, to_json(whole), omit) == Whole(part=Part(1), parts=(Part(2),))


def test_a_long_text_is_cut():
    assert from_json(Part, {"size": 1, "path": "a" * 5000}).path == "a" * 4096


@pytest.mark.parametrize(
    ("data", "path"),
    [
        ({"cause": "new"}, "cause"),
        ({"part": {}}, "part.size"),
        ({"part": []}, "part"),
        *(
            ({"parts": [{"size": 1}, {"size": size}]}, "parts[1].size")
            for size in (-1, 0.5, True, "1", None, 2**63, float("inf"), 13)
        ),
        ({"parts": [1]}, "parts[0]"),
        ({"pair": [1]}, "pair"),
        ({"pair": [1, 2, 3]}, "pair"),
        ({"pairs": [[]]}, "pairs"),
        ({"words": "ab"}, "words"),
        ({"words": ["a"] * 4097}, "words"),
        *(({"figures": {"a": n}}, "figures") for n in (float("nan"), 10**400, 1e-300, True)),
        ({"on": 1}, "on"),
    ],
)
def test_a_bad_field_is_named(data, path):
    with pytest.raises(FieldError) as error:
        from_json(Whole, data)

    assert str(error.value) == path


NAMES = st.sampled_from([each.name for each in (*fields(Whole), *fields(Part))])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=2),
)


@given(JSON | st.dictionaries(NAMES, JSON, max_size=1))
def test_any_json_is_refused_or_gives_a_value_that_can_be_stored(data):
    try:
        whole = from_json(Whole, data)
    except FieldError:
        return

    assert from_json(Whole, json.loads(json.dumps(to_json(whole), allow_nan=False))) == whole

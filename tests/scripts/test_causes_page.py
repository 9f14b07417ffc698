"""docs/causes.md says what the table of causes holds."""

import re
from dataclasses import replace

import pytest

from scripts.write_causes import PAGE, PageError, rewrite
from vllm_up._diagnosis.causes import BY_NAME
from vllm_up._diagnosis.signature import from_vllm, signature

TEXT = PAGE.read_text(encoding="utf-8")
SHM = BY_NAME["shm"]


def test_the_page_is_up_to_date():
    assert rewrite(TEXT) == TEXT, "run scripts/write-causes"


@pytest.mark.parametrize("heading", ["Causes", "Remedies"])
def test_the_page_lists_exactly_our_causes(heading):
    section = TEXT.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE)

    assert re.findall(r"`(\w+)`", " ".join(cells)) == list(BY_NAME)


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"summary": "new words"}, "| `shm` | New words |"),
        ({"exit_code": 75}, "| 75 |"),
        ({"remedies": BY_NAME["compile"].remedies[::-1]}, "eager mode too; `PIECEWISE` graphs"),
        (
            {
                "signatures": (
                    from_vllm("0.4-0.6", "a"),
                    from_vllm("0.8", "b"),
                    signature("Ray", "c"),
                )
            },
            "| 0.4-0.8 | Ray",
        ),
    ],
)
def test_a_change_to_a_cause_changes_the_page(change, shown):
    assert shown not in rewrite(TEXT, [SHM])
    assert shown in rewrite(TEXT, [replace(SHM, **change)])


def test_a_remedy_that_is_not_described_is_asked_for():
    with pytest.raises(PageError, match="say what new_remedy does"):
        rewrite(TEXT, [replace(SHM, last_resorts=("new_remedy",))])


def test_a_page_without_its_markers_is_left_alone():
    with pytest.raises(PageError, match="needs the lines"):
        rewrite("# Causes\n")

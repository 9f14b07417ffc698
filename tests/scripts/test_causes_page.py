"""docs/causes.md says what the table of causes holds."""

import re
from dataclasses import replace

import pytest

from scripts.write_causes import PAGE, PageError, rewrite
from vllm_up._logs.signature import Symptoms, from_vllm, signature
from vllm_up._policy.remedies.graphs import go_eager
from vllm_up._policy.remedies.permitted import use_float16
from vllm_up._policy.responses import RESPONSES
from vllm_up._situation import Cause

TEXT = PAGE.read_text(encoding="utf-8")
SHM = RESPONSES[Cause.SHM]


def test_the_page_is_up_to_date():
    assert rewrite(TEXT) == TEXT, "run scripts/write-causes"


@pytest.mark.parametrize("heading", ["Causes", "Remedies"])
def test_the_page_lists_exactly_our_causes(heading):
    section = TEXT.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]

    assert sorted(re.findall(r"^(?:\||###) `(\w+)`", section, re.MULTILINE)) == sorted(Cause)


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"exit_code": 75}, "Exit code if none helps: 75."),
        ({"remedies": ()}, "| `shm` | 78 |"),
        ({"remedies": (go_eager, use_float16)}, "1. Eager mode.\n2. With [permission]"),
        ({"last_resorts": (go_eager,)}, "2. Eager mode. *(Last resort.)*"),
    ],
)
def test_a_change_to_a_cause_changes_the_page(change, shown):
    assert shown not in rewrite(TEXT, {Cause.SHM: SHM})
    assert shown in rewrite(TEXT, {Cause.SHM: replace(SHM, **change)})


def test_a_cause_is_shown_with_its_summary_and_the_extent_of_its_signatures(monkeypatch):
    signatures = (from_vllm("0.4-0.6", "a"), from_vllm("0.8", "b"), signature("Ray", "c"))
    monkeypatch.setattr("scripts.write_causes.symptoms_of", lambda it: Symptoms(it, signatures))

    assert "| `shm` | /dev/shm is too small | 0.4-0.8 | Ray" in rewrite(TEXT)


def test_a_remedy_that_is_not_described_is_asked_for():
    def new_remedy(failed):
        return failed.plan

    with pytest.raises(PageError, match="say what new_remedy does"):
        rewrite(TEXT, {Cause.SHM: replace(SHM, last_resorts=(new_remedy,))})


def test_a_page_without_its_markers_is_left_alone():
    with pytest.raises(PageError, match="needs the lines"):
        rewrite("# Causes\n")

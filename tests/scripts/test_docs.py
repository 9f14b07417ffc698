"""The manual lists what the tables in the code hold, and its links lead somewhere."""

import re

import pytest

from rigs.installs import ROOT
from vllm_up._request.options import OPTIONS

README, PAGES = ROOT / "README.md", sorted((ROOT / "docs").resolve().glob("*.md"))


def section(page, heading):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def test_the_reference_lists_exactly_our_options():
    rows = re.findall(r"\| `(--up-[a-z-]+).*?` \| `(\w+)`", section("reference.md", "Options"))

    assert rows == [(option.flag, option.variable) for option in OPTIONS]


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def links(page):
    """Each link inside the project, as a file and an anchor that may be empty."""
    found = re.findall(r"\]\(([^):#]*)#?([^):]*)\)", prose(page))
    return {((page.parent / path).resolve() if path else page, anchor) for path, anchor in found}


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md", *PAGES], ids=lambda it: it.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]

    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES) <= {target for target, _anchor in links(README)}

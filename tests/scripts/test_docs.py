"""The manual lists what the tables in the code hold."""

import re

from rigs.installs import ROOT
from vllm_up._request.options import OPTIONS


def section(page, heading):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def test_the_reference_lists_exactly_our_options():
    rows = re.findall(r"\| `(--up-[a-z-]+).*?` \| `(\w+)`", section("reference.md", "Options"))

    assert rows == [(option.flag, option.variable) for option in OPTIONS]

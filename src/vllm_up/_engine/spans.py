"""Release numbers, and the notation for a span of them."""

import functools
import re
from dataclasses import dataclass

Release = tuple[int, ...]


@dataclass(frozen=True)
class Releases:
    """Written like `all`, `0.9.1+`, `to 0.17` or `0.4-0.6.3, 0.8`. 0.8 takes in 0.8.5."""

    text: str

    def __contains__(self, release: Release) -> bool:
        return any(first <= release and release[: len(last)] <= last for first, last in self.spans)

    @functools.cached_property
    def spans(self) -> list[tuple[Release, Release]]:
        """The first and the last release of each span. An open end is empty."""
        spans = []
        for span in re.sub(r"all|to |\+", "-", self.text).split(", "):
            ends = [tuple(map(int, end.split("."))) if end else () for end in span.split("-")]
            spans.append((ends[0], ends[-1]))
        return spans


def parse_release(version: str | None) -> Release | None:
    match = re.match(r"v?(\d+)\.(\d+)(?:\.(\d+))?", version or "")
    return tuple(int(part or 0) for part in match.groups()) if match else None

"""Writes `_engine/flag_history.py` from vLLM's wheels. Releases already in it are kept."""

import argparse
import sys
import textwrap
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from check_release.parser import read_flags
from check_release.subject import show
from check_release.wheel import CheckError, open_wheel

from vllm_up._engine import flag_history
from vllm_up._engine.flags import flags_of
from vllm_up._engine.spans import Release, parse_release

_HEAD = """\
\"\"\"The long flags of vLLM's server. scripts/write-flags writes this from its wheels.\"\"\"
"""


def render(flags: Mapping[Release, frozenset[str]]) -> str:
    releases = sorted(flags)
    spans: dict[tuple[int, int], list[str]] = defaultdict(list)
    for flag in sorted(frozenset().union(*flags.values())):
        having = [at for at, release in enumerate(releases) if flag in flags[release]]
        spans[having[0], having[-1] + 1].append(flag.removeprefix("--"))
    names = [*map(show, releases), ""]
    lines = [_HEAD, "RELEASES = (", *_wrapped(names[:-1], 4), ")"]
    lines += [
        "# By the first of those that has them, and the first that no longer has.",
        "FLAGS = {",
    ]
    for (first, gone), words in sorted(spans.items()):
        lines += [f'    ("{names[first]}", "{names[gone]}"): (', *_wrapped(words, 8), "    ),"]
    return "\n".join([*lines, "}", ""])


def _wrapped(words: list[str], indent: int) -> list[str]:
    lines = textwrap.wrap(" ".join(words), 96 - indent, break_on_hyphens=False)
    return [f'{" " * indent}"{line} "' for line in lines]


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/write-flags", description=__doc__)
    parser.add_argument("wheels", nargs="+", metavar="VERSION|latest|PATH.whl")
    known = filter(None, map(parse_release, flag_history.RELEASES.split()))
    flags = {release: flags_of(release) for release in known}
    try:
        for wheel in map(open_wheel, parser.parse_args().wheels):
            flags[wheel.release] = frozenset(f for f in read_flags(wheel) if f.startswith("--"))
    except CheckError as error:
        print(f"write-flags: {error}", file=sys.stderr)
        return 1
    Path(flag_history.__file__).write_text(render(flags), encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())

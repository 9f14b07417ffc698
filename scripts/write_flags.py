"""Writes `_engine/flag_history.json` from vLLM's wheels. Releases already in it are kept."""

import argparse
import json
import sys
from collections.abc import Mapping
from pathlib import Path

from check_release.parser import read_flags
from check_release.subject import show
from check_release.wheel import CheckError, open_wheel

from vllm_up import _engine
from vllm_up._engine.features import Release
from vllm_up._engine.flags import HISTORY_FILE, flags_of, recorded_releases


def render(flags: Mapping[Release, frozenset[str]]) -> str:
    """JSON with a line for each flag: the first release that has it, and the first that has not."""
    releases = sorted(flags)
    names = [show(release) for release in releases]
    lines = []
    for flag in sorted(frozenset().union(*flags.values())):
        having = [at for at, release in enumerate(releases) if flag in flags[release]]
        gone = None if flag in flags[releases[-1]] else names[having[-1] + 1]
        lines.append(f"    {json.dumps(flag)}: {json.dumps([names[having[0]], gone])}")
    rows = ",\n".join(lines)
    return f'{{\n  "releases": {json.dumps(names)},\n  "flags": {{\n{rows}\n  }}\n}}\n'


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/write-flags", description=__doc__)
    parser.add_argument("wheels", nargs="+", metavar="VERSION|latest|PATH.whl")
    flags = {release: flags_of(release) for release in recorded_releases()}
    try:
        for wheel in map(open_wheel, parser.parse_args().wheels):
            flags[wheel.release] = frozenset(f for f in read_flags(wheel) if f.startswith("--"))
    except CheckError as error:
        print(f"write-flags: {error}", file=sys.stderr)
        return 1
    Path(_engine.__file__).with_name(HISTORY_FILE).write_text(render(flags), encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""The command: checks each wheel that is named, and says what has moved."""

import argparse
import gc
import sys
from collections.abc import Sequence

from .features import check_dating, check_features, check_switches
from .flags import check_flags, check_variables
from .frames import check_frames
from .memory import check_batches, check_memory
from .messages import check_messages
from .plugin import check_plugin
from .queues import check_queues
from .subject import Subject, show
from .wheel import CheckError, open_wheel

EXIT_MOVED, EXIT_NOT_CHECKED = 1, 2

CHECKS = {
    "flags": check_flags,
    "variables": check_variables,
    "switches": check_switches,
    "messages": check_messages,
    "frames": check_frames,
    "memory": check_memory,
    "batches": check_batches,
    "queues": check_queues,
    "features": check_features,
    "plugin": check_plugin,
    "dating": check_dating,
}


def main(args: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="scripts/check-release",
        description="Checks what the launcher assumes of vLLM against its wheels.",
        epilog="Exits 0 if all holds, 1 if something has moved, 2 if a wheel could not be checked.",
    )
    parser.add_argument("wheels", nargs="+", metavar="VERSION|latest|PATH.whl")
    parser.add_argument("--only", action="append", choices=CHECKS, help="run only this check")
    options, code = parser.parse_args(args), 0
    for name in options.wheels:
        try:
            code = max(code, _report(Subject(open_wheel(name)), options.only or list(CHECKS)))
        except CheckError as error:
            print(f"check-release: {name}: {error}", file=sys.stderr, flush=True)
            code = EXIT_NOT_CHECKED
    return code


def _report(subject: Subject, areas: Sequence[str]) -> int:
    findings = [(area, found) for area in areas for found in CHECKS[area](subject)]
    moved = dict.fromkeys(f"  {area}: {found}" for area, found in findings if found)
    title = f"vLLM {subject.wheel.version}"
    if subject.release != subject.wheel.release:
        title += f", held to {show(subject.release)}"
    held = sum(found is None for _area, found in findings)
    print(f"{title}: {held} assumptions hold, {len(moved)} moved", *moved, sep="\n", flush=True)
    return EXIT_MOVED if moved else 0


if __name__ == "__main__":
    # Syntax trees are millions of objects, which the collector would keep walking.
    gc.set_threshold(100_000)
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)

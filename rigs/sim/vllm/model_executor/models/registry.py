"""Inspects a model in a process of its own."""

import sys
from pathlib import Path

from vllm.entrypoints.cli.serve import WORLD

if __name__ == "__main__":
    WORLD.record("inspected", question=sys.stdin.read())
    WORLD.record("inspector", children=Path("/proc/thread-self/children").read_text())

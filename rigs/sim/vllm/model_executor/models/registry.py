"""Inspects a model in a process of its own."""

import sys

from vllm.entrypoints.cli.serve import WORLD

if __name__ == "__main__":
    WORLD.record("inspected", question=sys.stdin.read())

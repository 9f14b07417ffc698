"""The machine and the model, as the test described them in $SIM_DIR/world.json."""

import json
import os
from importlib.metadata import version
from pathlib import Path

MIB, GIB = 1 << 20, 1 << 30
FOLDER = Path(os.environ["SIM_DIR"])
WORLD = json.loads((FOLDER / "world.json").read_text())
VERSION = version("vllm")
RELEASE = tuple(int(part) for part in VERSION.split(".")[:3])


def record(name, **facts):
    """Tell the test what happened."""
    with (FOLDER / f"{name}.jsonl").open("a") as file:
        print(json.dumps(facts), file=file)


def log(text, level="INFO"):
    if level != "INFO" or os.environ.get("VLLM_LOGGING_LEVEL", "INFO") == "INFO":
        print(f"{level} 01-02 03:04:05 [sim.py:1] {text}", flush=True)

"""The logs in rigs/data. docs/testing.md says where they come from."""

import json
import re
from pathlib import Path

FOLDER = Path(__file__).parent / "data"
with (FOLDER / "failures.jsonl").open(encoding="utf-8") as file:
    CASES = [json.loads(line) for line in file]

with (FOLDER / "reports.jsonl").open(encoding="utf-8") as file:
    REPORTS = [json.loads(line) for line in file]

with (FOLDER / "whole-logs.jsonl").open(encoding="utf-8") as file:
    WHOLE_LOGS = [json.loads(line) for line in file]

# Each log of real vLLM, with its cause.
REAL = {
    "0.32.0-engine-killed-ready": "other",
    "0.32.0-healthy": None,
    "0.32.0-memory-low-rescued": None,
    "0.32.0-memory-low": "free_memory",
    "0.32.0-sigterm-starting": None,
    "0.35.0-engine-killed-ready": "other",
    "0.35.0-engine-killed-starting": "other",
    "0.35.0-healthy": None,
    "0.35.0-kv-too-small-auto": None,
    "0.35.0-kv-too-small": "kv_too_small",
    "0.35.0-kvcache-space": "free_memory",
    "0.35.0-max-len-over-limit": "context_over_model",
    "0.35.0-memory-low-rescued": None,
    "0.35.0-memory-low": "free_memory",
    "0.35.0-missing-model-dir": "model_not_found",
    "0.35.0-missing-model-offline": "model_not_found",
    "0.35.0-port-in-use": "port_in_use",
    "0.35.0-shm-64m-chunk-env": "shm",
    "0.35.0-shm-64m": "shm",
    "0.35.0-sigterm-early": None,
    "0.35.0-sigterm-starting": None,
    "0.35.0-tp-indivisible": "parallel_layout",
    "0.35.0-unknown-flag": "bad_args",
    "0.35.0-utilization-too-low": "no_kv_memory",
    "0.35.0-worker-killed-starting": "other",
}


def real(name):
    return (FOLDER / f"{name}.log").read_bytes().decode()


def traceback(file, function, error):
    return f'Traceback (most recent call last):\n  File "{file}", line 7, in {function}\n{error}'


def _messages():
    parts = re.split(r"^\[(\w+)\]$", (FOLDER / "messages.txt").read_text(), flags=re.MULTILINE)
    for cause, lines in zip(parts[1::2], parts[2::2], strict=True):
        for line in lines.strip().splitlines():
            place, raised, error = line.partition(" >> ")
            yield cause, traceback(*place.split(), error) if raised else line


MESSAGES = list(_messages())

"""As `sitecustomize`, this puts `time.monotonic` ahead by the seconds that a test has skipped."""

import os

# These two take the true clock now, so no helper or thread gets less time to answer.
import subprocess  # noqa: F401
import threading  # noqa: F401
import time
from pathlib import Path

_SKIPPED = Path(os.environ["SIM_DIR"], "skipped_s")
_true_monotonic = time.monotonic


def _monotonic():
    return _true_monotonic() + int(_SKIPPED.read_text())


time.monotonic = _monotonic

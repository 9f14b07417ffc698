"""The plugin's end of the socket to the launcher: one JSON report, and at most one answer."""

import contextlib
import json
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from typing import Any

VARIABLE = "VLLMUP_CHANNEL"
GIB = 1 << 30
MAX_BYTES = 16384

# Where a report comes from: a worker's check of free memory, the sizing of the cache, the same
# before a warm-up that will size it again, a trial run, and the API server. A note has no question.
CHECK, CACHE, EARLY_CACHE, TRIAL, SERVER, NOTE = (
    "check",
    "cache",
    "early_cache",
    "trial",
    "server",
    "note",
)
# What an answer can hold. A report lists those that can be applied where it comes from.
FRACTION, LENGTH, MEASURE, WAIT_S = "fraction", "length", "measure", "wait_s"

_MAX_ERROR_CHARS = 2000
_TIMEOUT_S = 60


def tell(figures: Mapping[str, float]) -> None:
    with contextlib.suppress(OSError), _connected() as launcher:
        launcher.send(json.dumps({"place": NOTE, "figures": figures}).encode())


def ask(
    place: str, error: BaseException | None, can: list[str], figures: Mapping[str, float]
) -> dict[str, Any]:
    """The launcher's answer, which is empty if it has none or has gone."""
    text = f"{type(error).__name__}: {error}"[:_MAX_ERROR_CHARS] if error else ""
    report = {"place": place, "error": text, "can": can, "figures": figures}
    with contextlib.suppress(OSError, ValueError), _connected() as launcher:
        launcher.send(json.dumps(report).encode())
        return dict(json.loads(launcher.recv(MAX_BYTES)))
    return {}


@contextlib.contextmanager
def stepping_aside(feature: str) -> Iterator[None]:
    """Ends a block at its fault, with a warning. vLLM does not catch what a plugin raises."""
    try:
        yield
    except Exception as error:  # noqa: BLE001
        say(f"warning: the plugin does without {feature} ({type(error).__name__})")


def say(text: str) -> None:
    print(f"vllm-up: {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _connected() -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as launcher:
        launcher.settimeout(_TIMEOUT_S)
        launcher.connect(f"\0{os.environ.get(VARIABLE, '')}")
        yield launcher

"""A command whose output is timed as it arrives, and paired medians."""

import contextlib
import http.client
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from rigs.process import fetch, wait_for

Row = tuple[str, str]
_T = TypeVar("_T")
_QUESTION = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}


class Timed:
    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        self.lines: list[tuple[float, str]] = []
        self._began = time.monotonic()
        self.process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def __enter__(self) -> "Timed":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self._reader.join()
        self.process.wait()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._began

    @property
    def text(self) -> str:
        return "".join(line for _, line in self.lines)

    def seen_s(self, text: str) -> float:
        """When the first line with `text` arrived. This waits for it."""

        def find() -> list[float]:
            ended = not self._reader.is_alive()
            found = [at for at, line in self.lines if text in line]
            if ended and not found:
                raise RuntimeError(f"no {text!r} in:\n{self.text}")
            return found

        return wait_for(find, 600, every_s=0.25)[0]

    def _read(self) -> None:
        with self.process.stdout as output:
            for line in output:
                self.lines.append((self.elapsed_s, line.decode(errors="replace")))


def wait_for_answer(run: Timed, port: int) -> None:
    while True:
        with contextlib.suppress(OSError, AssertionError, http.client.HTTPException):
            fetch(port, "/v1/completions", _QUESTION)
            return
        if run.process.poll() is not None:
            raise RuntimeError(f"no server came of:\n{run.text}")
        time.sleep(0.05)


def in_turns(steps: Mapping[str, Callable[[], _T]], rounds: int) -> dict[str, list[_T]]:
    """Every other round runs backwards, so that a drift of the machine favours neither side."""
    found = defaultdict(list)
    for number in range(rounds):
        for name in reversed(list(steps)) if number % 2 else steps:
            found[name].append(steps[name]())
            print(f"{name}: {found[name][-1]}", file=sys.stderr)
    return found


def cpu_s(pid: int) -> float:
    """By the clock that clock_getcpuclockid(3) names, which also counts threads that ended."""
    return time.clock_gettime(~pid << 3 | 2)


def spread(values: Sequence[float], unit: str, digits: int = 2) -> str:
    """The median, and in brackets the least and the most."""
    middle, least, most = (f"{f(values):,.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle}{unit} ({least} to {most})"


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    return [one / other for one, other in zip(ours, theirs, strict=True)]

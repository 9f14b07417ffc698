"""A command whose output is timed as it arrives, and paired medians."""

import statistics
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence

from rigs.process import wait_for

Row = tuple[str, str]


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

    def seen_s(self, text: str) -> float:
        """When the first line with `text` arrived. This waits for it."""

        def find() -> list[float]:
            ended = not self._reader.is_alive()
            found = [at for at, line in self.lines if text in line]
            if ended and not found:
                raise RuntimeError(f"no {text!r} in:\n{''.join(line for _, line in self.lines)}")
            return found

        return wait_for(find, 600, every_s=0.25)[0]

    def _read(self) -> None:
        with self.process.stdout as output:
            for line in output:
                self.lines.append((self.elapsed_s, line.decode(errors="replace")))


def cpu_s(pid: int) -> float:
    """By the clock that clock_getcpuclockid(3) names, which also counts threads that ended."""
    return time.clock_gettime(~pid << 3 | 2)


def spread(values: Sequence[float], unit: str, digits: int = 2) -> str:
    """The median, and in brackets the least and the most."""
    middle, least, most = (f"{f(values):,.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle}{unit} ({least} to {most})"


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    return [one / other for one, other in zip(ours, theirs, strict=True)]

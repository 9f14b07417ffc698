"""What is found wrong with a line beside its first attempt. It is told at once, and kept."""

import threading
from collections.abc import Callable, Iterable, Iterator

from vllm_up._machine.readings import Problem
from vllm_up._threads import contained

# A volume that hangs must not hold up the verdict.
_WAIT_S = 1.0


class Findings:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self._new, self._has_looked = warn, list[Problem](), threading.Event()

    def note(self, problem: Problem) -> None:
        """From any thread."""
        self._new.append(problem)
        self._warn(str(problem))

    def look(self, find: Callable[[], Iterable[Problem]]) -> None:
        with contained("the check of the line"):
            for problem in find():
                self.note(problem)
        self._has_looked.set()

    def take(self) -> Iterator[Problem]:
        """Those that have not been taken yet, once the look is over."""
        self._has_looked.wait(_WAIT_S)
        while self._new:
            yield self._new.pop(0)

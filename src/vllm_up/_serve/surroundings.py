"""What the runner is given: a clock, probes and vLLM's process. The tests give it others."""

from collections.abc import Callable, Iterator, Mapping
from typing import Protocol, TypeVar

from vllm_up._engine.release import Engine
from vllm_up._logs.events import AttemptEvent
from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._machine.readings import Machine, Problem
from vllm_up._policy.actions import Inspected
from vllm_up._process.endpoint import Offer
from vllm_up._process.shortcuts import Kept
from vllm_up._request.request import Request
from vllm_up._serve.findings import Findings
from vllm_up._serve.status import Saved
from vllm_up._situation import Plan, Situation

_T = TypeVar("_T")


class Clock(Protocol):
    """Time, and all waiting. While no engine runs, a stop ends a wait with StoppedError."""

    def time(self) -> float: ...

    def monotonic(self) -> float: ...

    def sleep(self, duration_s: float) -> None: ...

    def perform(self, work: Callable[[], _T]) -> _T:
        """Does work that may block, while no engine runs."""

    def in_background(self, work: Callable[[], None], wait_s: float = ...) -> None:
        """Does work that may block, and waits no longer than this for it."""


class Probes(Protocol):
    """Read-only looks at the machine, the model and the server."""

    def observe(self, request: Request, engine: Engine) -> Situation: ...

    def measure(self, situation: Situation) -> Machine:
        """The machine with its memory read again."""

    def inspect(self, situation: Situation) -> Inspected: ...

    def find_problems(self, situation: Situation) -> Iterator[Problem]:
        """What is wrong with the line, as far as that can be seen in a moment."""

    def places(self, situation: Situation) -> list[str]:
        """A name for each GPU in use, which no other GPU, host or boot has."""

    def model_digest(self, request: Request) -> str | None: ...

    def checkpoint(self, situation: Situation) -> Checkpoint | None: ...


class Running(Protocol):
    """One attempt."""

    @property
    def silent_s(self) -> float: ...

    def idle_s(self) -> float: ...

    def run(self) -> Iterator[AttemptEvent]:
        """Starts it. It goes on only while its events are being taken, and the last is `Ended`."""

    def answer(self, values: Mapping[str, float], plan: Plan) -> None: ...

    def abort(self) -> None: ...


class Process(Protocol):
    """vLLM, over all the attempts of a launcher."""

    findings: Findings

    def prepare(self, situation: Situation, plan: Plan, kept: Kept, *, forks: bool) -> Running: ...

    def offer(self, *, with_cache: bool) -> Offer:
        """Asks the running server what it has for its clients."""

    def finish_start(self, plan: Plan) -> Saved:
        """The server is ready, and what served only its start can go. Returns what that saved."""

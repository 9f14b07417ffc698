"""Finds out whether an engine gets on. Counters raise a doubt, and a question settles it."""

import enum
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from vllm_up._process.endpoint import exchange, peers_on
from vllm_up._process.question import Answer, Question
from vllm_up._situation.watch import Watch

# The engine feeds these with each step, so a change in any of them shows that it lives.
_SAMPLE = re.compile(
    rb"^vllm:(iteration_tokens_total_count|(?:prompt|generation)_tokens_total"
    rb"|(?:kv|gpu)_cache_usage_perc|num_requests_(?:running|waiting))"
    rb"(\{[^\n]*\})? (-?\d+(?:\.\d+)?(?:e[+-]\d+)?)$",
    re.MULTILINE,
)
_ENGINE = re.compile(rb'[{,]engine="(\d+)"')
LEAST_TIMEOUT_S = 2.0

Samples = dict[tuple[bytes, bytes], bytes]
Engines = dict[bytes, Samples]


class Sign(enum.Enum):
    # The engine is well, or nothing proves that it is not.
    NONE = "none"
    # The names of those that follow are public, as labels of a metric.
    PROBE_TIMEOUT = "the engine did not answer /health_generate"
    PROBE_FAILED = "the engine could not run the model"
    NO_STEPS = "requests waited, and the engine neither took a step nor answered a request of ours"
    NO_ANSWER = "the API server did not answer"
    NO_EXIT = "the server had been told to stop, and neither finished a step nor ended"
    ENGINE_DEAD = "the engine was dead, and its API server stayed"
    NODE_LOST = "the connection to another node was closed"
    STOPPED_PROCESS = "one of vLLM's processes was stopped, and the engine did not answer"


@dataclass(frozen=True)
class _Doubt:
    """Why an engine that stands still may not be idle."""

    # Each such engine's name, with its running and waiting requests.
    gauges: tuple[tuple[bytes, float, float], ...] = ()
    stopped: frozenset[int] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.gauges or self.stopped)


@dataclass(frozen=True)
class _Asked:
    question: Question
    doubt: _Doubt
    # The counters, as they were then, of the engines that it is about.
    counters: Engines


class Progress:
    def __init__(
        self, watch: Watch, api_key: str | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._watch, self._key, self._clock = watch, api_key, clock
        self._engines: Engines = {}
        self._nodes: set[str] = set()
        self._asked: _Asked | None = None
        self._wakes_idle = watch.has_health_route
        # The doubt that the last answer settled, and when it came.
        self._settled, self._settled_at = _Doubt(), clock()

    def begin(self) -> None:
        self._nodes = peers_on(self._watch.master_port) if self._watch.master_port else set()
        self._settled_at = self._clock()

    def drop_question(self) -> None:
        if asked := self._asked:
            asked.question.drop()

    def look(self, stopped: frozenset[int] = frozenset()) -> Sign:
        """Looks at the engine once. `stopped` are vLLM's processes that a signal has stopped."""
        # A node that is idle does not notice by itself that another has gone.
        if self._nodes and self._nodes - peers_on(self._watch.master_port or 0):
            return Sign.NODE_LOST
        if self._watch.endpoint is None:
            return Sign.NONE
        # Where a client may be what keeps the engine from answering, silence alone proves nothing.
        if self._watch.may_block and not stopped:
            return self._settle(_Doubt())
        try:
            sign = self._look_at_engine(stopped)
        except TimeoutError:
            sign = Sign.NO_ANSWER
        except OSError:
            return Sign.NONE
        return Sign.STOPPED_PROCESS if stopped and sign is not Sign.NONE else sign

    def _look_at_engine(self, stopped: frozenset[int]) -> Sign:
        try:
            status, metrics = self._get("/metrics")
        except TimeoutError:
            # Metrics can be slow, or queue in the user's middleware.
            status, metrics = self._get("/health")[0], b""
        # While engines are added or removed, every route says this.
        if status == 503:
            return Sign.NONE
        engines = _by_engine(metrics)
        before, self._engines = self._engines, engines or self._engines
        doubt = _Doubt(self._work_that_waits(before, engines), stopped)
        if self._asked is None and self._is_due(doubt):
            self._ask(doubt, engines)
        if (asked := self._asked) is None:
            return Sign.NONE
        if _have_moved(asked.counters, engines):
            # A request that queues has at least been counted by the engine.
            return self._settle(asked.doubt)
        if asked.question.is_request and asked.question.answer is None and self._is_paused():
            return self._settle(asked.doubt)
        sign = self._read_answer(asked)
        may_be_queued = asked.question.is_request and not engines and not stopped
        return Sign.NONE if may_be_queued else sign

    def _work_that_waits(
        self, before: Engines, engines: Engines
    ) -> tuple[tuple[bytes, float, float], ...]:
        if self._watch.no_gauges:
            return ()
        found = []
        for name, samples in engines.items():
            gauges = {metric: float(value) for (metric, _labels), value in samples.items()}
            running = gauges.get(b"num_requests_running", 0)
            waiting = gauges.get(b"num_requests_waiting", 0)
            if samples == before.get(name) and (running or waiting):
                found.append((name, running, waiting))
        return tuple(found)

    def _is_due(self, doubt: _Doubt) -> bool:
        """Whether it is time for a question.

        An engine that is idle, or whose gauges are stuck, is woken once in a timeout.
        """
        if doubt and doubt != self._settled:
            return True
        has_rested = self._clock() - self._settled_at >= self._watch.timeout_s
        return has_rested and (bool(doubt) or self._wakes_idle)

    def _ask(self, doubt: _Doubt, engines: Engines) -> None:
        names = [name for name, _running, _waiting in doubt.gauges]
        # A server that has only some of the ranks counts its own from zero.
        rank = names[0].decode() if names and len(engines) > 1 and b"0" in engines else None
        question = Question(self._watch, self._key, in_doubt=bool(doubt), rank=rank)
        self._asked = _Asked(question, doubt, {name: engines[name] for name in names or engines})
        question.wait(self._watch.round_s / 2)

    def _read_answer(self, asked: _Asked) -> Sign:
        question, answer = asked.question, asked.question.answer
        if answer is Answer.CANNOT_STEP:
            # Each question to an idle engine would log a traceback.
            self._wakes_idle = False
        if answer in (Answer.ALIVE, Answer.CANNOT_STEP, Answer.NO_SUCH_CALL):
            return self._settle(asked.doubt)
        if answer is Answer.DEAD and self._watch.outlives_engine:
            return self._settle(asked.doubt)
        if answer is not None:
            # Nothing is settled, so the next round asks again.
            self._asked, self._settled_at = None, -math.inf
        if answer is Answer.REFUSED:
            return Sign.NONE
        if answer is Answer.DEAD:
            return Sign.ENGINE_DEAD
        if answer is Answer.FAILED or question.has_failed:
            return Sign.PROBE_FAILED
        return Sign.NO_STEPS if question.is_request else Sign.PROBE_TIMEOUT

    def _is_paused(self) -> bool:
        """Whether the server is paused.

        Up to 0.15 any client may pause a server, which then holds new requests back itself.
        """
        status, body = self._get("/is_paused")
        return status == 200 and b"true" in body

    def _settle(self, doubt: _Doubt) -> Sign:
        self.drop_question()
        self._asked, self._settled, self._settled_at = None, doubt, self._clock()
        return Sign.NONE

    def _get(self, path: str) -> tuple[int, bytes]:
        assert self._watch.endpoint
        timeout_s = max(LEAST_TIMEOUT_S, self._watch.round_s)
        return exchange(self._watch.endpoint, path, timeout_s, self._key)


def _have_moved(before: Engines, now: Engines) -> bool:
    return bool(before) and all(now.get(name, old) != old for name, old in before.items())


def _by_engine(metrics: bytes) -> Engines:
    """Each engine's samples. With data parallelism, one may hang while the others go on."""
    engines: Engines = {}
    for name, labels, value in _SAMPLE.findall(metrics):
        engine = found[1] if (found := _ENGINE.search(labels)) else b""
        engines.setdefault(engine, {})[name, labels] = value
    return engines

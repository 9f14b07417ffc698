"""Asks a server whether its engine gets on. No question makes it generate text."""

import contextlib
import enum
import re

from vllm_up._situation.watch import Watch
from vllm_up._supervisor.endpoint import get, peers_on

# The engine feeds these with each step, so a change in any of them shows that it lives.
_SAMPLE = re.compile(
    rb"^vllm:(iteration_tokens_total_count|(?:prompt|generation)_tokens_total"
    rb"|(?:kv|gpu)_cache_usage_perc|num_requests_(?:running|waiting)|engine_sleep_state)"
    rb"(\{[^\n]*\})? (-?\d+(?:\.\d+)?(?:e[+-]\d+)?)$",
    re.MULTILINE,
)
_ENGINE = re.compile(rb'[{,]engine="(\d+)"')
_REASON = re.compile(rb'"reason": ?"(\w+)"')
# vLLM answers when its own wait is over.
_ANSWER_SLACK_S = 2.0

Samples = dict[tuple[bytes, bytes], bytes]


class Sign(enum.Enum):
    WELL = "well"
    # The engine is idle, or nothing shows whether it is.
    UNKNOWN = "unknown"
    # The names of those that follow are public, as labels of a metric.
    PROBE_TIMEOUT = "the engine did not answer /health_generate"
    NO_STEPS = "requests waited, and the engine took no step"
    NO_ANSWER = "the API server did not answer"
    ENGINE_DEAD = "the engine was dead, and its API server stayed"
    NODE_LOST = "the connection to another node was closed"
    STOPPED_PROCESS = "one of vLLM's processes was stopped"

    @property
    def is_bad(self) -> bool:
        return self not in (Sign.WELL, Sign.UNKNOWN)


class Progress:
    def __init__(self, watch: Watch, api_key: str | None) -> None:
        self._watch, self._key = watch, api_key
        self._asks_engine, self._is_asleep = watch.asks_engine, False
        self._engines: dict[bytes, Samples] = {}
        self._nodes: set[str] = set()

    def note_nodes(self) -> None:
        self._nodes = peers_on(self._watch.master_port) if self._watch.master_port else set()

    def look(self) -> Sign:
        # A node that is idle does not notice by itself that another has gone.
        if self._nodes and self._nodes - peers_on(self._watch.master_port or 0):
            return Sign.NODE_LOST
        if self._watch.endpoint is None:
            return Sign.UNKNOWN
        try:
            return (self._asks_engine and self._ask_engine()) or self._read_metrics()
        except TimeoutError:
            return Sign.NO_ANSWER
        except OSError:
            return Sign.UNKNOWN

    def _ask_engine(self) -> Sign | None:
        """A busy engine answers between two steps, and an idle one runs a dummy step."""
        wait_s = self._watch.round_s
        status, body = self._get(f"/health_generate?timeout_s={wait_s:g}", wait_s)
        reason = found[1] if (found := _REASON.search(body)) else b""
        if status == 200 or reason == b"sleeping":
            self._is_asleep = status != 200
            return Sign.WELL
        if reason == b"probe_timeout" or (reason == b"probe_failed" and b"TimeoutError" in body):
            # Waking up, or taking in new weights, keeps an engine from answering.
            return Sign.UNKNOWN if self._is_asleep else Sign.PROBE_TIMEOUT
        if reason == b"engine_dead":
            return Sign.UNKNOWN if self._watch.outlives_engine else Sign.ENGINE_DEAD
        # A worker that cannot run the dummy step would log a traceback for each question.
        self._asks_engine = status >= 500 and not reason
        return None

    def _read_metrics(self) -> Sign:
        before, self._engines = self._engines, _by_engine(self._get("/metrics")[1])
        still = [now for name, now in self._engines.items() if now == before.get(name)]
        if any(map(self._has_work, still)) and not self._rests():
            return Sign.NO_STEPS
        return Sign.UNKNOWN if still or not before else Sign.WELL

    def _has_work(self, samples: Samples) -> bool:
        held = {(name, b'"awake"' in labels): float(n) for (name, labels), n in samples.items()}
        if self._watch.no_gauges or held.get((b"engine_sleep_state", True)) == 0:
            return False
        gauges = [b"num_requests_running", *[b"num_requests_waiting"] * self._watch.counts_waiting]
        return any(held.get((name, False)) for name in gauges)

    def _rests(self) -> bool:
        """vLLM counts these as requests, so they are asked only while work stands still."""
        for path in ("/is_paused", "/is_sleeping"):
            # The second goes to the engine, so one that hangs does not answer it.
            with contextlib.suppress(TimeoutError):
                status, body = self._get(path)
                if status == 200 and b"true" in body:
                    return True
        return False

    def _get(self, path: str, wait_s: float = 0) -> tuple[int, bytes]:
        timeout_s = max(wait_s + _ANSWER_SLACK_S, self._watch.round_s)
        assert self._watch.endpoint
        return get(self._watch.endpoint, path, timeout_s, self._key)


def _by_engine(metrics: bytes) -> dict[bytes, Samples]:
    """With data parallelism, one engine may hang while the others go on."""
    engines: dict[bytes, Samples] = {}
    for name, labels, value in _SAMPLE.findall(metrics):
        engine = found[1] if (found := _ENGINE.search(labels)) else b""
        engines.setdefault(engine, {})[name, labels] = value
    return engines

"""What can be seen of a serving engine from outside, and how long it may stand still."""

import contextlib
import math
from dataclasses import dataclass

from vllm_up._engine import features
from vllm_up._request.endpoint import Endpoint, read_endpoint
from vllm_up._request.grammar import KV_TRANSFER
from vllm_up._request.options import DEFAULT_HANG_TIMEOUT_S
from vllm_up._situation.situation import Situation

_SUSPECT_S = 60
# Each question is a line in vLLM's access log.
_LONGEST_ROUND_S, _SHORTEST_ROUND_S = 15, 0.5
_LEAST_ROUNDS = 6
_MASTER_PORT = 29501


@dataclass(frozen=True)
class Watch:
    endpoint: Endpoint | None
    # Where the nodes of `--nnodes` meet, and stay connected.
    master_port: int | None
    timeout_s: float
    # vLLM has a route that the engine itself answers.
    asks_engine: bool
    # Why its metrics do not show that work waits, if they do not.
    no_gauges: str | None
    # Not where a request may wait for a cache that another server has yet to send.
    counts_waiting: bool
    # A step on a CPU can take minutes. On a GPU, ranks that hang keep their CPUs busy too.
    counts_cpu: bool
    # The user wants the server to stay when its engine has died.
    outlives_engine: bool

    @property
    def round_s(self) -> float:
        return max(_SHORTEST_ROUND_S, min(_LONGEST_ROUND_S, self.timeout_s / _LEAST_ROUNDS))

    @property
    def suspect_s(self) -> float:
        return min(_SUSPECT_S, self.timeout_s / 3)


def read_watch(situation: Situation) -> Watch | None:
    request, has = situation.request, situation.engine.has
    endpoint = read_endpoint(request)
    endpoint = None if endpoint and endpoint.protocol == "opaque" else endpoint
    timeout_s = request.options.hang_timeout_s or _default_timeout_s(situation)
    has_nodes = (request.count("--nnodes") or 1) > 1
    if not (endpoint or has_nodes) or timeout_s == math.inf:
        return None
    no_gauges = None
    if request.switch("--disable-log-stats"):
        no_gauges = "--disable-log-stats hides the engine's steps"
    elif has(features.STALE_REQUEST_GAUGES) and not situation.uses_v0:
        no_gauges = "this vLLM's request gauges can be out of date"
    return Watch(
        endpoint,
        (request.count("--master-port") or _MASTER_PORT) if has_nodes else None,
        timeout_s,
        asks_engine=has(features.ENGINE_HEALTH_ROUTE),
        no_gauges=no_gauges,
        counts_waiting=not request.has(KV_TRANSFER),
        counts_cpu=situation.on_cpu,
        outlives_engine=request.env.get("VLLM_KEEP_ALIVE_ON_ENGINE_DEATH", "0") not in ("", "0"),
    )


def _default_timeout_s(situation: Situation) -> float:
    """A user who has given vLLM's steps more time knows that they need it."""
    with contextlib.suppress(ValueError):
        given = int(situation.request.env.get("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", ""))
        return max(DEFAULT_HANG_TIMEOUT_S, min(given, 1 << 31))
    return DEFAULT_HANG_TIMEOUT_S

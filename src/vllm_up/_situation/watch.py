"""What can be seen of a serving engine from outside, and how long it may stand still."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_up._engine import features
from vllm_up._request.grammar import KV_TRANSFER, QUIET_PATHS
from vllm_up._request.options import DEFAULT_HANG_TIMEOUT_S
from vllm_up._request.request import Endpoint, Request, read_endpoint
from vllm_up._situation.situation import Situation

_SUSPECT_S = 60
# Each round is a line in vLLM's access log.
_LONGEST_ROUND_S, _SHORTEST_ROUND_S = 15, 0.5
_LEAST_ROUNDS = 6
_MASTER_PORT = 29501
# The first opens the routes for sleep, weight transfer and any call to the workers. One of them
# blocks until a trainer joins.
_CHANGES_WEIGHTS = ("VLLM_SERVER_DEV_MODE", "--weight-transfer-config")
# /stop_profile blocks the engine for ten minutes or more, and nothing shows that it was called.
_PROFILES = ("--profiler-config", "VLLM_TORCH_PROFILER_DIR", "VLLM_TORCH_CUDA_PROFILE")
_STAGES = (KV_TRANSFER, "--ec-transfer-config")


@dataclass(frozen=True)
class Watch:
    endpoint: Endpoint | None
    # Where the nodes of `--nnodes` meet, and stay connected.
    master_port: int | None
    timeout_s: float
    # vLLM has a route that the engine itself answers.
    has_health_route: bool
    # Why its metrics do not show that work waits, if they do not.
    no_gauges: str | None
    # The setting by which a client can keep a healthy engine from answering, for any time.
    may_block: str | None
    # Its weights may be away or half written, so nothing of ours may run the model.
    may_change_weights: bool
    # The setting that makes it one stage of several. A request from outside can crash such a one.
    is_stage: str | None
    # A step on a CPU can take minutes. On a GPU, ranks that hang keep their CPUs busy too.
    counts_cpu: bool
    # The user wants the server to stay when its engine has died.
    outlives_engine: bool

    @property
    def drain_port(self) -> int | None:
        """The server's port, if a healthy drain waits only for the engine and the clients there."""
        if self.endpoint is None or self.endpoint.uds or self.may_block or self.is_stage:
            return None
        return self.endpoint.port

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
    has_nodes = request.nodes > 1
    if not (endpoint or has_nodes) or timeout_s == math.inf:
        return None
    no_gauges = None
    if request.switch("--disable-log-stats"):
        no_gauges = "--disable-log-stats hides the engine's steps"
    elif has(features.STALE_REQUEST_GAUGES) and not situation.uses_v0:
        no_gauges = "this vLLM's request gauges can be out of date"
    changes_weights = _first_given(request, _CHANGES_WEIGHTS)
    if has(features.CHECKPOINT_ROUTES):
        changes_weights = changes_weights or _first_given(request, ("--enable-sleep-mode",))
    return Watch(
        endpoint,
        (request.count("--master-port") or _MASTER_PORT) if has_nodes else None,
        timeout_s,
        has_health_route=has(features.ENGINE_HEALTH_ROUTE),
        no_gauges=no_gauges,
        may_block=changes_weights or _first_given(request, _PROFILES),
        may_change_weights=bool(changes_weights),
        is_stage="--omni" if request.is_omni else _first_given(request, _STAGES),
        counts_cpu=situation.on_cpu,
        outlives_engine=bool(_first_given(request, ("VLLM_KEEP_ALIVE_ON_ENGINE_DEATH",))),
    )


def quiet_paths(situation: Situation) -> str | None:
    """The line's paths that stay out of the access log, with ours, if /health is among them."""
    given = situation.request.text(QUIET_PATHS) or ""
    paths, watch = [path.strip() for path in given.split(",")], read_watch(situation)
    if "/health" not in paths or watch is None or watch.endpoint is None:
        return None
    ours = ["/metrics", "/health_generate"] if watch.has_health_route else ["/metrics"]
    missing = [path for path in ours if path not in paths]
    return ",".join([given, *missing]) if missing else None


def _first_given(request: Request, settings: Sequence[str]) -> str | None:
    """The first of these flags and variables that is on."""
    for name in settings:
        if request.switch(name) or request.env.get(name, "").strip() not in ("", "0"):
            return name
    return None


def _default_timeout_s(situation: Situation) -> float:
    """How long the engine may stand still, unless an option says so.

    A user who has given vLLM's steps more time knows that they need it.
    """
    with contextlib.suppress(ValueError):
        given = int(situation.request.env.get("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", ""))
        return max(DEFAULT_HANG_TIMEOUT_S, min(given, 1 << 31))
    return DEFAULT_HANG_TIMEOUT_S

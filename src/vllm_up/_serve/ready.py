"""Says that a server is ready, what it really has, and how to send it a request."""

import json
import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vllm_up._machine.readings import Machine
from vllm_up._memory.budget import pools
from vllm_up._policy.losses import losses
from vllm_up._policy.state import Launch
from vllm_up._process.endpoint import Offer
from vllm_up._request.request import Request, read_endpoint
from vllm_up._request.secrets import KEY_HEADER
from vllm_up._serve import events
from vllm_up._serve.reporter import Reporter
from vllm_up._serve.status import Saved, StatusFile, url_of
from vllm_up._serve.surroundings import Clock, Probes
from vllm_up._situation import Situation
from vllm_up._threads import contained

# How long the line waits for the server's answers and the driver's. The status gets later ones too.
_ANSWERS_S = 2.0
# For each task that vLLM may log, a route and a small request. A completion needs no chat template.
_REQUESTS: dict[str, tuple[str, dict[str, object]]] = {
    "generate": ("/v1/completions", {"prompt": "Hello", "max_tokens": 16}),
    "embed": ("/v1/embeddings", {"input": "Hello"}),
    "classify": ("/classify", {"input": "Hello"}),
}
_TAKES_NO_TEXT = ("--skip-tokenizer-init", "--tokens-only")


class ReadyReport:
    def __init__(
        self, clock: Clock, probes: Probes, reporter: Reporter, status: StatusFile
    ) -> None:
        self._clock, self._probes, self._reporter, self._status = clock, probes, reporter, status

    def give(
        self, launch: Launch, saved: Saved | None, elapsed_s: float, ask: Callable[..., Offer]
    ) -> None:
        """The status is ready at once, with the log's figures. `ask` gives the server's own."""
        status, logged = self._status, {}
        with contained("the ready line"):
            logged = self._describe(launch, Offer())
        ready = {"state": "ready", "phase": "serving", "downloaded_bytes": None, "saved": saved}
        status.update(**ready, **events.NO_FAILURE, **logged)
        restarts = status.current.restarts

        def add(**facts: Any) -> None:
            if (status.current.state, status.current.restarts) == ("ready", restarts):
                status.update(**facts)

        def look() -> None:
            with contained("asking the server"):
                add(**self._describe(launch, ask(with_cache=not logged.get("cache_tokens"))))
            before = launch.situation.as_run(launch.plan)
            if pools(before):
                add(held_bytes=held_bytes(before, self._probes.measure(launch.situation)))

        with contained("the ready line"):
            self._clock.in_background(look, _ANSWERS_S)
        self._reporter.emit(events.ready(launch.attempt, launch.plan, status.current, elapsed_s))

    def _describe(self, launch: Launch, offer: Offer) -> dict[str, Any]:
        figures, cut = launch.summary.figures, launch.plan.context_change
        # A server can offer more than its engine holds.
        known = [tokens for tokens in (offer.context_tokens, launch.held_tokens) if tokens]
        context = min(known, default=int(figures.get("max_model_len", 0)))
        asked = cut.old if cut else context
        curl = curl_line(launch.situation.request, offer.model, launch.log.tasks)
        return {
            "context_tokens": context or None,
            "asked_tokens": asked if asked and isinstance(asked, int) else None,
            "cache_tokens": offer.cache_tokens or _logged_cache_tokens(launch, context) or None,
            "losses": [change.setting for change in losses(launch.plan)],
            "curl": self._reporter.masked(curl),
        }


def _logged_cache_tokens(launch: Launch, context: int) -> int:
    """Older releases count too few where layers differ. Their concurrency is right, but rounded."""
    figures = launch.log.figures
    tokens, by_requests = figures.get("kv_tokens", 0), figures.get("concurrency", 0) * context
    agrees = abs(tokens - by_requests) <= 0.01 * (context + by_requests)
    return int(tokens if agrees or not by_requests else by_requests)


def held_bytes(before: Situation, now: Machine) -> int | None:
    """What new processes hold, where the driver tells that. Else how much less is free."""
    after = replace(before, machine=now)
    by_driver = 0
    for old, new in zip(before.gpus, after.gpus, strict=False):
        if not before.unified and old.holders is not None:
            others = {holder.pid for holder in old.holders}
            by_driver += sum(it.used_bytes or 0 for it in new.holders or () if it.pid not in others)
    pairs = zip(pools(before), pools(after), strict=False)
    return by_driver or sum(max(0, old.spare_bytes - new.spare_bytes) for old, new in pairs) or None


def curl_line(request: Request, model: str | None, tasks: frozenset[str]) -> str | None:
    """A request that this server answers. Where its task is not known, that is for its models.

    vLLM answers at the bare path under any `--root-path`, which is for a proxy to strip.
    """
    endpoint = read_endpoint(request)
    if endpoint is None or (url := url_of(endpoint)) is None:
        return None
    takes_text = model and not any(flag in request.typed for flag in _TAKES_NO_TEXT)
    known = (_REQUESTS[task] for task in _REQUESTS if task in tasks and takes_text)
    path, body = next(known, ("/v1/models", None))
    words = ["curl"]
    if endpoint.protocol == "https":
        # The certificate is for the server's public name.
        words.append("--insecure")
    if endpoint.uds:
        words += ["--unix-socket", endpoint.uds]
    words.append(url + path)
    if body:
        words += ["-H", "Content-Type: application/json"]
        words += ["-d", json.dumps({"model": model, **body})]
    return shlex.join(words) + (f' -H "{KEY_HEADER}"' if request.api_key else "")

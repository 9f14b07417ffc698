"""Asks a server that is ready what it offers its clients."""

import json

from vllm_up._process.endpoint import get
from vllm_up._request.endpoint import Endpoint

_TIMEOUT_S = 2.0


def offered_tokens(endpoint: Endpoint | None, api_key: str | None) -> int | None:
    """The context in `/v1/models`, or None where the server does not tell."""
    if endpoint is None or endpoint.protocol == "opaque":
        return None
    try:
        _status, body = get(endpoint, "/v1/models", _TIMEOUT_S, api_key)
        return int(json.loads(body)["data"][0]["max_model_len"])
    except (OSError, ValueError, LookupError, TypeError):
        return None

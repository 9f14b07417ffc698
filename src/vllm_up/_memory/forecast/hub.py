"""Asks the Hub for a model's config and the sizes of its files. Nothing is written to the cache."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm_up._machine.checkpoint import (
    MAX_CONFIG_BYTES,
    MAX_INDEX_BYTES,
    Checkpoint,
    UnknownError,
    choose_weights,
    parse_config,
    parse_object,
)
from vllm_up._machine.model_files import is_offline, read_local
from vllm_up._request.folders import names_repository
from vllm_up._request.request import Request
from vllm_up._units import KIB

# For all requests together: huggingface_hub's own timeouts are for each read, and users raise them.
DEADLINE_S = 6.0
_OFFLINE = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
_NO_ACCESS = "the Hub has no such model, or it is private and HF_TOKEN gives no access"
_REFUSALS = {
    "GatedRepo": "the model is gated; accept its licence on the Hub, and set HF_TOKEN",
    "RepoNotFound": _NO_ACCESS,
    "RevisionNotFound": "the Hub has no such revision of the model",
    "EntryNotFound": "the model has no config.json on the Hub",
}


def read_hub(request: Request) -> Checkpoint:
    for name in _OFFLINE:
        if is_offline(request.env, name):
            raise UnknownError(f"the model is not in the cache, and {name} is set")
    try:
        lookup = _Lookup(request)
    except ImportError:
        raise UnknownError(
            "the model is not in the cache, and asking the Hub needs `pip install huggingface_hub`"
        ) from None
    worker = threading.Thread(target=lookup.run, daemon=True)
    worker.start()
    worker.join(DEADLINE_S)
    if isinstance(answer := lookup.answer, UnknownError):
        raise answer
    return answer


class _Lookup:
    def __init__(self, request: Request) -> None:
        import huggingface_hub.utils

        # It would print advice of its own among ours.
        logging.getLogger("huggingface_hub").setLevel(logging.CRITICAL)
        self._hub: Any = huggingface_hub
        self._model, self._revision = request.model, request.text("--revision")
        self._token = request.text("--hf-token")
        self.answer: Checkpoint | UnknownError = UnknownError(
            f"the Hub gave no answer in {DEADLINE_S:g} s"
        )

    def run(self) -> None:
        """Makes the config the answer, and then a better one if the list of files comes."""
        try:
            config = parse_config(self._fetch("config.json", MAX_CONFIG_BYTES))
        except UnknownError as error:
            self.answer = error
        # The errors are those of requests or httpx, by its release. Their text may hold a secret.
        except Exception as error:  # noqa: BLE001
            self.answer = UnknownError(f"the Hub could not be reached ({type(error).__name__})")
        else:
            self.answer = Checkpoint(config, "the Hub")
            with contextlib.suppress(Exception):
                self.answer = self._with_weights(self.answer)

    def _with_weights(self, checkpoint: Checkpoint) -> Checkpoint:
        api, how = self._hub.HfApi(), {"revision": self._revision, "token": self._token}
        info = api.model_info(self._model, files_metadata=True, **how)
        listed = {file.rfilename: file.size for file in info.siblings or ()}
        # Some mirrors give sizes only in the listing of a folder.
        if not any(listed.values()):
            entries = api.list_repo_tree(self._model, **how)
            listed = {entry.path: getattr(entry, "size", None) for entry in entries}
        sizes = {name: int(size) for name, size in listed.items() if size and "/" not in name}
        files = choose_weights(
            sizes, lambda name: parse_object(self._fetch(name, MAX_INDEX_BYTES), name)
        )
        counts = info.safetensors.parameters if info.safetensors else {}
        dtype = max(counts, key=counts.__getitem__, default=None)
        return replace(checkpoint, file_bytes=files.total_bytes, stored_dtype=dtype)

    def _fetch(self, name: str, most_bytes: int) -> bytes:
        """The start of a file: a byte more than `most_bytes` shows that it is longer."""
        data = bytearray()
        with self._open(name) as (response, chunks):
            if (status := response.status_code) != 200:
                fallback = _NO_ACCESS if status in (401, 403, 404) else f"the Hub answered {status}"
                raise UnknownError(_REFUSALS.get(response.headers.get("X-Error-Code"), fallback))
            for chunk in chunks:
                data += chunk
                if len(data) > most_bytes:
                    break
        return bytes(data)

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[tuple[Any, Iterator[bytes]]]:
        url = self._hub.hf_hub_url(self._model, name, revision=self._revision)
        session = self._hub.utils.get_session()
        how = {
            "headers": self._hub.utils.build_hf_headers(token=self._token),
            "timeout": DEADLINE_S,
        }
        # The session is httpx's from huggingface_hub 1.0, and was requests' before.
        if callable(session.stream):
            with session.stream("GET", url, follow_redirects=True, **how) as response:
                yield response, response.iter_bytes()
        else:
            with session.get(url, stream=True, **how) as response:
                yield response, response.iter_content(64 * KIB)


def find_checkpoint(request: Request) -> Checkpoint:
    """The model as this machine has it, or else as the Hub describes it. Raises UnknownError."""
    local = read_local(request)
    if local and (local.file_bytes or not names_repository(request.model or "")):
        return local
    try:
        return read_hub(request)
    except UnknownError:
        # A download that was cut short has at least left the config.
        if local is None:
            raise
        return local

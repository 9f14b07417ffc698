"""Asks the Hub for a model's config and the sizes of its files. Nothing is written to the cache.

It takes a few GETs, by the standard library. huggingface_hub has compiled parts, which the single
file cannot hold, and reads this process's variables, where a line may give its own.
"""

import base64
import contextlib
import json
import os
import ssl
import threading
import urllib.error
import urllib.request
from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import quote, unquote_to_bytes, urlsplit

from vllm_up import __version__
from vllm_up._files import read_head_text
from vllm_up._machine.checkpoint import (
    MAX_CONFIG_BYTES,
    MAX_INDEX_BYTES,
    Checkpoint,
    UnknownError,
    choose_weights,
    parse_config,
    parse_object,
)
from vllm_up._machine.model_files import is_offline
from vllm_up._request.folders import hf_home, names_repository
from vllm_up._request.request import Request

# For all requests together.
DEADLINE_S = 6.0
OFFLINE_VARIABLES = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
_ENDPOINT = "https://huggingface.co"
_NO_ACCESS = "the Hub has no such model, or it is private and HF_TOKEN gives no access"
_REFUSALS = {
    "GatedRepo": "the model is gated; accept its licence on the Hub, and set HF_TOKEN",
    "RepoNotFound": _NO_ACCESS,
    "RevisionNotFound": "the Hub has no such revision of the model",
    "EntryNotFound": "the model has no config.json on the Hub",
}


def find_checkpoint(request: Request, local: Checkpoint | None) -> Checkpoint:
    """`local` if that is whole, or else the model as the Hub describes it. Raises UnknownError."""
    if local and (local.file_bytes or not names_repository(request.model or "")):
        return local
    try:
        return _read_hub(request)
    except UnknownError:
        # A download that was cut short has at least left the config.
        if local is None:
            raise
        return local


def find_endpoint(env: Mapping[str, str]) -> str:
    return (env.get("HF_ENDPOINT") or _ENDPOINT).rstrip("/")


def find_token(env: Mapping[str, str]) -> str:
    """The token that huggingface_hub would send unasked, or nothing."""
    if is_offline(env, "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        return ""
    token = env.get("HF_TOKEN") or env.get("HUGGING_FACE_HUB_TOKEN")
    return (token or read_head_text(env.get("HF_TOKEN_PATH") or hf_home(env) / "token")).strip()


def _read_hub(request: Request) -> Checkpoint:
    for name in OFFLINE_VARIABLES:
        if is_offline(request.env, name):
            raise UnknownError(f"the model is not in the cache, and {name} is set")
    lookup = _Lookup(request)
    worker = threading.Thread(target=lookup.run, daemon=True)
    worker.start()
    worker.join(DEADLINE_S)
    if isinstance(answer := lookup.answer, UnknownError):
        raise answer
    return answer


def _split_login(endpoint: str, token: str) -> tuple[str, str | None]:
    """The endpoint without any `user:password@`, and the Authorization header for it.

    There is only one such header, and as in huggingface_hub the URL's login beats the token.
    """
    parts = urlsplit(endpoint)
    login, _, host = parts.netloc.rpartition("@")
    bare = parts._replace(netloc=host).geturl()
    if not login:
        return bare, f"Bearer {token}" if token else None
    user, _, password = login.partition(":")
    return bare, f"Basic {base64.b64encode(unquote_to_bytes(f'{user}:{password}')).decode()}"


class _Login(urllib.request.BaseHandler):
    """Gives the login to the Hub, after a redirect too, and to no other place that it names."""

    def __init__(self, endpoint: str, header: str | None) -> None:
        self._origin, self._header = urlsplit(endpoint)[:2], header

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        if self._header and urlsplit(request.full_url)[:2] == self._origin:
            request.add_unredirected_header("Authorization", self._header)
        return request

    https_request = http_request


class _Lookup:
    def __init__(self, request: Request) -> None:
        self._endpoint = find_endpoint(request.env)
        if not self._endpoint.lower().startswith(("http://", "https://")):
            raise UnknownError("HF_ENDPOINT has to begin with https:// or http://")
        self._token = request.text("--hf-token") or find_token(request.env)
        self._model, self._revision = request.model, request.text("--revision") or "main"
        self.answer: Checkpoint | UnknownError = UnknownError(
            f"the Hub gave no answer in {DEADLINE_S:g} s"
        )

    def run(self) -> None:
        """Makes the config the answer, and then a better one if the list of files comes."""
        try:
            self._endpoint, header = _split_login(self._endpoint, self._token)
            self._opener = urllib.request.build_opener(
                _Login(self._endpoint, header), urllib.request.HTTPSHandler(context=_trust())
            )
            config = parse_config(self._file("config.json", MAX_CONFIG_BYTES))
        except UnknownError as error:
            self.answer = error
        except Exception as error:  # noqa: BLE001 (whatever a server or a proxy answers)
            self.answer = UnknownError(f"the Hub could not be reached ({_describe(error)})")
        else:
            self.answer = Checkpoint(config, "the Hub")
            with contextlib.suppress(Exception):
                self.answer = self._with_weights(self.answer)

    def _with_weights(self, checkpoint: Checkpoint) -> Checkpoint:
        api, revision = f"api/models/{self._model}", quote(self._revision, safe="")
        info = json.loads(self._get(f"{api}/revision/{revision}?blobs=true", MAX_INDEX_BYTES))
        listed = {file["rfilename"]: file.get("size") for file in info.get("siblings") or ()}
        # Some mirrors give sizes only in the listing of a folder.
        if not any(listed.values()):
            entries = json.loads(self._get(f"{api}/tree/{revision}", MAX_INDEX_BYTES))
            listed = {entry["path"]: entry.get("size") for entry in entries}
        sizes = {name: int(size) for name, size in listed.items() if size and "/" not in name}
        files = choose_weights(
            sizes, lambda name: parse_object(self._file(name, MAX_INDEX_BYTES), name)
        )
        counts = (info.get("safetensors") or {}).get("parameters") or {}
        dtype = max(counts, key=counts.__getitem__, default=None)
        return replace(checkpoint, file_bytes=files.total_bytes, stored_dtype=dtype)

    def _file(self, name: str, most_bytes: int) -> bytes:
        revision = quote(self._revision, safe="")
        return self._get(f"{self._model}/resolve/{revision}/{name}", most_bytes)

    def _get(self, path: str, most_bytes: int) -> bytes:
        """The start of an answer: a byte more than `most_bytes` shows that it is longer."""
        headers = {"User-Agent": f"vllm-up/{__version__}"}
        request = urllib.request.Request(f"{self._endpoint}/{path}", headers=headers)
        try:
            with self._opener.open(request, timeout=2 * DEADLINE_S) as response:
                return bytes(response.read(most_bytes + 1))
        except urllib.error.HTTPError as error:
            error.close()
            why = _NO_ACCESS if error.code in (401, 403, 404) else f"the Hub answered {error.code}"
            raise UnknownError(_REFUSALS.get(error.headers["X-Error-Code"], why)) from None


def _trust() -> ssl.SSLContext:
    """The system's authorities, and those that huggingface_hub would take."""
    context = ssl.create_default_context()
    bundles = [os.environ.get(name) for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")]
    # Slim images and Python's own builds for macOS have no others.
    with contextlib.suppress(ImportError):
        bundles.append(__import__("certifi").where())
    for bundle in filter(None, bundles):
        with contextlib.suppress(OSError):
            context.load_verify_locations(bundle)
    return context


def _describe(error: Exception) -> str:
    """Names an error without its text, which may quote a token or a proxy's password."""
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(cause, ssl.SSLCertVerificationError):
        return "its certificate is not trusted here; name your authorities in SSL_CERT_FILE"
    return (cause.strerror if isinstance(cause, OSError) else None) or type(cause).__name__

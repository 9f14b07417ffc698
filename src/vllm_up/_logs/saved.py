"""Reads a log that someone saved or pasted, for `explain`. The live stream needs none of this."""

import codecs
import html
import io
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import webencodings

from vllm_up._errors import UsageError
from vllm_up._logs.lines import (
    Record,
    as_bytes,
    logger_text,
    parse_json,
    plain_records,
    without_requests,
)
from vllm_up._logs.log import LogSummary, Meaning
from vllm_up._logs.scan import Rule, Scanner
from vllm_up._logs.starts import split_starts

_CHUNK_BYTES = 256 * 1024
_COMPRESSED = (".gz", ".zip", ".xz", ".zst", ".bz2")
# Where Docker, the journal and Google's cloud put the line in their records.
_DRIVER_KEYS = ("log", "MESSAGE", "textPayload")
# Many lines as one string of JSON, as `jq` prints a field.
_JSON_STRING = rb'\n("[^\n]*)'
# Only whole ones are undone, which leaves a Windows path and a URL's `&region=` as they are.
_ESCAPE = r"\\(?:[nrt\"']|u[0-9a-fA-F]{4}|x1[bB]|033)"
_ENTITY = r"&#?\w{1,8};"
# Copying often loses the escape character, and leaves the rest of a colour code behind.
_COLOUR = r"(?:\x1b\[|\[)[0-9;]{1,20}m"


def read_log(name: str, rules: Sequence[Rule[Meaning]]) -> list[LogSummary]:
    """The last starts in a file, or for `-` on stdin."""
    if name == "-" and sys.stdin is None:
        raise UsageError("log '-' cannot be read: stdin is closed")
    if name.lower().endswith(_COMPRESSED):
        raise UsageError(
            f"log {name!r} is compressed; unpack it, as in `zcat LOG | vllm-up explain -`"
        )
    try:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
            return read_starts(iter(lambda: file.read(_CHUNK_BYTES), b""), rules)
    except OSError as error:
        raise UsageError(f"log {name!r} cannot be read: {error.strerror}") from None


def read_starts(chunks: Iterable[bytes], rules: Sequence[Rule[Meaning]]) -> list[LogSummary]:
    """The last starts in a log, oldest first."""
    texts, _encoding = webencodings.iter_decode(chunks, "utf-8")
    scanner = Scanner(rules, unwrap=_unwrap)
    return split_starts(hit for piece in _pieces(texts) for hit in scanner.feed(piece))


def _pieces(texts: Iterable[str]) -> Iterator[bytes]:
    """The text as the scanner takes it, with a newline at its end."""
    newlines, piece = io.IncrementalNewlineDecoder(None, translate=True), b""
    for text in texts:
        if piece:
            yield piece
        piece = newlines.decode(text).encode()
    # The last line is read with those before it, of which it may be the wrapped end.
    yield piece + b"\n"


def _unwrap(lines: bytes) -> bytes:
    """Undoes what log drivers, quoting and web pages do to lines."""
    lines = re.sub(_JSON_STRING, _from_json_string, lines)
    # Requests go before their escaped newlines could make lines of a prompt.
    lines = without_requests(plain_records(lines, _record_text))
    text = re.sub(_COLOUR, "", _unescape(lines.decode(errors="replace")))
    # NFKC makes plain spaces of no-break ones.
    return as_bytes(unicodedata.normalize("NFKC", text))


def _unescape(text: str) -> str:
    text = re.sub(_ESCAPE, lambda found: codecs.decode(found[0], "unicode_escape"), text)
    return re.sub(_ENTITY, lambda found: html.unescape(found[0]), text)


def _from_json_string(found: re.Match[bytes]) -> bytes:
    text = as_bytes(parse_json(found[1]))
    return b"\n" + text if b"\n" in text else found[0]


def _record_text(record: Record) -> bytes:
    """The text in a log driver's record, or else in a logger's."""
    value = next((record[key] for key in _DRIVER_KEYS if key in record), None)
    # The journal gives a message that has colour codes as a list of bytes.
    if isinstance(value, list) and all(type(item) is int and 0 <= item < 256 for item in value):
        return bytes(value)
    return as_bytes(value) or logger_text(record)

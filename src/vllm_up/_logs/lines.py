"""Cuts a stream of bytes into plain lines, without what is printed around vLLM's messages."""

import json
import re
from collections.abc import Callable

# A longer line is passed on in pieces.
MAX_LINE_BYTES = 64 * 1024
_CUT_WITHIN_BYTES = 256

# The reader's patterns stay text until a line comes: compiling them here would delay the launch.

# What Docker, compose, Kubernetes, the journal, Ray and vLLM itself put in front of a line.
_PREFIXES = (
    rb"\([^()\n]{1,80} pid=\d+[^()\n]{0,40}\)",
    rb"(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d [\d:.]{8,15}(?: \[?[\w./-]{1,200}:\d+\])?",
    rb"\[?\d{4}[-/]\d\d[-/]\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?",
    rb"std(?:out|err) [FP]\b",
    rb"\[(?:rank\d+|pod/[^\]\n]{1,400}| *\d+\.\d{6})\]:?",
    rb"[A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d(?:\.\d+)?",
    rb"[\w.-]{0,80}(?: {0,80}\|| [\w.@/-]{1,80}\[\d+\]:)",
    rb"> ",
)
# It starts at the end of the line before, which lets the search skip ahead.
PREFIX = rb"\n(?:(?:%s) ?){1,8}" % b"|".join(_PREFIXES)

# Colours, and the moves of a progress bar.
_TERMINAL_CODE = rb"\x1b(?:\[[0-9;?]{0,20}[A-Za-z])?"
# These begin what a client wrote, or the model's answer, which reaches to the end of the line.
_REQUEST = (
    rb"Received request|Request \S{1,200} (?:details|JSON body):|Generated response"
    rb'|INFO: +\S{0,60} - "[A-Z]{3,7} '
)
_REQUEST_WITHIN_BYTES = 400

# Takes whole lines, each after a newline, and gives their text as plain lines.
Unwrap = Callable[[bytes], bytes]

Record = dict[str, object]

_RECORD = rb'\{ ?"[^\n]*'
_TEXT_KEYS = ("message", "msg", "text", "exc_info", "exception")
_TIME_KEYS = ("asctime", "time", "timestamp", "@timestamp")


def without_requests(lines: bytes) -> bytes:
    """Leaves out what clients wrote, since a prompt can look like any error."""
    return re.sub(rb"(%s)[^\n]*" % _REQUEST, rb"\1", lines)


def unwrap_live(lines: bytes) -> bytes:
    return without_requests(plain_records(lines))


class Lines:
    """Cuts one stream into lines, at `\\r` too."""

    def __init__(self, unwrap: Unwrap = unwrap_live) -> None:
        self._unwrap = unwrap
        self._partial = b""

    def feed(self, data: bytes) -> bytes:
        """The lines that `data` completes, each after a newline. Empty data ends the stream."""
        text = self._partial + (data or b"\n").replace(b"\r", b"\n")
        end = text.rfind(b"\n") + 1
        if len(text) - end > MAX_LINE_BYTES:
            # No terminal code has a space in it.
            end = text.rfind(b" ", -_CUT_WITHIN_BYTES) + 1 or len(text)
        text, self._partial = text[:end], text[end:]
        if not text:
            return b""
        # The next piece of a long prompt has to be known for one too.
        if re.search(_REQUEST, text.rpartition(b"\n")[2][:_REQUEST_WITHIN_BYTES]):
            self._partial = b"Received request " + self._partial
        text = self._unwrap(b"\n" + text).replace(b"\r", b"\n")
        return b"\n" + re.sub(_TERMINAL_CODE, b"", text).strip(b"\n")


def logger_text(record: Record) -> bytes:
    """A record's message and traceback. Under keys of other names, it is the longest value."""
    texts = [as_bytes(record[key]) for key in _TEXT_KEYS if record.get(key)]
    if any(texts):
        return b"\n".join(texts)
    if record.keys().isdisjoint(("level", "severity", *_TIME_KEYS)):
        return b""
    values = [as_bytes(value) for key, value in record.items() if key not in _TIME_KEYS]
    return max(values, key=len, default=b"")


def plain_records(lines: bytes, text_of: Callable[[Record], bytes] = logger_text) -> bytes:
    """Gives each JSON record in `lines` the shape of vLLM's plain lines, and leaves all else.

    VLLM_LOGGING_CONFIG_PATH can give vLLM a logger that writes such records.
    """

    def plain(found: re.Match[bytes]) -> bytes:
        record = parse_json(found[0])
        if not isinstance(record, dict) or not (text := text_of(record)):
            return found[0]
        # One record may hold another, as Docker's holds vLLM's.
        text = plain_records(text, text_of).replace(b"\r", b"\n").strip(b"\n")
        prefix = as_bytes(_record_prefix(record))
        return prefix + text.replace(b"\n", b"\n" + prefix)

    return re.sub(_RECORD, plain, lines)


def parse_json(line: bytes) -> object:
    """The value on a line, which may be an item of a list. None if it is not JSON."""
    try:
        return json.loads(line.rstrip(b", "))
    except (ValueError, RecursionError):
        return None


def as_bytes(value: object) -> bytes:
    """A string of a record in UTF-8. Any other value has no text."""
    return value.encode(errors="replace") if isinstance(value, str) else b""


def _record_prefix(record: Record) -> str:
    """A record's time, process and level, as they stand in front of a plain line."""
    if "event" in record and "timestamp" in record and "level" in record:
        return "vllm-up: "
    # The prefix is repeated for each line of the message, so no part of it may be long.
    parts = [str(record[key])[:40] for key in _TIME_KEYS if isinstance(record.get(key), str)][:1]
    if isinstance(pid := record.get("process"), int) and 0 <= pid < 1 << 32:
        parts.append(f"(Process pid={pid})")
    # A platform's own `level` only tells stdout from stderr.
    from_python = "name" in record or "logger" in record
    level = record.get("levelname") or (from_python and record.get("level"))
    if level in ("DEBUG", "INFO", "WARNING"):
        parts.append(f"{level} 00-00 00000000")
    return "".join(f"{part} " for part in parts)

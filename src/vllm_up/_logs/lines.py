"""Turns a stream of bytes into lines as vLLM wrote them, whatever carried them since."""

import json
import re
from collections.abc import Iterator, Mapping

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

# Copying often loses the escape character, and leaves the rest of a colour code behind.
_COLOUR = rb"\[(?:[0-9;]{1,20}m|(?<=\x1b\[)[0-9;?]{0,20}[A-Za-z])"
_ESCAPE = rb"\\\\{0,7}(?:[nrt\"']|u[0-9a-fA-F]{4}|x1[bB]|033)"
_ESCAPED = {b"n": b"\n", b"r": b"\n", b"t": b" ", b'"': b'"', b"'": b"'"}
# The forms of rsyslog, of `cat -v` and of a web page.
_SPELLED = (
    (b"#012", b"\n"),
    (b"#033[", b"["),
    (b"^[[", b"["),
    (b"&quot;", b'"'),
    (b"&#39;", b"'"),
    (b"&#x27;", b"'"),
    (b"&nbsp;", b" "),
    (b"\xc2\xa0", b" "),
)
# These begin what a client wrote, or the model's answer.
_REQUEST = (
    rb"Received request|Request \S{1,200} (?:details|JSON body):|Generated response"
    rb'|INFO: +\S{0,60} - "[A-Z]{3,7} '
)
_NEXT_RECORD = rb"\n|\\n(?:\([\w ]+ pid=\d+\) )?[A-Z]{4,7}(?: \d\d-\d\d |: )|\Z"
_LONGEST_PREFIX = 200
_RECORD = rb'\{ ?"[^\n]*'
_TEXT_KEYS = ("message", "msg", "log", "text", "MESSAGE", "textPayload", "exc_info", "exception")
_TIME_KEYS = ("asctime", "time", "timestamp", "@timestamp")


class Lines:
    """Cuts one stream into lines, at `\\r` too."""

    def __init__(self, *, live: bool = False) -> None:
        # A saved log may have all its newlines escaped. In a `live` one they are part of a quoted
        # text, such as a chat template, which keeps the level of its line.
        self._escaped = {**_ESCAPED, b"n": b" ", b"r": b" "} if live else _ESCAPED
        self._partial = b""

    def feed(self, data: bytes) -> bytes:
        """The lines that `data` completes, each after a newline. Empty data ends the stream."""
        # Without its zero bytes, UTF-16 that has no BOM reads as ASCII.
        text = self._partial + (data or b"\n").replace(b"\0", b"").replace(b"\r", b"\n")
        end = text.rfind(b"\n") + 1
        if len(text) - end > MAX_LINE_BYTES:
            # No escape and no colour code has a space in it.
            end = text.rfind(b" ", -_CUT_WITHIN_BYTES) + 1 or len(text)
        text, self._partial = text[:end], text[end:]
        # The next piece of a long prompt has to be known for one too.
        if re.search(_REQUEST, text[text.rfind(b"\n") + 1 :][: 2 * _LONGEST_PREFIX]):
            self._partial = b"Received request " + self._partial
        return b"\n" + _plain(text, self._escaped).strip(b"\n") if text else b""


def _plain(text: bytes, escaped: Mapping[bytes, bytes]) -> bytes:
    text = re.sub(_RECORD, _from_json, text.removeprefix(b"\xef\xbb\xbf"))
    text = b"".join(_without_requests(text))
    text = re.sub(_ESCAPE, lambda found: escaped.get(found[0].lstrip(b"\\"), b""), text)
    for spelled, meant in _SPELLED:
        text = text.replace(spelled, meant)
    return re.sub(_COLOUR, b"", text).replace(b"\x1b", b"")


def _without_requests(text: bytes) -> Iterator[bytes]:
    """A request reaches to the end of its line, or of its record if all newlines are escaped."""
    at = 0
    while found := re.compile(_REQUEST).search(text, at):
        yield text[at : found.end()]
        prefix = text[max(0, found.start() - _LONGEST_PREFIX) : found.start()].rpartition(b"\n")[2]
        end = re.compile(_NEXT_RECORD if b"\\n" in prefix else rb"\n|\Z").search(text, found.end())
        at = end.start() if end else len(text)
    yield text[at:]


def _from_json(found: re.Match[bytes]) -> bytes:
    """A JSON record in the shape of a plain line. Anything else stays as it is."""
    try:
        record = json.loads(found[0].rstrip(b", "))
    except (ValueError, RecursionError):
        return found[0]
    texts = [_text(record[key]) for key in _TEXT_KEYS if record.get(key)]
    if not any(texts) and any(key in record for key in ("level", "severity", *_TIME_KEYS)):
        texts = [
            max(
                (_text(record[key]) for key in record if key not in _TIME_KEYS),
                key=len,
                default=b"",
            )
        ]
    if not any(texts):
        return found[0]
    # Docker's records may hold vLLM's.
    body = re.sub(_RECORD, _from_json, b"\n".join(texts)).replace(b"\r", b"\n").strip(b"\n")
    prefix = _text(_record_prefix(record))
    return prefix + body.replace(b"\n", b"\n" + prefix)


def _text(value: object) -> bytes:
    # The journal gives a message that has colour codes as a list of bytes.
    if isinstance(value, list) and all(type(item) is int and 0 <= item < 256 for item in value):
        return bytes(value)
    return value.encode(errors="replace") if isinstance(value, str) else b""


def _record_prefix(record: dict[str, object]) -> str:
    if "event" in record and "timestamp" in record and "level" in record:
        return "vllm-up: "
    parts = [str(record[key])[:40] for key in _TIME_KEYS if isinstance(record.get(key), str)][:1]
    # The prefix is repeated for each line of the message, so no part of it may be long.
    if isinstance(pid := record.get("process"), int) and 0 <= pid < 1 << 32:
        parts.append(f"(Process pid={pid})")
    # A platform's own `level` only tells stdout from stderr.
    from_python = "name" in record or "logger" in record
    level = record.get("levelname") or (from_python and record.get("level"))
    if level in ("DEBUG", "INFO", "WARNING"):
        parts.append(f"{level} 00-00 00000000")
    return "".join(f"{part} " for part in parts)

"""Turns records of a JSON logger into plain lines. VLLM_LOGGING_CONFIG_PATH can give vLLM one."""

import json
import re
from collections.abc import Callable

Record = dict[str, object]

_RECORD = rb'\{ ?"[^\n]*'
_TEXT_KEYS = ("message", "msg", "text", "exc_info", "exception")
_TIME_KEYS = ("asctime", "time", "timestamp", "@timestamp")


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
    """Gives each record in `lines` the shape of vLLM's plain lines. All else stays as it is."""

    def plain(found: re.Match[bytes]) -> bytes:
        record = parse_json(found[0])
        if not isinstance(record, dict) or not (text := text_of(record)):
            return found[0]
        # One record may hold another, as Docker's holds vLLM's.
        text = plain_records(text, text_of).replace(b"\r", b"\n").strip(b"\n")
        prefix = as_bytes(_prefix(record))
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


def _prefix(record: Record) -> str:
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

"""Writes events to stderr. One event has two renderings, and both are masked."""

import contextlib
import os
import queue
import re
import threading
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_up._report.output import Output
from vllm_up._report.secrets import mask

EventDict = MutableMapping[str, Any]

_MAX_QUOTE_CHARS = 300
_TERMINATION_LOG = Path("/dev/termination-log")
_MAX_TERMINATION_BYTES = 4096
# How long one event may wait for a reader of our stderr.
_WRITE_TIMEOUT_S = 0.5
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_COLOURS = {"info": "36", "warning": "33", "error": "31"}
# Fields whose values are our own fixed words, which programs compare against.
_FIXED = ("event", "level", "cause", "setting")


@dataclass(frozen=True)
class Event:
    name: str
    message: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    level: str = "info"


def printable(text: str) -> str:
    """Text from a log must not drive the terminal."""
    return _CONTROL.sub(" ", text)


def _write_termination_log(text: str) -> None:
    with contextlib.suppress(OSError):
        if _TERMINATION_LOG.is_file():
            data = text.encode(errors="backslashreplace")[:_MAX_TERMINATION_BYTES]
            _TERMINATION_LOG.write_bytes(data)


class Reporter:
    def __init__(self, output: Output, env: Mapping[str, str]) -> None:
        self.log_format = "text"
        self.secrets: set[str] = set()
        # Whether errors also go to the file that Kubernetes shows as the reason for an exit.
        self.keeps_last_words = False
        self._output = output
        self._colour = not env.get("NO_COLOR") and bool(
            env.get("FORCE_COLOR") or os.isatty(output.fd)
        )
        self._queue: queue.SimpleQueue[tuple[str, threading.Event]] = queue.SimpleQueue()
        self._last: threading.Event | None = None

    def emit(self, event: Event) -> None:
        message = self.masked(event.message)
        if event.level == "error" and self.keeps_last_words:
            _write_termination_log(printable(message))
        as_json = self.log_format == "json"
        self._write(self._render_json(event) if as_json else self._render_text(event, message))

    def warn(self, message: str) -> None:
        self.emit(Event("warning", message, level="warning"))

    def quote(self, line: str, most_chars: int = _MAX_QUOTE_CHARS) -> str:
        """A line of vLLM's, fit to stand in ours. Masked before it is cut, or half would show."""
        line = mask(line, self.secrets)
        return line if len(line) <= most_chars else line[:most_chars] + "..."

    def masked(self, value: Any) -> Any:
        if isinstance(value, str):
            return mask(value, self.secrets)
        if isinstance(value, Mapping):
            return {
                key: item if key in _FIXED else self.masked(item) for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.masked(item) for item in value]
        return value

    def _render_json(self, event: Event) -> str:
        # Not at the top: it takes longer to import than the rest of a launch takes.
        import structlog

        processors: list[structlog.typing.Processor] = [
            structlog.processors.add_log_level,
            self._mask,
            structlog.processors.TimeStamper(fmt="iso", utc=True),
            structlog.processors.JSONRenderer(),
        ]
        log = structlog.wrap_logger(structlog.ReturnLogger(), processors, structlog.BoundLogger)
        return str(getattr(log, event.level)(event.name, message=event.message, **event.fields))

    def _mask(self, _logger: object, _method: str, event: EventDict) -> EventDict:
        masked: EventDict = self.masked(event)
        return {"event": masked["event"], "level": masked["level"], **masked}

    def _render_text(self, event: Event, message: str) -> str:
        prefix = f"\x1b[1;{_COLOURS[event.level]}mvllm-up:\x1b[0m" if self._colour else "vllm-up:"
        message = printable(message)
        if event.name in ("warning", "error"):
            message = f"{event.level}: {message}"
        return "\n".join(f"{prefix} {line}" for line in message.split("\n"))

    def _write(self, text: str) -> None:
        """Write on another thread: a stalled reader must not keep the caller from a signal."""
        if self._last is None:
            threading.Thread(target=self._write_queued, daemon=True).start()
        stalled = self._last is not None and not self._last.is_set()
        self._last = threading.Event()
        self._queue.put((text, self._last))
        if not stalled:
            self._last.wait(_WRITE_TIMEOUT_S)

    def flush(self) -> None:
        if self._last:
            self._last.wait(_WRITE_TIMEOUT_S)

    def _write_queued(self) -> None:
        while True:
            text, written = self._queue.get()
            self._output.write_lines(text)
            written.set()

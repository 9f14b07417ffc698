"""Writes events to stderr. One event has two renderings, and both are masked."""

import contextlib
import json
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vllm_up import __version__
from vllm_up._output import Outputs
from vllm_up._request.secrets import mask

_TERMINATION_LOG = Path("/dev/termination-log")
_MAX_TERMINATION_BYTES = 4096
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_COLOURS = {"info": "36", "warning": "33", "error": "31"}
# Fields whose values are our own fixed words, which programs compare against.
_FIXED = ("event", "level", "cause", "setting", "loss", "action", "version")


@dataclass(frozen=True)
class Notice:
    name: str
    message: str
    fields: Mapping[str, Any] = field(default_factory=dict)
    level: str = "info"


def printable(text: str) -> str:
    """Replaces control characters by spaces, so that text from a log cannot drive a terminal."""
    return _CONTROL.sub(" ", text)


def _write_termination_log(text: str) -> None:
    with contextlib.suppress(OSError):
        if _TERMINATION_LOG.is_file():
            data = text.encode(errors="backslashreplace")[:_MAX_TERMINATION_BYTES]
            _TERMINATION_LOG.write_bytes(data)


@dataclass(frozen=True)
class Reporter:
    outputs: Outputs
    secrets: frozenset[str] = field(repr=False)
    as_json: bool = False
    colour: bool = False
    # Errors also go to the file that Kubernetes shows as the reason for an exit.
    termination_log: bool = False

    def hiding(self, secrets: frozenset[str]) -> "Reporter":
        """A reporter that masks these secrets too."""
        return replace(self, secrets=self.secrets | secrets)

    def show(self, answer: str | Mapping[str, Any], indent: int | None = None) -> None:
        """A command's answer on stdout, as text or JSON."""
        shown = self.masked(answer)
        text = printable(shown) if isinstance(shown, str) else json.dumps(shown, indent=indent)
        self.outputs.stderr.flush()
        self.outputs.distinct[0].write_lines(text)

    def emit(self, event: Notice) -> None:
        message = printable(self.masked(event.message))
        if event.level == "error" and self.termination_log:
            _write_termination_log(message)
        text = self._render_json(event) if self.as_json else self._render_text(event, message)
        self.outputs.stderr.post(text)

    def warn(self, message: str) -> None:
        self.emit(Notice("warning", message, level="warning"))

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

    def _render_json(self, event: Notice) -> str:
        # Not at the top, since it is slow to import. It would also load vLLM's `rich`, in vain.
        sys.modules.setdefault("rich", None)  # type: ignore[arg-type]
        import structlog

        processors: list[structlog.typing.Processor] = [
            lambda _log, level, each: {"event": event.name, "level": level, **self.masked(each)},
            structlog.processors.TimeStamper(fmt="iso", utc=True),
            structlog.processors.JSONRenderer(),
        ]
        log = structlog.wrap_logger(structlog.ReturnLogger(), processors, structlog.BoundLogger)
        fields = {"message": event.message, **event.fields, "version": __version__}
        return str(getattr(log, event.level)(event.name, **fields))

    def _render_text(self, event: Notice, message: str) -> str:
        prefix = f"\x1b[1;{_COLOURS[event.level]}mvllm-up:\x1b[0m" if self.colour else "vllm-up:"
        if event.name in ("warning", "error") or (event.name, event.level) == ("change", "warning"):
            message = f"{event.level}: {message}"
        return "\n".join(f"{prefix} {line}" for line in message.split("\n"))

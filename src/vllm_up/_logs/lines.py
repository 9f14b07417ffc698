"""Cuts a stream of bytes into lines, and leaves out what vLLM prints around its messages."""

import re
from collections.abc import Callable

from vllm_up._logs.json_records import plain_records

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

"""Names the cause of a server's death. What its clients wrote is never read."""

import re
from dataclasses import replace

from vllm_up._logs.causes import RULES, symptoms_of
from vllm_up._logs.diagnose import diagnose_attempt
from vllm_up._logs.log import LogSummary
from vllm_up._logs.reader import read_on
from vllm_up._logs.scan import Rule, Scanner
from vllm_up._situation import Cause, Ending, Failure

_PEER_GONE = (r"Connection (?:closed|reset) by peer", r"remote process exited")
_ITS_WORDS = r"(?:Connection \w+ by peer|remote process exited).{0,60}?(?=\. |$)"


def diagnose_death(start: LogSummary, tail: bytes, ending: Ending, *, is_node: bool) -> Failure:
    """`start` is the log until the server was ready, and `tail` the last of what followed."""
    served = LogSummary("listening", start.reached, start.version, figures=start.figures)
    served = replace(served, on_cpu=start.on_cpu, platform=start.platform)
    if not start.served or not (start.fatal or start.exception):
        start = served
    summary = read_on(start, Scanner(RULES, live=True).feed(tail + b"\n"))
    failure = diagnose_attempt(summary, ending)
    is_sure = (
        summary.fatal
        or summary.stopped
        or symptoms_of(failure.cause).ends_a_server
        or summary.crashed
    )
    if ending.hang and not (summary.fatal and failure.cause != Cause.OTHER):
        return replace(ending.hang, figures=start.figures, phase=served.phase)
    if is_node and failure.cause == Cause.OTHER and (lost := _lost_peer(tail)):
        return replace(failure, cause=Cause.NODE_LOST, evidence=(lost,))
    return failure if is_sure else diagnose_attempt(served, ending)


def _lost_peer(tail: bytes) -> str | None:
    rules = [Rule(pattern, None) for pattern in _PEER_GONE]
    hits = Scanner(rules, live=True).feed(tail + b"\n")
    own = (hit.lines[0] for hit in hits if not (hit.of_clients or hit.harmless))
    return next((found[0] for line in own if (found := re.search(_ITS_WORDS, line))), None)

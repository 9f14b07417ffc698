"""Names the cause of a server's death. What its clients wrote is never read."""

import re
from dataclasses import replace

from vllm_up._logs.causes import RULES, symptoms_of
from vllm_up._logs.diagnose import diagnose_attempt
from vllm_up._logs.lines import Lines
from vllm_up._logs.log import LogSummary, read_on
from vllm_up._logs.markers import Marker
from vllm_up._logs.scan import Scanner
from vllm_up._situation import Cause, Ending, Failure

# Requests are logged, refused and quoted by the API server, or at a low level. Its errors only
# echo the engine's, but for the one line in which it says that the engine has gone.
_OF_CLIENTS = (
    rb"(?i:\(api_?server)(?![^\[\]]{0,80}\[\w+\.py:\d+\] Engine core proc \w+ died unexpectedly)"
    rb"|(?:\([^()]{0,80}\) )?(?:(?:DEBUG|INFO|WARNING)\b"
    rb"|ERROR [^\[\]]{0,30}\[?(?:serving|api_server|chat_utils|protocol|dump_input|logger)\w*\.py)"
)
_PEER_GONE = rb"Connection (?:closed|reset) by peer[^\n]{0,60}?(?=\. |\n|$)|remote process exited"


def diagnose_death(start: LogSummary, tail: bytes, ending: Ending, *, is_node: bool) -> Failure:
    """`start` is the log until the server was ready, and `tail` the last of what followed."""
    served = LogSummary("listening", start.reached, start.version, figures=start.figures)
    served = replace(served, on_cpu=start.on_cpu, platform=start.platform)
    if not start.served or not (start.fatal or start.exception):
        start = served
    lines = Lines().feed(tail).split(b"\n")
    text = b"\n".join(line for line in lines if not re.match(_OF_CLIENTS, line))
    hits = list(Scanner(RULES, live=True).feed(text + b"\n"))
    fatal = next((hit.number for hit in hits if hit.meaning is Marker.FATAL), None)
    # An earlier error may be one that the engine went on from.
    summary = read_on(start, [hit for hit in hits if fatal is not None and hit.number >= fatal])
    if not (summary.raised or summary.matches):
        summary = read_on(start, hits)
    failure = diagnose_attempt(summary, ending)
    is_sure = summary.fatal or symptoms_of(failure.cause).ends_a_server or summary.crashed
    if ending.hang and not (summary.fatal and failure.cause != Cause.OTHER):
        return replace(ending.hang, figures=start.figures, phase=served.phase)
    if is_node and failure.cause == Cause.OTHER and (lost := re.search(_PEER_GONE, text)):
        return replace(failure, cause=Cause.NODE_LOST, evidence=(lost[0].decode(errors="replace"),))
    return failure if is_sure else diagnose_attempt(served, ending)

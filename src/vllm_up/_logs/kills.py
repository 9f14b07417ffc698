"""Tells that a process of vLLM's was ended from outside, and did not fail by itself."""

import re
import signal
from dataclasses import dataclass

from vllm_up._logs.log import LogSummary
from vllm_up._logs.signature import Weight
from vllm_up._situation import Detail, Ending

# A process does not send these to itself, as it does those of a crash.
_FROM_OUTSIDE = (
    signal.SIGKILL,
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)
# What the others raise once one of them has gone.
_ECHO = (
    r"BrokenPipe|EOFError|ConnectionReset|BrokenProcessPool|KeyboardInterrupt|SystemExit|EngineDead"
    r"|[Cc]onnection (?:closed|reset) by|died unexpectedly|^RuntimeError: cancelled"
)
# "Failed core proc(s): {'EngineCore': -9}"
_TOLD_SIGNAL = r"\{\W?(\w{1,40})\W?: -(\d\d?)[,}]"


@dataclass(frozen=True)
class Kill:
    # Either is None where only vLLM has seen it, and has not said.
    process: str | None
    by: signal.Signals | None

    @property
    def may_be_for_ram(self) -> bool:
        return self.by in (None, signal.SIGKILL)

    @property
    def evidence(self) -> str:
        process = self.process or "a process of vLLM's"
        if self.by is None:
            return f"{process} ended without an error, as it does on SIGTERM or SIGKILL"
        return f"{process} was ended by {self.by.name}"


def find_kill(summary: LogSummary, ending: Ending) -> Kill | None:
    """None if the log names a cause, or if an error or a crash came first."""
    causes = [it for it in summary.matches if it.signature.detail != Detail.SIGKILL]
    if any(it.weight >= Weight.GENERAL and not it.outlived for it in causes) or summary.crashed:
        return None
    # Whatever was printed before a signal to the top process did not cause it.
    if by := _signal(ending.exit_code):
        return Kill("vLLM's main process", by)
    raised = summary.raised
    if raised and not (raised.is_wrapper or re.search(_ECHO, raised.line)):
        return None
    first = ending.first_exit
    child = f"{first.name} (process {first.pid})" if first else None
    if first and (by := _signal(first.exit_code)):
        return Kill(child, by)
    if told := re.search(_TOLD_SIGNAL, summary.last_fatal):
        by = _signal(128 + int(told[2]))
        return Kill(child or told[1], by) if by else None
    if any(it.signature.detail == Detail.SIGKILL and not it.outlived for it in summary.matches):
        return Kill(child, signal.SIGKILL)
    if summary.stopped:
        return Kill("vLLM's main process", signal.SIGTERM)
    return None if first and first.exit_code else Kill(child, None)


def _signal(exit_code: int | None) -> signal.Signals | None:
    return next((each for each in _FROM_OUTSIDE if exit_code == 128 + each), None)

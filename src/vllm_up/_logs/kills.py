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
    evidence: str
    # It was SIGKILL, as the kernel sends for lack of RAM, or may have been.
    may_be_for_ram: bool
    # Else it counts only together with a sign that RAM was short.
    is_sure: bool = True


def find_kill(summary: LogSummary, ending: Ending) -> Kill | None:
    """None if the log names a cause, or if an error or a crash came first."""
    matches = [each for each in summary.matches if not each.outlived]
    sigkills = [each for each in matches if each.signature.detail == Detail.SIGKILL]
    if summary.crashed or any(it.weight >= Weight.GENERAL and it not in sigkills for it in matches):
        return None
    # Whatever was printed before a signal to the main process did not cause it.
    if kill := _by_signal("vLLM's main process", ending.exit_code):
        return kill
    raised, first = summary.raised, ending.first_exit
    if raised and not (raised.is_wrapper or re.search(_ECHO, raised.line)):
        return None
    # It then kills its own children.
    if summary.stopped:
        return Kill("vLLM was told to stop, by SIGTERM or SIGINT", may_be_for_ram=False)
    child = f"{first.name} (process {first.pid})" if first else "a process of vLLM's"
    if first and first.exit_code:
        return _by_signal(child, first.exit_code)
    if told := re.search(_TOLD_SIGNAL, summary.last_fatal):
        return _by_signal(child if first else told[1], 128 + int(told[2]))
    if sigkills:
        return _by_signal(child, 128 + signal.SIGKILL)
    evidence = f"{child} ended without an error, as it does on SIGTERM or SIGKILL"
    return Kill(evidence, may_be_for_ram=True, is_sure=bool(first) and not summary.served)


def _by_signal(process: str, exit_code: int | None) -> Kill | None:
    for number in _FROM_OUTSIDE:
        if exit_code == 128 + number:
            return Kill(f"{process} was ended by {number.name}", number == signal.SIGKILL)
    return None

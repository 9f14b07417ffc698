"""Tells that a process of vLLM's was ended from outside, and did not fail by itself."""

import re
import signal
from dataclasses import dataclass

from vllm_up._logs.log import LogSummary
from vllm_up._logs.signature import Weight
from vllm_up._situation import Detail, Ending
from vllm_up._situation.failure import ProcessExit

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
    r"|[Cc]onnection (?:closed|reset) by|(?:died|exited) unexpectedly|Executor failed"
    r"|^RuntimeError: cancelled"
)
# "Failed core proc(s): {'EngineCore': -9}"
_TOLD_SIGNAL = r"\{\W?(\w{1,40})\W?: -(\d\d?)[,}]"


@dataclass(frozen=True)
class Kill:
    # None where only a sign that RAM was short could make it one.
    evidence: str | None
    # It was SIGKILL, as the kernel sends for lack of RAM, or may have been.
    may_be_for_ram: bool
    # A process has vanished, as it would by a crash too.
    is_unseen: bool = False


def find_kill(summary: LogSummary, ending: Ending) -> Kill | None:
    """None if the log names a cause, or if an error or a crash came first."""
    raised = summary.raised
    is_echo = raised is not None and re.search(_ECHO, raised.line) is not None
    matches = [each for each in summary.matches if not each.outlived]
    weights = [each.weight for each in matches if each.signature.detail != Detail.SIGKILL]
    # A general message may be no more than a wrapper around an echo.
    if summary.crashed or Weight.EXACT in weights or (Weight.GENERAL in weights and not is_echo):
        return None
    # Whatever was printed before a signal to the main process did not cause it.
    if kill := _by_signal("vLLM's main process", ending.exit_code):
        return kill
    if raised and not (raised.is_wrapper or is_echo):
        return None
    # It then kills its own children.
    if summary.stopped:
        return Kill("vLLM was told to stop, by SIGTERM or SIGINT", may_be_for_ram=False)
    has_hint = any(weight >= Weight.ECHO for weight in weights)
    return _of_child(summary, ending.first_exit, len(weights) < len(matches), has_hint)


def _of_child(
    summary: LogSummary, first: ProcessExit | None, tells_sigkill: bool, has_hint: bool
) -> Kill | None:
    child = f"{first.name} (process {first.pid})" if first else "a process of vLLM's"
    if first and first.exit_code:
        return _by_signal(child, first.exit_code)
    if told := re.search(_TOLD_SIGNAL, summary.last_fatal):
        return _by_signal(child if first else told[1], 128 + int(told[2]))
    if tells_sigkill:
        return _by_signal(child, 128 + signal.SIGKILL)
    # A worker logs its own error, which may be as vague as NCCL's, and then exits with 0.
    if first is None or has_hint or summary.served:
        return Kill(None, may_be_for_ram=True)
    if first.exit_code == 0 and summary.raised is None:
        return Kill(f"{child} ended without an error, as it does on SIGTERM", may_be_for_ram=False)
    evidence = f"{child} vanished, as it does on SIGTERM, SIGKILL or a crash"
    return Kill(evidence, may_be_for_ram=True, is_unseen=True)


def _by_signal(process: str, exit_code: int | None) -> Kill | None:
    for number in _FROM_OUTSIDE:
        if exit_code == 128 + number:
            return Kill(f"{process} was ended by {number.name}", number == signal.SIGKILL)
    return None

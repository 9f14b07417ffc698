"""Names the cause of a failed start, from what was read in its log and how it ended."""

import errno
import math
import os
import re
import signal
from dataclasses import replace

from vllm_up._logs.causes import SIGNATURES, SYMPTOMS, symptoms_of
from vllm_up._logs.causes.memory import DETAIL_FRAMES
from vllm_up._logs.components import find_component
from vllm_up._logs.kills import find_kill
from vllm_up._logs.log import LogSummary, Match
from vllm_up._logs.named_switches import find_named_switch
from vllm_up._logs.origins import (
    BROAD_ORIGINS,
    GRAPH_FRAMES,
    SURE_ORIGINS,
    Origin,
    find_origin,
)
from vllm_up._logs.scan import breaks_off_in
from vllm_up._logs.signature import Signature, Symptoms, Weight
from vllm_up._logs.traceback import Raised
from vllm_up._situation import Cause, Detail, Ending, Failure

_BEFORE_SIZING = ("load", "profile")
_RUN_ROWS = (symptoms_of(Cause.OOM_PROFILE), symptoms_of(Cause.OOM_GRAPHS))
_RUN_FRAMES = frozenset(frame for row in _RUN_ROWS for frame in (*row.frames, *row.outer_frames))
# Less of a message than this could be the start of many.
_LEAST_CUT_CHARS = 9
# Of several ranks that report the same, the one with the least of these counts.
_TIGHTEST = ("free_gib", "estimated_max_len", "kv_tokens", "mamba_slots")


# A component that meets one of these is at fault itself, since the rest of vLLM got that far.
_COMPONENT_OVERRULES = frozenset([Detail.BUILD, Detail.TOO_FEW_GPUS, Cause.P2P, Cause.GPU_FAULT])
# No known message has named the cause, or only one that wraps others.
_OPEN = (Detail.UNNAMED, Detail.WRAPPED)
_OF_COMPONENTS = (Cause.KERNEL, Cause.COMPILE, Cause.BROKEN_INSTALL, Cause.DRIVER, Cause.HANG)
_HOLDER = r"(?:(this process)|Process \d+) has (\d{1,6}\.\d\d) ([MG])iB memory in use"
_COMPILED = (
    # Every model is built inside the decorator.
    rf"^vllm/compilation/(?!decorators\.py:__init__)|^torch/_(?:dynamo|inductor)/|{GRAPH_FRAMES}"
)
_MARKS = {
    Detail.GRAPHS: GRAPH_FRAMES,
    Detail.COMPILED: _COMPILED,
    Detail.CONNECTOR: r"kv_connector/|kv_offload/|lmcache",
    Detail.TRITON_CACHE: r"^triton/\S*(?:\njson/\S*)+\Z",
    Detail.DRAFT: r"/spec_decode/|_(?:mtp|eagle\d?)\.py|rejection_sampler|:propose_draft",
}
# What a quiet or shortened log does not say, its frames may. The first that fits counts.
_PHASE_FRAMES = {
    "load": r":_?load_(?:model|weights)",
    "profile": r":profile_run|:determine_(?:available|num)",
    "graphs": GRAPH_FRAMES,
    "warm-up": r":compile_or_warm_up",
    "cache": r":initialize_(?:from_config|kv_cache\b)",
    "engine": r":init_device|:run_engine_core",
}


def diagnose(summary: LogSummary, exit_code: int | None, least_tokens: int = 0) -> Failure:
    """`exit_code` is as a shell gives it, or None if it is not known or we ended the attempt."""
    if summary.served:
        matches = (
            seen for seen in summary.matches if not _row(seen, seen.frames, seen.phase).of_requests
        )
        summary = replace(summary, matches=tuple(matches))
    return _locate(_by_messages(summary, exit_code, least_tokens), summary)


def _locate(failure: Failure, summary: LogSummary) -> Failure:
    """Adds where the root exception was raised, which may tell a better cause than its words."""
    raised = None if Detail.BY_SIGNAL in failure.details else summary.raised
    trace = _trace(summary) if raised else ""
    errors = (*(raised.chain if raised else ()), *failure.evidence)
    # A library that lacks one kernel's symbol cannot be loaded at all, whichever kernel that is.
    told = re.sub(r"undefined symbol: \S+", "", "\n".join(errors))
    component = find_component(trace, told, summary.platform)
    message = "\n".join((raised.line, *raised.more)) if raised else None
    origin = _origin(failure, raised and replace(raised, chain=errors), trace, bool(component))
    if origin and origin.cause != failure.cause:
        kept = failure.details & {Detail.RAN, Detail.CAPTURED, Detail.CACHED_GRAPHS}
        is_told = raised and not failure.details.isdisjoint(_OPEN)
        evidence = raised.telling_lines if raised and is_told else failure.evidence
        failure = replace(failure, cause=origin.cause, evidence=evidence, details=kept)
    # vLLM imports much that a line does not use.
    called = re.sub(r"(?m)^.*:<module>$\n?", "", trace)
    details = {name for name, frames in _MARKS.items() if re.search(frames, called, re.MULTILINE)}
    details |= {*summary.platform, *([origin.detail] if origin and origin.detail else [])}
    phases = (phase for phase, frames in _PHASE_FRAMES.items() if re.search(frames, trace))
    if failure.cause == Cause.GPU_FAULT and raised and Detail.HARDWARE not in failure.details:
        component = find_component(_launched_by(raised), told, summary.platform)
    # A damaged cache is no fault of the component that reads it.
    elif failure.cause not in _OF_COMPONENTS or Detail.DAMAGED_CACHE in failure.details | details:
        component = None
    is_early = failure.phase in (LogSummary.phase, "engine")
    return replace(
        failure,
        details=(failure.details | details) - {*_OPEN, Detail.BY_SIGNAL},
        phase=next(phases, failure.phase) if is_early else failure.phase,
        figures={**failure.figures, **_held_by_others(errors)},
        exception=raised.line if raised else None,
        message=message,
        named_switch=find_named_switch(message or "", is_serving=summary.served),
        raised_in=str(raised.place) if raised and raised.place else None,
        component=component.name if component else None,
    )


def _launched_by(raised: Raised) -> str:
    """The frame that launched a kernel. A fault is also reported by any call that only waits."""
    frames = [str(place) for place in raised.places if not place.path.startswith("torch/")]
    return "".join(frame for frame in frames[-1:] if ":build" not in frame)


def _held_by_others(errors: tuple[str, ...]) -> dict[str, float]:
    """What other processes held of the GPU, where torch's error lists them all."""
    sizes = max((re.findall(_HOLDER, error) for error in errors), key=len, default=[])
    held = [(bool(own), float(size) / (1024 if unit == "M" else 1)) for own, size, unit in sizes]
    # In a container torch does not know its own process, which is then taken to be the largest.
    others = sorted(held)[:-1]
    return {"others_gib": round(sum(gib for _own, gib in others), 2)} if others else {}


def _origin(
    failure: Failure, raised: Raised | None, trace: str, has_component: bool
) -> Origin | None:
    kinds = {failure.cause, *failure.details}
    is_open = not kinds.isdisjoint(_OPEN)
    sure = raised and find_origin(SURE_ORIGINS, raised, trace)
    if sure and (is_open or kinds.intersection(sure.overrules)):
        return sure
    # Once it serves, a fault is reported by whichever call comes next.
    is_overruled = kinds & _COMPONENT_OVERRULES and failure.phase != "listening"
    if has_component and (is_open or is_overruled) and failure.cause != Cause.COMPILE:
        return Origin(Cause.KERNEL)
    is_unnamed = Detail.WRAPPED in kinds or (is_open and failure.cause == Cause.OTHER)
    return find_origin(BROAD_ORIGINS, raised, trace) if raised and is_unnamed else None


def _trace(summary: LogSummary) -> str:
    """With the functions that are known by name, which are found even across a wrapped line."""
    named = (f":{name}" for name in sorted(summary.frames) if name.isidentifier())
    return "\n".join([*named, summary.raised.trace if summary.raised else ""])


def _by_messages(summary: LogSummary, exit_code: int | None, least_tokens: int) -> Failure:
    fresh = [seen for seen in summary.matches if not seen.outlived]
    # The root cause comes first, and `max` takes the first of equals.
    best = max(fresh, key=_credit, default=None)
    if best and best.weight >= Weight.GENERAL:
        return _named(summary, best)
    if chose_too_little(summary, least_tokens):
        fitted = summary.figures["fitted_len"]
        evidence = f"vLLM shortened the context to {fitted:.0f} tokens"
        figures = {**summary.figures, "estimated_max_len": fitted}
        return Failure(Cause.KV_TOO_SMALL, (evidence,), figures)
    # Whatever was printed before a fatal signal did not cause it.
    if exit_code is not None and exit_code > 128 and not summary.crashed:
        by_signal = (row.cause for row in SYMPTOMS if row.signal == exit_code - 128)
        return _unnamed(summary, next(by_signal, Cause.OTHER), _ending(exit_code), Detail.BY_SIGNAL)
    if best and (best.weight is Weight.ECHO or not summary.exception):
        return _named(summary, best)
    # A saved log may mix stdout and stderr out of step, so that progress seems to follow the error.
    late = [seen for seen in summary.matches if seen.weight >= Weight.GENERAL]
    if late and not (summary.exception or summary.came_up):
        return _named(summary, late[-1])
    return _by_traceback(summary, exit_code)


def diagnose_attempt(summary: LogSummary, ending: Ending, least_tokens: int = 0) -> Failure:
    """The cause of a failure whose processes were watched, which shows more than their log."""
    if ending.guard:
        evidence = f"the launcher ended vLLM: {ending.guard}"
        if ending.building:
            return _unnamed(summary, Cause.HOST_OOM, evidence, Detail.GUARD, Detail.BUILD)
        cause = Cause.OOM_WEIGHTS if summary.phase == "load" else Cause.HOST_OOM
        return _unnamed(summary, cause, evidence, Detail.GUARD)
    if not (ending.stalled and ending.first_exit is None) and (kill := find_kill(summary, ending)):
        if ending.lack_of_ram and kill.may_be_for_ram:
            return _unnamed(summary, Cause.HOST_OOM, ending.lack_of_ram)
        if kill.evidence:
            details = [Detail.VANISHED] if kill.is_unseen else []
            return _unnamed(summary, Cause.KILLED, kill.evidence, *details)
    if ending.stalled and not summary.named and not summary.connecting:
        return _hang(summary)
    if ending.stalled and not summary.named:
        return _unnamed(summary, Cause.P2P, f"nothing followed: {summary.connecting}", Detail.HANG)
    return diagnose(summary, ending.exit_code, least_tokens)


def diagnose_saved(summary: LogSummary) -> Failure | None:
    """A start of which only the log is known. None if that shows no failure."""
    sure = [seen for seen in summary.matches if seen.weight >= Weight.GENERAL]
    if summary.came_up:
        sure = [seen for seen in sure if not seen.outlived]
    if summary.served and not summary.fatal and not summary.launcher_said:
        failure = diagnose(summary, None) if sure and not summary.stopped else None
        if failure and symptoms_of(failure.cause).ends_a_server:
            return failure
        return _hang(summary) if summary.stalled else None
    # Ranks connect within seconds, so a stop seldom comes just then by chance.
    if summary.stopped and not (summary.stalled or summary.connecting):
        return None
    # Some releases say so when a program is done. One that still needed its engine would raise.
    is_quiet = summary.phase == "server" and not (summary.traceback or summary.raised or sure)
    if is_quiet and summary.last_fatal.startswith("Engine core proc"):
        return None
    if summary.stopped:
        # Someone gave up waiting, and all that followed is of that.
        hints = tuple(seen for seen in summary.matches if seen.weight is Weight.HINT)
        summary = replace(summary, matches=hints, fatal=None, raised=None, traceback=False)
        sure = []
    troubled = summary.fatal or summary.exception or summary.traceback or sure
    failure = None
    if troubled or any(not seen.outlived for seen in summary.matches):
        failure = diagnose(summary, None)
    # The launcher also saw how the attempt ended.
    if summary.launcher_said and summary.launcher_said[0] in set(Cause):
        cause, line = Cause(summary.launcher_said[0]), summary.launcher_said[1]
        if failure is None or failure.cause != cause:
            return _unnamed(summary, cause, line)
    hung = (summary.connecting or summary.stalled) and not failure
    return diagnose_attempt(summary, Ending(stalled=True)) if hung else failure


def chose_too_little(summary: LogSummary, least_tokens: int) -> bool:
    return summary.figures.get("fitted_len", math.inf) < least_tokens


def _by_traceback(summary: LogSummary, exit_code: int | None) -> Failure:
    """No message is known. It may be cut off, or new, and raised in a known place."""
    line = summary.exception or summary.fatal or _ending(exit_code)
    longest = max(summary.ending, summary.exception or "", key=len)
    if summary.exception and (
        signature := _cut_off_signature(summary.exception) or _cut_off_signature(longest)
    ):
        cut = Match(signature, signature.weight, (line,), {}, summary.frames, summary.phase)
        return _named(replace(summary, matches=(cut,)), cut)
    for row in SYMPTOMS:
        if summary.frames.intersection(row.raised_in):
            return _unnamed(summary, row.cause, line, Detail.UNNAMED)
    if summary.exception:
        return _unnamed(summary, Cause.OTHER, line, Detail.UNNAMED)
    if summary.stalled and summary.fatal:
        return _hang(summary)
    if exit_code is None and (summary.phase == LogSummary.phase or not summary.fatal):
        return _unnamed(
            summary, Cause.OTHER, line, Detail.TAIL_ONLY if summary.fatal else Detail.CUT_OFF
        )
    return _unnamed(summary, Cause.OTHER, line, Detail.SILENT)


def _hang(summary: LogSummary) -> Failure:
    what = "FlashInfer's autotuner" if summary.tuning else f"the {summary.phase} phase"
    line = summary.stall_line or f"{what} began, and nothing followed"
    component = "autotuner" if summary.tuning else None
    return replace(_unnamed(summary, Cause.HANG, line), component=component)


def _cut_off_signature(line: str) -> Signature | None:
    # The system's own reason ends a message, though another may go on from the same words.
    if line.endswith(tuple(map(os.strerror, errno.errorcode))):
        return None
    signatures = (
        signature
        for signature in SIGNATURES
        if signature.weight is Weight.EXACT and not signature.within
    )
    sizes = {
        signature: max(breaks_off_in(line, text) for text in signature.patterns)
        for signature in signatures
    }
    best = max(sizes, key=sizes.__getitem__)
    return best if sizes[best] >= _LEAST_CUT_CHARS else None


def _unnamed(summary: LogSummary, cause: Cause, evidence: str, *details: Detail) -> Failure:
    return Failure(
        cause,
        (evidence,),
        summary.figures,
        frozenset(details) | _how_far(summary, summary.frames),
        summary.phase,
        summary.core_began,
        summary.phase not in _BEFORE_SIZING,
    )


def _named(summary: LogSummary, first: Match) -> Failure:
    phase = summary.phase if first.outlived else first.phase
    frames = first.frames
    if not any(frames.intersection(row.frames) for row in SYMPTOMS):
        frames |= summary.later_frames
    row = _row(first, frames, phase)
    alike = [seen for seen in summary.matches if seen.outlived == first.outlived]
    kin = [seen for seen in alike if seen.signature in row.signatures]
    chosen = min((seen for seen in kin if seen.signature is first.signature), key=_tightness)
    figures = dict(summary.figures)
    for seen in (*reversed(kin), chosen):
        figures.update(seen.figures)
    details = {
        seen.signature.detail
        for seen in kin
        if seen.signature.detail and seen.weight >= min(first.weight, Weight.GENERAL)
    }
    details |= {detail for frame, detail in DETAIL_FRAMES.items() if frame in frames}
    details |= _how_far(summary, frames)
    if first.signature.wraps:
        details.add(Detail.WRAPPED)
    if not frames:
        details.add(Detail.NO_FRAMES)
    evidence = chosen.lines
    # A wrapper's own line does not say what is wrong.
    if chosen.weight is Weight.GENERAL and (reason := summary.exception):
        evidence += () if any(reason in line for line in evidence) else (reason,)
    early = phase in _BEFORE_SIZING or "determine_available_memory" in frames
    sized = not early and "profile_cudagraph_memory" not in frames
    return Failure(
        row.cause, evidence, figures, frozenset(details), phase, summary.core_began, sized
    )


def _how_far(summary: LogSummary, frames: frozenset[str]) -> set[Detail]:
    """What the last phase does not tell: a quiet log has none, and a cache may follow graphs."""
    steps = {
        Detail.RAN: not frames.isdisjoint(_RUN_FRAMES),
        Detail.CAPTURED: "graphs" in summary.reached,
        Detail.CACHED_GRAPHS: summary.has_cached_graphs,
    }
    return {name for name, holds in steps.items() if holds}


def _credit(seen: Match) -> tuple[Weight, bool, bool]:
    return seen.weight, not seen.signature.wraps, seen.signature.explains


def _tightness(seen: Match) -> tuple[float, ...]:
    sizes = (seen.figures.get(name, math.inf) for name in _TIGHTEST)
    return (-seen.weight, *sizes, -len(seen.figures))


def _row(match: Match, frames: frozenset[str], phase: str) -> Symptoms:
    """Of the causes that have this signature, the one that the frames or the phase point to."""
    rows = [row for row in SYMPTOMS if match.signature in row.signatures]
    # The steps of a start are over, so these frames are those of a request.
    if phase == "listening":
        return rows[-1]
    by_frames = [row for row in rows if frames.intersection(row.frames)]
    by_phase = [row for row in rows if phase in row.phases]
    by_outer_frames = [row for row in rows if frames.intersection(row.outer_frames)]
    return (by_frames or by_outer_frames or by_phase or rows[-1:])[0]


def _ending(exit_code: int | None) -> str:
    if exit_code is None:
        return "the log ends inside a traceback"
    if exit_code - 128 in set(signal.Signals):
        return f"vLLM was ended by {signal.Signals(exit_code - 128).name}"
    return f"vLLM exited with code {exit_code}"

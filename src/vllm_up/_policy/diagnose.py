"""Names the cause of a failed start, from what was read in its log and how it ended."""

import errno
import math
import os
import signal
from dataclasses import replace

from vllm_up._engine.log import Reading, Sighting, Sign, Weight
from vllm_up._engine.scan import breaks_off_in
from vllm_up._policy.causes import BY_NAME, CAUSES, DETAIL_FRAMES, SIGNS, Cause
from vllm_up._policy.failure import Failure, Witness
from vllm_up._policy.signs.frames import RAISED_IN

_BEFORE_SIZING = ("load", "profile")
# Less of a message than this could be the start of many.
_LEAST_CUT_CHARS = 9
_BY_SIGNAL = {128 + signal.SIGBUS: "shm", 128 + signal.SIGKILL: "host_oom"}
# Of several ranks that report the same, the one with the least of these counts.
_TIGHTEST = ("free_gib", "estimated_max_len", "kv_tokens", "mamba_slots")


def diagnose(reading: Reading, exit_code: int | None, context_floor: int = 0) -> Failure:
    """`exit_code` is as a shell gives it, or None if it is not known or we ended the attempt."""
    fresh = [seen for seen in reading.sightings if not seen.outlived]
    # The root cause comes first, and `max` takes the first of equals.
    best = max(fresh, key=lambda seen: seen.weight, default=None)
    if best and best.weight >= Weight.GENERAL:
        return _named(reading, best)
    if chose_too_little(reading, context_floor):
        fitted = reading.figures["fitted_len"]
        evidence = f"vLLM shortened the context to {fitted:.0f} tokens"
        figures = {**reading.figures, "estimated_max_len": fitted}
        return Failure("kv_too_small", (evidence,), figures)
    # Whatever was printed before a fatal signal did not cause it.
    if exit_code is not None and exit_code > 128:
        return _unnamed(reading, _BY_SIGNAL.get(exit_code, "other"), _ending(exit_code))
    if best and (best.weight is Weight.ECHO or not reading.exception):
        return _named(reading, best)
    # A saved log may mix stdout and stderr out of step, so that progress seems to follow the error.
    late = [seen for seen in reading.sightings if seen.weight >= Weight.GENERAL]
    if late and not reading.exception:
        return _named(reading, late[-1])
    return _by_traceback(reading, exit_code)


def diagnose_attempt(
    reading: Reading, exit_code: int | None, witness: Witness, context_floor: int = 0
) -> Failure:
    if witness.lack_of_ram and (witness.guard or not reading.named):
        details = ["guard"] * bool(witness.guard) + ["build"] * witness.building
        return _unnamed(reading, "host_oom", witness.lack_of_ram, *details)
    if witness.stalled and not reading.named:
        return diagnose_hang(reading)
    return diagnose(reading, exit_code, context_floor)


def diagnose_hang(reading: Reading) -> Failure:
    evidence = f"nothing followed: {reading.connecting}"
    return _unnamed(reading, "p2p", evidence, "hang")


def diagnose_saved(reading: Reading) -> Failure | None:
    """A start of which only the log is known. None if that shows no failure."""
    sure = [seen for seen in reading.sightings if seen.weight >= Weight.GENERAL]
    if reading.served and not reading.fatal:
        # Old releases bind their port last. Other errors are those of single requests.
        failure = diagnose(reading, None) if sure and not reading.stopped else None
        return failure if failure and failure.cause in ("port_in_use", "host_oom", "shm") else None
    if reading.stopped and (reading.served or all(seen.outlived for seen in sure)):
        return None
    troubled = reading.fatal or reading.exception or reading.traceback or sure
    failure = None
    if troubled or any(not seen.outlived for seen in reading.sightings):
        failure = diagnose(reading, None)
    # The launcher also saw how the attempt ended.
    if reading.verdict and reading.verdict[0] in BY_NAME:
        cause, line = reading.verdict
        if failure is None or failure.cause != cause:
            return _unnamed(reading, cause, line)
    return failure or (diagnose_hang(reading) if reading.connecting else None)


def chose_too_little(reading: Reading, context_floor: int) -> bool:
    return reading.figures.get("fitted_len", math.inf) < context_floor


def _by_traceback(reading: Reading, exit_code: int | None) -> Failure:
    """No message is known. It may be cut off, or new, and raised in a known place."""
    line = reading.exception or (exit_code is None and reading.fatal) or _ending(exit_code)
    if reading.exception and (
        sign := _cut_off_sign(reading.exception) or _cut_off_sign(reading.ending)
    ):
        cut = Sighting(sign, sign.weight, (line,), {}, reading.frames, reading.phase, b"")
        return _named(replace(reading, sightings=(cut,)), cut)
    for cause, frames in RAISED_IN.items():
        if reading.frames.intersection(frames):
            return _unnamed(reading, cause, line)
    if reading.exception:
        return _unnamed(reading, "other", line)
    if exit_code is None and (reading.phase == Reading.phase or not reading.fatal):
        return _unnamed(reading, "other", line, "tail_only" if reading.fatal else "cut_off")
    return _unnamed(reading, "other", line, "silent")


def _cut_off_sign(line: str) -> Sign | None:
    # The system's own reason ends a message, though another may go on from the same words.
    if line.endswith(tuple(map(os.strerror, errno.errorcode))):
        return None
    signs = (sign for sign in SIGNS if sign.weight is Weight.EXACT and not sign.within)
    sizes = {sign: max(breaks_off_in(line, text) for text in sign.patterns) for sign in signs}
    best = max(sizes, key=sizes.__getitem__)
    return best if sizes[best] >= _LEAST_CUT_CHARS else None


def _unnamed(reading: Reading, cause: str, evidence: str, *details: str) -> Failure:
    return Failure(
        cause,
        (evidence,),
        reading.figures,
        frozenset(details),
        reading.phase,
        reading.core_began,
        reading.phase not in _BEFORE_SIZING,
    )


def _named(reading: Reading, first: Sighting) -> Failure:
    phase = reading.phase if first.outlived else first.phase
    frames = first.frames
    if not any(frames.intersection(cause.frames) for cause in CAUSES):
        frames |= reading.later_frames
    cause = _cause(first, frames, phase)
    alike = [seen for seen in reading.sightings if seen.outlived == first.outlived]
    kin = [seen for seen in alike if seen.sign in cause.signs]
    chosen = min((seen for seen in kin if seen.sign is first.sign), key=_tightness)
    figures = dict(reading.figures)
    for seen in (*reversed(kin), chosen):
        figures.update(seen.figures)
    details = {seen.sign.detail for seen in kin if seen.weight >= min(first.weight, Weight.GENERAL)}
    details |= {detail for frame, detail in DETAIL_FRAMES.items() if frame in frames}
    if not frames:
        details.add("no_frames")
    evidence = chosen.lines
    # A wrapper's own line does not say what is wrong.
    if chosen.weight is Weight.GENERAL and (reason := reading.exception):
        evidence += () if any(reason in line for line in evidence) else (reason,)
    early = phase in _BEFORE_SIZING or "determine_available_memory" in frames
    sized = not early and "profile_cudagraph_memory" not in frames
    return Failure(
        cause.name, evidence, figures, frozenset(details) - {""}, phase, reading.core_began, sized
    )


def _tightness(seen: Sighting) -> tuple[float, ...]:
    sizes = (seen.figures.get(name, math.inf) for name in _TIGHTEST)
    return (-seen.weight, *sizes, -len(seen.figures))


def _cause(sighting: Sighting, frames: frozenset[str], phase: str) -> Cause:
    rows = [cause for cause in CAUSES if sighting.sign in cause.signs]
    by_frames = [cause for cause in rows if frames.intersection(cause.frames)]
    by_phase = [cause for cause in rows if phase in cause.phases]
    by_outer_frames = [cause for cause in rows if frames.intersection(cause.outer_frames)]
    return (by_frames or by_outer_frames or by_phase or rows[-1:])[0]


def _ending(exit_code: int | None) -> str:
    if exit_code is None:
        return "the log ends inside a traceback"
    if exit_code - 128 in set(signal.Signals):
        return f"vLLM was ended by {signal.Signals(exit_code - 128).name}"
    return f"vLLM exited with code {exit_code}"

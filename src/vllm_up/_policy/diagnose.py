"""Names the cause of a failed attempt, from what was read in its log and how it ended."""

import math
import signal

from vllm_up._engine.log import Reading, Sighting
from vllm_up._policy.case import Failure
from vllm_up._policy.causes import CAUSES, Cause

_BEFORE_SIZING = ("load", "profile")


def diagnose(reading: Reading, exit_code: int | None, context_floor: int = 0) -> Failure:
    """`exit_code` is as a shell gives it, or None if the launcher ended the attempt."""
    if reading.sightings:
        # The root cause comes first. Of several ranks that report it, the tightest counts.
        first = reading.sightings[0]
        alike = (seen for seen in reading.sightings if seen.sign == first.sign)
        sighting = min(alike, key=lambda seen: seen.figures.get("free_gib", math.inf))
        early = sighting.phase in _BEFORE_SIZING or "determine_available_memory" in sighting.frames
        figures = {**reading.figures, **sighting.figures}
        return Failure(_cause(sighting).name, (sighting.line,), figures, after_sizing=not early)
    if chose_too_little(reading, context_floor):
        fitted = reading.figures["fitted_len"]
        evidence = f"vLLM shortened the context to {fitted:.0f} tokens"
        return Failure(
            "kv_too_small", (evidence,), {**reading.figures, "estimated_max_len": fitted}
        )
    if exit_code == 128 + signal.SIGBUS:
        return Failure("shm", (_ending(exit_code),), reading.figures)
    # Whatever was printed before a fatal signal did not cause it.
    told = reading.exception if (exit_code or 0) <= 128 else None
    return Failure("other", (told or _ending(exit_code),), reading.figures, reading.core_began)


def chose_too_little(reading: Reading, context_floor: int) -> bool:
    return reading.figures.get("fitted_len", math.inf) < context_floor


def _cause(sighting: Sighting) -> Cause:
    rows = [cause for cause in CAUSES if sighting.sign in cause.signs]
    by_frames = [cause for cause in rows if sighting.frames.intersection(cause.frames)]
    by_phase = [cause for cause in rows if sighting.phase in cause.phases]
    return (by_frames or by_phase or rows[-1:])[0]


def _ending(exit_code: int | None) -> str:
    if exit_code is None:
        return "vLLM said that its start had failed, and then did not exit"
    if exit_code - 128 in set(signal.Signals):
        return f"vLLM was ended by {signal.Signals(exit_code - 128).name}"
    return f"vLLM exited with code {exit_code}"

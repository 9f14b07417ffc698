"""What a saved log comes to: the cause of its last failure, and the fix. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vllm_up._engine.log import Reading
from vllm_up._engine.release import describe_engine
from vllm_up._machine.readings import Machine
from vllm_up._policy.case import Case
from vllm_up._policy.decide import fix_for
from vllm_up._policy.diagnose import diagnose_saved
from vllm_up._policy.failure import Failure
from vllm_up._policy.plan import Plan
from vllm_up._policy.situation import Situation
from vllm_up._request.options import Options
from vllm_up._request.request import Request


@dataclass(frozen=True)
class Explanation:
    cause: str | None
    evidence: tuple[str, ...]
    figures: Mapping[str, float]
    advice: str
    # The cause of each start in the log, oldest first.
    attempts: tuple[str | None, ...]


def explain(starts: Sequence[Reading]) -> Explanation:
    found = [(reading, diagnose_saved(reading)) for reading in starts]
    attempts = tuple(failure.cause if failure else None for _reading, failure in found)
    # In a crash loop, the copy usually ends in the middle of the next start.
    ended = [(reading, failure) for reading, failure in found if failure or _came_up(reading)]
    # A bare tail belongs to the start before it.
    told = [pair for pair in ended if not (pair[1] and "tail_only" in pair[1].details)]
    reading, failure = (told if told and told[-1][1] else ended or found)[-1]
    if failure is None:
        return Explanation(None, (), reading.figures, _no_failure(reading), attempts)
    advice = fix_for(Case(_situation(reading, failure), Plan(), failure))
    if reading.served and failure.cause != "port_in_use":
        advice = f"vLLM had started, and died while serving\n{advice}"
    return Explanation(failure.cause, failure.evidence, failure.figures, advice, attempts)


def _came_up(reading: Reading) -> bool:
    return reading.phase in ("server", "listening")


def _no_failure(reading: Reading) -> str:
    if _came_up(reading):
        return "vLLM started"
    if reading.stopped:
        return (
            "vLLM was asked to stop while it was starting\n"
            "if not by you, look for a liveness probe or a time limit that is too short"
        )
    if reading == Reading():
        return "nothing here shows a start of vLLM; check that this is its log, stderr included"
    return (
        f"the log ends in the {reading.phase} phase, with no error\n"
        "vLLM may still be starting, it may have been killed, or the log is cut off"
    )


def _situation(reading: Reading, failure: Failure) -> Situation:
    """What a log tells of the machine and the line, which is little."""
    figures = failure.figures
    on_cpu = reading.on_cpu or "cache_gib" in figures or "used_gib" in figures
    # This is advice, so it need not stop at a floor.
    request = Request(Options(min_context=1), {"VLLM_TARGET_DEVICE": "cpu"} if on_cpu else {})
    engine = describe_engine(reading.version, None, lambda _name: None)
    situation = Situation(request, Machine(), engine, seen_v0="kv_blocks" in figures)
    return situation.spread_over(max(1, int(figures.get("tensor_parallel_size", 1))))

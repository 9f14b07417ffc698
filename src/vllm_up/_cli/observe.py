"""Measures the machine for a request, before an attempt and between two."""

from collections.abc import Callable

from vllm_up._engine.release import Engine
from vllm_up._machine.measure import measure
from vllm_up._policy.budget import pools
from vllm_up._policy.failure import Failure
from vllm_up._policy.floor import unowned_bytes
from vllm_up._policy.situation import Situation, runs_on_cpu
from vllm_up._report import events
from vllm_up._report.reporter import Reporter
from vllm_up._request.request import Request
from vllm_up._supervisor.supervisor import Supervisor
from vllm_up._units import GIB, MIB, show_bytes

# A driver takes some seconds to clear tens of GiB.
MEMORY_RETURN_TIMEOUT_S = 30.0
_POLL_S = 0.25
_STEADY_S = 2.0
# Free memory never reads the same twice. Host RAM moves with everything else on the machine.
_GPU_NOISE_BYTES = 128 * MIB
_RAM_NOISE_SHARE = 0.03


def observe(request: Request, engine: Engine) -> Situation:
    on_gpus = not runs_on_cpu(request, engine)
    machine = measure(
        request.env,
        gpus=on_gpus,
        device_ids=request.text("--device-ids"),
        rocm="rocm" in (engine.version or ""),
    )
    return Situation(request, machine, engine)


def report_situation(situation: Situation, reporter: Reporter) -> None:
    for warning in situation.machine.warnings:
        reporter.warn(warning)
    reporter.emit(events.measured(situation))
    if unowned := unowned_bytes(situation):
        reporter.emit(events.memory_unowned(unowned))
    if situation.request.options.memory_bytes and (why := _cannot_keep_budget(situation)):
        reporter.warn(f"--up-memory is not applied, because {why}")


def check_budget(before: Situation, reporter: Reporter) -> None:
    """What graphs take outside the fraction is known only once they are there."""
    size = before.request.options.memory_bytes
    if not size or before.on_cpu or before.one_of_several_nodes:
        return
    if (taken := _missing_bytes(before, observe(before.request, before.engine), None)) > size:
        reporter.warn(
            f"{show_bytes(taken)} less is free than before this start, though --up-memory is "
            f"{show_bytes(size)}; unless a neighbour took it, lower that, or pass --enforce-eager"
        )


def _cannot_keep_budget(situation: Situation) -> str | None:
    if not pools(situation):
        return "no memory could be measured"
    if situation.one_of_several_nodes:
        return "nodes have to match; give each the same --gpu-memory-utilization"
    return "the line gives the cache's size" if situation.cache_is_fixed else None


def await_memory(
    supervisor: Supervisor, situation: Situation, failure: Failure
) -> tuple[float, Situation]:
    """Wait until a failed attempt's memory is back, and steady if its moving was the cause.

    Gives the bytes that are still missing when the time is up, and the last reading.
    """
    # Plain RAM is back as soon as the processes are gone. A driver's takes longer.
    if situation.on_cpu or not pools(situation):
        return 0, situation
    # If vLLM found less free than we did, a neighbour took it, and it is not coming back.
    seen = failure.figures.get("free_gib") if failure.cause == "free_memory" else None

    now = situation

    def look() -> Situation:
        nonlocal now
        now = supervisor.perform(lambda: observe(situation.request, situation.engine))
        return now

    most_bytes = None if seen is None else seen * GIB
    missing = _poll(supervisor, lambda: _missing_bytes(situation, look(), most_bytes))

    def moved_bytes() -> float:
        first = look()
        supervisor.sleep(_STEADY_S)
        second = look()
        return max(_missing_bytes(first, second, None), _missing_bytes(second, first, None))

    if failure.cause == "memory_changed":
        _poll(supervisor, moved_bytes)
    return missing, now


def _poll(supervisor: Supervisor, measure_bytes: Callable[[], float]) -> float:
    """Measure until the answer is zero or the time is up."""
    import tenacity

    return tenacity.Retrying(
        retry=tenacity.retry_if_result(bool),
        stop=tenacity.stop_after_delay(MEMORY_RETURN_TIMEOUT_S),
        wait=tenacity.wait_fixed(_POLL_S),
        sleep=supervisor.sleep,
        retry_error_callback=lambda state: state.outcome and state.outcome.result(),
    )(measure_bytes)


def _missing_bytes(before: Situation, now: Situation, most_bytes: float | None) -> float:
    missing = [0.0]
    for old, new in zip(pools(before), pools(now), strict=False):
        expected = old.spare_bytes if most_bytes is None else min(old.spare_bytes, most_bytes)
        noise = old.total_bytes * _RAM_NOISE_SHARE if before.unified else _GPU_NOISE_BYTES
        if expected - new.spare_bytes > noise:
            missing.append(expected - new.spare_bytes)
    return max(missing)

"""Measures the machine for a request, before an attempt and between two."""

from collections.abc import Callable

import tenacity

from vllm_up._engine.release import Engine
from vllm_up._machine.measure import measure
from vllm_up._policy.budget import pools
from vllm_up._policy.failure import Failure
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


def await_memory(
    supervisor: Supervisor, situation: Situation, failure: Failure, reporter: Reporter
) -> None:
    """Wait until a failed attempt's memory is back, and steady if its moving was the cause.

    Plans keep resting on the first reading, so one that is taken too early cannot shrink them.
    """
    # Plain RAM is back as soon as the processes are gone. A driver's takes longer.
    if situation.on_cpu or not pools(situation):
        return
    # If vLLM found less free than we did, a neighbour took it, and it is not coming back.
    seen = failure.figures.get("free_gib") if failure.cause == "free_memory" else None

    def look() -> Situation:
        return supervisor.perform(lambda: observe(situation.request, situation.engine))

    most_bytes = None if seen is None else seen * GIB
    if missing := _poll(supervisor, lambda: _missing_bytes(situation, look(), most_bytes)):
        reporter.warn(f"{show_bytes(missing)} less is free than before the attempt; going on")

    def moved_bytes() -> float:
        first = look()
        supervisor.sleep(_STEADY_S)
        second = look()
        return max(_missing_bytes(first, second, None), _missing_bytes(second, first, None))

    if failure.cause == "memory_changed" and _poll(supervisor, moved_bytes):
        reporter.warn("free memory is still moving; going on")


def _poll(supervisor: Supervisor, measure_bytes: Callable[[], float]) -> float:
    """Measure until the answer is zero or the time is up."""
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

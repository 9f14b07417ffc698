"""Bounded waits."""

import time
from collections.abc import Callable


def wait_while(
    holds: Callable[[], object],
    timeout_s: float,
    every_s: float,
    sleep: Callable[[float], None] = time.sleep,
    now: Callable[[], float] = time.monotonic,
) -> bool:
    """Waits while something holds. Returns whether it still does when the time is up."""
    if not holds():
        return False
    # Only now: most launches never wait, and this import would delay them by a tenth.
    import tenacity

    deadline = now() + timeout_s
    return tenacity.Retrying(
        retry=tenacity.retry_if_result(bool),
        stop=lambda _state: now() >= deadline,
        wait=tenacity.wait_fixed(every_s),
        sleep=sleep,
        retry_error_callback=lambda _state: True,
    )(lambda: bool(holds()))

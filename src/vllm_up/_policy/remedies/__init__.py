"""The remedies, which the table of causes names. Their docstrings stand in docs/causes.md."""

import inspect
from collections.abc import Callable

from vllm_up._policy.remedies import (
    batches,
    cache,
    context,
    graphs,
    host,
    kernels,
    permitted,
    solved,
)
from vllm_up._situation import FailedAttempt, Plan

REMEDIES: dict[str, Callable[[FailedAttempt], Plan | None]] = {
    name: function
    for module in (batches, cache, context, graphs, host, kernels, permitted, solved)
    for name, function in inspect.getmembers(module, inspect.isfunction)
}


def apply(name: str, failed: FailedAttempt) -> Plan | None:
    """None where the remedy cannot help, or needs a flag that it may not pass."""
    plan = REMEDIES[name](failed)
    changed = plan.flags.items() - failed.plan.flags.items() if plan else ()
    return plan if all(failed.can_pass(flag) for flag, _value in changed) else None

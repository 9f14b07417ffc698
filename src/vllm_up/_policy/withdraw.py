"""Takes back a flag of ours that vLLM has refused."""

from dataclasses import replace

from vllm_up._policy.case import Case
from vllm_up._policy.plan import Change, Plan
from vllm_up._request import grammar

_REFUSALS = ("bad_args", "parallel_layout", "unsupported_model", "dtype", "other")
# Some models and GPUs cannot do these, and say so in many ways, even after the weights are loaded.
_NOT_FOR_ALL = frozenset(
    (
        grammar.TENSOR_PARALLEL,
        grammar.KV_CACHE_DTYPE,
        grammar.CPU_OFFLOAD,
        grammar.CHUNKED_PREFILL,
        grammar.TEXT_ONLY,
        grammar.MEDIA_LIMITS,
    )
)


def blamed_flags(case: Case) -> frozenset[str]:
    plan, failure = case.plan, case.failure
    if failure.cause not in _REFUSALS:
        return frozenset()
    before, its_failure = plan.answers or (Plan(), None)
    new = frozenset(flag for flag, value in plan.flags.items() if before.flags.get(flag) != value)
    said = "".join(failure.evidence).replace("_", "-")
    named = frozenset(flag for flag in new if flag.removeprefix("--") in said)
    if case.figure("least_batched_tokens") and grammar.BATCHED_TOKENS in new:
        return frozenset([grammar.BATCHED_TOKENS])
    if failure.cause == "bad_args" and named:
        return named
    # The line got further without them.
    if its_failure and its_failure.core_began and not failure.core_began:
        return new & _NOT_FOR_ALL or new
    return new & _NOT_FOR_ALL


def without(case: Case, blamed: frozenset[str]) -> Plan:
    """The plan as it was before the step that brought `blamed`, and wiser."""
    plan = case.plan
    kept = {flag: value for flag, value in plan.flags.items() if flag not in blamed}
    before = plan.answers[0] if plan.answers else replace(plan, flags=kept)
    settings, old_settings = {**plan.env, **plan.flags}, {**before.env, **before.flags}
    reason = f"vLLM refused our {', '.join(sorted(blamed))}"
    taken_back = [
        Change(setting, value, old_settings.get(setting), reason)
        for setting, value in settings.items()
        if old_settings.get(setting) != value
    ]
    # A floor that vLLM names rules out the value, not the flag.
    floor = int(case.figure("least_batched_tokens") or 0)
    is_new_floor = floor > plan.least_batched_tokens and blamed == {grammar.BATCHED_TOKENS}
    return replace(
        before,
        changes=(*plan.changes, *taken_back),
        failed=(*(step for step in plan.failed if step[0] is not before), (plan, case.failure)),
        refused=plan.refused if is_new_floor else plan.refused | blamed,
        least_batched_tokens=max(floor, plan.least_batched_tokens),
    )

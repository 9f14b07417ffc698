"""The first attempt: the user's line, changed only where it would fail or endanger the host."""

from vllm_up._policy.budget import Budget, own_fraction, read_budget
from vllm_up._policy.plan import Change, Plan
from vllm_up._policy.shm import prepare_shm
from vllm_up._policy.situation import Situation
from vllm_up._request.grammar import MAX_MODEL_LEN, UTILIZATION
from vllm_up._request.request import Request
from vllm_up._units import GIB, show_bytes


def first_plan(situation: Situation) -> Plan:
    request = situation.request
    plan = prepare_surroundings(situation, request.workers)
    budget = read_budget(situation)
    # An override would hide a fraction that vLLM is about to refuse.
    mistyped = request.has(UTILIZATION) and request.utilization is None
    if budget is None or mistyped or situation.one_of_several_nodes:
        return plan
    if situation.on_cpu and situation.cache_is_fixed:
        return plan
    if not request.keeps("utilization"):
        plan = _cap(situation, budget, plan)
    if _lets_engine_choose_length(situation, budget):
        reason = "a failed start may not give unified memory back, so vLLM picks what fits"
        plan = plan.with_flag(MAX_MODEL_LEN, None, "auto", reason)
    return plan


def prepare_surroundings(situation: Situation, ranks: int) -> Plan:
    """What any start needs, also on one node of several, or in a program of the user's."""
    plan = Plan()
    if "://" in (port := situation.request.env.get("VLLM_PORT", "")):
        reason = "Kubernetes sets it for a Service named vllm, and vLLM refuses it"
        plan = Plan(dropped=frozenset(["VLLM_PORT"])).noting(
            Change("VLLM_PORT", port, None, reason)
        )
    return prepare_shm(situation, plan, ranks)


def context_floor(situation: Situation, plan: Plan) -> int:
    """The least length that vLLM may choose for itself: `auto` has no floor of its own."""
    if plan.flags.get(MAX_MODEL_LEN) == "auto":
        return situation.min_context
    return situation.request.options.min_context or 0


def _cap(situation: Situation, budget: Budget, plan: Plan) -> Plan:
    pool = budget.tightest
    reason = f"{pool.name} has {show_bytes(pool.free_bytes)} of {show_bytes(pool.total_bytes)} free"
    if budget.allowance_bytes:
        reason += f"; vLLM takes about {show_bytes(budget.allowance_bytes)} outside its fraction"
    if budget.reserve_bytes:
        reason += f"; {show_bytes(budget.reserve_bytes)} is kept for others"
    if budget.start == own_fraction(situation) and (size := situation.request.options.memory_bytes):
        reason = f"--up-memory is {show_bytes(size)}, and vLLM takes some outside its fraction"
    if situation.ignores_fraction:
        return _cap_cpu_cache(situation, budget, plan, reason)
    if budget.start >= situation.asked_fraction:
        return plan
    return plan.with_flag(UTILIZATION, situation.asked_fraction, budget.start, reason)


def _cap_cpu_cache(situation: Situation, budget: Budget, plan: Plan, reason: str) -> Plan:
    """These CPU releases ignore the fraction, and size the cache by a variable in whole GiB."""
    total = budget.tightest.total_bytes
    default = total / 2 if situation.engine.release >= (0, 13) else 4 * GIB
    room = budget.roomy * total
    if default <= budget.ceiling * total:
        return plan
    # The weights are not known, so they get the other half.
    return plan.with_variable("VLLM_CPU_KVCACHE_SPACE", str(max(1, int(room / 2 / GIB))), reason)


def _lets_engine_choose_length(situation: Situation, budget: Budget) -> bool:
    request = situation.request
    # Where only our own margins lowered a line that fits, `auto` would pay for them with the
    # user's context. A failure instead says how much of them to give back.
    lowered_by_margins = budget.plain_fits and budget.start < situation.asked_fraction
    return (
        situation.unified
        and situation.engine.has_auto_length
        and not request.has(MAX_MODEL_LEN)
        and not request.keeps("context")
        and not lowered_by_margins
        and logs_progress(request)
    )


def logs_progress(request: Request) -> bool:
    """The length that `auto` chose is read from the log, so the log must show it."""
    env = request.env
    return (
        env.get("VLLM_LOGGING_LEVEL", "INFO").upper() in ("INFO", "DEBUG")
        and env.get("VLLM_CONFIGURE_LOGGING") != "0"
        and not env.get("VLLM_LOGGING_CONFIG_PATH")
        and not request.has("--logging-config")
    )

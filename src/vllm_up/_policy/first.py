"""The first attempt: the user's line, with a cap only where failing would hurt the host."""

from dataclasses import replace

from vllm_up._engine.features import REFUSES_GPU_UUIDS
from vllm_up._machine.checkpoint import Checkpoint
from vllm_up._memory import defaults
from vllm_up._memory.budget import Budget, budgeted_fraction, read_budget
from vllm_up._policy.shm import prepare_shm
from vllm_up._request.grammar import QUIET_PATHS, UTILIZATION
from vllm_up._situation import Change, Plan, Situation
from vllm_up._situation.watch import quiet_paths
from vllm_up._units import GIB, show_bytes


def opening_plan(situation: Situation, checkpoint: Checkpoint | None) -> tuple[Plan, list[str]]:
    """The first plan with the forecast's advice, and its warnings."""
    if checkpoint is None or situation.request.maps_held_weights:
        return first_plan(situation), []
    situation = replace(situation, seen_check=checkpoint.is_encoder)
    plan = first_plan(situation)
    # Only now, so that a start without a local model does not pay for the forecast's imports.
    from vllm_up._policy.by_forecast import advise

    try:
        return advise(situation, plan, checkpoint)
    # Advice is no reason for a launch to fail, whatever a stranger's config holds.
    except Exception as error:  # noqa: BLE001
        return plan, [f"the forecast failed ({type(error).__name__}); going on without it"]


def first_plan(situation: Situation) -> Plan:
    request = situation.request
    may_retry = request.options.attempts > 1 and not situation.one_of_several_nodes
    plan = prepare_host(situation, request.workers, may_retry=may_retry)
    if paths := quiet_paths(situation):
        reason = "the watchdog's probes stay out of the access log, as /health does"
        plan = plan.with_flag(QUIET_PATHS, request.text(QUIET_PATHS), paths, reason)
    budget = read_budget(situation)
    if budget is None or not (situation.is_capped_first and situation.may_be_capped):
        return plan
    if (situation.on_cpu and situation.cache_is_fixed) or request.keeps("utilization"):
        return plan
    return _cap(situation, budget, plan)


def prepare_host(situation: Situation, ranks: int, *, may_retry: bool) -> Plan:
    """What any start needs, also on one node of several, or in a program of the user's."""
    plan = Plan()
    if "://" in (port := situation.request.env.get("VLLM_PORT", "")):
        reason = "Kubernetes sets it for a Service named vllm, and vLLM refuses it"
        plan = Plan(dropped=frozenset(["VLLM_PORT"])).noting(
            Change("VLLM_PORT", port, None, reason)
        )
    if moved := situation.moved:
        plan = replace(plan.noting(moved), env={moved.setting: str(moved.new)})
    plan = _number_gpus(situation, _name_user(situation, plan))
    return prepare_shm(situation, plan, ranks, may_retry=may_retry)


def _name_user(situation: Situation, plan: Plan) -> Plan:
    uid, env = situation.machine.nameless_uid, situation.request.env
    if uid is None or any(env.get(name) for name in ("LOGNAME", "USER", "LNAME", "USERNAME")):
        return plan
    return plan.with_variable("USER", f"uid{uid}", "this user id has no name, and torch needs one")


def _number_gpus(situation: Situation, plan: Plan) -> Plan:
    """The same GPUs, by the names that this release can read."""
    env, gpus = situation.request.env, situation.machine.gpus
    listed = env.get("CUDA_VISIBLE_DEVICES", "")
    is_certain = len(gpus) == listed.count(",") + 1 and all(gpu.index is not None for gpu in gpus)
    if not (listed.startswith("GPU-") and is_certain and situation.engine.has(REFUSES_GPU_UUIDS)):
        return plan
    indices = ",".join(str(gpu.index) for gpu in gpus)
    plan = plan.with_variable(
        "CUDA_VISIBLE_DEVICES", indices, "this vLLM cannot read UUIDs", listed
    )
    if (order := env.get("CUDA_DEVICE_ORDER")) == "PCI_BUS_ID":
        return plan
    return plan.with_variable(
        "CUDA_DEVICE_ORDER", "PCI_BUS_ID", "the order of those indices", order
    )


def _cap(situation: Situation, budget: Budget, plan: Plan) -> Plan:
    pool = budget.tightest
    reason = f"{pool.name} has {show_bytes(pool.free_bytes)} of {show_bytes(pool.total_bytes)} free"
    if situation.request.maps_held_weights:
        reason = f"{pool.name} has {show_bytes(pool.total_bytes)}, with the preloaded weights"
    if budget.allowance_bytes:
        reason += f"; vLLM needs about {show_bytes(budget.allowance_bytes)} beyond this share"
    if budget.reserve_bytes and not situation.cache_is_fixed:
        reason += f"; {show_bytes(budget.reserve_bytes)} is kept for others"
    size = situation.request.options.memory_bytes
    if size and budget.start == budgeted_fraction(situation):
        reason = f"--up-memory is {show_bytes(size)}, and vLLM needs some of it beyond this share"
    if situation.ignores_fraction:
        return _cap_cpu_cache(situation, budget, plan, reason)
    if budget.start >= situation.asked_fraction:
        return plan
    return plan.with_flag(UTILIZATION, situation.asked_fraction, budget.start, reason)


def _cap_cpu_cache(situation: Situation, budget: Budget, plan: Plan, reason: str) -> Plan:
    """These CPU releases ignore the fraction, and size the cache by a variable in whole GiB."""
    total = budget.tightest.total_bytes
    room = budget.safe * total
    if defaults.cpu_cache_bytes(situation, budget.tightest) <= budget.ceiling * total:
        return plan
    # The weights are not known, so they get the other half.
    return plan.with_variable("VLLM_CPU_KVCACHE_SPACE", str(max(1, int(room / 2 / GIB))), reason)

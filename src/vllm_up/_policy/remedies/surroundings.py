"""Remedies for what surrounds the engine: host RAM, /dev/shm, links between GPUs, compilers."""

from dataclasses import replace

from vllm_up._policy.case import DEFAULT_SWAP_GIB, Case
from vllm_up._policy.plan import Plan
from vllm_up._policy.remedies.batches import shrink_failed_batch
from vllm_up._policy.remedies.cache import shrink_cache
from vllm_up._policy.shm import nccl_fits, prepare_shm, relieve_shm
from vllm_up._request import grammar

# A neighbour that never settles, or a release whose check is at fault, is not waited out.
_MAX_REPEATS = 3
# One nvcc job takes several GiB. Unset, ninja starts more jobs than there are cores.
_FEW_JOBS = 4
_DEFAULT_MEDIA_CACHE_GIB = 4


def try_again(case: Case) -> Plan | None:
    return case.plan if case.repeats < _MAX_REPEATS else None


def use_less_ram(case: Case) -> Plan | None:
    """All that costs next to nothing at once, and more of it the second time."""
    situation = case.situation
    # Weights that alone reach the floor are hardly helped by anything, so that gets one try.
    by_weights = case.shows("guard") and case.failure.phase == "load" and not case.shows("build")
    harder = case.repeats > 0 or case.last or by_weights
    lighter = case
    if not case.shows("swap"):
        jobs = 1 if harder else max(1, min(_FEW_JOBS, (situation.machine.cpus or 2) // 2))
        reason = "kernels that are built at start-up take several GiB for each job"
        if case.plan.env.get("MAX_JOBS") != str(jobs) and "MAX_JOBS" not in situation.request.env:
            lighter = lighter.having(case.plan.with_variable("MAX_JOBS", str(jobs), reason))
    if harder or not case.shows("build"):
        size_gib = 0 if harder else 1
        if situation.uses_v0 or case.shows("swap"):
            lighter = _smaller(lighter, grammar.SWAP_SPACE, DEFAULT_SWAP_GIB, size_gib)
        if not case.shows("swap"):
            lighter = _smaller(lighter, grammar.MEDIA_CACHE, _DEFAULT_MEDIA_CACHE_GIB, size_gib)
    cache_is_ram = situation.unified or situation.on_cpu
    if cache_is_ram and not case.shows("swap") and (harder or not case.shows("build")):
        lighter = lighter.having(shrink_cache(lighter))
    # No cache exists yet, so there it is the trial run that takes the memory.
    if cache_is_ram and harder and case.failure.phase == "profile" and not case.shows("build"):
        lighter = lighter.having(shrink_failed_batch(lighter))
    return lighter.plan


def use_less_shm(case: Case) -> Plan | None:
    situation = case.situation
    ranks = situation.request.workers
    if case.shows("nccl_vague") and nccl_fits(situation, case.plan, ranks):
        return _ask_nccl(case)
    return relieve_shm(situation, case.plan, ranks, case.figure("required_mib"))


def drop_custom_all_reduce(case: Case) -> Plan | None:
    # Each try of a hang costs a whole timeout, and most hangs are NCCL's own.
    if case.shows("hang") and (plan := drop_p2p(case)):
        return plan
    return _without_all_reduce(case)


def drop_p2p(case: Case) -> Plan | None:
    situation = case.situation
    if situation.request.workers < 2 or situation.on_cpu:
        return None
    # vLLM's own all-reduce would still use P2P.
    without = case.having(_without_all_reduce(case))
    reason = "the GPUs then talk through /dev/shm, which is much slower than NVLink"
    if (plan := _set(without, "NCCL_P2P_DISABLE", "1", reason)) is None:
        return None
    apart = replace(situation, machine=replace(situation.machine, peer_access=False))
    return prepare_shm(apart, plan, situation.request.workers)


def skip_compile_cache(case: Case) -> Plan | None:
    if not case.shows("damaged_cache"):
        return None
    reason = "the compile cache looks damaged, so the model is compiled afresh"
    return _set(case, "VLLM_DISABLE_COMPILE_CACHE", "1", reason)


def _without_all_reduce(case: Case) -> Plan | None:
    situation = case.situation
    if situation.request.workers < 2 or situation.on_cpu or case.switch(grammar.NO_ALL_REDUCE):
        return None
    reason = "vLLM's own all-reduce needs P2P; NCCL's is a little slower"
    plan = case.plan.with_flag(grammar.NO_ALL_REDUCE, False, True, reason)
    return (case.shows("nccl_vague") and _ask_nccl(case.having(plan))) or plan


def _ask_nccl(case: Case) -> Plan | None:
    return _set(case, "NCCL_DEBUG", "WARN", "NCCL did not say why it failed")


def _set(case: Case, name: str, value: str, reason: str) -> Plan | None:
    if name in case.situation.request.env or name in case.plan.env:
        return None
    return case.plan.with_variable(name, value, reason)


def _smaller(case: Case, flag: str, default_gib: int, size_gib: int) -> Case:
    old_gib = default_gib if (given := case.number(flag)) is None else given
    if old_gib <= size_gib or not case.can_pass(flag):
        return case
    return case.having(case.plan.with_flag(flag, old_gib, size_gib, "it is held in host RAM"))

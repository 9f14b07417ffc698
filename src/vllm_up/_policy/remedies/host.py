"""Remedies for what surrounds the engine: RAM, threads, /dev/shm, links between GPUs."""

from dataclasses import replace

from vllm_up._memory import defaults
from vllm_up._memory.shm_need import nccl_fits
from vllm_up._policy.failed import FailedAttempt
from vllm_up._policy.remedies.batches import shrink_failed_batch
from vllm_up._policy.remedies.cache import shrink_cache
from vllm_up._policy.shm import prepare_shm, relieve_shm
from vllm_up._request import grammar
from vllm_up._situation import Change, Detail, Plan

# A neighbour that never settles, or a release whose check is at fault, is not waited out.
_MAX_REPEATS = 3
# One nvcc job takes several GiB. Unset, ninja starts more jobs than there are cores.
_FEW_JOBS = 4
# vLLM itself gives OpenMP one thread on several GPUs.
_FEW_THREADS = {"OMP_NUM_THREADS": 1, "RAYON_NUM_THREADS": 4}
_SPAWN = ("VLLM_WORKER_MULTIPROC_METHOD", "spawn", "a forked process cannot use the GPU here")
_FOR_SURROUNDINGS = {
    Detail.UVA: (
        "VLLM_WSL2_ENABLE_PIN_MEMORY",
        "1",
        "vLLM needs pinned memory, which is off in WSL2",
    ),
    Detail.FORK: _SPAWN,
    Detail.CCL: ("CCL_ZE_IPC_EXCHANGE", "sockets", "oneCCL cannot open the GPU's device file"),
    Detail.TIMEOUT: (
        "VLLM_ENGINE_READY_TIMEOUT_S",
        "3600",
        "vLLM did not wait for its engine to load",
    ),
}


def try_again(failed: FailedAttempt) -> Plan | None:
    """The same command once memory is steady, up to three times."""
    return failed.plan if failed.repeats < _MAX_REPEATS else None


def see_if_it_recurs(failed: FailedAttempt) -> Plan | None:
    """The same command, if a process has only vanished. A second time that counts as a crash."""
    return failed.plan if failed.shows(Detail.VANISHED) else None


def take_another_port(failed: FailedAttempt) -> Plan | None:
    """The same command, if a port between vLLM's own processes was lost in a race."""
    return try_again(failed) if failed.shows(Detail.INTERNAL_PORT) else None


def wait_for_the_driver(failed: FailedAttempt) -> Plan | None:
    """While the system is not yet initialized, the same command in 15, 30 and 60 s."""
    return try_again(failed) if failed.shows(Detail.NOT_READY) else None


def adapt_to_the_host(failed: FailedAttempt) -> Plan | None:
    """WSL2's pinned memory, spawn, sockets for oneCCL, or a longer start limit."""
    rows = (row for detail, row in _FOR_SURROUNDINGS.items() if failed.shows(detail))
    return next((failed.with_default(*row) for row in rows), None)


def use_fewer_threads(failed: FailedAttempt) -> Plan | None:
    """One thread for OpenMP and four for the tokenizer, if no more could be made. Not on a CPU."""
    if not failed.shows(Detail.THREADS) or failed.situation.on_cpu:
        return None
    reason = "a limit on threads was reached, and by default there is one for each core"
    for name, most in _FEW_THREADS.items():
        failed = _at_most(failed, name, most, reason)
    return failed.plan


def spawn_on_wsl(failed: FailedAttempt) -> Plan | None:
    """Spawn in place of fork, if NVML failed under WSL2."""
    is_of_nvml = "nvml" in " ".join(failed.failure.evidence).lower()
    return failed.with_default(*_SPAWN) if failed.situation.machine.wsl and is_of_nvml else None


def spawn_as_usual(failed: FailedAttempt) -> Plan | None:
    """The same command, without forking or shared kernels."""
    change = Change("--up-fast", "on", "off", "vLLM starts its processes in the ordinary way")
    return replace(failed.plan.noting(change), may_fork=False) if failed.plan.may_fork else None


def drop_kept_code(failed: FailedAttempt) -> Plan | None:
    """The same command, without that code."""
    change = Change("--up-cache-dir", "on", "off", "what was kept is set aside, and compiled anew")
    return replace(failed.plan.noting(change), may_use_caches=False)


def use_less_ram(failed: FailedAttempt) -> Plan | None:
    """A low `MAX_JOBS`, smaller swap and media caches, and a smaller KV cache if it is in RAM."""
    situation = failed.situation
    # All that costs next to nothing comes at once, and more of it the second time.
    harder = failed.repeats > 0 or failed.last
    lighter = failed
    if not failed.shows(Detail.SWAP):
        jobs = 1 if harder else max(1, min(_FEW_JOBS, (situation.machine.cpus or 2) // 2))
        reason = "kernels that are built at start-up take several GiB for each job"
        lighter = _at_most(lighter, "MAX_JOBS", jobs, reason)
    if harder or not failed.shows(Detail.BUILD):
        size_gib = 0 if harder else 1
        if situation.uses_v0 or failed.shows(Detail.SWAP):
            lighter = _smaller(lighter, grammar.SWAP_SPACE, defaults.SWAP_GIB, size_gib)
        if not failed.shows(Detail.SWAP):
            lighter = _smaller(lighter, grammar.MEDIA_CACHE, defaults.MEDIA_CACHE_GIB, size_gib)
    # An attempt that only never ended is no proof for which to cut the cache.
    cache_is_ram = (situation.unified or situation.on_cpu) and not failed.shows(Detail.UNFINISHED)
    if (
        cache_is_ram
        and not failed.shows(Detail.SWAP)
        and (harder or not failed.shows(Detail.BUILD))
    ):
        lighter = lighter.with_plan(shrink_cache(lighter))
    # No cache exists yet, so there it is the trial run that takes the memory.
    if (
        cache_is_ram
        and harder
        and failed.failure.phase == "profile"
        and not failed.shows(Detail.BUILD)
    ):
        lighter = lighter.with_plan(shrink_failed_batch(lighter))
    return lighter.plan


def use_less_shm(failed: FailedAttempt) -> Plan | None:
    """The [next step](how-it-works.md#devshm-and-nccl)."""
    situation = failed.situation
    ranks = situation.request.workers
    if failed.shows(Detail.NCCL_VAGUE) and nccl_fits(situation, failed.plan, ranks):
        return _ask_nccl(failed)
    return relieve_shm(situation, failed.plan, ranks, failed.figure("required_mib"))


def drop_custom_all_reduce(failed: FailedAttempt) -> Plan | None:
    """`--disable-custom-all-reduce`, together with the next after a hang."""
    # Each try of a hang costs a whole timeout, and most hangs are NCCL's own.
    if failed.shows(Detail.HANG) and (plan := drop_p2p(failed)):
        return plan
    return _without_all_reduce(failed)


def drop_p2p(failed: FailedAttempt) -> Plan | None:
    """`NCCL_P2P_DISABLE=1`."""
    situation = failed.situation
    if situation.request.workers < 2 or situation.on_cpu:
        return None
    # vLLM's own all-reduce would still use P2P.
    without = failed.with_plan(_without_all_reduce(failed))
    reason = "the GPUs then talk through /dev/shm, which is much slower than NVLink"
    if (plan := without.with_default("NCCL_P2P_DISABLE", "1", reason)) is None:
        return None
    apart = replace(situation, machine=replace(situation.machine, peer_access=False))
    return prepare_shm(apart, plan, situation.request.workers)


def skip_compile_cache(failed: FailedAttempt) -> Plan | None:
    """`VLLM_DISABLE_COMPILE_CACHE=1` if that cache looks damaged, or graphs came from it."""
    if not failed.shows(Detail.DAMAGED_CACHE, Detail.CACHED_GRAPHS):
        return None
    reason = "the compile cache may be damaged or stale, so the model is compiled afresh"
    return failed.with_default("VLLM_DISABLE_COMPILE_CACHE", "1", reason)


def compile_kernels_afresh(failed: FailedAttempt) -> Plan | None:
    """`TRITON_ALWAYS_COMPILE=1` if a file in Triton's cache is damaged, which also replaces it."""
    if not (failed.shows(Detail.DAMAGED_CACHE) and failed.shows(Detail.TRITON_CACHE)):
        return None
    reason = "a file in Triton's cache is damaged, so its kernels are compiled and stored afresh"
    return failed.with_default("TRITON_ALWAYS_COMPILE", "1", reason)


def _without_all_reduce(failed: FailedAttempt) -> Plan | None:
    situation = failed.situation
    if (
        situation.request.workers < 2
        or situation.on_cpu
        or failed.line.switch(grammar.NO_ALL_REDUCE)
    ):
        return None
    reason = "vLLM's own all-reduce needs P2P; NCCL's is a little slower"
    plan = failed.plan.with_flag(grammar.NO_ALL_REDUCE, False, True, reason)
    return (failed.shows(Detail.NCCL_VAGUE) and _ask_nccl(failed.with_plan(plan))) or plan


def _ask_nccl(failed: FailedAttempt) -> Plan | None:
    return failed.with_default("NCCL_DEBUG", "WARN", "NCCL did not say why it failed")


def _at_most(failed: FailedAttempt, name: str, most: int, reason: str) -> FailedAttempt:
    """Images set such a variable for the machine that built them, so a given one is a ceiling."""
    given = failed.plan.environment(failed.situation.request.env).get(name)
    if given and given.strip().isdecimal() and 0 < float(given) <= most:
        return failed
    return failed.with_plan(failed.plan.with_variable(name, str(most), reason, given))


def _smaller(failed: FailedAttempt, flag: str, default_gib: int, size_gib: int) -> FailedAttempt:
    old_gib = default_gib if (given := failed.line.number(flag)) is None else given
    if old_gib <= size_gib or not failed.can_pass(flag):
        return failed
    return failed.with_plan(
        failed.plan.with_flag(flag, old_gib, size_gib, "it is held in host RAM")
    )

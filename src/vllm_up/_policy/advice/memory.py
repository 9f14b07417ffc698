"""Advice for a lack of memory, and for a context that is too long."""

import re
from collections.abc import Sequence
from dataclasses import replace

from vllm_up._engine import features
from vllm_up._engine.release import Regime
from vllm_up._machine.host import DROP_CACHES
from vllm_up._machine.readings import Gpu, Server
from vllm_up._memory.budget import round_up
from vllm_up._memory.floor import reserve_bytes, unowned_bytes
from vllm_up._memory.placement import emptier_gpus
from vllm_up._policy.advice.ways import either, gpu_tool, permission
from vllm_up._policy.failed import JITTER_BYTES, FailedAttempt, just_under
from vllm_up._request import grammar
from vllm_up._situation import Cause, Detail
from vllm_up._units import GIB, show_bytes

# A fraction that most GPUs can give.
_HIGH_FRACTION = 0.95
# Less than this holds hardly any model.
_LOW_FRACTION = 0.1
# Of less than this beside the weights, the CUDA context leaves too little for any batch.
_LEAST_ROOM_BYTES = 1.5 * GIB
# Whoever holds this much of a GPU has it alone.
_FULL_SHARE = 0.93
_LACKS_PAGES = (Cause.OOM_WEIGHTS, Cause.OOM_PROFILE, Cause.OOM_KV_ALLOC, Cause.OOM_UNKNOWN)
_OWN_USE = r"this process has (\d+\.\d+) GiB|(\d+\.\d+) GiB is allocated by PyTorch"
_MAX_HOLDERS, _MAX_SERVERS = 5, 3


def free_the_memory(failed: FailedAttempt) -> str:
    free, total = failed.figure_bytes("free_gib"), failed.figure_bytes("total_gib")
    seen = f"only {show_bytes(free)} of {show_bytes(total)} is free; " if free and total else ""
    if failed.figure("cache_gib") and (
        failed.situation.cache_is_fixed or not failed.figure("needed_gib")
    ):
        return f"{seen}lower VLLM_CPU_KVCACHE_SPACE or --kv-cache-memory-bytes, or unset it"
    ways = [*_idle_gpus(failed), *shrink_servers(*failed.situation.gpus)]
    ways.append(f"stop what holds the memory ({_who_holds(failed)})")
    if not (fractions := failed.fitting_fractions):
        ways.append(f"lower {grammar.UTILIZATION}")
    elif fractions[0] >= _LOW_FRACTION:
        ways.append(f"pass {grammar.UTILIZATION}={fractions[0]}")
    # Where the GPUs were measured, an idle one has been named.
    if not (failed.budget or _is_unified(failed) or failed.situation.on_cpu) and (
        len(failed.situation.machine.gpus) != 1
    ):
        ways.append("give vLLM another GPU, if there is a free one")
    if _is_unified(failed):
        ways.append(f"get back what a Jetson or DGX Spark keeps after each start, by {DROP_CACHES}")
    return seen + either(ways)


def make_room_for_context(failed: FailedAttempt) -> str:
    situation, longest = failed.situation, failed.longest_context
    shorter = "pass a shorter --max-model-len"
    if longest and failed.calls_for_auto:
        shorter = f"pass --max-model-len=auto, which will be under vLLM's estimate of {longest:.0f}"
    elif longest:
        length = just_under(longest) or int(longest)
        shorter = f"pass --max-model-len={length}, a little under the {longest:.0f} that fit"
    threshold = failed.threshold
    if threshold and longest and longest <= threshold.tokens:
        shorter += f", though {threshold}"
    if situation.request.keeps("context"):
        shorter += " (--up-keep context forbids the launcher to)"
    elif longest and situation.min_context <= longest < failed.least_with_same_answers:
        shorter += f" (--up-min-context={situation.min_context} lets the launcher do so)"
    else:
        shorter += _below_minimum(failed, longest)
    ways = [*_idle_gpus(failed), shorter]
    if failed.may_use_auto and not longest:
        ways.append("pass --max-model-len=auto")
    if situation.cache_is_fixed:
        need = failed.figure_bytes("needed_gib")
        ways.append(f"raise {_fixed_cache(failed)}" + (f" to {show_bytes(need)}" if need else ""))
    else:
        ways += _more_memory(failed)
    if not situation.on_cpu and not failed.figure("kv_cache_bits"):
        allow = permission(failed, "fp8-kv")
        ways.append(f"halve the cache's need by --kv-cache-dtype=fp8{allow}, at lower precision")
    return either(ways)


def make_room_for_cache(failed: FailedAttempt) -> str:
    if failed.situation.cache_is_fixed:
        return f"the cache was given too small a size: raise {_fixed_cache(failed)}, or unset it"
    have, weights = failed.cache_bytes, failed.figure_bytes("weights_gib")
    facts = [f"the weights take {show_bytes(weights)}"] if weights else []
    facts += [f"{show_bytes(-have)} is missing before any KV cache"] if have and have < 0 else []
    ways = [*_more_memory(failed), "use a smaller or quantized model", *_smaller_batches(failed)]
    return _after(facts, ways)


def make_room_for_model(failed: FailedAttempt) -> str:
    situation, budget = failed.situation, failed.budget
    facts = []
    if checkpoint := failed.figure_bytes("checkpoint_gib"):
        facts.append(f"the checkpoint has {show_bytes(checkpoint)}")
    elif weights := failed.figure_bytes("weights_gib"):
        facts.append(f"the weights take {show_bytes(weights)}")
    room = (
        budget.tightest.spare_bytes - reserve_bytes(situation)[1] if budget else failed.total_bytes
    )
    smaller = "use a smaller or quantized model"
    if room and room > GIB:
        # Activations, graphs and a small cache take about a fifth.
        ranks = situation.request.ranks_per_replica
        smaller += f": about {show_bytes(0.8 * room * ranks)} of weights would fit"
    ways = [*_free_memory(failed), smaller, *_more_gpus(failed)]
    if not _is_unified(failed) and not situation.on_cpu:
        allow = permission(failed, "cpu-offload")
        ways.append(f"keep some weights in RAM by --cpu-offload-gb{allow}, slowly")
    return _after(facts, ways)


def make_room_for_batches(failed: FailedAttempt) -> str:
    weights, total = failed.figure_bytes("weights_gib"), failed.total_bytes
    if weights and total and total - weights < _LEAST_ROOM_BYTES and not failed.has_cache:
        return make_room_for_model(failed)
    media = "allow fewer images or videos in a request: --limit-mm-per-prompt\n"
    ways = [*_idle_gpus(failed), *_smaller_batches(failed), *_free_memory(failed)]
    ways += [*_more_gpus(failed), "use a smaller or quantized model"]
    # The trial run is repeated once the cache is there.
    if failed.has_cache and failed.situation.regime is not Regime.MEASURES:
        ways.insert(0, _smaller_cache(failed))
    return media + either(ways) if failed.shows(Detail.MEDIA) else either(ways)


def make_room_beside_cache(failed: FailedAttempt) -> str:
    lower = f"{_smaller_cache(failed)}, with a shorter --max-model-len if the context then fails"
    eager = "pass --enforce-eager, which makes decoding slower"
    return either([lower, eager, *_free_memory(failed)])


def make_cache_smaller(failed: FailedAttempt) -> str:
    ways = [f"{_smaller_cache(failed)}; a shorter context alone frees nothing"]
    if not failed.situation.cache_is_fixed and failed.can_pass(grammar.KV_CACHE_BYTES):
        ways.append("pass a small --kv-cache-memory-bytes")
    return either([*ways, *_free_memory(failed)])


def make_room_somewhere(failed: FailedAttempt) -> str:
    if failed.shows(Detail.CONTEXT):
        return _after(["there was no room even to open the GPU"], _free_memory(failed, surely=True))
    sizes = [failed.figure_bytes(name) for name in ("tried_gib", "free_gib")]
    facts = [
        f"{show_bytes(size)} {verb}"
        for size, verb in zip(sizes, ("was wanted", "was free"), strict=True)
        if size is not None
    ]
    if failed.failure.phase == "listening":
        ways = [
            f"leave more room outside the cache: {_smaller_cache(failed)}; the launcher's next "
            "start makes room if cache is spare",
            "lower --max-num-batched-tokens or --max-num-seqs",
            "see that no other process takes GPU memory",
        ]
        return _after(facts, [either(ways)])
    return _after(facts, [make_room_beside_cache(failed)])


def fit_the_slots(failed: FailedAttempt) -> str:
    slots = failed.figure("mamba_slots")
    fewer = f"pass --max-num-seqs={slots:.0f}" if slots else "lower --max-num-seqs"
    return either([fewer, *_more_memory(failed)])


def make_room_in_ram(failed: FailedAttempt) -> str:
    situation, cgroup = failed.situation, failed.situation.machine.cgroup
    if failed.shows(Detail.GUARD):
        floor = "lower --up-memory-floor, at the risk of a hung host"
        return either([*_free_memory(failed), "use a smaller or quantized model", floor])
    limit = f" of {show_bytes(cgroup.limit_bytes)}" if cgroup else ", if it has one"
    ways = [f"raise the container's memory limit{limit}: `--memory`, or `resources.limits.memory`"]
    if failed.shows(Detail.SLURM) or "SLURM_JOB_ID" in situation.request.env:
        ways = ["ask Slurm for more RAM: `--mem`, or `--mem-per-gpu`"]
    if "MAX_JOBS" not in failed.plan.env and failed.failure.phase != "listening":
        ways.insert(
            0 if failed.shows(Detail.BUILD) else 1,
            "set MAX_JOBS=4 or less, so that fewer kernels are built at once",
        )
    is_known = situation.gpus or failed.shows(Detail.XPU, Detail.ROCM, Detail.NPU, Detail.SLURM)
    if _is_unified(failed) or situation.on_cpu or not is_known:
        ways.append(
            f"{_smaller_cache(failed)}, where the cache is in RAM too (Jetson, DGX Spark, CPU)"
        )
    return either([*ways, "see in `dmesg` whether the kernel killed it"])


def keep_to_the_limit(failed: FailedAttempt) -> str:
    limit = failed.figure("model_limit")
    fix = f"pass --max-model-len={limit:.0f}, or none" if limit else "leave --max-model-len out"
    if failed.situation.request.options.min_context:
        fix += _below_minimum(failed, limit)
    return f"{fix}\nVLLM_ALLOW_LONG_MAX_MODEL_LEN would only make the model answer wrongly"


def start_again(failed: FailedAttempt) -> str:
    before, after = failed.figure("initial_free_gib"), failed.figure("current_free_gib")
    fix = "start again unchanged, once nothing else on the GPU is starting or stopping"
    if before is None or after is None:
        return fix
    if before == after:
        return f"{fix}\nor upgrade vLLM: the two figures are equal, so its check is at fault"
    return f"free memory went from {before} to {after} GiB; {fix}"


def _below_minimum(failed: FailedAttempt, length: float | None) -> str:
    if not length or length >= failed.least_context:
        return ""
    return f" (the launcher goes no lower than {failed.least_context}; see --up-min-context)"


def _after(facts: list[str], ways: list[str]) -> str:
    way = either(ways) or "add memory"
    return f"{', '.join(facts)}; {way}" if facts else way


def _smaller_cache(failed: FailedAttempt) -> str:
    if failed.situation.cache_is_fixed:
        return f"lower {_fixed_cache(failed)}"
    total = failed.total_bytes
    step = max(0.02, 2 * GIB / total) if total else 0.05
    fraction = round(max(failed.fraction - step, failed.fraction / 2), 2)
    if not _knows_fraction(failed) or fraction < _LOW_FRACTION:
        return f"lower {grammar.UTILIZATION} a little"
    return f"pass {grammar.UTILIZATION}={fraction}"


def _fixed_cache(failed: FailedAttempt) -> str:
    sizes = (grammar.KV_CACHE_BYTES, "--num-gpu-blocks-override")
    return next(filter(failed.line.has, sizes), "VLLM_CPU_KVCACHE_SPACE")


def _knows_fraction(failed: FailedAttempt) -> bool:
    is_default = failed.knows_line and failed.situation.engine.is_dated
    return bool(
        failed.budget or failed.figure("utilization") or failed.line.utilization or is_default
    )


def _smaller_batches(failed: FailedAttempt) -> list[str]:
    if grammar.MAX_NUM_SEQS in failed.plan.flags or failed.situation.on_cpu:
        return []
    seqs = int(failed.line.count(grammar.MAX_NUM_SEQS) or failed.figure("max_num_seqs") or 0)
    tokens = int(failed.line.count(grammar.BATCHED_TOKENS) or failed.figure("batched_tokens") or 0)
    fewer = f"pass --max-num-seqs={seqs // 4}" if seqs >= 4 else "lower --max-num-seqs"
    if 0 < seqs < 4:
        return [f"pass --max-num-batched-tokens={tokens // 2}"] if tokens >= 2048 else []
    if failed.shows(Detail.SAMPLER):
        has_both = all(map(failed.situation.engine.has, (features.V0, features.V1_BY_DEFAULT)))
        return [fewer, "use the older engine, by VLLM_USE_V1=0"] if has_both else [fewer]
    if failed.situation.uses_v0 and not tokens:
        return [f"{fewer}, and pass a shorter --max-model-len"]
    if tokens >= 2048:
        return [f"{fewer}, and pass --max-num-batched-tokens={tokens // 2}"]
    return [f"{fewer}, and lower --max-num-batched-tokens"]


def _more_memory(failed: FailedAttempt) -> list[str]:
    return [*_raise_fraction(failed), *_free_memory(failed), *_more_gpus(failed)]


def _raise_fraction(failed: FailedAttempt) -> list[str]:
    budget = failed.budget
    if failed.situation.cache_is_fixed:
        return [f"raise {_fixed_cache(failed)}"]
    if budget is None:
        if failed.fraction >= _HIGH_FRACTION and _knows_fraction(failed):
            return []
        if failed.failure.cause != Cause.KV_TOO_SMALL or not (lacking := failed.shortfall_bytes()):
            return [f"raise {grammar.UTILIZATION}, if memory is free"]
        how = f"raise {grammar.UTILIZATION} by the {show_bytes(lacking)} that the cache lacks"
        if (total := failed.total_bytes) and _knows_fraction(failed):
            fraction = round_up(failed.fraction + (lacking + JITTER_BYTES) / total)
            return [f"{how}, to {fraction}, if that much is free"] if fraction < 1 else []
        return [f"{how}, if that much is free"]
    if budget.plain_fits and failed.situation.request.utilization == budget.ceiling < 0.9:
        return [f"raise your {grammar.UTILIZATION} of {budget.ceiling}"]
    return []


def _free_memory(failed: FailedAttempt, *, surely: bool = False) -> list[str]:
    situation, budget, ram = failed.situation, failed.budget, failed.situation.machine.ram
    if budget is None:
        return _free_unseen_memory(failed)
    ways, pool = _idle_gpus(failed), budget.tightest
    if surely or pool.spare_bytes < 0.9 * pool.total_bytes:
        held = show_bytes(pool.total_bytes - pool.spare_bytes)
        ways += shrink_servers(*situation.gpus)
        ways.append(f"free some of the {held} in use on {pool.name}: {_who_holds(failed)}")
    if unowned := unowned_bytes(situation):
        ways.append(f"free the {show_bytes(unowned)} that no process holds, by {DROP_CACHES}")
    elif situation.reads_mem_free and ram and ram.available_bytes - ram.free_bytes > GIB:
        cache = show_bytes(ram.available_bytes - ram.free_bytes)
        ways.append(
            f"drop the {cache} of page cache that this vLLM counts as used, by {DROP_CACHES}"
        )
    elif situation.unified and failed.shows(Detail.JETSON):
        ways.insert(0, f"free the page cache by {DROP_CACHES}")
    if given := situation.request.options.memory_bytes:
        ways.insert(0, f"raise --up-memory from {show_bytes(given)}")
    # The launcher's own reserve gives way by itself.
    if given := situation.request.options.reserve_bytes:
        ways.append(f"lower --up-reserve from {show_bytes(given)}")
    return ways


def _idle_gpus(failed: FailedAttempt) -> list[str]:
    other = emptier_gpus(failed.situation)
    return [other.advice] if other else []


def _free_unseen_memory(failed: FailedAttempt) -> list[str]:
    ways = []
    if failed.failure.cause in _LACKS_PAGES and _is_unified(failed):
        ways.append(f"on a Jetson or DGX Spark, free the page cache by {DROP_CACHES}")
    if not _had_gpu_alone(failed):
        ways.append(f"stop what else holds the memory ({_who_holds(failed)})")
    return ways


def _had_gpu_alone(failed: FailedAttempt) -> bool:
    """Whether, by torch's error, vLLM itself held nearly all."""
    own, total = re.search(_OWN_USE, failed.failure.exception or ""), failed.figure("total_gib")
    return bool(own and total and float(own[1] or own[2]) > _FULL_SHARE * total)


def _more_gpus(failed: FailedAttempt) -> list[str]:
    if failed.situation.on_cpu or _is_unified(failed):
        return []
    return [f"use more GPUs with --tensor-parallel-size{permission(failed, 'more-gpus')}"]


def _is_unified(failed: FailedAttempt) -> bool:
    return failed.situation.unified or failed.shows(Detail.UNIFIED, Detail.TEGRA)


def _who_holds(failed: FailedAttempt) -> str:
    """Those that `shrink_servers` names are not named again."""
    gpus = failed.situation.gpus
    others = describe_holders(*(replace(gpu, servers=()) for gpu in gpus))
    ours = {0: "", 1: "that server"}.get(len(_servers(gpus)), "those servers")
    if known := ", ".join(filter(None, (ours, others))):
        return known
    in_ram = failed.situation.on_cpu or _is_unified(failed)
    return f"see `{'top -o %MEM' if in_ram else gpu_tool(failed)}` on the host"


def describe_holders(*gpus: Gpu) -> str:
    """Who holds these GPUs' memory: our servers, and then other processes. Or nothing."""
    others = [holder for gpu in gpus for holder in gpu.holders or () if not holder.launcher]
    others.sort(key=lambda holder: -(holder.used_bytes or 0))
    named = [*map(str, _servers(gpus)), *map(str, others)]
    more = len(named) - _MAX_HOLDERS
    return ", ".join(named[:_MAX_HOLDERS]) + (f" and {more} more" if more > 0 else "")


def shrink_servers(*gpus: Gpu) -> list[str]:
    """A way for each of our servers on these GPUs, which names it and the option to give it."""
    return [
        f"restart {server} with less than its `{server.limit}`"
        if server.limit
        else f"restart {server} with `--up-requests N` or `--up-memory SIZE`, to take less"
        for server in _servers(gpus)[:_MAX_SERVERS]
    ]


def _servers(gpus: Sequence[Gpu]) -> list[Server]:
    """Each once, with what it holds of one GPU. The largest come first, or those with no limit."""
    found = {replace(it, used_bytes=None): it for gpu in gpus for it in gpu.servers}
    return sorted(found.values(), key=lambda it: (-(it.used_bytes or 0), bool(it.limit)))

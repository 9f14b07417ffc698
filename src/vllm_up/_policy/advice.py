"""What the user can do about a failure that the launcher has not cured. Each line is one way."""

from vllm_up._policy.budget import round_down, round_up
from vllm_up._policy.case import Case
from vllm_up._policy.floor import unowned_bytes
from vllm_up._policy.remedies.cache import JITTER_BYTES, shortfall_bytes
from vllm_up._policy.remedies.context import least_context
from vllm_up._policy.shm import advised_gib
from vllm_up._request import grammar
from vllm_up._units import GIB, MIB, show_bytes

DROP_CACHES = "`sudo sysctl -w vm.drop_caches=3` on the host"
# A fraction that most GPUs can give.
_HIGH_FRACTION = 0.95
_MARGIN_BYTES = GIB // 2


def free_the_memory(case: Case) -> str:
    free, total = case.figure_bytes("free_gib"), case.figure_bytes("total_gib")
    seen = f"only {show_bytes(free)} of {show_bytes(total)} is free; " if free and total else ""
    if case.figure("cache_gib") and (
        case.situation.cache_is_fixed or not case.figure("needed_gib")
    ):
        return f"{seen}lower VLLM_CPU_KVCACHE_SPACE or --kv-cache-memory-bytes, or unset it"
    lower = f"lower {grammar.UTILIZATION}"
    if free and total and (fraction := round_down((free - _MARGIN_BYTES) / total)) > 0.01:
        lower = f"pass {grammar.UTILIZATION}={fraction}"
    ways = [f"{seen}stop what holds the memory ({_who_holds(case)})", lower]
    if _may_be_unified(case):
        ways.append(f"get back what a Jetson or DGX Spark keeps after each start, by {DROP_CACHES}")
    return _either(ways)


def make_room_for_context(case: Case) -> str:
    situation, longest = case.situation, case.longest_context
    shorter = (
        f"pass --max-model-len={int(longest)}" if longest else "pass a shorter --max-model-len"
    )
    if situation.request.keeps("context"):
        shorter += " (--up-keep forbids us to)"
    elif longest and longest < least_context(case):
        shorter += f" (we go no lower than {least_context(case)}; see --up-min-context)"
    ways = [shorter]
    if situation.engine.has_auto_length and not longest:
        ways.append("pass --max-model-len=auto")
    if situation.cache_is_fixed:
        need = case.figure_bytes("needed_gib")
        ways.append(f"give the cache {show_bytes(need) if need else 'more memory'}")
    else:
        ways += _more_memory(case)
    if not situation.on_cpu and not case.figure("kv_cache_bits"):
        ways.append(
            "halve the cache's need by --kv-cache-dtype=fp8 (--up-allow fp8-kv), at lower precision"
        )
    return _either(ways)


def make_room_for_cache(case: Case) -> str:
    have, weights = case.cache_bytes, case.figure_bytes("weights_gib")
    facts = [f"the weights take {show_bytes(weights)}"] if weights else []
    facts += [f"the cache is {show_bytes(-have)} short of empty"] if have and have < 0 else []
    ways = [*_more_memory(case), *_smaller_batches(case), "use a smaller or quantized model"]
    return _after(facts, ways)


def make_room_for_model(case: Case) -> str:
    situation, budget = case.situation, case.budget
    facts = []
    if checkpoint := case.figure_bytes("checkpoint_gib"):
        facts.append(f"the checkpoint has {show_bytes(checkpoint)}")
    room = budget.tightest.spare_bytes - budget.reserve_bytes if budget else case.total_bytes
    smaller = "use a smaller or quantized model"
    if room and room > GIB:
        # Activations, graphs and a small cache take about a fifth.
        ranks = situation.request.ranks_per_replica
        smaller += f": about {show_bytes(0.8 * room * ranks)} of weights would fit"
    ways = [*_free_memory(case), *_more_gpus(case), smaller]
    if not situation.unified and not situation.on_cpu:
        ways.append("keep some weights in RAM by --cpu-offload-gb (--up-allow cpu-offload), slowly")
    return _after(facts, ways)


def make_room_for_batches(case: Case) -> str:
    return _either([*_smaller_batches(case), *_free_memory(case), *_more_gpus(case)])


def make_room_beside_cache(case: Case) -> str:
    eager = [] if case.eager else ["pass --enforce-eager, which makes decoding slower"]
    lower = f"{_lower_fraction(case)}, with a shorter --max-model-len if the context then fails"
    return _either([lower, *eager, *_free_memory(case)])


def make_cache_smaller(case: Case) -> str:
    ways = [] if case.situation.cache_is_fixed else [_lower_fraction(case)]
    if case.situation.cache_is_fixed or case.can_pass(grammar.KV_CACHE_BYTES):
        ways.append("pass a small --kv-cache-memory-bytes; a shorter context alone frees nothing")
    return _either([*ways, *_free_memory(case)])


def make_room_somewhere(case: Case) -> str:
    if case.shows("context"):
        return _after(["there was no room even to open the GPU"], _free_memory(case, surely=True))
    sizes = [case.figure_bytes(name) for name in ("tried_gib", "free_gib")]
    facts = [
        f"{show_bytes(size)} {verb}"
        for size, verb in zip(sizes, ("was wanted", "was free"), strict=True)
        if size is not None
    ]
    return _after(facts, [make_room_beside_cache(case)])


def fit_the_slots(case: Case) -> str:
    slots = case.figure("mamba_slots")
    fewer = f"pass --max-num-seqs={slots:.0f}" if slots else "lower --max-num-seqs"
    return _either([fewer, *_more_memory(case)])


def make_room_in_ram(case: Case) -> str:
    situation, cgroup = case.situation, case.situation.machine.cgroup
    if case.shows("guard"):
        floor = "lower --up-memory-floor, at the risk of a hung host"
        return _either([*_free_memory(case), "use a smaller or quantized model", floor])
    limit = f" of {show_bytes(cgroup.limit_bytes)}" if cgroup else ", if it has one"
    ways = [f"raise the container's memory limit{limit}: `--memory`, or `resources.limits.memory`"]
    if "MAX_JOBS" not in case.plan.env:
        ways.insert(
            0 if case.shows("build") else 1,
            "set MAX_JOBS=4 or less, so that fewer kernels are built at once",
        )
    if _may_be_unified(case) or situation.on_cpu:
        ways.append(
            f"{_lower_fraction(case)}, where the cache is in RAM too (Jetson, DGX Spark, CPU)"
        )
    return _either([*ways, "see in `dmesg` whether the kernel killed it"])


def enlarge_shm(case: Case) -> str:
    situation, shm = case.situation, case.situation.machine.shm
    required = (case.figure("required_mib") or 0) * MIB
    size = advised_gib(situation, situation.request.workers, required)
    free_mib = case.figure("free_mib")
    free = shm.free_bytes if shm else None if free_mib is None else free_mib * MIB
    now = "" if free is None else f"/dev/shm has {show_bytes(free)} free; "
    return (
        f"{now}add --shm-size={size}g to `docker run`\n"
        f"compose: `shm_size: {size}g`\n"
        f"Kubernetes: mount `emptyDir: {{medium: Memory, sizeLimit: {size}Gi}}` at /dev/shm"
    )


def do_without_p2p(case: Case) -> str:
    env = {**case.situation.request.env, **case.plan.env}
    ways = [] if case.switch(grammar.NO_ALL_REDUCE) else [f"pass {grammar.NO_ALL_REDUCE}"]
    if env.get("NCCL_P2P_DISABLE") != "1":
        ways.append(f"{'also ' * bool(ways)}set NCCL_P2P_DISABLE=1, which needs more /dev/shm")
    ways.append("turn PCIe ACS off on the host, or boot it with iommu=pt")
    if case.shows("hang"):
        ways.append(
            "see by NCCL_DEBUG=INFO where it waits; if it is only slow, raise --up-stall-timeout"
        )
    return _either(ways)


def do_without_compiling(case: Case) -> str:
    if case.eager:
        return "kernels are built even in eager mode: read the compiler's first error in the log"
    return "pass --enforce-eager to skip compiling the model, if not every kernel; it is slower"


def keep_to_the_limit(case: Case) -> str:
    limit = case.figure("model_limit")
    fix = f"pass --max-model-len={limit:.0f}, or none" if limit else "leave --max-model-len out"
    if limit and limit < least_context(case):
        fix += f" (we go no lower than {least_context(case)}; see --up-min-context)"
    return (
        f"{fix}\nVLLM_ALLOW_LONG_MAX_MODEL_LEN is no cure: past its limit a model answers wrongly"
    )


def mend_the_line(case: Case) -> str:
    if least := case.figure("least_batched_tokens"):
        return f"pass --max-num-batched-tokens={least:.0f} or more"
    if case.shows("port_uri"):
        return ""
    version = case.situation.engine.version
    which = f"vLLM {version}" if version else "your vLLM"
    return f"correct what the message names; `vllm serve --help` shows what {which} takes"


def split_otherwise(case: Case) -> str:
    if case.shows("too_few_gpus"):
        gpus = case.figure("gpus") or len(case.situation.machine.gpus)
        most = f"at most {gpus:.0f}" if gpus else "no more than the GPUs that vLLM sees"
        return _either(
            [
                f"make --tensor-parallel-size times --pipeline-parallel-size {most}",
                "show it more GPUs: check `--gpus` and CUDA_VISIBLE_DEVICES",
            ]
        )
    heads, size = int(case.figure("heads") or 0), int(case.figure("tensor_parallel_size") or 0)
    if not (heads > 0 and 0 < size < 10_000):
        return "pass a smaller --tensor-parallel-size; --pipeline-parallel-size can use the rest"
    best = max(count for count in range(1, size + 1) if heads % count == 0)
    return _either(
        [
            f"pass --tensor-parallel-size={best}, which divides the {heads} heads",
            f"use all {size} GPUs, more slowly, by --tensor-parallel-size=1 "
            f"--pipeline-parallel-size={size}",
        ]
    )


def free_the_port(case: Case) -> str:
    if case.shows("internal_port"):
        return (
            "this is a port between vLLM's own processes, so another --port does not help\n"
            "start again, not at the same moment as another vLLM; or give each its own VLLM_PORT"
        )
    return "stop the other server, or pass another --port"


def start_again(case: Case) -> str:
    before, after = case.figure("initial_free_gib"), case.figure("current_free_gib")
    fix = "start again unchanged, once nothing else on the GPU is starting or stopping"
    if before is None or after is None:
        return fix
    if before == after:
        return f"{fix}\nor upgrade vLLM: the two figures are equal, so its check is at fault"
    return f"free memory went from {before} to {after} GiB; {fix}"


def change_the_dtype(case: Case) -> str:
    return "" if case.shows("bfloat16", "float16", "kv_dtype") else "pass another --dtype"


def find_the_cause(case: Case) -> str:
    killed = "a process died without a word: see in `dmesg` whether RAM ran out"
    whole = (
        "get the whole log, stdout and stderr: `docker logs NAME 2>&1`, "
        "`kubectl logs --previous POD`, or `vllm serve ... 2>&1 | tee vllm.log`"
    )
    if case.shows("tail_only"):
        return (
            "only the generic tail is here; the root cause is the first error above it\n"
            f"{whole}\nif that has no earlier error, {killed}"
        )
    if case.shows("cut_off"):
        return f"the log is cut off before the error; {whole}"
    if case.shows("silent"):
        return f"if the log has no error, {killed}"
    return "" if case.failure.details - {"no_frames"} else "read vLLM's first error in the log"


def _either(ways: list[str]) -> str:
    return "\nor ".join(ways) or "add memory"


def _after(facts: list[str], ways: list[str]) -> str:
    return f"{', '.join(facts)}; {_either(ways)}" if facts else _either(ways)


def _lower_fraction(case: Case) -> str:
    total = case.total_bytes
    step = max(0.02, 2 * GIB / total) if total else 0.05
    fraction = round(max(case.fraction - step, case.fraction / 2), 2)
    known = case.budget or case.figure("utilization")
    return (
        f"pass {grammar.UTILIZATION}={fraction}"
        if known
        else f"lower {grammar.UTILIZATION} by 0.05"
    )


def _smaller_batches(case: Case) -> list[str]:
    if grammar.MAX_NUM_SEQS in case.plan.flags or case.situation.on_cpu:
        return []
    seqs = int(case.count(grammar.MAX_NUM_SEQS) or case.figure("max_num_seqs") or 0)
    tokens = int(case.count(grammar.BATCHED_TOKENS) or case.figure("batched_tokens") or 0)
    fewer = f"pass --max-num-seqs={seqs // 4}" if seqs >= 4 else "lower --max-num-seqs"
    if case.shows("sampler"):
        has_both = (0, 8) <= case.situation.engine.release < (0, 11)
        return [fewer, *["use the older engine, by VLLM_USE_V1=0"] * has_both]
    if case.situation.uses_v0 and not tokens:
        return [f"{fewer}, and pass a shorter --max-model-len"]
    if tokens >= 2048:
        return [f"{fewer}, and pass --max-num-batched-tokens={tokens // 2}"]
    return [f"{fewer}, and lower --max-num-batched-tokens"]


def _more_memory(case: Case) -> list[str]:
    return [*_raise_fraction(case), *_free_memory(case), *_more_gpus(case)]


def _raise_fraction(case: Case) -> list[str]:
    budget = case.budget
    if budget is None:
        if case.fraction >= _HIGH_FRACTION and case.figure("utilization"):
            return []
        if case.failure.cause != "kv_too_small" or not (lacking := shortfall_bytes(case)):
            return [f"raise {grammar.UTILIZATION}, if memory is free"]
        how = f"raise {grammar.UTILIZATION} by the {show_bytes(lacking)} that the cache lacks"
        if (total := case.total_bytes) and case.figure("utilization"):
            fraction = round_up(case.fraction + (lacking + JITTER_BYTES) / total)
            return [f"{how}, to {fraction}, if that much is free"] if fraction < 1 else []
        return [f"{how}, if that much is free"]
    if budget.plain_fits and case.situation.request.utilization == budget.ceiling < 0.9:
        return [f"raise your {grammar.UTILIZATION} of {budget.ceiling}"]
    return []


def _free_memory(case: Case, *, surely: bool = False) -> list[str]:
    situation, budget, ram = case.situation, case.budget, case.situation.machine.ram
    if budget is None:
        ways = [f"stop what else holds the memory ({_who_holds(case)})"]
        lacks_pages = case.failure.cause in ("oom_weights", "oom_kv_alloc", "oom_unknown")
        if lacks_pages and _may_be_unified(case) and not case.shows("jetson"):
            ways.append(f"on a Jetson or DGX Spark, free the page cache by {DROP_CACHES}")
        return ways
    ways, pool = [], budget.tightest
    if surely or pool.spare_bytes < 0.9 * pool.total_bytes:
        held = show_bytes(pool.total_bytes - pool.spare_bytes)
        ways.append(f"free some of the {held} in use on {pool.name}: {_who_holds(case)}")
    if unowned := unowned_bytes(situation):
        ways.append(f"free the {show_bytes(unowned)} that no process holds, by {DROP_CACHES}")
    elif situation.reads_mem_free and ram and ram.available_bytes - ram.free_bytes > GIB:
        cache = show_bytes(ram.available_bytes - ram.free_bytes)
        ways.append(
            f"drop the {cache} of page cache that this vLLM counts as used, by {DROP_CACHES}"
        )
    if given := situation.request.options.memory_bytes:
        ways.insert(0, f"raise --up-memory from {show_bytes(given)}")
    if budget.reserve_bytes:
        ways.append(f"lower --up-reserve from {show_bytes(budget.reserve_bytes)}")
    return ways


def _more_gpus(case: Case) -> list[str]:
    if case.situation.on_cpu or case.situation.unified:
        return []
    return ["use more GPUs with --tensor-parallel-size (--up-allow more-gpus)"]


def _may_be_unified(case: Case) -> bool:
    """A log alone does not tell."""
    situation = case.situation
    return situation.unified or not (situation.gpus or situation.on_cpu)


def _who_holds(case: Case) -> str:
    holders = [holder for gpu in case.situation.gpus for holder in gpu.holders or ()]
    if known := sorted(
        (-(holder.used_bytes or 0), holder.pid) for holder in holders if holder.used_bytes
    ):
        return ", ".join(f"process {pid} has {show_bytes(-size)}" for size, pid in known[:3])
    in_ram = case.situation.on_cpu or case.situation.unified
    tool = "rocm-smi" if any(gpu.vendor == "amd" for gpu in case.situation.gpus) else "nvidia-smi"
    return f"see `{'top -o %MEM' if in_ram else tool}` on the host"

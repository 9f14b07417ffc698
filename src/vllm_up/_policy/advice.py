"""What the user can do about a failure that the launcher could not cure."""

from vllm_up._policy.case import Case
from vllm_up._policy.shm import advised_gib
from vllm_up._units import GIB, show_bytes


def free_the_memory(case: Case) -> str:
    free, total = case.figure_bytes("free_gib"), case.figure_bytes("total_gib")
    seen = f"only {show_bytes(free)} of {show_bytes(total)} is free; " if free and total else ""
    if case.situation.cache_is_in_variable:
        return f"{seen}lower VLLM_CPU_KVCACHE_SPACE or unset it"
    return f"{seen}stop what holds the memory ({_who_holds(case)}), or lower the fraction"


def make_room_for_context(case: Case) -> str:
    situation, longest = case.situation, case.longest_context
    more = "give the cache more memory" if situation.cache_is_fixed else _more_memory(case)
    if not longest:
        return f"pass a shorter --max-model-len\nor {more}"
    shorter = f"pass --max-model-len={longest:.0f}"
    if situation.request.keeps("context"):
        shorter += " (--up-keep forbids us to)"
    elif longest < situation.min_context:
        shorter += f" (we go no lower than {situation.min_context}; see --up-min-context)"
    return f"{shorter}\nor {more}"


def make_room_for_model(case: Case) -> str:
    return f"{_more_memory(case)}\nor use a smaller or quantized model"


def make_room_for_batches(case: Case) -> str:
    return f"lower --max-num-batched-tokens and --max-num-seqs\nor {_more_memory(case)}"


def make_room_beside_cache(case: Case) -> str:
    eager = "" if case.eager else "pass --enforce-eager, "
    return f"{eager}lower --gpu-memory-utilization and --max-model-len, or use a smaller model"


def enlarge_shm(case: Case) -> str:
    situation = case.situation
    size = advised_gib(situation, situation.request.workers)
    shm = situation.machine.shm
    now = f"/dev/shm has {show_bytes(shm.free_bytes)} free; " if shm else ""
    return (
        f"{now}add --shm-size={size}g to `docker run`\n"
        f"compose: `shm_size: {size}g`\n"
        f"Kubernetes: mount `emptyDir: {{medium: Memory, sizeLimit: {size}Gi}}` at /dev/shm"
    )


def _more_memory(case: Case) -> str:
    situation, budget = case.situation, case.budget
    ways = []
    if budget and budget.plain_fits and situation.request.utilization == budget.ceiling < 0.9:
        ways.append(f"raise your --gpu-memory-utilization of {budget.ceiling}")
    if budget and budget.tightest.spare_bytes < 0.9 * budget.tightest.total_bytes:
        pool = budget.tightest
        held = show_bytes(pool.total_bytes - pool.spare_bytes)
        ways.append(f"free some of the {held} in use on {pool.name}: {_who_holds(case)}")
    ram = situation.machine.ram
    if situation.reads_mem_free and ram and ram.available_bytes - ram.free_bytes > GIB:
        cache = show_bytes(ram.available_bytes - ram.free_bytes)
        ways.append(
            f"drop the {cache} of page cache that this vLLM counts as used, "
            "by `sudo sysctl -w vm.drop_caches=3` on the host"
        )
    if budget and budget.reserve_bytes:
        ways.append(f"lower --up-reserve from {show_bytes(budget.reserve_bytes)}")
    if not situation.on_cpu and not situation.unified:
        ways.append("use more GPUs with --tensor-parallel-size")
    return "\nor ".join(ways) or "add memory"


def _who_holds(case: Case) -> str:
    in_ram = case.situation.on_cpu or case.situation.unified
    return f"see `{'top -o %MEM' if in_ram else 'nvidia-smi'}` on the host"

"""What scripts/check-gpu asks of torch, in a Python that has it. It answers in JSON."""

import json
import os
import sys
from pathlib import Path

import torch


def memory() -> object:
    return [torch.cuda.mem_get_info(gpu) for gpu in range(torch.cuda.device_count())]


def context() -> None:
    """Holds a context that has run a kernel, until its input is closed."""
    weights = torch.ones(64, 64, device="cuda:0")
    (weights @ weights).sum().item()
    print(json.dumps(torch.cuda.memory_reserved(0)), flush=True)
    sys.stdin.read()


def fork() -> object:
    """What the launcher's guard says before and after CUDA starts, and if a fork can use it."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "src/vllm_up/_hook"))
    from vllm_up_fork.guards import why_unsafe

    # As vLLM asks, through NVML.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    torch.cuda.device_count()
    before = why_unsafe()
    if not (pid := os.fork()):
        try:
            os._exit(int(torch.ones(2, device="cuda:0").sum().item()) - 2)
        finally:
            os._exit(1)
    works = os.waitpid(pid, 0)[1] == 0
    torch.ones(2, device="cuda:0")
    return {"before": before, "works": works, "after": why_unsafe()}


def nccl() -> object:
    """An all-reduce between the first two GPUs. Gives what /dev/shm then holds."""
    import torch.multiprocessing

    torch.multiprocessing.spawn(_reduce, (os.environ["TMPDIR"],), nprocs=2)
    return json.loads(Path(os.environ["TMPDIR"], "shm-used").read_text())


def _reduce(rank: int, folder: str) -> None:
    import torch.distributed as ranks

    torch.cuda.set_device(rank)
    ranks.init_process_group(
        "nccl", f"file://{folder}/store-{os.getppid()}", rank=rank, world_size=2
    )
    # vLLM makes about as many communicators.
    for group in [ranks.new_group() for _ in range(3)]:
        numbers = torch.ones(1 << 22, device=f"cuda:{rank}")
        ranks.all_reduce(numbers, group=group)
        assert numbers[0].item() == 2
    shm = os.statvfs("/dev/shm")
    if rank == 0:
        Path(folder, "shm-used").write_text(str((shm.f_blocks - shm.f_bfree) * shm.f_frsize))
    ranks.destroy_process_group()


if __name__ == "__main__":
    questions = {each.__name__: each for each in (memory, context, fork, nccl)}
    print(json.dumps(questions[sys.argv[1]]()))

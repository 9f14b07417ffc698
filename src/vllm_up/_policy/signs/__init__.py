"""How each cause shows in a log: the messages of vLLM, torch, NCCL, the Hub and the kernel."""

from vllm_up._policy.signs.frames import RAISED_IN

__all__ = ["RAISED_IN"]

"""Has the scheduler take every prompt that the cache was sized for.

vLLM 0.19 sizes the cache knowing that a sliding window drops old tokens, but admits a prompt only
if every layer could keep all of it. A long prompt then waits for ever, and all others behind it.
A cap, a shortened context or `--up-requests` can each leave a cache that is so small.
"""

from typing import Any

from .channel import stepping_aside
from .spare import blocks_per_request


def widen(original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    """Also admits a prompt where a request of the full context would fit, as vLLM 0.20 does."""
    original(scheduler, *args, **kwargs)
    manager: Any = getattr(scheduler, "kv_cache_manager", None)
    if not (fits := getattr(manager, "can_fit_full_sequence", None)):
        return
    with stepping_aside("admitting long prompts"):
        if scheduler.kv_cache_config.kv_cache_groups:
            most = blocks_per_request(scheduler.vllm_config, scheduler.kv_cache_config)
            count_free = manager.block_pool.get_num_free_blocks
            manager.can_fit_full_sequence = lambda *args, **kwargs: (
                count_free() >= most or fits(*args, **kwargs)
            )

"""Where vLLM's figure for a request is too low, in a stand-in. tests/gpu has real vLLM."""

import sys
from types import SimpleNamespace as Fields

import pytest

from vllm_up._hook.vllm_up_plugin import spare

LENGTH, BLOCK, FIGURE, ALL_BLOCKS = 1600, 16, 100, 5000


@pytest.fixture
def trim(monkeypatch):
    """The blocks and the context that one request leaves, where vLLM shortens what does not fit."""
    utils = Fields(get_max_concurrency_for_kv_cache_config=lambda _, it: it.num_blocks / FIGURE)
    monkeypatch.setitem(sys.modules, "vllm.v1.core.kv_cache_utils", utils)
    monkeypatch.setenv(spare.VARIABLE, "1")

    def trim(*specs, needed=FIGURE):
        sizes = Fields(num_gpu_blocks_override=None, kv_cache_memory_bytes=None)
        model = Fields(max_model_len=LENGTH)
        config = Fields(cache_config=sizes, model_config=model, compilation_config=Fields())
        groups = [Fields(kv_cache_spec=Fields(block_size=BLOCK, **spec)) for spec in specs]

        def size_cache():
            blocks = sizes.num_gpu_blocks_override or ALL_BLOCKS
            model.max_model_len = min(LENGTH, LENGTH * blocks // needed)
            return [Fields(num_blocks=blocks, kv_cache_groups=groups)]

        (cache,) = spare.trim(config, size_cache, size_cache())
        return cache.num_blocks, model.max_model_len

    return trim


def test_speculation_and_sinks_get_their_blocks(trim):
    usual, _ = trim({}, {"sink_len": None})

    assert trim({"num_speculative_blocks": 3}, {"sink_len": 2 * BLOCK}) == (usual + 5, LENGTH)
    assert FIGURE + 1 < usual <= 1.1 * FIGURE


def test_the_whole_cache_stays_where_a_smaller_one_would_cost_context(trim, capsys):
    assert trim({}, needed=FIGURE + 10) == (ALL_BLOCKS, LENGTH)
    assert "does without --up-requests" in capsys.readouterr().err

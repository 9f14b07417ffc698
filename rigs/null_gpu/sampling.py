"""Fills in what vLLM reads back from its sampler's kernels. build.py copies it beside vLLM.

vLLM's second model runner, the default of new releases, has a kernel count the tokens that each
request gained in a step, and drops those beyond the count. No kernel runs here, so the count is
whatever the memory held, mostly 0. The scheduler then waits for ever for a token that it has
already booked. The first runner, as on 0.19.0, does that counting on the host.

Every Python in the environment imports this, so it imports nothing that they do not have already.
"""

import os
import sys

SAMPLER = "vllm.v1.worker.gpu.sample.sampler"
# Any will do that is in every vocabulary and ends no answer.
TOKEN = 100


def store(tensor, values):
    """Writes to the device's memory, which is the host's, without an allocation on the ledger."""
    import ctypes

    data = values.astype(f"int{8 * tensor.element_size()}").tobytes()
    assert len(data) == tensor.numel() * tensor.element_size()
    ctypes.memmove(tensor.data_ptr(), data, len(data))


def complete(sampler):
    import numpy

    sample = sampler.__call__

    def sample_and_count(self, logits, input_batch, *args, **kwargs):
        output = sample(self, logits, input_batch, *args, **kwargs)
        # A request gains one token, unless a part of its prompt is still to come.
        read = input_batch.num_computed_prefill_tokens_np + input_batch.num_scheduled_tokens
        store(output.num_sampled, read >= input_batch.prefill_len_np)
        store(output.sampled_token_ids, numpy.full(output.sampled_token_ids.shape, TOKEN))
        return output

    sampler.__call__ = sample_and_count


def do_without_cudnn(_module):
    """The emulator has none, and a vision encoder's first layer is a convolution."""
    sys.modules["torch"].backends.cudnn.enabled = False


AFTER = {
    SAMPLER: lambda module: complete(module.Sampler),
    "vllm.model_executor.layers.conv": do_without_cudnn,
}


class AfterImport:
    """A finder that leaves the finding to Python, and changes a module once it is loaded."""

    def find_spec(self, name, path, target=None):
        if name not in AFTER:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path, target)
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_and_complete(module):
            load(module)
            AFTER[name](module)

        spec.loader.exec_module = load_and_complete
        return spec


def install():
    # Python reads a virtual environment's .pth files twice.
    is_installed = any(isinstance(finder, AfterImport) for finder in sys.meta_path)
    if "NULLGPU_DIR" in os.environ and not is_installed:
        sys.meta_path.insert(0, AfterImport())

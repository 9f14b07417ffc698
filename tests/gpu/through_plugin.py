"""Checks the parts of the plugin that touch weights and tokens. It runs on vLLM's Python."""

import copy
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer
from vllm_up_plugin import uploads, wrapping

wrapping.install()


def check_uploads(folder):
    from vllm.model_executor.model_loader.default_loader import safetensors_weights_iterator

    kinds = (torch.bfloat16, torch.float8_e4m3fn, torch.int32, torch.uint8)
    bits = {f"w{n}": torch.randint(256, (64, 64), dtype=torch.uint8) for n in range(len(kinds))}
    path = str(folder / "model.safetensors")
    save_file(
        {name: it.view(kind) for (name, it), kind in zip(bits.items(), kinds, strict=True)}, path
    )
    uploads._MOST_BYTES = 2 * 64 * 64

    def is_mapped(weight):
        lines = Path("/proc/self/maps").read_text().splitlines()
        spans = (line.split()[0] for line in lines if path in line)
        ends = ([int(end, 16) for end in span.split("-")] for span in spans)
        return any(first <= weight.data_ptr() < last for first, last in ends)

    for name, weight in safetensors_weights_iterator([path], False):
        assert not is_mapped(weight)
        assert weight.dtype == kinds[int(name[1])]
        assert torch.equal(weight.view(torch.uint8), bits[name])
    # A model that gathers its weights, even as views, gets no more copies than the limit.
    gathered = [weight.detach()[1:] for _, weight in safetensors_weights_iterator([path], False)]
    assert [is_mapped(weight) for weight in gathered] == [False, False, True, True]


def check_tokenizer(model):
    from vllm.renderers import base
    from vllm_up_plugin import tokenizer as part

    tokenizer, copies, deepcopy = AutoTokenizer.from_pretrained(model), [], copy.deepcopy
    tokens, kind = tokenizer.encode("Paris is"), type(tokenizer)
    copy.deepcopy = lambda it, *more: copies.append(type(it)) or deepcopy(it, *more)

    base.maybe_make_thread_pool(tokenizer, 3)
    assert copies.count(kind) == 0
    part.fill_meanwhile(lambda: None)
    assert copies.count(kind) == 3
    assert tokenizer.encode("Paris is") == tokens
    assert copies.count(kind) == 3


with tempfile.TemporaryDirectory() as name:
    check_uploads(Path(name))
check_tokenizer(sys.argv[1])

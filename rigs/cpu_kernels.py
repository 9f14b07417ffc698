"""Plain-PyTorch stand-ins for the C++ CPU kernels that vLLM 0.35.0's wheel lacks.

For the demo and the tests only. They cover Llama-style decoders with --enforce-eager.
scripts/install-vllm copies this file into vLLM's environment.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.platforms.cpu import CpuArchEnum, CpuPlatform


def op(fn):
    setattr(torch.ops._C, fn.__name__, fn)
    return fn


@op
def init_cpu_memory_env(nodes):
    pass


@op
def get_scheduler_metadata(*args):
    return torch.empty(0)


@op
def cpu_attn_reshape_and_cache(key, value, k_cache, v_cache, slots, *args):
    keep = (slots >= 0).nonzero().flatten()
    block, offset = slots[keep] // k_cache.size(2), slots[keep] % k_cache.size(2)
    k_cache[block, :, offset] = key[keep]
    v_cache[block, :, offset] = value[keep]


@op
def cpu_attention_with_kv_cache(
    query, k_cache, v_cache, out, starts, lens, scale, causal, alibi, window, table, softcap, *args
):
    if not causal or alibi is not None or softcap or window != -1:
        raise NotImplementedError("only plain causal attention has a stand-in")
    starts = starts.tolist()
    for i, n in enumerate(lens.tolist()):
        a, b = starts[i], starts[i + 1]
        blocks = table[i, : -(-n // k_cache.size(2))].long()
        k, v = (
            c[blocks].transpose(0, 1).flatten(1, 2)[None, :, :n].float() for c in (k_cache, v_cache)
        )
        mask = torch.arange(n) <= torch.arange(n - (b - a), n)[:, None]
        out[a:b] = scaled_dot_product_attention(
            query[a:b].transpose(0, 1)[None].float(), k, v, mask, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


@op
def rotary_embedding(positions, query, key, head, cache, neox, *args):
    if not neox or cache.size(-1) != head:
        raise NotImplementedError("only full NeoX-style rotation has a stand-in")
    cos, sin = cache[positions.flatten()][:, None].chunk(2, -1)
    for t in (query, key):
        x, y = t.reshape(len(cos), -1, head).chunk(2, -1)
        t.copy_(torch.cat((x * cos - y * sin, y * cos + x * sin), -1).view(t.shape))


@op
def greedy_argmax(logits):
    return logits.argmax(-1)


@op
def fused_gumbel_argmax(logits, seeds):
    # The warm-up samples from uninitialised memory, which now and then holds a NaN.
    logits = logits.nan_to_num()
    return torch.cat(
        [
            torch.multinomial(row.softmax(-1), 1, generator=torch.Generator().manual_seed(seed))
            for row, seed in zip(logits, seeds.tolist(), strict=False)
        ]
    )


def slot_mapping(n, max_n, starts, positions, table, stride, slots, block, *args):
    req = torch.repeat_interleave(starts.diff().long())
    pos = positions[:n]
    slots[:n] = table[req, pos // block].long() * block + pos % block


try:
    # 0.32's own wrapper for a CPU without Triton passes its arguments in the wrong order.
    from vllm.utils.cpu_triton_utils import _compute_slot_mapping_kernel_impl

    _compute_slot_mapping_kernel_impl.__code__ = slot_mapping.__code__
except ImportError:
    # Later releases run without Triton only on CPUs other than x86.
    CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)


# The rest serves the model runner. `reqs` maps batch rows to request slots.
def spans(reqs, starts):
    return enumerate(zip(reqs.tolist(), starts.tolist(), starts[1:].tolist(), strict=False))


@op
def gather_block_table_cpu(table, out, reqs, *args):
    out[: len(reqs)] = table[reqs]


@op
def compute_slot_mapping_cpu(table, slots, reqs, starts, positions, block, enabled, pad):
    slots.fill_(pad)
    starts = starts[: len(reqs) + 1]
    slot_mapping(int(starts[-1]), 0, starts, positions, table[reqs], 0, slots, block)


@op
def prepare_prefill_inputs_cpu(ids, lookahead, reqs, starts, tokens, prefill, done):
    for _, (r, a, b) in spans(reqs, starts):
        if done[r] < prefill[r]:
            ids[a:b] = tokens[r, done[r] : done[r] + b - a]


@op
def prepare_pos_seq_lens_cpu(reqs, starts, done, pos, lens):
    lens.zero_()
    for i, (r, a, b) in spans(reqs, starts):
        lens[i] = done[r] + b - a
        pos[a:b] = done[r] + torch.arange(b - a)


@op
def combine_sampled_and_draft_tokens_cpu(ids, reqs, last, starts, lens, prefill, *args):
    for i, (r, _a, b) in spans(reqs, starts):
        if lens[i] > prefill[r]:
            ids[b - 1] = int(last[r])
    return starts[1 : len(reqs) + 1].long() - 1


@op
def post_update_cpu(reqs, done, last, counts, sampled, n, rejected, starts, tokens, total):
    # An early stage of a pipeline is only told what the last has sampled, for some of its rows.
    starts = torch.zeros(len(reqs) + 1, dtype=torch.long) if starts is None else starts
    for i, (r, a, b) in spans(reqs, starts):
        if r < 0:
            continue
        done[r] += b - a
        if n[i]:
            last[r] = tokens[r, total[r]] = int(sampled[i, 0])
            total[r] += 1


@op
def get_prompt_logprobs_token_ids_cpu(n, starts, reqs, done, tokens):
    ids = torch.zeros(n, dtype=torch.long)
    for _, (r, a, b) in spans(reqs, starts):
        following = tokens[r, done[r] + 1 :][: b - a]
        ids[a : a + len(following)] = following
    return ids


@op
def gumbel_sample_cpu(logits, reqs, temperature, seeds, pos, *args):
    drawn = fused_gumbel_argmax(logits.float(), seeds[reqs] ^ pos)
    return torch.where(temperature[reqs] == 0, logits.argmax(-1), drawn)

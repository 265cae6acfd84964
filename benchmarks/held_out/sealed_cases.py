"""Ten more kernels, of many kinds, that were picked with no timing in view. None is to be timed while tuning goes on.

Each builder imports its package, and makes its tensors on torch's default device.
"""

from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from held_out_case import Case


def halves(*shape):
    return torch.randn(shape, dtype=torch.float16)


def lengths_and_starts(batch, longest):
    lengths = torch.linspace(longest // 2 + 3, longest, batch).int()
    return lengths, lengths.cumsum(0).int() - lengths


def routing(tokens, experts, chosen):
    """For the pairs of a token and an expert, sorted by expert: the experts, and where each pair came from."""
    return torch.rand(tokens, experts).topk(chosen).indices.flatten().sort()


def recurrence(batch, channels, steps):
    from accelerated_scan.scalar import scan

    gates, inputs = torch.rand(batch, channels, steps), torch.randn(batch, channels, steps)

    def expected():
        pairs = zip(gates.unbind(-1), inputs.unbind(-1), strict=True)
        states = accumulate(pairs, lambda state, pair: state * pair[0] + pair[1], initial=0)
        return torch.stack(list(states)[1:], -1)

    return Case(partial(scan, gates, inputs), expected, tolerance=1e-4)


def embedding_bag(tokens, features, hidden, active=32):
    """The decoder of a sparse autoencoder."""
    from sparsify.xformers import embedding_bag_triton

    rows, table = torch.randint(features, (tokens, active)), torch.randn(features, hidden)
    weights = torch.rand(tokens, active)
    expected = partial(F.embedding_bag, rows, table, per_sample_weights=weights, mode="sum")
    return Case(partial(embedding_bag_triton, rows, table, weights), expected, tolerance=1e-4)


def packed_prefill(batch, longest, kv_heads, group=4, size=128):
    from lightllm.models.llama.triton_kernel.context_flashattention_nopad import context_attention_fwd_no_prompt_cache

    lengths, starts = lengths_and_starts(batch, longest)
    q, k, v = (halves(int(lengths.sum()), heads, size) for heads in (kv_heads * group, kv_heads, kv_heads))
    out = torch.empty_like(q)

    def run():
        context_attention_fwd_no_prompt_cache(q, k, v, out, starts, lengths, longest)
        return out

    def expected():
        sequences = zip(*(each.float().transpose(0, 1).split(lengths.tolist(), 1) for each in (q, k, v)), strict=True)
        outputs = [F.scaled_dot_product_attention(*each, is_causal=True, enable_gqa=True) for each in sequences]
        return torch.cat(outputs, 1).transpose(0, 1)

    return Case(run, expected)


def decoding_scores(batch, longest, heads, size=128):
    """Each query's products with its keys, which lie anywhere in a cache. It has no dot."""
    from lightllm.models.llama.triton_kernel.token_attention_nopad_att1 import token_att_fwd

    lengths, starts = lengths_and_starts(batch, longest)
    slots = torch.randperm(batch * longest, dtype=torch.int32).view(batch, longest)
    q, cache = halves(batch, heads, size), halves(batch * longest, heads, size)
    requests, out = torch.arange(batch, dtype=torch.int32), torch.empty(heads, int(lengths.sum()))

    def run():
        token_att_fwd(q, cache, out, slots, requests, starts, lengths, longest)
        return out

    def expected():
        keys = (cache[row[:length]].float() for row, length in zip(slots, lengths.tolist(), strict=True))
        scores = [torch.einsum("hd,thd->ht", query.float(), each) for query, each in zip(q, keys, strict=True)]
        return torch.cat(scores, 1) * size**-0.5

    return Case(run, expected)


def gated_silu(tokens, hidden):
    from lightllm.models.llama.triton_kernel.silu_and_mul import silu_and_mul_fwd

    before = halves(tokens, 2 * hidden)
    both, (gates, ups) = before.clone(), before.chunk(2, 1)
    return Case(partial(silu_and_mul_fwd, both), lambda: F.silu(gates.float()) * ups, reset=partial(both.copy_, before))


def decaying_attention(heads, tokens, size=128):
    from lightning_attn.ops.triton.lightning_attn2 import lightning_attn2

    q, k, v = (torch.randn(1, heads, tokens, size, dtype=torch.bfloat16) for _ in range(3))
    slopes = torch.logspace(-1, -8, heads, base=2)

    def expected():
        distances = torch.arange(tokens)[:, None] - torch.arange(tokens)
        weights = (q.float() @ k.float().mT * torch.exp(-slopes[:, None, None] * distances.abs())).tril()
        return weights @ v.float()

    return Case(partial(lightning_attn2, q, k, v, slopes), expected)


def stepped_norm(tokens, hidden):
    from xformers.ops._triton.rmsnorm_kernels import _rms_norm_forward

    x, weight = halves(tokens, hidden), halves(hidden)
    expected = partial(F.rms_norm, x.float(), [hidden], weight.float(), 1e-6)
    return Case(partial(_rms_norm_forward, x, weight, 1e-6), expected)


def rotary(batch, tokens, heads, size=128):
    from flash_attn.ops.triton.rotary import apply_rotary

    x, angles = halves(batch, tokens, heads, size), torch.rand(tokens, size // 2) * 6
    cos, sin = angles.cos().half(), angles.sin().half()

    def expected():
        first, second = x.float().chunk(2, -1)
        return torch.cat(
            [first * cos[:, None] - second * sin[:, None], first * sin[:, None] + second * cos[:, None]], -1
        )

    return Case(partial(apply_rotary, x, cos, sin), expected)


def expert_products(tokens, experts, n, k, chosen=2):
    from axolotl.integrations.kernels.libs.scattermoe_lora.kernels.ops import scatter2scatter

    x, weights = halves(tokens, k), halves(experts, k, n)
    owners, pairs = routing(tokens, experts, chosen)

    def expected():
        groups = [x[pairs[owners == expert] // chosen].float() @ weights[expert].float() for expert in range(experts)]
        return torch.cat(groups)

    return Case(partial(scatter2scatter, x, weights, owners, pairs, chosen, y_grouped=True), expected)


def expert_gradients(tokens, experts, n, k, chosen=2):
    from axolotl.integrations.kernels.libs.scattermoe_lora.kernels.ops import group_bwd_W

    x, gradients = halves(tokens * chosen, k), halves(tokens * chosen, n)
    counts = routing(tokens, experts, chosen).values.bincount(minlength=experts)
    ends = counts.cumsum(0)

    def expected():
        groups = zip(*(each.float().split(counts.tolist()) for each in (x, gradients)), strict=True)
        return torch.stack([inputs.T @ outputs for inputs, outputs in groups])

    return Case(lambda: group_bwd_W(gradients, x, ends, experts)[0], expected)


# As in held_out_cases.py: the small and the large case, and their tiny stand-ins.
SIZES = {
    recurrence: [(1, 2560, 256), (8, 2560, 2048), (1, 2, 32), (2, 2, 256)],  # RecurrentGemma-2B
    embedding_bag: [(64, 24576, 768), (8192, 24576, 768), (2, 64, 96), (3, 64, 768)],  # on GPT-2
    packed_prefill: [(2, 384, 8), (8, 2048, 8), (2, 40, 1), (2, 160, 1)],  # Llama-3-8B
    decoding_scores: [(2, 512, 32), (32, 2048, 32), (2, 40, 1), (2, 96, 2)],  # Llama-2-7B
    gated_silu: [(16, 11008), (4096, 11008), (3, 128), (130, 192)],  # Llama-2-7B
    decaying_attention: [(16, 512), (32, 4096), (1, 64), (2, 128)],  # TransNormerLLM-7B
    stepped_norm: [(32, 4096), (8192, 4096), (2, 320), (3, 4096)],  # Llama-3-8B
    rotary: [(1, 128, 32), (8, 2048, 32), (1, 6, 1), (2, 8, 2)],  # Llama-3-8B
    expert_products: [(64, 8, 14336, 4096), (4096, 8, 14336, 4096), (8, 2, 128, 64), (80, 4, 128, 64)],  # Mixtral
    expert_gradients: [(512, 32, 1024, 1024), (8192, 32, 1024, 1024), (8, 2, 128, 128), (80, 4, 128, 128)],  # Granite
}

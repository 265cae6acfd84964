"""Ten kernels that treadle is not tuned on, each at a small and a large size of a real model.

Each builder imports its package, and makes its tensors on torch's default device.
"""

import sys
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from held_out_case import Case

GROUP = 128  # weights that share a scale
NF4 = (
    -1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0,
)  # fmt: skip


def between(low, high, *shape, dtype=torch.float32):
    return torch.empty(shape).uniform_(low, high).to(dtype)


def per_weight(per_group):
    return per_group.float().repeat_interleave(GROUP, 0)


def keep_configs(kernel, offered, names, wanted):
    """Leaves the autotuner a few of the package's own configurations, so that compiling is quick."""
    first_of_each = {}
    for config in offered:
        first_of_each.setdefault(tuple(config.all_kwargs()[name] for name in names.split()), config)
    kernel.configs = [first_of_each[values] for values in wanted]


def skip_flashinfer_checks():
    """That module only checks arguments. It would import all of FlashInfer, and refuse CPU tensors."""
    sys.modules.setdefault("flashinfer.triton.utils", mock.Mock())


def int4_in_bytes(m, n, k):
    """With few rows, k is split among programs, which add f16 sums atomically."""
    from torchao.prototype.hqq import kernels, mixed_mm

    # The kernel finds its scales only where BLOCK_K * SPLIT_K is the size of a group.
    if m <= 32:
        offered, wanted = kernels.get_configs_io_bound(), [(16, 64, 64, 2, 4), (16, 128, 32, 4, 4)]
    else:
        offered, wanted = kernels.get_configs_compute_bound(), [(64, 256, 128, 1, 4), (128, 128, 128, 1, 4)]
    keep_configs(kernels.mixed_mm_kernel_max_autotune, offered, "BLOCK_M BLOCK_N BLOCK_K SPLIT_K num_stages", wanted)

    x = torch.randn(m, k, dtype=torch.float16)
    values = torch.randint(16, (k, n), dtype=torch.uint8)
    scales, zeros = (between(*span, k // GROUP, n, dtype=x.dtype) for span in ((0.002, 0.006), (7, 8)))
    packed = mixed_mm.pack_2xint4(values)
    run = partial(mixed_mm.triton_mixed_mm, x, packed, scales, zeros, GROUP, kernel_type="max_autotune")
    return Case(run, lambda: x.float() @ ((values - per_weight(zeros)) * per_weight(scales)))


def int4_in_words(m, n, k):
    from conch.ops.quantization.gemm import mixed_precision_gemm

    x = torch.randn(m, k, dtype=torch.bfloat16)
    values = torch.randint(16, (k, n), dtype=torch.int32)
    scales, zeros = (between(*span, k // GROUP, n, dtype=x.dtype) for span in ((0.002, 0.006), (7, 8)))
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)[:, None]
    packed = (values.view(-1, 8, n) << shifts).sum(1, dtype=torch.int32)
    run = partial(mixed_precision_gemm, x, packed, scales, zeros, weight_size_bits=4, weight_bias=0, group_size=GROUP)
    return Case(run, lambda: x.float() @ ((values - per_weight(zeros)) * per_weight(scales)))


def block_fp8(m, n, k):
    from flag_gems.ops.fp8_matmul import fp8_matmul

    x, weights = (torch.randn(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    x_scales, weight_scales = between(0.5, 1.5, m, k // GROUP), between(0.01, 0.03, n // GROUP, k // GROUP)

    def expected():
        left = x.float() * x_scales.repeat_interleave(GROUP, 1)
        right = weights.float() * per_weight(weight_scales).repeat_interleave(GROUP, 1)
        return left @ right.T

    return Case(partial(fp8_matmul, x, x_scales, weights, weight_scales), expected)


def int8_by_rows(m, n, k):
    """The gradient of a layer's input in int8 training, where the rows of the weights run along n."""
    from torchao.prototype.quantized_training import int8_mm

    wanted = [(128, 128, 128, 4), (128, 256, 128, 8), (64, 128, 64, 4)]
    keep_configs(int8_mm._scaled_int8_mm_kernel, int8_mm.configs, "BLOCK_M BLOCK_N BLOCK_K num_warps", wanted)
    x, weights = (torch.randint(-127, 128, shape, dtype=torch.int8) for shape in ((m, k), (k, n)))
    row_scales, column_scales = (between(0.001, 0.003, size, dtype=torch.bfloat16) for size in (m, n))
    run = partial(int8_mm.scaled_int8_mm_cuda, x, weights, row_scales, column_scales)
    return Case(run, lambda: x.float() @ weights.float() * row_scales[:, None] * column_scales)


def tf32_by_rows(m, n, k):
    skip_flashinfer_checks()
    from flashinfer.triton.sm_constraint_gemm import gemm_persistent

    x, weights, residual, out = torch.randn(m, k), torch.randn(k, n) / k**0.5, torch.randn(m, n), torch.empty(m, n)
    run = partial(gemm_persistent, x, weights, out, beta=1.0)
    return Case(run, lambda: x @ weights + residual, reset=partial(out.copy_, residual), tolerance=3e-3)


def padded_head(heads, tokens):
    """Causal attention with int8 queries and keys, and a head of 96 in a tile of 128."""
    from sageattention.attn_qk_int8_per_block_h96_causal import forward

    q, k = (torch.randint(-127, 128, (1, heads, tokens, 96), dtype=torch.int8) for _ in range(2))
    v = torch.randn(q.shape, dtype=torch.float16)
    q_scales, k_scales = between(0.002, 0.003, 1, heads, tokens // 128), between(0.01, 0.02, 1, heads, tokens // 64)

    def expected():
        queries = q * q_scales.repeat_interleave(128, 2)[..., None]
        keys = k * k_scales.repeat_interleave(64, 2)[..., None]
        ln_2 = 0.69314718  # the kernel's scores are powers of two
        return F.scaled_dot_product_attention(queries, keys, v.float(), is_causal=True, scale=ln_2)

    return Case(partial(forward, q, k, v, q_scales, k_scales), expected)


def paged_decode(batch, longest, kv_heads, group=4, size=128, page=32):
    from conch.ops.attention.paged_attention import paged_attention

    table = torch.randperm(batch * longest // page, dtype=torch.int32).view(batch, -1)
    lengths = torch.linspace(longest // 2 + 3, longest, batch).int()
    q = torch.randn(batch, kv_heads * group, size, dtype=torch.float16)
    k, v = (torch.randn(table.numel(), page, kv_heads, size, dtype=q.dtype) for _ in range(2))

    def expected():
        outputs = []
        for query, pages, length in zip(q, table, lengths.tolist(), strict=True):
            keys, values = (cache[pages].flatten(0, 1)[:length].transpose(0, 1).float() for cache in (k, v))
            outputs.append(F.scaled_dot_product_attention(query.view(kv_heads, group, size).float(), keys, values))
        return torch.stack(outputs).flatten(1, 2)

    return Case(partial(paged_attention, q, k, v, table, lengths), expected)


def gathered_keys(batch, queries, context, chosen, heads=16, size=512):
    """Each query attends to its own choice of rows, which are both keys and values, and to a sink."""
    from flag_gems.fused.sparse_attention import sparse_attn_triton

    q = torch.randn(batch, queries, heads, size, dtype=torch.bfloat16)
    cache, sinks = torch.randn(batch, context, size, dtype=q.dtype), torch.randn(heads)
    rows = torch.rand(batch, queries, context).topk(chosen).indices.int()

    def expected():
        keys = cache[torch.arange(batch)[:, None, None], rows].float()
        scores = q.float() @ keys.mT * size**-0.5
        totals = torch.logaddexp(scores.logsumexp(-1), sinks)
        return (scores - totals[..., None]).exp() @ keys

    return Case(partial(sparse_attn_triton, q, cache, sinks, rows, size**-0.5), expected)


def nf4_unpack(n, k, block=64):
    from bitsandbytes.backends.triton.kernels_4bit import dequantize_4bit_impl

    packed = torch.randint(256, (n * k // 2,), dtype=torch.uint8)
    scales, out = between(0.02, 0.08, n * k // block), torch.empty(n, k, dtype=torch.bfloat16)

    def run():
        dequantize_4bit_impl(packed, scales, block, "nf4", out.dtype, out)
        return out

    def expected():
        codes = torch.stack([packed >> 4, packed & 15], 1).view(-1, block)
        return (torch.tensor(NF4)[codes.int()] * scales[:, None]).view(n, k)

    return Case(run, expected, tolerance=5e-3)


def residual_norm(tokens, hidden):
    skip_flashinfer_checks()
    from flashinfer.triton.norm import rms_norm_add_residual

    x, before, residual, out = (torch.randn(tokens, hidden, dtype=torch.bfloat16) for _ in range(4))
    weight = torch.randn(hidden, dtype=x.dtype)

    def run():
        rms_norm_add_residual(x, residual, weight, 1e-6, out)
        return out

    def expected():
        return F.rms_norm(x.float() + before, [hidden], weight.float(), 1e-6)

    return Case(run, expected, reset=partial(residual.copy_, before))


# By builder, the arguments of the small and the large case, and then those of their tiny stand-ins for the CPU.
SIZES = {
    int4_in_bytes: [(16, 14336, 4096), (2048, 14336, 4096), (16, 128, 256), (128, 256, 256)],  # Llama-3-8B
    int4_in_words: [(8, 18944, 3584), (1024, 18944, 3584), (8, 64, 256), (144, 64, 256)],  # Qwen2.5-7B
    block_fp8: [(16, 7168, 2048), (4096, 7168, 2048), (16, 128, 256), (80, 128, 256)],  # DeepSeek-V3
    int8_by_rows: [(256, 2048, 5632), (8192, 2048, 5632), (128, 128, 256), (256, 128, 384)],  # TinyLlama
    tf32_by_rows: [(512, 1024, 4096), (16384, 1024, 4096), (48, 128, 128), (256, 128, 256)],  # BERT-large
    padded_head: [(32, 512), (32, 4096), (1, 128), (1, 256)],  # Phi-3-mini
    paged_decode: [(4, 1024, 8), (64, 4096, 8), (2, 64, 1), (2, 256, 2)],  # Llama-3-8B
    gathered_keys: [(16, 1, 8192, 640), (1, 1024, 4096, 640), (2, 1, 96, 64), (1, 2, 160, 128)],  # a latent cache
    nf4_unpack: [(1024, 4096), (14336, 4096), (4, 256), (16, 256)],  # Llama-3-8B
    residual_norm: [(32, 5120), (8192, 5120), (2, 320), (3, 5120)],  # Qwen3-32B
}

"""Time the kernels of style_kernels.py as the yardstick's are timed: measure_styles.py OUT.json [NAME_PART ...]"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "yardstick"))

import measure
import style_kernels as kernels
import torch
import torch.nn.functional as F
from cases import LARGE, LOG2E, Case, blank, configs, cudnn_attention, matmul, normal, tiles
from triton import cdiv, next_power_of_2

ATTENTION = configs("BM BN num_warps num_stages", (128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 3))


def batched(count, m, n, k):
    a, b, c = normal(count, m, k), normal(count, k, n), blank(count, m, n)

    def launch(**cfg):
        grid = (cdiv(m, cfg["BM"]), cdiv(n, cfg["BN"]), count)
        return kernels.batched_matmul[grid](a, b, c, m, n, k, *a.stride(), *b.stride(), *c.stride(), **cfg)

    return Case(launch, LARGE[1:], [c], [a.float() @ b.float()], partial(torch.bmm, a, b), 2 * count * m * n * k)


def split_k(m, n, k):
    a, b, c = normal(m, k), normal(n, k), blank(m, n, dtype=torch.float32)

    def launch(**cfg):
        c.zero_()
        return kernels.split_k_matmul[(cdiv(m, cfg["BM"]) * cdiv(n, cfg["BN"]), cfg["SPLIT"])](a, b, c, m, n, k, **cfg)

    choices = configs("BM BN BK SPLIT num_warps num_stages", (128, 128, 64, 8, 8, 4), (64, 64, 64, 4, 4, 4))
    return Case(launch, choices, [c], [a.float() @ b.float().T], partial(torch.mm, a, b.T), 2 * m * n * k)


def grouped(tokens, experts, n, k, block=128):
    x, weights, out = normal(tokens, k), normal(experts, n, k), blank(tokens, n)
    gates, chosen = torch.rand(tokens, device="cuda"), torch.randint(experts, (tokens,), device="cuda")
    groups = [(chosen == expert).nonzero()[:, 0] for expert in range(experts)]
    padded = [F.pad(group, (0, -len(group) % block), value=tokens) for group in groups]
    owners = torch.tensor([e for e, group in enumerate(padded) for _ in range(len(group) // block)]).int().cuda()
    order, used = torch.cat(padded).int(), torch.tensor([len(owners)]).int().cuda()
    expected = torch.empty(tokens, n, device="cuda")
    for group, weight in zip(groups, weights, strict=True):
        expected[group] = x[group].float() @ weight.float().T * gates[group, None]

    def launch(**cfg):
        grid = ((tokens // block + experts) * cdiv(n, cfg["BN"]),)
        return kernels.grouped_matmul[grid](x, weights, out, order, owners, used, gates, tokens, n, k, **cfg)

    return Case(launch, LARGE[1:], [out], [expected], None, 2 * tokens * n * k)


def block_scaled(m, n, k):
    a, b, c = normal(m, k, dtype=torch.float8_e4m3fn), normal(n, k, dtype=torch.float8_e4m3fn), blank(m, n)
    a_scales, b_scales = torch.rand(m, k // 128, device="cuda"), torch.rand(n // 128, k // 128, device="cuda")
    wide_a = a.float() * a_scales.repeat_interleave(128, 1)
    wide_b = b.float() * b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)

    def launch(**cfg):
        grid = (cdiv(m, cfg["BM"]), cdiv(n, cfg["BN"]))
        return kernels.block_scaled_fp8[grid](a, b, c, a_scales, b_scales, m, n, k, **cfg)

    choices = tiles((128, 128, 128, 8, 4), (64, 128, 128, 4, 4), (64, 128, 128, 4, 3))
    return Case(launch, choices, [c], [wide_a @ wide_b.T], None, 2 * m * n * k)


def attention(heads, s, d, block_pointers):
    q, k, v, out = *(normal(heads, s, d) for _ in range(3)), blank(heads, s, d)

    def launch(**cfg):
        grid, scale = (cdiv(s, cfg["BM"]), heads), LOG2E / d**0.5
        if block_pointers:
            return kernels.attention_block_pointers[grid](q, k, v, out, s, *q.stride()[:2], scale, d, **cfg)
        return kernels.attention_any_length[grid](q, k, v, out, s, scale, d, **cfg)

    expected = F.scaled_dot_product_attention(*(t[:2].float() for t in (q, k, v)))
    return Case(launch, ATTENTION, [out], [expected], None, 4 * heads * s * s * d)


def paged(sequences, heads, longest, d=128, group=16, page=16):
    pages = longest // page
    q, out = normal(sequences, heads, group, d), blank(sequences, heads, group, d)
    caches = [normal(sequences * pages, page, heads, d) for _ in range(2)]
    table = torch.randperm(sequences * pages, device="cuda").int().view(sequences, pages)
    lengths = torch.linspace(longest / 2, longest, sequences).int().cuda()
    k, v = (cache[table[0]].flatten(0, 1)[: lengths[0]].transpose(0, 1).float() for cache in caches)
    arguments = (q, *caches, out, table, lengths, pages, LOG2E / d**0.5, heads, group, d, page)
    choices = configs("BN num_warps num_stages", (64, 4, 3), (64, 4, 2), (128, 4, 3), (32, 2, 3))
    expected = F.scaled_dot_product_attention(q[0].float(), k, v)[None]
    return Case(partial(kernels.attention_paged[(sequences, heads)], *arguments), choices, [out], [expected], None)


def linear(heads, s, d):
    q, k, v, out = *(normal(heads, s, d) for _ in range(3)), blank(heads, s, d)

    def launch(**cfg):
        return kernels.linear_attention[(d // cfg["BV"], heads)](q, k, v, out, s, 1 / d, d, **cfg)

    expected = (q[:2].float() @ k[:2].float().mT).tril() @ v[:2].float() / d
    choices = configs("CHUNK BV num_warps num_stages", (64, 64, 4, 3), (64, 64, 4, 2), (64, 128, 8, 3))
    return Case(launch, choices, [out], [expected], None)


def odd_head(heads, s, d, is_padded):
    q, k, v, out = *(normal(heads, s, d) for _ in range(3)), blank(heads, s, d)

    def launch(**cfg):
        grid, scale = (cdiv(s, cfg["BM"]), heads), LOG2E / d**0.5
        if is_padded:
            return kernels.attention_padded[grid](q, k, v, out, s, scale, d, next_power_of_2(d), **cfg)
        return kernels.attention_unpadded[grid](q, k, v, out, s, scale, d, **cfg)

    expected = F.scaled_dot_product_attention(*(t[:2].float() for t in (q, k, v)))
    return Case(launch, ATTENTION, [out], [expected], partial(cudnn_attention, q, k, v, False), 4 * heads * s * s * d)


def tf32(m, n, k):
    """b lies by rows, so that its k are not adjacent."""
    choices = tiles((128, 256, 32, 8, 3), (128, 128, 32, 8, 4), (128, 128, 32, 4, 4))
    case = matmul(m, n, k, choices, torch.float32, weights_by_row=False)

    def with_tf32():
        torch.set_float32_matmul_precision("high")
        case.library()
        torch.set_float32_matmul_precision("highest")

    return replace(case, library=with_tf32)


def read(count, block=8192):
    """As many bytes as the yardstick's `matmul-int4` has in its weights and scales."""
    words = torch.randint(1 << 20, (count // 4 // block, block), device="cuda", dtype=torch.int32)
    out = blank(len(words), dtype=torch.float32)

    def launch(**cfg):
        return kernels.read_only[(len(words),)](words, out, block, **cfg)

    return Case(launch, configs("num_warps", (4,), (8,), (16,)), [out], [words.amax(1)], None)


CASES = {
    "style/batched": partial(batched, 64, 1024, 1024, 1024),
    "style/split-k": partial(split_k, 512, 512, 65536),
    "style/grouped": partial(grouped, 16384, 8, 4096, 2048),
    "style/block-scaled-fp8": partial(block_scaled, 4096, 7168, 4096),
    "style/tf32-by-rows": partial(tf32, 4096, 4096, 4096),
    "style/small-tiles": partial(matmul, 2048, 2048, 2048, tiles((32, 32, 32, 4, 3), (16, 16, 16, 4, 1))),
    "style/read-int4": partial(read, 14336 * 4096 // 2 + 14336 * 32 * 2),
    "style/attention-head-96": partial(odd_head, 32, 4096, 96, True),
    "style/attention-arange-96": partial(odd_head, 32, 4096, 96, False),
    "style/attention-block-pointers": partial(attention, 32, 4096, 128, True),
    "style/attention-any-length": partial(attention, 32, 4001, 128, False),
    "style/attention-paged": partial(paged, 64, 8, 4096),
    "style/linear-attention": partial(linear, 128, 4096, 128),
}

if __name__ == "__main__":
    measure.CASES = CASES
    sys.exit(measure.main(*sys.argv[1:]))

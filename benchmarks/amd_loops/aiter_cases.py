"""Kernels of AMD's aiter, called through its own wrappers.

The inputs are small enough to simulate, and the configurations are those that aiter picks for a real model's sizes.
"""

import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace

import torch
import triton
import triton.language as tl
from cases.common import Case, attend, blank, integers, normal, shuffled, starts, stretched, tensor, uniform

WIDTH = 8192  # of the weights that a configuration is picked for
HEAD, SCALE = 128, 128**-0.5


def install(checkout):
    """Only aiter's Triton operators are imported. The rest of the package needs ROCm."""
    for name in "aiter", "aiter.ops", "aiter.ops.triton", "aiter.jit", "aiter.jit.utils":
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(checkout / name.replace(".", "/"))]
    sys.modules["aiter.jit.utils.torch_guard"] = SimpleNamespace(torch_compile_guard=lambda **_: lambda plain: plain)
    sys.modules["aiter.jit.utils.chip_info"] = SimpleNamespace(get_cu_num=lambda: 1)
    sys.modules["aiter"].dtypes = dtypes = SimpleNamespace(fp8=own_fp8())
    sys.modules["aiter.utility"] = SimpleNamespace(dtypes=dtypes)
    # Another implementation, which `attention.mha` imports, and whose autotuning keys Triton 3.9 refuses.
    other = "aiter.ops.triton._triton_kernels.flash_attn_triton_amd"
    sys.modules[other] = SimpleNamespace(flash_attn_2=None)
    target = triton.runtime.driver.active.get_current_target()
    sys.modules[f"{other}.utils"] = SimpleNamespace(get_arch=lambda: SimpleNamespace(name=target.arch, is_rdna=False))


def operator(name):
    return import_module(f"aiter.ops.triton.{name}")


def gemm_config(family, rows):
    return operator("utils.gemm_config_utils").get_gemm_config(family, rows, WIDTH, WIDTH + 128)[0]


def own_fp8():
    return operator("utils.types").e4m3_dtype


def gemm(rows):
    config = gemm_config("GEMM-A16W16", rows)
    x, w = normal(min(rows, 256), 2048), normal(256, 2048)
    operator("utils.gemm_config_utils").compute_splitk_params(config, 2048)
    run = operator("gemm.basic.gemm_a16w16").gemm_a16w16
    return Case(lambda: [run(x, w, config=config)], lambda: [x.float() @ w.float().T])


def _quantised(*shape, dtype):
    return integers(-100, 100, *shape, dtype=dtype) if dtype is torch.int8 else normal(*shape, dtype=dtype)


def gemm_with_row_scales(name, dtype=None, batch=()):
    x, w = (_quantised(*batch, 256, 1024, dtype=dtype or own_fp8()) for _ in "xw")
    x_scale, w_scale = uniform(0.5, 1, *batch, 256, 1), uniform(0.5, 1, *batch, 1, 256)
    config = gemm_config(name.upper().replace("GEMM_", "GEMM-"), 4096)
    operator("utils.gemm_config_utils").compute_splitk_params(config, 1024) if "NUM_KSPLIT" in config else None
    run = getattr(operator(f"gemm.{'batched' if batch else 'basic'}.{name}"), name)
    given = w_scale.mT if "per_token" in name else w_scale
    return Case(
        lambda: [run(x, w, x_scale, given, config=config)], lambda: [x.float() @ w.float().mT * x_scale * w_scale]
    )


def gemm_with_block_scales():
    x, w = normal(256, 1024, dtype=own_fp8()), normal(256, 1024, dtype=own_fp8())
    x_scale, w_scale = uniform(0.5, 1, 256, 8), uniform(0.5, 1, 2, 8)
    config = gemm_config("GEMM-A8W8_BLOCKSCALE", 4096)
    run = operator("gemm.basic.gemm_a8w8_blockscale").gemm_a8w8_blockscale
    return Case(
        lambda: [run(x, w, x_scale, w_scale, config=config)],
        lambda: [(x.float() * stretched(x_scale, 1, 128)) @ (w.float() * stretched(w_scale, 128, 128)).T],
    )


def gemm_mxfp4():
    def decoded(packed, scales):
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()
        return torch.cat([sizes, -sizes])[codes] * stretched(torch.exp2(scales - 127.0), 1, 32)

    x, w = (integers(0, 256, 256, 1024, dtype=torch.uint8) for _ in "xw")
    x_scale, w_scale = (integers(124, 128, 64, 256, dtype=torch.uint8).T for _ in "xw")
    config = gemm_config("GEMM-AFP4WFP4", 4096)
    run = operator("gemm.basic.gemm_afp4wfp4").gemm_afp4wfp4
    return Case(
        lambda: [run(x, w, x_scale, w_scale, config=config)], lambda: [decoded(x, x_scale) @ decoded(w, w_scale).T]
    )


def moe(rows):
    """Two experts, each of which gets every token."""
    config = operator("utils.moe_config_utils").get_optimal_moe_config(torch.bfloat16, M=rows)
    block = config["BLOCK_SIZE_M"]
    x, w, out = normal(block, 1024), normal(2, 256, 1024), blank(block, 2, 256)
    weights, experts = uniform(0.2, 1, block, 2), tensor([[0, 1]] * block)
    order = torch.cat([2 * shuffled(block), 2 * shuffled(block) + 1])

    def run():
        routing = weights, experts, order, tensor([0, 1]), tensor([2 * block])
        fused = operator("moe.moe_op").fused_moe
        fused(x, w, out, None, None, None, *routing, True, 2, tl.bfloat16, False, False, False, config=config)
        return [out]

    return Case(run, lambda: [torch.einsum("tk,enk,te->ten", x.float(), w.float(), weights)])


def mha():
    q, k, v = (normal(1, 512, 1, HEAD) for _ in "qkv")
    run = operator("attention.mha").flash_attn_func
    return Case(lambda: [run(q, k, v, causal=True)[0]], lambda: [attend(q[0], k[0], v[0], SCALE)])


def prefill():
    q, k, v, out = (normal(512, 1, HEAD) for _ in "qkvo")

    def run():
        operator("attention.prefill_attention").context_attention_fwd(q, k, v, out, tensor([0]), tensor([512]), 512)
        return [out]

    return Case(run, lambda: [attend(q, k, v, SCALE)])


def _paged(tokens, page):
    """`tokens` dealt out to scattered pages, as [page, token, head, size]; and the table of those pages."""
    table = shuffled(len(tokens) // page)
    cache = torch.empty_like(tokens).unflatten(0, (-1, page))
    cache[table.long()] = tokens.unflatten(0, (-1, page))
    return cache, table[None]


def _paged_pair(k, v, page):
    cache, table = _paged(torch.stack([k, v], 1), page)
    return *(half.contiguous() for half in cache.unbind(2)), table


def paged_prefill():
    q, out, k, v = normal(128, 2, HEAD), blank(128, 2, HEAD), normal(640, 1, HEAD), normal(640, 1, HEAD)
    keys, values, table = _paged_pair(k[:512], v[:512], 16)
    keys = keys.unflatten(-1, (-1, 8)).permute(0, 2, 3, 1, 4).contiguous()
    values, one = values.permute(0, 2, 3, 1).contiguous(), torch.tensor(1.0)

    def run():
        forward = operator("attention.pa_prefill").context_attention_fwd
        forward(q, k[512:], v[512:], out, "auto", keys, values, table, starts([128]), tensor([640]), 128, one, one)
        return [out]

    return Case(run, lambda: [attend(q, k, v, SCALE)])


def paged_decode():
    q, out, k, v = normal(1, 8, HEAD), blank(1, 8, HEAD), normal(256, 1, HEAD), normal(256, 1, HEAD)
    *caches, table = _paged_pair(k, v, 64)
    caches, one = [cache.transpose(1, 2).contiguous() for cache in caches], torch.tensor([1.0])

    def run():
        decode = operator("attention.pa_decode").paged_attention_decode
        decode(out, q, *caches, tensor([250]), table, SCALE, 256, tl.bfloat16, one, one)
        return [out]

    return Case(run, lambda: [attend(q, k[:250], v[:250], SCALE)])


def unified(new):
    q, out, k, v = normal(new, 4, HEAD), blank(new, 4, HEAD), normal(384, 1, HEAD), normal(384, 1, HEAD)
    keys, values, table = _paged_pair(k, v, 64)

    def run():
        lengths = starts([new]), new, tensor([380]), 380
        attention = operator("attention.unified_attention").unified_attention
        attention(q, keys, values, out, *lengths, SCALE, True, (-1, -1), table, 0, None, None, None)
        return [out]

    return Case(run, lambda: [attend(q, k[:380], v[:380], SCALE)])


def extend():
    q, out, k, v = normal(128, 1, HEAD), blank(128, 1, HEAD), normal(640, 1, HEAD), normal(640, 1, HEAD)
    keys, values, table = _paged_pair(k[:512], v[:512], 1)

    def run():
        cached = keys[:, 0], values[:, 0], starts([128]), starts([512]), table[0]
        operator("attention.extend_attention").extend_attention_fwd(
            q, k[512:], v[512:], out, *cached, None, True, None, 128
        )
        return [out]

    return Case(run, lambda: [attend(q, k, v, SCALE)])


def mla_decode():
    q, out, k, scale = normal(1, 16, 576), blank(1, 16, 512), normal(256, 1, 576), 576**-0.5
    cache, table = _paged(k, 1)
    logits = blank(1, 16, 2, 513, dtype=torch.float32)

    def run():
        cached = cache[:, 0], cache[:, 0, :, :512], out, starts([256]), table[0]
        decode = operator("attention.mla_decode_rope").decode_attention_fwd_grouped_rope
        decode(q, *cached, None, 512, 64, None, None, logits, 2, scale)
        return [out]

    return Case(run, lambda: [attend(q, k, k[..., :512], scale)])


def hstu():
    q, k, v = (normal(256, 2, HEAD) for _ in "qkv")

    def run():
        forward = operator("attention.hstu_attention").triton_hstu_attention_fwd
        return [forward(256, SCALE, q, k, v, starts([256]).long(), True, None, 0, 0, None)]

    def expected():
        weights = torch.nn.functional.silu(torch.einsum("qhd,khd->hqk", q.float(), k.float()) * SCALE).tril() / 256
        return [torch.einsum("hqk,khd->qhd", weights, v.float())]

    return Case(run, expected)

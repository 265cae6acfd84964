"""The kernels whose loops are compared: aiter's, the serving set's and the yardstick's."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import aiter_cases as aiter
import cases as serving
import torch
from cases.common import Case

with mock.patch("treadle.install"):  # the kernels are of whichever compiler `import triton` gives
    import yardstick_cases as yardstick


class Entry(NamedTuple):
    build: Callable[..., Case]
    held_out: bool = False  # nothing was tuned on it
    chips: tuple[str, ...] = ("gfx942", "gfx950")
    tritons_settings: tuple[dict, ...] = ({},)  # it is given each, and the best counts


def _of_yardstick(case, bm=None, bn=None, bk=None, warps=4):
    """These have no configuration for AMD's chips, so Triton may try both MFMAs and both values of `kpack`."""
    tile = {key: value for key, value in zip(("BM", "BN", "BK"), (bm, bn, bk), strict=True) if value}

    def build(**settings):
        built = yardstick.CASES.get(case, case)("cpu")

        def run():
            built.launch(**built.config | tile | {"num_warps": warps, "num_stages": 2} | settings)
            return built.outputs

        return Case(run, lambda: built.expected)

    settings = tuple({"matrix_instr_nonkdim": side, "kpack": kpack} for side in (0, 16) for kpack in (1, 2))
    return Entry(build, tritons_settings=settings)


def _of_serving(name, held_out=False, **sizes):
    """At its tiny sizes, but for `sizes`, which give its loop a few trips."""
    recipe = serving.CASES[name]
    return Entry(partial(recipe.builder, **recipe.sizes | recipe.tiny | sizes), held_out)


LOOPS = {
    "aiter/a16w16": Entry(partial(aiter.gemm, 4096)),
    "aiter/a16w16-decode": Entry(partial(aiter.gemm, 32)),
    "aiter/a8w8": Entry(partial(aiter.gemm_with_row_scales, "gemm_a8w8")),
    "aiter/block-scales": Entry(aiter.gemm_with_block_scales),
    "aiter/mxfp4": Entry(aiter.gemm_mxfp4, chips=("gfx950",)),
    "aiter/moe": Entry(partial(aiter.moe, 4096)),
    "aiter/mha": Entry(aiter.mha),
    "aiter/paged-prefill": Entry(aiter.paged_prefill),
    "aiter/paged-decode": Entry(aiter.paged_decode),
    "aiter/unified-prefill": Entry(partial(aiter.unified, 256)),
    "aiter/extend": Entry(aiter.extend),
    "aiter/mla-decode": Entry(aiter.mla_decode),
    "aiter/batched-int8": Entry(partial(aiter.gemm_with_row_scales, "batched_gemm_a8w8", torch.int8, (2,)), True),
    "aiter/moe-decode": Entry(partial(aiter.moe, 16), held_out=True),
    "aiter/prefill": Entry(aiter.prefill, held_out=True),
    "aiter/hstu": Entry(aiter.hstu, held_out=True),
    "serving/sglang-decode": _of_serving("attention/sglang-decode", held_out=True, requests=[(1, 2000)]),
    "serving/vllm-decode": _of_serving("attention/vllm-decode", requests=[(1, 1500)]),
    "serving/vllm-awq-decode": _of_serving("linear/vllm-awq-decode", n=64, k=2048),
    "yardstick/matmul-128": _of_yardstick("matmul", 128, 128, 64),
    "yardstick/matmul-256": _of_yardstick("matmul", 256, 256, 64, warps=8),
    "yardstick/matmul-256-kn": _of_yardstick("matmul-weights-by-column", 256, 256, 64, warps=8),
    "yardstick/matmul-int4": _of_yardstick("matmul-int4", bn=64),
    "yardstick/swiglu": _of_yardstick("swiglu", 128),
    "yardstick/attention-d128": _of_yardstick("attention-d128"),
    "yardstick/attention-d64": _of_yardstick(partial(yardstick.attention, 1, 384, 64, False), warps=8),
    "yardstick/attention-dkdv": _of_yardstick("attention-dkdv"),
}

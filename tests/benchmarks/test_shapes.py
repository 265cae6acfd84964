"""The shapes that the sweep draws, and its kernels."""

import importlib.util
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

SHAPES = Path(__file__).parents[2] / "benchmarks/shapes"
DRAWN = runpy.run_path(str(SHAPES / "drawn_shapes.py"))
_spec = importlib.util.spec_from_file_location("row_kernels", SHAPES / "row_kernels.py")
kernels = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(kernels)


@pytest.fixture
def x():
    return torch.randn(3, 100, generator=torch.Generator().manual_seed(0))


def test_the_drawn_shapes_span_their_ranges():
    rows = [m for m, _, _ in set(DRAWN["matmuls"]())]
    assert len(rows) >= 60 and (min(rows), max(rows)) == (1, 16384) and sum(m % 2 for m in rows) >= 10
    heads, lengths, sizes, _ = zip(*DRAWN["attentions"](), strict=True)
    assert [(min(each), max(each)) for each in (heads, lengths, sizes)] == [(1, 128), (128, 32768), (64, 256)]


@pytest.mark.parametrize(("kernel", "block"), [(kernels.quantise, 128), (kernels.quantise_in_steps, 32)])
def test_quantising(x, kernel, block):
    out, scales = torch.empty(x.shape, dtype=torch.float8_e4m3fn), torch.empty(3)
    kernel[(3,)](x, out, scales, 100, block)
    torch.testing.assert_close(scales, x.abs().amax(1) / 448)
    assert torch.equal(out.float(), (x / scales[:, None]).to(out.dtype).float())


def test_rows_that_take_several_steps(x):
    out, weight = torch.empty_like(x), x[0] + 1
    kernels.softmax_in_steps[(3,)](x, out, 100, 32)
    torch.testing.assert_close(out, x.softmax(1))
    kernels.rms_norm_in_steps[(3,)](x, weight, out, 100, 1e-5, 32)
    torch.testing.assert_close(out, F.rms_norm(x, (100,), weight, 1e-5))

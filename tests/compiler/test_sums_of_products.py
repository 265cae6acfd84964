"""`sum(a * b)` is added up by multiply-adds, in an order that no plan changes."""

import re

import numpy as np
import pytest
from building import normal

import treadle
import treadle.language as tl

PROGRAMS = 7


@treadle.jit
def inner_products(x, y, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr, AXIS: tl.constexpr):
    at = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.sum(tl.load(x + at) * tl.load(y + tl.arange(0, COLUMNS)), AXIS)
    tl.store(out + tl.program_id(0) * sums.numel + tl.arange(0, sums.numel), sums)


def launched(shape, axis, **options):
    x, y = normal(PROGRAMS, *shape, dtype=np.float32), normal(shape[1], dtype=np.float32)
    out = np.zeros((PROGRAMS, shape[1 - axis]), np.float32)
    compiled = inner_products[(PROGRAMS,)](x, y, out, *shape, axis, num_warps=1, **options)
    np.testing.assert_allclose(out, (x.astype(float) * y).sum(1 + axis), atol=2e-5)
    return compiled, out.tobytes()


@pytest.mark.parametrize(("fusion", "counts"), [(True, [2, 14]), (False, [16, 0])])
def test_a_thread_multiplies_once_for_eight_products(fusion, counts, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    compiled, _ = launched((1, 512), 1, enable_fp_fusion=fusion, programs_per_block=1)
    assert [len(re.findall(rf"\b{name}\.rn\.f32", compiled.asm["ptx"])) for name in ("mul", "fma")] == counts


@pytest.mark.parametrize("target", ["sm90", "gfx942"])
@pytest.mark.parametrize(("shape", "axis"), [((1, 32), 1), ((1, 256), 1), ((4, 512), 1), ((8, 128), 0), ((16, 16), 0)])
def test_programs_that_share_a_block_keep_their_bits(shape, axis, target, monkeypatch):
    """Two programs in four warps have more threads each, so a chain's elements must be brought together."""
    monkeypatch.setenv("TREADLE_TARGET", target)
    results = {packed: launched(shape, axis, programs_per_block=packed) for packed in (1, 2, 8)}
    assert len({bits for _, bits in results.values()}) == 1
    assert results[2][0].binary.summary.plan.grid.packed == 2

"""`tools.ragged_tma`: blocks are clipped to a run of rows that the kernel chooses."""

import pytest
import torch
from triton.tools.ragged_tma import atomic_add_ragged, create_ragged_descriptor, load_ragged, store_ragged

import treadle
import treadle.language as tl


@treadle.jit
def move(source, target, start, count, new_start, new_count, AXIS: tl.constexpr):
    for row in range(0, 48, 16):
        place = [0, row, 0] if AXIS else [row, 0, 0]
        block = load_ragged(source, start, count, place, AXIS)
        store_ragged(target, new_start, new_count, place, block + 1, AXIS)
    atomic_add_ragged(target, 0, 3, [0, 0, 0], tl.full(target.block_shape[2:], 5, tl.float32), AXIS)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("target", ["cpu", "sm90", pytest.param("", marks=pytest.mark.gpu, id="gpu")])
def test_blocks_stay_within_their_run(target, axis, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    shape, block = ([2, 100, 32], [2, 16, 32]) if axis else ([100, 2, 32], [16, 2, 32])
    x = torch.arange(6400.0, device="cpu" if target else "cuda").reshape(shape)
    y, expected = torch.zeros_like(x), torch.zeros_like(x)
    move[(1,)](
        create_ragged_descriptor(x, block, axis), create_ragged_descriptor(y, block, axis - 3), 42, 17, 51, 24, axis
    )
    expected.narrow(axis, 0, 3).fill_(5)
    expected.narrow(axis, 51, 24).fill_(1).narrow(axis, 0, 17).add_(x.narrow(axis, 42, 17))
    assert torch.equal(y, expected)


def test_the_last_axis_cannot_be_ragged():
    with pytest.raises(treadle.TreadleError, match=r"axis -1 of \[4, 8\]"):
        create_ragged_descriptor(torch.zeros(4, 8), [4, 8], -1)

"""Lanes combine their parts with as few instructions as give the same bits."""

import numpy as np
import pytest

import treadle
import treadle.language as tl


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")


@treadle.jit
def summaries(x, out):
    values = tl.load(x + tl.arange(0, 1024))
    tl.store(out, tl.sum(values))
    tl.store(out + 1, tl.min(values))
    tl.store(out + 2, tl.max(values))
    tl.store(out + 3, tl.xor_sum(values))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_a_warp_reduces_words_with_one_instruction(dtype):
    x, out = np.random.default_rng(0).integers(0, 2**32, 1024, np.uint32).view(dtype), np.zeros(4, dtype)
    ptx = summaries[(1,)](x, out).asm["ptx"]
    assert ptx.count("redux.sync") == 4 and "shfl.sync.bfly" not in ptx
    assert out.tolist() == [x.sum(dtype=dtype), x.min(), x.max(), np.bitwise_xor.reduce(x)]


@treadle.jit
def later_unless_zero(earlier, later):
    return tl.where(later != 0, later, earlier)


@treadle.jit
def last_set(x, out):
    tl.store(out, tl.reduce(tl.load(x + tl.arange(0, 512)), 0, later_unless_zero))


@pytest.mark.parametrize("count", [1, 37, 130, 512])
def test_lanes_that_hand_their_result_to_other_warps_keep_the_order_of_the_axis(count):
    x, out = np.zeros(512, np.float32), np.zeros(1, np.float32)
    x[:count] = np.arange(1, count + 1)
    ptx = last_set[(1,)](x, out).asm["ptx"]
    assert out[0] == count
    assert ptx.count("selp") == 3 + 5 + 3, "one for each step in a thread, a warp and the block"

"""`tl.exp` keeps subnormal results, although most tiles take the instruction that flushes them."""

import numpy as np
import pytest

import treadle
import treadle.language as tl

SIZE = 4096


@treadle.jit
def powers(x, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(out + at, tl.exp(tl.load(x + at)))


def on(target, x, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", target)
    out = np.zeros(SIZE, np.float32)
    return powers[(1,)](x, out, SIZE).asm["ptx"], out


@pytest.mark.parametrize("others", [0.0, -np.inf, -200.0, np.nan])
@pytest.mark.parametrize("place", range(0, 32, 5))
def test_one_subnormal_result_among_a_threads_elements_is_kept(others, place, monkeypatch):
    """Each thread has 32 elements, in vectors of 4. One of them sweeps the range and both of its ends."""
    x = np.full((8, 128, 4), others, np.float32)
    x[place // 4, :, place % 4] = np.linspace(-106, -87, 128)
    (tested, out), (untested, expected) = (on(target, x.ravel(), monkeypatch) for target in ("sm90", "sm80"))
    assert "ex2.approx.ftz" in tested and "ex2.approx.ftz" not in untested
    assert out.tobytes() == expected.tobytes()
    assert ((out > 0) & (out < np.finfo(np.float32).tiny)).sum() > 100

"""A thread's sines share one copy of the path for huge angles, and each has the bits that it has alone."""

import numpy as np
import pytest
import torch
from snippets import kernel

from treadle.targets.nvidia import assembler

pytestmark = pytest.mark.skipif(not assembler.available(), reason="libdevice comes with ptxas")

SIZE = 256
SPECIAL = [0.0, -0.0, 1e-40, np.inf, -np.inf, np.nan, 105614.99, 105615.0, -105615.0, 1e9, -3e38]


def angles():
    """Some threads have no huge angle, some one in any place, and some several."""
    random = np.random.default_rng(0)
    values = random.uniform(-1000, 1000, SIZE).astype(np.float32)
    values[random.choice(SIZE, 3 * len(SPECIAL), replace=False)] = SPECIAL * 3
    return torch.from_numpy(values)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("function", ["tl.sin", "tl.cos", "libdevice.tan"])
def test_a_group_gives_what_single_elements_give(function, device, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")
    body = f"at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)\ntl.store(out + at, {function}(tl.load(x + at)))"
    apply, x, results = kernel(["x", "out", "BLOCK: tl.constexpr"], body), angles().to(device), []
    for block in 32, SIZE:
        compiled = apply[(SIZE // block,)](x, out := torch.empty_like(x), block, num_warps=1, programs_per_block=1)
        assert compiled.asm["ptx"].count(".local .align") == 1
        results.append(out)
    assert torch.equal(*(each.view(torch.int32) for each in results))
    exact = getattr(torch, function.partition(".")[2])(x.double())
    torch.testing.assert_close(results[1].double(), exact, rtol=1e-6, atol=1e-30, equal_nan=True)

"""On NVIDIA, subnormal f32 numbers are flushed only where Triton's code flushes them."""

import re

import numpy as np
import pytest
from snippets import kernel

from treadle.targets.nvidia import assembler

pytestmark = pytest.mark.skipif(not assembler.available(), reason="needs the extra `cuda`")
TINY = 2.0**-140


def run(expression, x, **options):
    """The result, and the instructions on f32 that gave it."""
    array = np.array([x], "f4")
    launched = kernel(["p"], f"x = tl.load(p)\ntl.store(p, {expression})")[(1,)](array, **options)
    return float(array[0]), re.findall(r"([\w.]+)\.f32 ", launched.asm["ptx"])


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", "sm90")


@pytest.mark.parametrize(
    ("expression", "x", "expected"),
    [
        ("tl.exp(x)", -90, np.exp(-90.0)),
        ("tl.exp(x) + 1e-39", -90, np.exp(-90.0) + 1e-39),
        ("(tl.exp(x) + 1) * tl.exp(x)", -90, np.exp(-90.0)),
        ("libdevice.exp(x)", -90, np.exp(-90.0)),
        ("tl.log(x)", TINY, np.log(TINY)),
        ("tl.log2(x)", TINY, -140),
        ("libdevice.log10(x)", TINY, np.log10(TINY)),
        ("tl.sqrt_rn(x)", TINY, 2.0**-70),
        ("(x * 3) / (x * 4)", TINY, 0.75),
        ("x / 2", TINY, TINY / 2),
        ("tl.div_rn(x, 2)", TINY, TINY / 2),
        ("tl.fdiv(x, 2, approx=True)", TINY, TINY / 2),
        ("(x * 7) % (x * 4)", TINY, 3 * TINY),
        ("libdevice.ldexp(x, 2)", TINY, 4 * TINY),
        ("libdevice.scalbn(x, -140)", 1, TINY),
        ("tl.floor(-x)", TINY, -1),
    ],
)
def test_they_are_kept(expression, x, expected):
    assert run(expression, x)[0] == pytest.approx(expected, rel=1e-4, abs=0)


@pytest.mark.parametrize(
    ("expression", "x", "flushed", "kept", "instruction"),
    [
        ("tl.exp2(x)", -140, 0, TINY, "ex2.approx"),
        ("libdevice.exp2(x)", -140, 0, TINY, "ex2.approx"),
        ("tl.sqrt(x)", TINY, 0, 2.0**-70, "sqrt.approx"),
        ("libdevice.sqrt(x)", TINY, 0, 2.0**-70, "sqrt.approx"),
        ("libdevice.sqrt_rn(x)", TINY, 0, 2.0**-70, "sqrt.rn"),
        ("tl.rsqrt(x)", TINY, np.inf, 2.0**70, "rsqrt.approx"),
        ("libdevice.rsqrt(x)", TINY, np.inf, 2.0**70, "rsqrt.approx"),
        ("libdevice.div_rn(x, 2.0)", TINY, 0, TINY / 2, "div.rn"),
        ("libdevice.fast_dividef(x, 2.0)", TINY, 0, TINY / 2, "div.approx"),
        ("libdevice.add_ru(x, x)", TINY, 0, TINY * 2, "add.rp"),
    ],
)
def test_the_library_flushes_them_in_one_instruction_unless_told_not_to(expression, x, flushed, kept, instruction):
    assert run(expression, x) == (flushed, [f"{instruction}.ftz"])
    assert run(expression, x, enable_reflect_ftz=False) == (kept, [instruction])


def test_the_fast_exponential_flushes():
    assert run("libdevice.fast_expf(x)", -90) == (0, ["mul.rn", "ex2.approx.ftz"])


def test_a_sigmoid_flushes_what_it_cannot_see():
    result, instructions = run("tl.sigmoid(x)", 90)
    assert result == 1 and "ex2.approx.ftz" in instructions and "ex2.approx" not in instructions

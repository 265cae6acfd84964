"""-0.0 keeps its sign through constants and negation, on every target."""

import ml_dtypes
import numpy as np
import pytest
from snippets import array, bf16, e4m3, e5m2, evaluate, kernel

pytestmark = pytest.mark.usefixtures("target")


@pytest.fixture(params=["cpu", "sm90", "sm80", "gfx942"])
def target(request, monkeypatch):
    monkeypatch.setenv("TREADLE_TARGET", request.param)


@pytest.mark.parametrize("type", [e4m3, e5m2, np.float16, bf16, np.float32, np.float64])
def test_negation_flips_the_sign_bit(type):
    limits = ml_dtypes.finfo(type)
    largest = limits.max if type is e4m3 else np.inf
    x = array([0.0, limits.smallest_subnormal, 1.5, largest], type)
    both = np.concatenate([x, -x])
    assert evaluate("-x", x=both).tobytes() == np.concatenate([-x, x]).tobytes()


def test_a_type_with_one_zero_keeps_it():
    x = array([0.0, 2.0], ml_dtypes.float8_e4m3fnuz)
    assert evaluate("tl.where(x == 2.0, -x, -0.0)", x=x).tolist() == [0.0, -2.0]
    assert evaluate("-x", x=x).tolist() == [0.0, -2.0]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("-0.0", [-0.0, -0.0]),
        ("tl.full((2,), -0.0, tl.bfloat16)", [-0.0, -0.0]),
        ("x + -0.0", [0.0, -0.0]),
        ("x + 0.0", [0.0, 0.0]),
        ("x * -0.0", [-0.0, 0.0]),
        ("0.0 - x", [0.0, 0.0]),
        ("-(x * x)", [-0.0, -0.0]),
        ("tl.load(x_p + tl.arange(0, 2), x > 0, -0.0)", [-0.0, -0.0]),
        ("-0.0 if tl.load(x_p) > 0 else 0.0", [0.0, 0.0]),
        ("0.0 if tl.load(x_p) > 0 else -0.0", [-0.0, -0.0]),
    ],
)
def test_the_sign_of_a_zero(expression, expected):
    assert str(evaluate(expression, x=array([0.0, -0.0], "f4")).tolist()) == str(expected)


def test_each_zero_as_a_constexpr_has_its_own_variant():
    fill, out = kernel(["out", "ZERO: tl.constexpr"], "tl.store(out, ZERO)"), np.ones(1, "f4")
    for zero in 0.0, -0.0, 0.0:
        fill[(1,)](out, zero)
        assert str(out[0]) == str(zero)


@pytest.mark.parametrize("target", ["cpu"])
@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("libdevice.add_rd(x, -x)", [-0.0, -0.0]),
        ("libdevice.add_rd(x, x)", [0.0, 2.0]),
        ("libdevice.sub_rd(x, x)", [-0.0, -0.0]),
        ("libdevice.fma_rd(x, x, -x)", [-0.0, -0.0]),
        ("libdevice.cospi(x.to(tl.float64) * 1.5e308)", [1.0, 1.0]),
    ],
)
def test_the_interpreters_library_at_its_edges(target, expression, expected):
    assert str(evaluate(expression, x=array([0, 1], "f4")).tolist()) == str(expected)

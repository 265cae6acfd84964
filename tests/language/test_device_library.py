"""`tl.extra.libdevice` on the CPU, and the rounding that the interpreter is built on."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from snippets import array, evaluate

from treadle.ir import types
from treadle.language.extra.symbols import FUNCTIONS
from treadle.support import numerics

special = torch.special
REFERENCES = {
    **{name: getattr(torch, name) for name in ("acos", "asinh", "erfc", "erfinv", "expm1", "lgamma", "log1p", "tanh")},
    "cospi": lambda x: torch.cos(math.pi * x),
    "sinpi": lambda x: torch.sin(math.pi * x),
    "cyl_bessel_i0": special.i0,
    "cyl_bessel_i1": special.i1,
    "erfcinv": lambda x: torch.erfinv(1 - x),
    "erfcx": special.erfcx,
    "j0": special.bessel_j0,
    "y1": special.bessel_y1,
    "normcdf": special.ndtr,
    "normcdfinv": special.ndtri,
    "rint": torch.round,
}


@pytest.mark.parametrize("name", REFERENCES)
def test_against_torch(name):
    x = array([-7.25, -0.9, -1e-5, 0.3, 0.75, 2.5, 4.5, 30], "f4")
    expected = REFERENCES[name](torch.tensor(x).double())
    np.testing.assert_allclose(evaluate(f"libdevice.{name}(x)", x=x), expected.float(), rtol=3e-6, atol=1e-12)


@pytest.mark.parametrize(
    ("call", "x", "expected"),
    [
        ("round(x)", array([2.5, -0.5], "f4"), [3, -1]),
        ("llrint(x)", array([2.5, 2.0**40], "f8"), [2, 2**40]),
        ("float2uint_ru(x)", array([-3, 1.25], "f4"), [0, 2]),
        ("int2float_rz(x)", array([2**24 + 3, -(2**24) - 3], "i4"), [2**24 + 2, -(2**24) - 2]),
        ("add_ru(x, 1e-30)", array([1, -1], "f4"), [1 + 2**-23, -1 + 2**-24]),
        ("mul_rz(x, x)", array([3e38, 2], "f4"), [float(np.finfo("f4").max), 4]),
        ("sqrt_rd(x)", array([2, 4], "f8"), [math.nextafter(math.sqrt(2), 0), 2]),
        ("pow(x, 3)", array([-2, 0.5], "f4"), [-8, 0.125]),
        ("ilogb(x)", array([0.75, 0], "f4"), [-1, -(2**31)]),
        ("clz(x)", array([0, -1], "i8"), [64, 0]),
        ("brev(x)", array([1, 6], "i4"), [-(2**31), 0x6000_0000]),
        ("mulhi(x, x)", array([-(2**20), 3], "i4"), [256, 0]),
        ("byte_perm(x, 0x55, 0x0114)", array([-2, 0x0102], "i4"), [0xFEFFFF55 - 2**32, 0x02010155]),
        ("isinf(x)", array([-np.inf, np.nan], "f4"), [1, 0]),
    ],
)
def test_exact_results(call, x, expected):
    assert evaluate(f"libdevice.{call}", "f8", x=x).tolist() == expected


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function_gives_its_declared_type_on_tiles_and_scalars(name):
    for arguments, (_, result) in FUNCTIONS[name].items():
        tiles = [f"x.to(tl.{type.codegen_name()})" for type in arguments]
        scalars = [f"tl.full((), 1, tl.{type.codegen_name()})" for type in arguments]
        text = f"y = libdevice.{name}({', '.join(tiles)}); z = libdevice.{name}({', '.join(scalars)}); "
        text += f"tl.join(y, z).to(tl.int{result.primitive_bitwidth}, bitcast=True)"
        bits = evaluate(text, "i8", (4, 2), x=array([1, 0, -3, 7], "i4"))
        assert bits[0, 0] == bits[0, 1]


def nearest(exact, dtype):
    """The number of `dtype` that is nearest to a Fraction, by comparing the neighbours of a guess."""
    type = numerics.numpy_type(dtype)
    guess = int(numerics.bits_of(np.array(float(exact)).astype(type)))
    around = np.array([max(guess - 1, 0), guess, guess + 1], f"u{type.itemsize}")
    ranked = [
        (abs(Fraction(float(x)) - exact), int(n) & 1, float(x))
        for n, x in zip(around, around.view(type), strict=True)
        if np.isfinite(x)
    ]
    return min(ranked)[2]


@pytest.mark.parametrize("dtype", [types.f16, types.bf16, types.f32, types.f64], ids=str)
def test_fma_rounds_once(dtype):
    rng, type = np.random.default_rng(0), numerics.numpy_type(dtype)
    a, b, noise = rng.standard_normal((3, 2000))
    a, b = a.astype(type), b.astype(type)
    c = np.where(noise > 0, -(a * b), (noise * 2.0 ** rng.integers(-60, 3, 2000)).astype(type))
    with np.errstate(all="ignore"):
        got = numerics.fma(a, b, c, dtype)
    exact = [Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)) for x, y, z in zip(a, b, c, strict=True)]
    assert got.astype("f8").tolist() == [nearest(value, dtype) for value in exact]


def test_narrowing_rounds_once():
    just_above_a_tie = [np.array([1 + 2**-8 + 2**-40]), np.array([2**60 + 2**52 + 1]), array([2**30 + 2**22 + 1], "i4")]
    got = [float(numerics.convert(x, types.bf16)[0]) for x in just_above_a_tie]
    assert got == [1 + 2**-7, 2**60 + 2**53, 2**30 + 2**23]

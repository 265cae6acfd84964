"""The vector ALU's float arithmetic. Approximate instructions give the correctly rounded value."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import cache, partial, reduce

import numpy as np

from treadle.simulator.amdgcn.decoding import Decoding, family
from treadle.simulator.amdgcn.scalars import RELATIONS
from treadle.simulator.amdgcn.vectors import (
    clamped,
    define,
    dtype_of,
    join,
    lanewise,
    operation,
    running,
    source,
    target,
)
from treadle.simulator.code import Array, Lanewise
from treadle.simulator.rounding import BF16, F16, F32, exactly, fma64, odd_sum
from treadle.simulator.warp import Run

_APPROXIMATE: dict[str, Lanewise] = {
    "exp": np.exp2,
    "log": np.log2,
    "rcp": np.reciprocal,
    "rcp_iflag": np.reciprocal,
    "rsq": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "sin": lambda turns: np.sin(2 * np.pi * (turns - np.rint(turns))),
    "cos": lambda turns: np.cos(2 * np.pi * (turns - np.rint(turns))),
}
_RELATIONS: dict[str, Lanewise] = RELATIONS | {
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
}


def _double(x: Array) -> Array:
    return x.astype(np.float64)


def fma(a: Array, b: Array, c: Array) -> Array:
    """In float64, such that narrowing it to the sources' type rounds once."""
    return fma64(a, b, c) if a.itemsize == 8 else odd_sum(_double(a) * b, _double(c))


def _unfused(a: Array, b: Array, c: Array) -> Array:
    """The old multiply-add, which rounds its product and knows no subnormal numbers."""
    flush = (F32 if a.itemsize == 4 else F16).flush
    return flush(flush(flush(a) * flush(b)) + flush(c))


def extremum(choose: np.ufunc, a: Array, b: Array) -> Array:
    """`choose`, with -0 below +0. The addition makes a NaN quiet, as LLVM expects of `v_max`."""
    return np.where(a == b, np.where(np.signbit(a) == (choose in (np.fmin, np.minimum)), a, b), choose(a, b) + -0.0)


minimum, maximum = partial(extremum, np.fmin), partial(extremum, np.fmax)


def _median(a: Array, b: Array, c: Array) -> Array:
    middle = maximum(minimum(a, b), minimum(maximum(a, b), c))
    return np.where(np.isnan(a) | np.isnan(b) | np.isnan(c), minimum(minimum(a, b), c), middle)


def _approximate(function: Lanewise, x: Array) -> Array:
    """The f32 forms know no subnormal numbers, whatever the mode."""
    result: Array = F32.flush(function(F32.flush(_double(x)))) if x.itemsize == 4 else function(_double(x))
    return result


def _fraction(x: Array) -> Array:
    below_one: Array = np.minimum(x - np.floor(x), np.nextafter(x.dtype.type(1), x.dtype.type(0)))
    return below_one


def _exponent(x: Array) -> Array:
    """The biased exponent field."""
    facts = np.finfo(x.dtype)
    field: Array = x.view(f"i{x.itemsize}") >> facts.nmant & (1 << facts.nexp) - 1
    return field


def _classify(x: Array, classes: Array) -> Array:
    """Bits 0 and 1 are signalling and quiet NaN, and bits 2 to 9 run from -inf to +inf."""
    facts = np.finfo(x.dtype)
    size = np.select([np.isinf(x), np.abs(x) >= facts.tiny, x != 0], [3, 2, 1], 0)  # infinite, normal, subnormal, zero
    is_quiet = (x.view(f"i{x.itemsize}") >> (facts.nmant - 1)) & 1
    bit_of_number = np.where(np.signbit(x), 5 - size, 6 + size)
    bit = np.where(np.isnan(x), is_quiet, bit_of_number)
    member: Array = (classes >> bit) & 1 == 1
    return member


def _scale_step(x: Array) -> int:
    return 64 if x.itemsize == 4 else 128


def _divide_scale(x: Array, below: Array, above: Array) -> tuple[Array, Array]:
    """Scales a term of `above / below` so that Newton's steps meet no subnormal, and says if the quotient changed."""
    facts, step = np.finfo(x.dtype), _scale_step(x)
    huge = _exponent(above) - _exponent(below) >= facts.maxexp * 3 // 4
    tiny, huge_divisor = np.abs(_double(above) / below) < facts.tiny, np.abs(below) > 1 / facts.tiny
    max_small_exponent = 53 if x.itemsize == 8 else 23
    cases = (  # a condition, the power of two that scales `x`, and whether that changes the quotient
        (huge, np.where(x == below, step, 0), True),
        (np.abs(below) < facts.tiny, step, False),
        (huge_divisor & tiny, np.where(x == below, -step, 0), True),
        (huge_divisor, -step, False),
        (tiny, np.where(x == above, step, 0), True),
        (_exponent(above) <= max_small_exponent, step, False),
    )
    conditions, powers, changed = zip(*cases, strict=True)
    defined = (above != 0) & (below != 0)
    scaled = np.where(defined, np.ldexp(x, np.select(conditions, powers)), np.nan)
    return scaled, defined & np.select(conditions, changed, False)


def _divide_fma(a: Array, b: Array, quotient: Array, changed: Array) -> Array:
    """The last of Newton's steps, which undoes the scaling before it rounds."""
    scale = np.ldexp(1.0, changed * np.where(np.abs(quotient) >= 1, _scale_step(a), -_scale_step(a)))
    result: Array = fma(a, b, quotient) * scale
    if a.itemsize == 8 and changed.any():
        return exactly(lambda x, y, z, by: (x * y + z) * by, result, "even", a, b, quotient, scale)
    return result


def _divide_fixup(quotient: Array, below: Array, above: Array) -> Array:
    facts, ordinary = np.finfo(quotient.dtype), np.isfinite(above) & np.isfinite(below) & (above != 0) & (below != 0)
    vanishes = _exponent(above) - _exponent(below) < facts.minexp - facts.nmant - 1
    size = np.where(vanishes, 0, np.where(np.isnan(quotient), np.inf, np.abs(quotient)))
    return np.where(ordinary, np.where(np.signbit(above) != np.signbit(below), -size, size), above / below)


@cache
def _two_over_pi() -> int:
    """Its first 1,201 bits, by Machin's formula."""

    def arctangent_of_inverse(n: int) -> int:
        return sum((-1 if k % 2 else 1) * ((1 << 1300) // n ** (2 * k + 1) // (2 * k + 1)) for k in range(300))

    return (2 << 1300 + 1201) // (16 * arctangent_of_inverse(5) - 4 * arctangent_of_inverse(239))


def _trigonometric_segment(x: Array, segment: Array) -> Array:
    """53 bits of 2/pi, from where they matter for reducing `x`."""

    def one(exponent: int, segment: int) -> float:
        shift = (segment & 31) * 53 + max(exponent - 1077, 0)
        bits = (_two_over_pi() << shift >> (1201 - 53)) % 2**53
        scale = 128 if exponent >= 1968 else 0
        return float(bits * Fraction(2) ** (scale - 53 - shift))

    return np.array([*map(one, _exponent(x).tolist(), segment.tolist())])


def _define_for(t: str) -> None:
    one, two, three = f"{t}: {t}", f"{t}: {t} {t}", f"{t}: {t} {t} {t}"
    integer = "i16" if t == "f16" else "i32"
    define(f"add_{t}", two, np.add)
    define(f"sub_{t}", two, np.subtract)
    define(f"subrev_{t}", two, lambda a, b: b - a)
    define(f"mul_{t}", two, np.multiply)
    for name in ("fma", "fma_legacy", "fmaak", "fmamk"):
        define(f"{name}_{t}", three, fma)
    define(f"fmac_{t}", f"{two} ={t}", fma)
    define(f"min_{t}", two, minimum)
    define(f"max_{t}", two, maximum)
    define(f"med3_{t}", three, _median)
    for name, choose in {"min": np.fmin, "max": np.fmax, "minimum": np.minimum, "maximum": np.maximum}.items():
        define(f"{name}3_{t}", three, partial(lambda step, *values: reduce(step, values), partial(extremum, choose)))
    for name, function in {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "rndne": np.rint}.items():
        define(f"{name}_{t}", one, function)
    for name, approximated in _APPROXIMATE.items():
        define(f"{name}_{t}", one, partial(_approximate, approximated))
    define(f"fract_{t}", one, _fraction)
    define(f"ldexp_{t}", f"{one} {integer}", lambda x, by: np.ldexp(_double(x), by))
    define(f"frexp_mant_{t}", one, lambda x: np.frexp(x)[0])
    define(f"frexp_exp_{integer}_{t}", f"{integer}: {t}", lambda x: np.where(np.isfinite(x), np.frexp(x)[1], 0))
    define(f"cmp_class_{t}", f"mask: {t} u32", _classify)
    define(f"div_fixup_{t}", three, _divide_fixup)
    if t != "f64":
        for name in ("mad", "madak", "madmk"):
            define(f"{name}_{t}", three, _unfused)
        define(f"mac_{t}", f"{two} ={t}", _unfused)
    if t != "f16":
        define(f"div_scale_{t}", f"{t} mask: {t} {t} {t}", _divide_scale)
        define(f"div_fmas_{t}", f"{three} vcc", _divide_fma)


for _type in ("f16", "f32", "f64"):
    _define_for(_type)
define("trig_preop_f64", "f64: f64 u32", _trigonometric_segment)
define("pack_b32_f16", "u32: f16 f16", join)


@family(r"v_cmp_(?:(n?)(eq|lg|lt|le|gt|ge|o)|(u))_(f16|f32|f64)")
def _compare(d: Decoding, negated: str | None, relation: str | None, unordered: str | None, type: str) -> Run:
    test = _RELATIONS[relation or "o"]
    function = (lambda a, b: ~test(a, b)) if negated or unordered else test
    return lanewise(d, operation(f"mask: {type} {type}", function))


@family(r"v_fma_mix(?:_f32|(lo|hi)_f16)")
def _mixed(d: Decoding, half: str | None) -> Run:
    """`op_sel_hi` says which sources are f16, and `op_sel` in which half."""
    destination, *texts = d.expect(4)
    readers = [
        source(d, text, "f16", f"WORD_{high}") if narrow else source(d, text, "f32")
        for text, narrow, high in zip(texts, d.numbers("op_sel_hi"), d.numbers("op_sel"), strict=False)
    ]
    place = ("f16", f"WORD_{int(half == 'hi')}", "UNUSED_PRESERVE") if half else ("f32",)
    function = clamped(d, operation("f32:", lambda a, b, c: fma(a, b, c).astype(dtype_of("f32"))))
    return running(function, readers, target(d, destination, *place))


def widener(chip: str, type: str) -> Callable[[Array], Array]:
    """From 16-bit floats to float64, as the dot and matrix instructions see them: CDNA2's flush subnormals."""
    format = F16 if type == "f16" else BF16
    return (lambda bits: format.flush(format.widen(bits))) if chip == "gfx90a" else format.widen


@family(r"v_dot2(c?)_f32_(f16|bf16)")
def _dot(d: Decoding, accumulates: str, type: str) -> Run:
    widen = widener(d.chip, type)

    def function(a: Array, b: Array, c: Array) -> Array:
        low, high = (widen((a >> shift).astype(np.uint16)) * widen((b >> shift).astype(np.uint16)) for shift in (0, 16))
        total: Array = low + high + c
        return total

    return lanewise(d, operation(f"f32: u32 u32 {'=' * len(accumulates)}f32", function))

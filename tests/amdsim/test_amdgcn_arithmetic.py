"""LLVM turns one operation into whatever instructions it takes; the simulator's result must be NumPy's.

So LLVM's knowledge of the instruction set, and not the decoder's, says what each instruction means.
"""

import re
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from waves import CHIPS, elementwise

from treadle.simulator.rounding import exactly

DTYPES = {"half": np.float16, "bfloat": ml_dtypes.bfloat16, "float": np.float32, "double": np.float64}
DTYPES |= {f"i{bits}": np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def samples(type, count, seed):
    """Any bits, moderate numbers and the edges, shuffled."""
    dtype, random = np.dtype(DTYPES[type]), np.random.default_rng(seed)
    values = np.frombuffer(random.bytes(count * dtype.itemsize), dtype).copy()
    if type[0] == "i":
        top = 1 << 8 * dtype.itemsize - 1
        edges, moderate = np.array([0, 1, top - 1, top, 2 * top - 1], dtype), random.integers(-99, 99, count)
    else:
        facts, moderate = ml_dtypes.finfo(dtype), random.normal(0, 30, count)
        edges = np.array([0, 1, 0.5, 2.5, np.inf, facts.max, facts.tiny, facts.smallest_subnormal, np.nan], dtype)
        edges, values[np.isnan(values)] = np.concatenate([edges, -edges]), np.nan
    kind = random.integers(3, size=count)
    return np.select([kind == 0, kind == 1], [moderate.astype(dtype), random.choice(edges, count)], values)


def check(chip, body, types, result, reference, width=1, uniform=False, count=256):
    """In `body`, {t} is the first source's type, {r} the result's, {p} a condition's, and #5 a constant."""
    count = 24 if uniform else count
    arrays = [samples(type, count * width, seed) for seed, type in enumerate(types)]
    spelt = {type: type if width == 1 else f"<{width} x {type}>" for type in (*types, result, "i1")}
    body = body.format(t=spelt[types[0]], r=spelt[result], p=spelt["i1"])
    body = re.sub(r"#(\S+)", r"\1" if width == 1 else rf"splat ({result} \1)", body)
    inputs = [(spelt[type], array.reshape(count, width)) for type, array in zip(types, arrays, strict=True)]
    found = elementwise(chip, body, inputs, (spelt[result], np.zeros((count, width), DTYPES[result])), uniform).ravel()
    expected = np.asarray(reference(*arrays)).astype(found.dtype)
    bits = f"u{found.itemsize}"
    wrong = (found.view(bits) != expected.view(bits)) & ((found == found) | (expected == expected))
    assert not wrong.any(), (body, [array[wrong][:4] for array in arrays], found[wrong][:4], expected[wrong][:4])


def call(name, count, more=""):
    return f"%r = call {{r}} @llvm.{name}({', '.join(f'{{t}} %{x}' for x in 'abc'[:count])}{more})"


def exact(function, signed=False):
    """`function` of Python's integers, and of their width in bits."""

    def reference(*arrays):
        bits, views = 8 * arrays[0].itemsize, [x.view(f"i{x.itemsize}") if signed else x for x in arrays]
        rows = zip(*(view.tolist() for view in views), strict=True)
        return np.array([function(bits, *row) % 2**bits for row in rows], np.uint64)

    return reference


def toward_zero(a, b):
    return int(Fraction(a, b))


def saturated(n, value):
    return min(max(value, -(2 ** (n - 1))), 2 ** (n - 1) - 1)


ODD = "%h = or {t} %b, #5\n%d = and {t} %h, #-3\n"  # a divisor that is neither 0 nor -1
SHORT = "%s = and {t} %b, #{last}\n"
INTEGERS = {
    "%r = add {t} %a, %b": exact(lambda n, a, b, c: a + b),
    "%r = sub {t} %a, %b": exact(lambda n, a, b, c: a - b),
    "%m = mul {t} %a, %b\n%r = add {t} %m, %c": exact(lambda n, a, b, c: a * b + c),
    "%m = xor {t} %a, %b\n%n = and {t} %m, %c\n%r = xor {t} %n, %b": exact(lambda n, a, b, c: (a ^ b) & c ^ b),
    ODD + "%r = udiv {t} %a, %d": exact(lambda n, a, b, c: a // ((b | 5) & ~2)),
    ODD + "%r = sdiv {t} %a, %d": exact(lambda n, a, b, c: toward_zero(a, (b | 5) & ~2), True),
    "%r = srem {t} %a, #7": exact(lambda n, a, b, c: a - 7 * toward_zero(a, 7), True),
    SHORT + "%r = shl {t} %a, %s": exact(lambda n, a, b, c: a << b % n),
    SHORT + "%r = lshr {t} %a, %s": exact(lambda n, a, b, c: a >> b % n),
    SHORT + "%r = ashr {t} %a, %s": exact(lambda n, a, b, c: a >> b % n, True),
    "%s = shl {t} %a, #2\n%r = ashr {t} %s, #5": lambda a, b, c: (a << 2).view(f"i{a.itemsize}") >> 5,
    "%s = icmp slt {t} %a, %b\n%r = select {p} %s, {t} %c, {t} %a": exact(lambda n, a, b, c: c if a < b else a, True),
    "%s = icmp uge {t} %a, %b\n%r = select {p} %s, {t} %c, {t} %a": exact(lambda n, a, b, c: c if a >= b else a),
    call("smin", 2): exact(lambda n, a, b, c: min(a, b), True),
    call("umax", 2): exact(lambda n, a, b, c: max(a, b)),
    call("abs", 1, ", i1 0"): exact(lambda n, a, b, c: abs(a), True),
    call("sadd.sat", 2): exact(lambda n, a, b, c: saturated(n, a + b), True),
    call("usub.sat", 2): exact(lambda n, a, b, c: max(a - b, 0)),
    call("ctpop", 1): exact(lambda n, a, b, c: a.bit_count()),
    call("ctlz", 1, ", i1 0"): exact(lambda n, a, b, c: n - a.bit_length()),
    call("cttz", 1, ", i1 0"): exact(lambda n, a, b, c: (a & -a).bit_length() - 1 if a else n),
    call("bitreverse", 1): exact(lambda n, a, b, c: int(f"{a:0{n}b}"[::-1], 2)),
    call("fshr", 3): exact(lambda n, a, b, c: (a << n | b) >> c % n),
}


@pytest.mark.parametrize(
    ("chip", "type", "width", "uniform"),
    [
        *[("gfx942", type, 1, uniform) for type in ("i16", "i32", "i64") for uniform in (False, True)],
        ("gfx942", "i16", 2, False),
        ("gfx942", "i8", 4, False),
        ("gfx90a", "i64", 1, False),
        ("gfx950", "i16", 1, False),
        ("gfx950", "i32", 1, False),
    ],
)
def test_integers(chip, type, width, uniform):
    for body, reference in INTEGERS.items():
        body = body.replace("{last}", str(int(type[1:]) - 1))
        check(chip, body, [type] * 3, type, reference, width, uniform, count=128)


def fused(a, b, c):
    wide = [x.astype(np.float64) for x in (a, b, c)]
    guess = np.where(np.isinf(c) & np.isfinite(a) & np.isfinite(b), wide[2], wide[0] * wide[1] + wide[2])
    if a.itemsize == 8:
        return exactly(lambda x, y, z: x * y + z, guess, "even", *wide)
    down, up = (exactly(lambda x, y, z: x * y + z, guess, direction, *wide) for direction in ("down", "up"))
    return np.where(down.view(np.int64) & 1, down, up)


def zero_aware(choose, negative):
    def reference(a, b, c):
        sign = np.signbit(a) | np.signbit(b) if negative else np.signbit(a) & np.signbit(b)
        return np.where((a == 0) & (b == 0), np.where(sign, -0.0, 0.0), choose(a, b))

    return reference


FLOATS = {
    "%r = fadd {t} %a, %b": lambda a, b, c: a + b,
    "%n = call {t} @llvm.fabs({t} %b)\n%r = fsub {t} %a, %n": lambda a, b, c: a - abs(b),
    "%n = fneg {t} %a\n%r = fmul {t} %n, %b": lambda a, b, c: -a * b,
    "%m = fmul {t} %a, #0.5\n%r = fadd {t} %m, #3.0": lambda a, b, c: a / 2 + 3,
    "%r = fdiv {t} %a, %b": lambda a, b, c: a / b,
    call("fma", 3): fused,
    call("sqrt", 1): lambda a, b, c: np.sqrt(a),
    call("floor", 1): lambda a, b, c: np.floor(a),
    call("roundeven", 1): lambda a, b, c: np.rint(a),
    call("copysign", 2): lambda a, b, c: np.copysign(a, b),
    call("minnum", 2): zero_aware(np.fmin, True),
    call("maximum", 2): zero_aware(np.maximum, False),
    "%s = fcmp ule {t} %a, %b\n%r = select {p} %s, {t} %c, {t} %a": lambda a, b, c: np.where(a > b, a, c),
    "%s = fcmp one {t} %a, %b\n%r = select {p} %s, {t} %c, {t} %b": lambda a, b, c: np.where((a < b) | (a > b), c, b),
    "%s = call {p} @llvm.is.fpclass({t} %a, i32 530)\n%r = select {p} %s, {t} %c, {t} %b": lambda a, b, c: np.where(
        np.isnan(a) | (a == np.inf) | (a < 0) & (a > -np.finfo(a.dtype).tiny), c, b
    ),
}


@pytest.mark.parametrize(
    ("chip", "type", "width"),
    [
        *[("gfx942", type, width) for type in ("half", "float") for width in (1, 2)],
        ("gfx942", "double", 1),
        ("gfx90a", "float", 2),
        ("gfx950", "half", 2),
        ("gfx950", "float", 1),
    ],
)
def test_floats(chip, type, width):
    for body, reference in FLOATS.items():
        count = 4096 if "fdiv" in body else 256
        check(chip, body, [type] * 3, type, reference, width, count=count)


def to_integer(dtype):
    limits = np.iinfo(dtype)

    def limited(x):
        return 0 if x != x else int(min(max(x, limits.min), limits.max))

    return lambda a: np.array([*map(limited, a.astype(np.float64).tolist())], dtype)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("width", [1, 2])
def test_conversions(chip, width):
    for wide, narrow in (("float", "half"), ("float", "bfloat"), ("double", "float"), ("double", "half")):
        check(chip, "%r = fptrunc {t} %a to {r}", [wide], narrow, lambda a: a, width)
        check(chip, "%r = fpext {t} %a to {r}", [narrow], wide, lambda a: a, width)
    for integer, real in (("i8", "float"), ("i16", "half"), ("i32", "float"), ("i64", "float"), ("i64", "double")):
        check(chip, "%r = uitofp {t} %a to {r}", [integer], real, lambda a: a, width)
        check(chip, "%r = sitofp {t} %a to {r}", [integer], real, lambda a: a.view(f"i{a.itemsize}"), width)
        for sign, kind in ("si", "uu"):
            check(
                chip, call(f"fpto{sign}i.sat", 1), [real], integer, to_integer(f"{kind}{int(integer[1:]) // 8}"), width
            )


def test_the_rounding_direction_follows_the_mode():
    def rounded_down(a):
        nearest = a.astype(np.float16)
        return np.where(nearest > a, np.nextafter(nearest, np.float16(-np.inf)), nearest)

    check("gfx942", call("fptrunc.round", 1, ', metadata !"round.downward"'), ["float"], "half", rounded_down)


@pytest.mark.parametrize(
    ("chip", "name", "format"),
    [
        ("gfx942", "fp8", ml_dtypes.float8_e4m3fnuz),
        ("gfx942", "bf8", ml_dtypes.float8_e5m2fnuz),
        ("gfx950", "fp8", ml_dtypes.float8_e4m3fn),
        ("gfx950", "bf8", ml_dtypes.float8_e5m2),
    ],
)
def test_each_chip_has_its_own_eight_bit_floats(chip, name, format):
    def pack(a, b, c):
        low, high = (x.astype(format).view(np.uint8).astype(np.uint32) for x in (a, b))
        return c & 0xFFFF | low << 16 | high << 24

    def unpack(a):
        return (a >> 16).astype(np.uint8).view(format)

    check(chip, call(f"amdgcn.cvt.f32.{name}", 1, ", i32 2"), ["i32"], "float", unpack)
    check(chip, call(f"amdgcn.cvt.pk.{name}.f32", 2, ", i32 %c, i1 1"), ["float", "float", "i32"], "i32", pack)


def test_mixed_precision_and_dots():
    widened = "%x = fpext half %a to float\n%y = fpext half %b to float\n"
    body = widened + "%r = call float @llvm.fma(float %x, float %y, float %c)"
    check("gfx942", body, ["half", "half", "float"], "float", lambda a, b, c: fused(np.float32(a), b, c))

    def dot(a, b, c):
        return (a.view(np.int8).astype(np.int64) * b.view(np.int8)).reshape(-1, 4).sum(1) + c

    check("gfx942", call("amdgcn.sdot4", 3, ", i1 0"), ["i32"] * 3, "i32", dot)


def test_approximate_instructions_flush_subnormals_and_llvm_makes_up_for_it():
    powers = np.linspace(-148, 20, 64, dtype=np.float32)
    exact = np.exp2(powers.astype(np.float64)).astype(np.float32)
    full, bare = (
        elementwise("gfx942", f"%r = call float @llvm.{name}(float %a)", [("float", powers)], ("float", powers.copy()))
        for name in ("exp2", "amdgcn.exp2")
    )
    np.testing.assert_array_max_ulp(full, exact, 1)
    np.testing.assert_array_equal(bare, np.where(powers < -126, 0, exact))

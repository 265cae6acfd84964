"""Float arithmetic, scalar and packed. An approximate instruction gives the correctly rounded value here."""

from __future__ import annotations

import operator
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from treadle.simulator.code import Array, Lanewise
from treadle.simulator.decoding import Unknown
from treadle.simulator.ptx.decoding import Decoding, decodes
from treadle.simulator.ptx.symbols import storage
from treadle.simulator.rounding import BF16, E4M3, E5M2, F16, F32, F64, TF32, Direction, Format, exactly, fma64, odd_sum
from treadle.simulator.warp import Run

FORMATS = {"f16": F16, "bf16": BF16, "f32": F32, "f64": F64, "tf32": TF32, "e4m3": E4M3, "e5m2": E5M2}
DIRECTIONS: dict[str, Direction] = {"rn": "even", "rna": "away", "rz": "zero", "rm": "down", "rp": "up"}

_NEAREST: dict[str, Lanewise] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
}
_APPROXIMATE: dict[str, Lanewise] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "lg2": np.log2,
    "ex2": np.exp2,
    "tanh": np.tanh,
}
_OPERANDS = {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3, "mad": 3}


def format_of(type: str) -> Format:
    if type.removesuffix("x2") not in FORMATS:
        raise Unknown(f".{type} is not a float type")
    return FORMATS[type.removesuffix("x2")]


def packed(type: str, function: Lanewise) -> Lanewise:
    """`function` on the bits of single values, as a function on the bits of `type`, which may hold two."""
    if not type.endswith("x2"):
        return function
    half, whole = format_of(type).bits, storage(type)
    return lambda *operands: function(*[x.view(half) for x in operands]).view(whole)


def flush_bits(format: Format, bits: Array) -> Array:
    sign = 1 << 8 * bits.itemsize - 1
    return np.where(bits & sign - 1 < 1 << format.fraction_bits, bits & sign, bits)


def canonical_nan(format: Format) -> int:
    return int(np.iinfo(format.bits).max >> 1)


def clamping(d: Decoding) -> Callable[[Array], Array] | None:
    """What .sat or .relu does to values."""
    if d.flag("sat"):
        return lambda values: np.where(values > 0, np.minimum(values, 1), 0.0)
    return (lambda values: np.where(values <= 0, 0.0, values)) if d.flag("relu") else None


def _odd_result(opcode: str, direction: Direction) -> Lanewise:
    """For values of 32 bits or fewer: the result in float64, exact or rounded to odd.

    A quotient or root of such values is never so near one of them that float64 rounds onto it.
    """
    sums: dict[str, Lanewise] = {
        "add": lambda a, b: odd_sum(a, b, direction),
        "sub": lambda a, b: odd_sum(a, -b, direction),
        "fma": lambda a, b, c: odd_sum(a * b, c, direction),
    }
    return sums.get(opcode) or _NEAREST[opcode]


def _directed_double(opcode: str, direction: Direction) -> Lanewise:
    if opcode == "fma":
        return lambda a, b, c: fma64(a, b, c, direction)
    if direction == "even":
        return _NEAREST[opcode]
    if opcode in ("add", "sub"):
        return lambda a, b: fma64(b, np.full_like(b, 1.0 if opcode == "add" else -1.0), a, direction)
    rational: dict[str, Lanewise] = {
        "mul": operator.mul,
        "div": operator.truediv,
        "rcp": lambda x: 1 / x,
        "sqrt": _root,
    }
    return lambda *operands: exactly(rational[opcode], _NEAREST[opcode](*operands), direction, *operands)


def _root(x: Fraction) -> Fraction:
    """Not the root, but on the same side of the nearest float64: one step of Newton's method."""
    nearest = Fraction(float(np.sqrt(float(x))))
    return nearest + (x - nearest * nearest) / (4 * nearest)


def _single_fma(a: Array, b: Array, c: Array) -> Array:
    product = np.multiply(a.view(np.float32), b.view(np.float32), dtype=np.float64)
    total = product + c.view(np.float32)
    # Rounding twice goes wrong only if the first lands on a tie, whose low bits are zero.
    if np.count_nonzero(total.view(np.uint64) & 0x0FFF_FFFF) < len(total):
        total = odd_sum(product, c.view(np.float32).astype(np.float64))
    return np.asarray(total.astype(np.float32).view(np.uint32))


@decodes("add sub mul div fma mad rcp sqrt rsqrt sin cos lg2 ex2 tanh", floats=True)
def _arithmetic(d: Decoding) -> Run:
    type, opcode = d.type(), "fma" if d.opcode == "mad" else d.opcode
    format, flushes, clamp = format_of(type), d.flag("ftz"), clamping(d)
    rounding = d.take("rn", "rz", "rm", "rp", "approx", "full") or "rn"
    direction, operands = DIRECTIONS.get(rounding, "even"), [type] * _OPERANDS.get(opcode, 1)
    if type == "f32" and opcode in ("add", "sub", "fma") and (narrow := d.take("f16", "bf16")):
        operands[:-1] = [narrow] * (len(operands) - 1)
    is_mixed = operands[0] != type
    if type == "f32x2" or is_mixed:
        d.require_architecture(100)
    if format in (F32, F64) and rounding in ("rn", "full") and not (flushes or clamp or is_mixed):
        if opcode in _NEAREST:
            return d.lanewise(packed(type, _natively(_NEAREST[opcode], format, len(operands))), type, *operands)
        if opcode == "fma" and format is F32:
            return d.lanewise(packed(type, _single_fma), type, *operands)
    compute, formats = _on_values(opcode, format, rounding, flushes), list(map(format_of, operands))

    def function(*bits: Array) -> Array:
        widened = [own.widen(x) for own, x in zip(formats, bits, strict=True)]
        values = compute(*(map(format.flush, widened) if flushes else widened))
        if flushes and format is not F64 and direction != "even":
            # What counts as subnormal is decided at full precision, where less is rounded up to the least normal.
            doubled = format.widen(format.round(2 * values, direction))
            values = np.where(np.abs(doubled) < 2 * format.tiny, np.copysign(0.0, values), values)
        if clamp and format is not F64:
            values = clamp(values)
        result = values.view(np.uint64) if format is F64 else format.round(values, direction)
        return flush_bits(format, result) if flushes else result

    return d.lanewise(packed(type, function), type, *operands)


def _natively(function: Lanewise, format: Format, operands: int) -> Lanewise:
    values, bits = format.dtype, format.bits
    if operands == 1:
        return lambda a: function(a.view(values)).view(bits)
    return lambda a, b: function(a.view(values), b.view(values)).view(bits)


def _on_values(opcode: str, format: Format, rounding: str, flushes: bool) -> Lanewise:
    if rounding == "approx" and opcode == "div":
        return lambda a, b: a * F32.flush(1 / b)
    if rounding == "approx" and opcode in _APPROXIMATE:
        if format is F64 and flushes:  # these work on the upper 32 bits alone
            return lambda a: _upper_half(_APPROXIMATE[opcode](_upper_half(a)))
        return _APPROXIMATE[opcode]
    if rounding == "approx" or (opcode not in _NEAREST and opcode != "fma"):
        raise Unknown(f"it has no .{rounding} form")
    rounded = _directed_double if format is F64 else _odd_result
    return rounded(opcode, DIRECTIONS.get(rounding, "even"))


def _upper_half(values: Array) -> Array:
    return np.asarray(values.view(np.uint64) >> 32 << 32).view(np.float64)


@decodes("abs neg", floats=True)
def _sign(d: Decoding) -> Run:
    type, flushes = d.type(), d.flag("ftz")
    format = format_of(type)
    magnitude, absolute = canonical_nan(format), d.opcode == "abs"

    def function(bits: Array) -> Array:
        bits = flush_bits(format, bits) if flushes else bits
        return bits & magnitude if absolute else bits ^ magnitude + 1

    return d.lanewise(packed(type, function), type, type)


@decodes("copysign")
def _copy_sign(d: Decoding) -> Run:
    type = d.need("f32", "f64")
    magnitude = canonical_nan(format_of(type))
    return d.lanewise(lambda sign, value: sign & magnitude + 1 | value & magnitude, type, type, type)


def extremum(format: Format, greatest: bool, keep_nan: bool = False) -> Lanewise:
    """On bits. A NaN loses unless `keep_nan`, and +0 is greater than -0."""

    def function(a: Array, b: Array) -> Array:
        x, y = (a.view(format.dtype), b.view(format.dtype)) if format is F32 else (format.widen(a), format.widen(b))
        wins, loses = (x > y, x < y) if greatest else (x < y, x > y)
        if np.count_nonzero(wins | loses) == len(a):
            return np.where(wins, a, b)
        result = np.where(x == y, a & b if greatest else a | b, np.where(wins | np.isnan(y), a, b))
        return np.where(
            np.isnan(x) | np.isnan(y) if keep_nan else np.isnan(x) & np.isnan(y), canonical_nan(format), result
        )

    return function


@decodes("min max", floats=True)
def _extremum(d: Decoding) -> Run:
    type, flushes, by_magnitude = d.type(), d.flag("ftz"), d.flag("xorsign") and d.need("abs")
    format = format_of(type)
    choose, magnitude = extremum(format, d.opcode == "max", d.flag("NaN")), canonical_nan(format)

    def function(a: Array, b: Array) -> Array:
        a, b = (flush_bits(format, a), flush_bits(format, b)) if flushes else (a, b)
        if not by_magnitude:
            return np.asarray(choose(a, b))
        result = choose(a & magnitude, b & magnitude)
        return np.asarray(np.where(result == magnitude, result, result | (a ^ b) & magnitude + 1))

    if len(d.operands) == 4 and type == "f32" and not by_magnitude:
        d.require_architecture(100)
        return d.lanewise(lambda a, b, c: function(function(a, b), c), type, type, type, type)
    return d.lanewise(packed(type, function), type, type, type)


@decodes("testp")
def _classify(d: Decoding) -> Run:
    type = d.need("f32", "f64")
    format = format_of(type)
    tests: dict[str, Lanewise] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: ~np.isnan(x),
        "notanumber": np.isnan,
        "normal": lambda x: np.isfinite(x) & (format.flush(x) == x),
        "subnormal": lambda x: (x != 0) & (np.abs(x) < format.tiny),
    }
    test = tests[d.need(*tests)]
    return d.lanewise(lambda a: test(format.widen(a)), "pred", type)

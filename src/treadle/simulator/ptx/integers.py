"""Integer arithmetic. Operands arrive as unsigned bits, so only what depends on the sign looks at the type."""

from __future__ import annotations

import operator

import numpy as np

from treadle.simulator.code import Array, Lanewise, Mask
from treadle.simulator.decoding import Unknown
from treadle.simulator.ptx.decoding import Decoding, decodes, integers
from treadle.simulator.ptx.symbols import storage
from treadle.simulator.ptx.syntax import width
from treadle.simulator.warp import Run, Warp


def signed_as(type: str, function: Lanewise) -> Lanewise:
    """`function` on values of `type`, as a function from bits to bits."""
    values, bits = integers(type), storage(type)
    return function if values == bits else lambda *operands: function(*[x.view(values) for x in operands]).view(bits)


def saturate32(wide: Array) -> Array:
    return wide.clip(-(2**31), 2**31 - 1).astype(np.int32)


def _add_halves(a: Array, b: Array) -> Array:
    """Two 16-bit integers in each word, with no carry between them."""
    low, high = (a + b) & 0xFFFF, (a >> 16) + (b >> 16)
    words: Array = low | high << 16
    return words


@decodes("add sub", floats=False)
def _add(d: Decoding) -> Run:
    if d.opcode == "add" and (d.flag("s16x2") or d.flag("u16x2")):
        return d.lanewise(_add_halves, "b32", "b32", "b32")
    type, function = d.type(), np.add if d.opcode == "add" else np.subtract
    if "cc" in d.modifiers:
        return _with_carry(d, type)
    if type == "s32" and d.flag("sat"):
        return d.lanewise(signed_as(type, lambda a, b: saturate32(function(a.astype(np.int64), b))), type, type, type)
    return d.lanewise(function, type, type, type)


def _product(d: Decoding, type: str) -> tuple[Lanewise, str]:
    """The part of a product that the modifiers ask for, and its type."""
    part, size = d.need("lo", "hi", "wide"), width(type)
    if part == "lo":
        return np.multiply, type
    values, bits = integers(type), storage(type)
    if size == 8:
        if part == "wide":
            raise Unknown("there is no type of 128 bits")

        def high(a: Array, b: Array) -> Array:
            exact: Array = a.view(values).astype(object) * b.view(values).astype(object)
            return (exact >> 64 & 2**64 - 1).astype(bits)

        return high, type
    double = f"{type[0]}{16 * size}"
    wide_values, wide_bits = integers(double), storage(double)

    def wide(a: Array, b: Array) -> Array:
        product: Array = np.multiply(a.view(values), b.view(values), dtype=wide_values)
        return product.view(wide_bits)

    return (wide, double) if part == "wide" else (lambda a, b: (wide(a, b) >> 8 * size).astype(bits), type)


@decodes("mul", floats=False)
def _multiply(d: Decoding) -> Run:
    type = d.type()
    return d.lanewise(*_product(d, type), type, type)


@decodes("mad", floats=False)
def _multiply_add(d: Decoding) -> Run:
    type = d.type()
    if "cc" in d.modifiers:
        return _with_carry(d, type)
    product, result = _product(d, type)
    return d.lanewise(lambda a, b, c: product(a, b) + c, result, type, type, result)


@decodes("mul24 mad24")
def _multiply24(d: Decoding) -> Run:
    type = d.need("s32", "u32")
    shift = 16 if d.need("lo", "hi") == "hi" else 0

    def multiply(a: Array, b: Array, c: Array | int = 0) -> Array:
        x, y = (((v << 8).view(integers(type)) >> 8).astype(np.int64) for v in (a, b))
        result: Array = (x * y >> shift).astype(np.uint32) + c
        return result

    return d.lanewise(multiply, type, *[type] * (2 if d.opcode == "mul24" else 3))


@decodes("addc subc madc")
def _carry_in(d: Decoding) -> Run:
    return _with_carry(d, d.type())


def _with_carry(d: Decoding, type: str) -> Run:
    carries_in, carries_out, subtracts = d.opcode.endswith("c"), d.flag("cc"), d.opcode.startswith("sub")
    product = _product(d, type)[0] if d.opcode.startswith("mad") else None
    first, *rest = d.expect(4 if product else 3)
    write, readers = d.result(first, type), [d.value(operand, type) for operand in rest]
    flag = d.symbols.register("carry", "pred", 0)

    def run(warp: Warp, mask: Mask) -> None:
        *factors, b = (read(warp) for read in readers)
        a, carry = product(*factors) if product else factors[0], warp.registers[flag] & carries_in
        partial = a - b if subtracts else a + b
        total = partial - carry if subtracts else partial + carry
        write(warp, total, mask)
        if carries_out:
            warp.write(flag, (a < b) | (total > partial) if subtracts else (partial < a) | (total < partial), mask)

    return run


def _remainder(a: Array, b: Array) -> Array:
    # The manual leaves division by zero to the machine. An H100 gives all ones.
    return np.where(b == 0, ~np.zeros_like(a), np.fmod(a, b))


def _quotient(a: Array, b: Array) -> Array:
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


@decodes("div rem min max", floats=False)
def _binary(d: Decoding) -> Run:
    type = d.type()
    functions: dict[str, Lanewise] = {"div": _quotient, "rem": _remainder, "min": np.minimum, "max": np.maximum}
    function = functions[d.opcode]
    if d.opcode in ("min", "max") and d.flag("relu"):
        return d.lanewise(signed_as(type, lambda a, b: np.maximum(function(a, b), 0)), type, type, type)
    return d.lanewise(signed_as(type, function), type, type, type)


@decodes("abs neg", floats=False)
def _unary(d: Decoding) -> Run:
    type = d.type()
    return d.lanewise(signed_as(type, operator.abs if d.opcode == "abs" else operator.neg), type, type)


@decodes("sad")
def _sum_of_difference(d: Decoding) -> Run:
    type = d.type()
    return d.lanewise(signed_as(type, lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c), type, type, type, type)


@decodes("dp4a dp2a")
def _dot_product(d: Decoding) -> Run:
    signs = ["i" if d.need("s32", "u32") == "s32" else "u" for _ in range(2)]
    count = 4 if d.opcode == "dp4a" else 2
    start = 2 if count == 2 and d.need("lo", "hi") == "hi" else 0

    def dot(a: Array, b: Array, c: Array) -> Array:
        x = a.view(f"{signs[0]}{4 // count}").reshape(-1, count).astype(np.int64)
        y = b.view(f"{signs[1]}1").reshape(-1, 4)[:, start : start + count]
        result: Array = (x * y).sum(axis=1).astype(np.uint32) + c
        return result

    return d.lanewise(dot, "b32", "b32", "b32", "b32")

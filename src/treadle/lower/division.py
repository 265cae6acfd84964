"""Integer division by a constant, as a multiplication."""

from __future__ import annotations

from treadle.ir import Value
from treadle.ir.folding import FoldingBuilder
from treadle.ir.types import i64, u32


def quotient(builder: FoldingBuilder, value: Value, divisor: int, never_negative: bool) -> Value | None:
    """`value` over a `divisor` above 1, toward zero; None where that is left to the assembler.

    Safe because the factor's error, worked out below, is too small to change a quotient of 32 bits.
    """
    apply, bits, shift = builder.apply, value.dtype.bits, (divisor - 1).bit_length()
    signed = value.dtype.kind == "int" and not never_negative
    if divisor == 1 << shift:
        if signed:
            value = builder.emit("add", value, apply("and", apply("shr", value, bits - 1), divisor - 1))
        return apply("shr", value, shift)
    if bits != 32 or value.dtype.kind != "int":
        return None
    # Rounded up, 2**(31 + shift) / divisor fits in 32 bits, and errs by less than 1 / divisor for magnitudes to 2**31.
    factor = -(-(1 << 31 + shift) // divisor)
    if not signed:
        return builder.cast(apply("shr", apply("mulhi", builder.cast(value, u32), factor), shift - 1), value.dtype)
    # The factor less 2**32 is an i32, so the product is one instruction. Shifting rounds down, and the sign mends that.
    high = builder.cast(apply("shr", apply("mul", builder.cast(value, i64), factor - 2**32), 32), value.dtype)
    return builder.emit("sub", apply("shr", builder.emit("add", high, value), shift - 1), apply("shr", value, 31))

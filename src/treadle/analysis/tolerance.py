"""How far two right runs of a kernel may differ by rounding, if they sum in different orders."""

from __future__ import annotations

from dataclasses import dataclass

from treadle.ir import DType, Function, Op

# A few steps of each type's rounding; and for the wide ones, room for long sums and approximate functions.
_TOLERANCES = {"f64": 1e-9, "f32": 1e-4, "f16": 4e-3, "bf16": 1.6e-2}
_FP8_TOLERANCE = 0.25


@dataclass(frozen=True)
class Leeway:
    tolerance: float
    quantises: bool  # whether the kernel makes integers, or bytes, from floats


def tolerance_of(dtype: DType) -> float:
    return _TOLERANCES.get(dtype.name, _FP8_TOLERANCE)


def leeway_of(function: Function) -> Leeway:
    """By the coarsest type that the kernel rounds to and then computes on: each output may carry that error."""
    stored = {op.operands[-1] for op in function.walk() if op.opcode == "store"}
    reused = {operand for op in function.walk() if op.opcode != "store" for operand in op.operands}
    tolerance, quantises = 0.0, False
    for op in function.walk():
        if op.opcode == "dot" and op.operands[0].dtype.name == "f32" and op.attrs.get("precision") != "ieee":
            tolerance = max(tolerance, _TOLERANCES["f16"])  # tf32 has as many bits
        if op.opcode == "dot" and op.operands[0].dtype.is_float and op.operands[0].dtype.bits == 8:
            tolerance = max(tolerance, _TOLERANCES["f16"])  # tensor cores add such products coarsely
        if op.opcode == "cast" and op.operands[0].dtype.is_float and op.result.dtype.bits <= 8:
            quantises = True
        if _rounds(op) and (op.result in reused or op.result not in stored):
            tolerance = max(tolerance, tolerance_of(op.result.dtype))
    return Leeway(tolerance, quantises)


def _rounds(op: Op) -> bool:
    if op.opcode == "cast":
        return bool(op.result.dtype.is_float and op.result.dtype.bits < op.operands[0].dtype.bits)
    return op.opcode in ("add", "sub", "mul", "div", "fma", "dot") and op.result.dtype.is_float
